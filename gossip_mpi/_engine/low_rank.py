"""An exact mean that sends only the main directions of each matrix.

All ranks hold the same orthonormal columns U and V for a matrix A. A rank sends Q = AᵀU and
P = (I − UUᵀ)AV, which stand for PVᵀ + UQᵀ: all of A that those directions reach from either side.
That is linear in A, so the mean of the factors stands for the mean of the matrices, however much
these cancel. The mean's AᵀU and AV give the next V and U, which is a step of power iteration.

The rule sees what its message was reduced to as `v.sent`, and so can send the rest later.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.layout import Bucket, Layout, Piece
from gossip_mpi._engine.mixer import Closing, Inputs, Mixer, Pending, Round
from gossip_mpi._engine.schedule import Turn
from gossip_mpi._transport.channel import Gate

# A fixed matrix of this relative size is added to the next directions. So there are enough of them
# also where the mean has fewer, or is zero.
_STIR = 1e-3


class Directions(NamedTuple):
    """What a fragment keeps from round to round, with a flat tensor for each bucket of factors."""

    # Uᵀ and Vᵀ, where a message has Pᵀ and Qᵀ.
    bases: list[Tensor]
    # The factors that are in flight. Taking them again from a checkpoint would round differently.
    sent: list[Tensor]


class LowRank(Wire):
    """A rule writes its whole message, and `Factors` sends a part of that over `inner`."""

    plain, in_place, needs_whole = False, False, True

    def __init__(self, inner: Wire, directions: int) -> None:
        super().__init__(inner.parts, name=f"{directions} directions in {inner.name}")
        self.inner, self.directions = inner, directions

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(dtype, torch.float32)


def sides(tensor: Tensor) -> tuple[int, int]:
    """Its rows and columns as a matrix. A vector has one column, as has anything complex."""
    rows = len(tensor) if tensor.ndim and tensor.numel() else 1
    return (tensor.numel(), 1) if tensor.is_complex() else (rows, tensor.numel() // rows)


class _Place(NamedTuple):
    """Where a piece's factors lie. With no directions, the piece itself lies there."""

    piece: Piece
    rows: int
    directions: int
    bucket: int
    span: slice

    def matrix(self, message: Tensor) -> Tensor:
        return message[self.piece.start :][: self.piece.length].view(self.rows, -1)

    def both(self, flats: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The two factors, or the two bases, with a row for each direction."""
        both = flats[self.bucket][self.span].view(self.directions, -1)
        return both[:, : self.rows], both[:, self.rows :]


class Factors:
    """Makes the rounds of whole messages from those of a mixer that takes the mean of factors."""

    def __init__(
        self,
        layout: Layout,
        wire: LowRank,
        kept: dict[int, Directions],
        mixer: Callable[[Layout, Wire], Mixer],
    ) -> None:
        """All lanes share `kept`, which has an entry for each fragment."""
        self.layout, self.wire, self.kept = layout, wire, kept
        # Factors are small, so all of one dtype and device travel together.
        kinds = list(dict.fromkeys((wire.dtype(b.dtype), b.device) for b in layout.buckets))
        self.places: dict[Bucket, list[_Place]] = {bucket: [] for bucket in layout.all_buckets}
        lengths = [0] * len(kinds)
        for fragment in layout.fragments:
            ends = [0] * len(kinds)
            for bucket in fragment:
                at = kinds.index((wire.dtype(bucket.dtype), bucket.device))
                for piece in bucket.pieces:
                    rows, columns = sides(piece.of(piece.param))
                    length = min(wire.directions * (rows + columns), piece.length)
                    directions = wire.directions * (length < piece.length)
                    span = slice(ends[at], ends[at] + length)
                    self.places[bucket].append(_Place(piece, rows, directions, at, span))
                    ends[at] += length + -length % wire.inner.align
            lengths = [*map(max, lengths, ends)]
        self.mixer = mixer(layout.for_flats(kinds, lengths), wire.inner)
        self.outboxes = [
            torch.zeros(wire.nbytes(b), dtype=torch.uint8, device=b.device) for b in layout.buckets
        ]

    def begin(self, turn: Turn) -> Round:
        return _Round(self, turn)


class _Round(Round):
    def __init__(self, factors: Factors, turn: Turn) -> None:
        self._factors, self._fragment, self._inner = (
            factors,
            turn.fragment,
            factors.mixer.begin(turn),
        )
        self._buckets = factors.layout.fragments[turn.fragment]
        self._packed, self._unsent = factors.mixer.layout.buckets, len(self._buckets)
        bases, sent = factors.kept.get(turn.fragment, ([], []))
        # A checkpoint of another device may have had other buckets.
        if [*map(len, bases)] != [bucket.length for bucket in self._packed]:
            bases, sent = self._next_bases(self._zeros(), self._zeros()), []
        self._bases, self._resumed = (
            [flat.to(bucket.device) for flat, bucket in zip(flats, self._packed, strict=False)]
            for flats in (bases, sent)
        )

    def listen(self) -> None:
        self._inner.listen()

    def busy(self, bucket: Bucket) -> Pending:
        return [item for packed in self._packed for item in self._inner.busy(packed)]

    def outbox(self, bucket: Bucket) -> Tensor:
        return self._factors.outboxes[bucket.index]

    def send(self, bucket: Bucket, written: Gate | None = None) -> None:
        self._unsent -= 1
        if not self._unsent:
            self._write(self._resumed or self._projected())
            for packed in self._packed:
                self._inner.send(packed)

    def close(self, closing: Closing) -> None:
        # This wire is not `in_place`, so either all buckets have been written anew, or none.
        if stale := any(closing.stale):
            self._write(self._projected())
        self._inner.close(closing._replace(stale=bytes([stale]) * len(self._packed)))

    def in_flight(self) -> Pending:
        return self._inner.in_flight()

    def arrived_at(self) -> float:
        return self._inner.arrived_at()

    def arrivals(self) -> Iterator[tuple[Bucket, Inputs]]:
        means = []
        for packed, (_, sources) in self._inner.arrivals():
            terms = (t if torch.is_tensor(t) else t.unpacked() for _, t in sources)
            first, *others = (term.to(packed.dtype) for term in terms)
            means.append(sum(others, first) / len(sources))
        self.notes, self.used = self._inner.notes, self._inner.used
        self._factors.kept[self._fragment] = Directions(self._next_bases(self._bases, means), [])
        for bucket, slot in zip(self._buckets, self._factors.layout.buckets, strict=True):
            own = self._message(bucket)
            yield slot, Inputs(own, [(1.0, self._expand(bucket, means, torch.empty_like(own)))])

    def _message(self, bucket: Bucket) -> Tensor:
        return self._factors.wire.numbers(bucket, self.outbox(bucket))

    def _zeros(self) -> list[Tensor]:
        return [torch.zeros(b.length, dtype=b.dtype, device=b.device) for b in self._packed]

    def _projected(self) -> list[Tensor]:
        flats = self._zeros()
        for bucket in self._buckets:
            message = self._message(bucket)
            with torch.autocast(bucket.device.type, enabled=False):
                for place in self._factors.places[bucket]:
                    a = place.matrix(message)
                    if not place.directions:
                        flats[place.bucket][place.span] = a.view(-1)
                        continue
                    (p, q), (u, v) = place.both(flats), (b.to(a) for b in place.both(self._bases))
                    q.copy_(u @ a)
                    p.copy_(v @ a.T - (v @ q.T) @ u)
        return flats

    def _write(self, flats: list[Tensor]) -> None:
        """Rounds the factors for the wire, and reduces the whole message to what they then say."""
        wire, sent = self._factors.wire.inner, []
        for packed, flat in zip(self._packed, flats, strict=True):
            wire.read(packed, data := self._inner.outbox(packed)).copy_(flat)
            sent.append(wire.numbers(packed, data).to(packed.dtype, copy=True))
        self._factors.kept[self._fragment] = Directions(self._bases, sent)
        for bucket in self._buckets:
            self._expand(bucket, sent, self._message(bucket))

    def _expand(self, bucket: Bucket, flats: list[Tensor], message: Tensor) -> Tensor:
        for place in self._factors.places[bucket]:
            if not place.directions:
                place.matrix(message).view(-1).copy_(flats[place.bucket][place.span])
                continue
            (p, q), (u, v) = ([e.double() for e in place.both(f)] for f in (flats, self._bases))
            # The bases have few bits, so these sums are exact, and the same on any processor.
            place.matrix(message).copy_(torch.cat([p, u]).T @ torch.cat([v, q]))
        return message

    def _next_bases(self, bases: list[Tensor], means: list[Tensor]) -> list[Tensor]:
        found = [torch.zeros_like(mean, dtype=torch.bfloat16) for mean in means]
        for bucket in self._buckets:
            for place in [place for place in self._factors.places[bucket] if place.directions]:
                (p, q), (u, v) = ([e.double() for e in place.both(f)] for f in (means, bases))
                for basis, rows in zip(place.both(found), (p + (v @ q.T) @ u, q), strict=True):
                    basis.copy_(_orthonormal(rows))
        return found


def _orthonormal(rows: Tensor) -> Tensor:
    """Gram–Schmidt's result, in a few launches and with no wait for a GPU."""
    rows = rows / rows.norm().clamp(min=1e-200) + _stirring(*rows.shape, rows.device)
    lower = torch.linalg.cholesky_ex(rows @ rows.T).L
    return torch.linalg.solve_triangular(lower, rows, upper=False)


@functools.lru_cache(maxsize=256)
def _stirring(count: int, length: int, device: torch.device) -> Tensor:
    # Integers, since torch's normal numbers differ a little between processors.
    draw = torch.Generator().manual_seed(0)
    numbers = torch.randint(-1024, 1025, (count, length), generator=draw, device="cpu").double()
    return (numbers * (_STIR / 1024 / length**0.5)).to(device)

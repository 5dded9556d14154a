"""The exact mean of rounded messages, for under two messages a rank at any number of ranks.

Each rank *owns* a share of every bucket. It receives the others' parts of that share, rounds their
mean to the wire's bits again, and sends that to all. If the wire `carries_errors`, it adds what
this rounding drops to its next mean, so that the means that were sent add up to the true ones.
"""

import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Quantized, Wire
from gossip_mpi._engine.groups import GroupMixer, GroupRound
from gossip_mpi._engine.layout import Bucket, Layout
from gossip_mpi._engine.mixer import Round
from gossip_mpi._engine.packing import BLOCK, Bits, Flat, Packed
from gossip_mpi._engine.schedule import Turn
from gossip_mpi._ops import collectives
from gossip_mpi._transport.channel import Gate, Link, Steps
from gossip_mpi.topology import get

# What an owner's last rounding has dropped, by fragment and bucket.
Errors = dict[tuple[int, int], Tensor]


def serves(layout: Layout, wire: Wire, size: int) -> bool:
    """Two ranks need only swap their messages, which rounds nothing again."""
    rounded = isinstance(wire, Quantized) and all(wire.rounds(b.dtype) for b in layout.buckets)
    return rounded and size > 2


def round_mean(
    messages: list[Tensor], into: Packed, error: Tensor | None = None, *, carries: bool = False
) -> Tensor:
    """Rounds the mean of packed messages, and `error`, into `into`.

    Returns the new error, which is empty unless it `carries` that to the next mean.
    """
    first, *others = Packed(torch.cat(messages), into.dtype).unpacked().tensor_split(len(messages))
    mean = sum(others, first) / len(messages)
    # An error from a checkpoint of another device may belong to other buckets.
    if error is not None and error.shape == mean.shape:
        mean += error.to(mean.device)
    into.copy_(mean)
    return mean.sub_(into.unpacked()) if carries else mean.new_empty(0)


def shares(data: Tensor, bits: Bits, count: int) -> list[Tensor]:
    """Cuts a packed message between its blocks."""
    return [rows.view(-1) for rows in data.view(-1, bits.nbytes(BLOCK)).tensor_split(count)]


def mean_steps(own: Packed, link: Link, header: str) -> Steps:
    """The same mean as one collective call, on the host. It keeps no error."""
    yield from collectives.agree(link, header)
    world, result = link.channel.world, torch.empty_like(own.data)
    offers, answers = (shares(data, own.dtype, world.size) for data in (own.data, result))
    others = [(world.rank + ahead) % world.size for ahead in range(1, world.size)]
    parts = [offers[world.rank].clone() for _ in range(world.size)]
    yield [link.receive(parts[p], p) for p in others] + [link.send(offers[p], p) for p in others]
    yield lambda: round_mean(parts, Packed(answers[world.rank], own.dtype))
    yield from collectives.swap(link, answers[world.rank], others, {p: answers[p] for p in others})
    return result


class OwnersMixer(GroupMixer):
    wire: Quantized

    def __init__(self, layout: Layout, wire: Wire, errors: Errors) -> None:
        """All lanes share `errors`, which a round replaces only as it is mixed in."""
        # So few bytes gain nothing from shared memory.
        super().__init__(layout, wire, get("complete", 1), share=False)
        self.errors = errors

    def begin(self, turn: Turn) -> Round:
        return _Round(self, turn)

    def _form_of_result(self, bucket: Bucket) -> tuple[torch.dtype, int]:
        return torch.uint8, self.wire.nbytes(bucket)

    def _shards(self, bucket: Bucket, data: Tensor, dtype: torch.dtype) -> dict[int, Tensor]:
        return dict(enumerate(shares(data, self.wire.bits, len(self.members))))


class _Round(GroupRound):
    _mixer: OwnersMixer

    def __init__(self, mixer: OwnersMixer, turn: Turn) -> None:
        super().__init__(mixer, turn)
        self._fragment, self._errors = turn.fragment, dict[Bucket, Tensor]()

    def send(self, bucket: Bucket, written: Gate | None = None) -> None:
        # Beyond this fragment's numbers lie an earlier one's, which must not get into the errors.
        pieces = self._mixer.layout.fragments[self._fragment][bucket.index].pieces
        end = pieces[-1].start + pieces[-1].length if pieces else 0
        if (used := end + -end % BLOCK) < bucket.length:
            wire = self._mixer.wire
            self.outbox(bucket).view(wire.parts, -1)[:, wire.bits.nbytes(used) :].zero_()
        super().send(bucket, written)

    def _take_mean(self, bucket: Bucket, messages: list[Tensor], mean: Tensor) -> None:
        before = self._mixer.errors.get((self._fragment, bucket.index))
        wire = self._mixer.wire
        into = Packed(mean, wire.bits)
        self._errors[bucket] = round_mean(messages, into, before, carries=wire.carries_errors)

    def _take_result(self, bucket: Bucket) -> None:
        super()._take_result(bucket)
        self._mixer.errors[self._fragment, bucket.index] = self._errors.pop(bucket)

    def _mixed(self, bucket: Bucket) -> Flat:
        return self._mixer.wire.read(bucket, self._result(bucket))

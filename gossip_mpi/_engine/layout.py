"""Where each parameter lies in the message.

Parameters of one dtype and device lie last first in *buckets*, which are sent whole. A *piece* is
a parameter, or some rows of a large one. The layout follows from shapes alone, so it is the same
on all ranks whatever their strides.

A round carries one *fragment* of the model. All fragments have buckets of the same lengths, so a
mixer knows only the first one's, and its buffers serve each in turn.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# Enough buckets that the first leaves early, and none so small that its handshake matters.
BUCKETS = 8
BUCKET_BYTES = (1 << 18, 1 << 25)
# Temporaries are a piece long, so a piece is a small part of the model, within these bounds.
PIECES = 32
PIECE_NUMBERS = (1 << 17, 1 << 21)
# A GPU takes a whole bucket in each launch, so there temporaries are a bucket long.
DEVICE_BUCKETS = 10
DEVICE_BUCKET_BYTES = (40 << 20, 1 << 29)
# Fragments of whole parameters may be so much longer than their share. All are sent at that length.
_SLACK = 1.1


class Entry(NamedTuple):
    """A parameter that is mixed, and the index of its group."""

    param: Tensor
    group: int


class Piece(NamedTuple):
    param: Tensor
    group: int
    rows: slice | None
    # In numbers: where it begins in its parameter and in its bucket, and how long it is.
    offset: int
    start: int
    length: int

    def of(self, tensor: Tensor) -> Tensor:
        """This piece of a tensor that is shaped like the parameter."""
        return tensor if self.rows is None else tensor[self.rows]


@dataclass(eq=False)
class Bucket:
    dtype: torch.dtype
    device: torch.device
    # No piece is longer, unless a single row is.
    limit: int
    # Each piece is padded to a multiple of this.
    align: int = 1
    pieces: list[Piece] = field(default_factory=list)
    length: int = 0
    index: int = 0

    def add(self, entry: Entry, rows: slice | None, offset: int, length: int) -> None:
        self.pieces.append(Piece(*entry, rows, offset, self.length, length))
        self.length += length + -length % self.align


class Layout:
    def __init__(
        self,
        entries: Sequence[Entry],
        *,
        whole: bool,
        apart: bool = False,
        fragments: int = 1,
        align: int = 1,
    ) -> None:
        """With `whole`, a parameter is cut only if no fragment has room for it.

        With `apart`, no two share a bucket.
        """
        self.params = [entry.param for entry in entries]
        self._limit = _within(PIECE_NUMBERS, sum(param.numel() for param in self.params) // PIECES)
        nbytes = sum(param.nbytes for param in self.params)
        self._target = _within(BUCKET_BYTES, nbytes // fragments // BUCKETS)
        if not all(param.is_cpu for param in self.params):
            self._target = _within(DEVICE_BUCKET_BYTES, nbytes // fragments // DEVICE_BUCKETS)
            self._limit = self._target // 16
        self._align, entries = align, entries[::-1]
        self.fragments = (
            self._deal(entries, fragments, whole=whole)
            if fragments > 1
            else [self._fill(entries, whole=whole, apart=apart)]
        )
        self.buckets = self.fragments[0]
        self.all_buckets = [bucket for fragment in self.fragments for bucket in fragment]
        for index, alike in enumerate(zip(*self.fragments, strict=True)):
            length = max(bucket.length for bucket in alike)
            for bucket in alike:
                bucket.index, bucket.length = index, length

    def for_flats(
        self, kinds: Sequence[tuple[torch.dtype, torch.device]], lengths: Sequence[int]
    ) -> Layout:
        """For messages that are not laid out as the parameters are: one bucket of each kind."""
        layout = copy.copy(self)
        layout.buckets = [Bucket(*kind, self._limit, index=i) for i, kind in enumerate(kinds)]
        for bucket, length in zip(layout.buckets, lengths, strict=True):
            bucket.add(Entry(torch.empty(length, device="meta"), 0), None, 0, length)
        layout.fragments, layout.all_buckets = (
            [layout.buckets] * len(self.fragments),
            layout.buckets,
        )
        return layout

    def _fill(self, entries: Sequence[Entry], *, whole: bool, apart: bool) -> list[Bucket]:
        full, filling = [], dict[tuple[torch.dtype, torch.device], Bucket]()
        for entry in entries:
            key = (param := entry.param).dtype, param.device
            for cut in _cut(param, param.numel() if whole else self._limit):
                bucket = filling.setdefault(key, Bucket(*key, self._limit, self._align))
                bucket.add(entry, *cut)
                # A bucket that is nearly full does not wait for one more layer's gradient.
                if apart or bucket.length * param.itemsize >= 0.9 * self._target:
                    full.append(filling.pop(key))
        return [*full, *filling.values()]

    def _deal(self, entries: Sequence[Entry], count: int, *, whole: bool) -> list[list[Bucket]]:
        """Shares the parameters of each dtype and device out to buckets of equal length."""
        fragments: list[list[Bucket]] = [[] for _ in range(count)]
        kinds: dict[tuple[torch.dtype, torch.device], list[Entry]] = {}
        for entry in filter(lambda entry: entry.param.numel(), entries):
            kinds.setdefault((entry.param.dtype, entry.param.device), []).append(entry)
        for key, alike in kinds.items():
            sizes = [entry.param.nbytes for entry in alike]
            target = max(self._target, 4 * max(sizes)) if whole else self._target
            each = max(1, sum(sizes) // count // target)
            runs = [Bucket(*key, self._limit, self._align) for _ in range(count * each)]
            (_deal_whole if whole else _deal_in_order)(alike, runs)
            for number, fragment in enumerate(fragments):
                fragment += runs[number * each :][:each]
        return fragments


def _deal_in_order(entries: Sequence[Entry], runs: list[Bucket]) -> None:
    total, done = sum(entry.param.numel() for entry in entries), 0
    for entry in entries:
        (rows, row), first = _rows(entry.param), 0
        while first < rows:
            # A row belongs to the run in which it begins.
            run = done * len(runs) // total
            left = -(-(total * (run + 1) - done * len(runs)) // (len(runs) * row))
            taken = min(left, rows - first, max(1, runs[run].limit // row))
            _add_rows(runs[run], entry, first, taken)
            first, done = first + taken, done + taken * row


def _deal_whole(entries: Sequence[Entry], runs: list[Bucket]) -> None:
    """The largest parameter goes first, to the emptiest run."""
    share = sum(entry.param.numel() for entry in entries) / len(runs)
    for entry in sorted(entries, key=lambda entry: -entry.param.numel()):
        (rows, row), first = _rows(entry.param), 0
        while first < rows:
            run, left = min(runs, key=lambda run: run.length), rows - first
            room = max(1, int(_SLACK * share - run.length) // row)
            # Blocks of equal height, since a sliver of a few rows would hardly be a matrix.
            taken = math.ceil(left / math.ceil(left / room))
            _add_rows(run, entry, first, taken)
            first += taken


def _rows(param: Tensor) -> tuple[int, int]:
    """How many rows it has, and how many numbers each of them."""
    rows = len(param) if param.ndim else 1
    return rows, param.numel() // rows


def _add_rows(bucket: Bucket, entry: Entry, first: int, taken: int) -> None:
    rows, row = _rows(entry.param)
    bucket.add(
        entry, slice(first, first + taken) if taken < rows else None, first * row, taken * row
    )


def _within(bounds: tuple[int, int], value: int) -> int:
    return min(max(value, bounds[0]), bounds[1])


def _cut(param: Tensor, limit: int) -> Iterator[tuple[slice | None, int, int]]:
    count = param.numel()
    if count > limit:
        row, parts = count // len(param), min(len(param), -(-count // limit))
        for a, b in itertools.pairwise(len(param) * i // parts for i in range(parts + 1)):
            yield slice(a, b), a * row, (b - a) * row
    elif count:
        yield None, 0, count

"""Where each parameter lies in the message.

Parameters of one dtype and device lie last first in *buckets*, which are sent whole. A *piece* is
a parameter, or some rows of a large one. The layout follows from shapes alone, so it is the same
on all ranks whatever their strides.
"""

from __future__ import annotations

import itertools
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
    pieces: list[Piece] = field(default_factory=list)
    length: int = 0
    index: int = 0


class Layout:
    def __init__(self, entries: Sequence[Entry], *, whole: bool, apart: bool = False) -> None:
        """With `whole`, no parameter is cut. With `apart`, no two share a bucket."""
        self.params = [entry.param for entry in entries]
        self.buckets: list[Bucket] = []
        total = sum(param.numel() for param in self.params)
        limit = _within(PIECE_NUMBERS, total // PIECES)
        target = _within(BUCKET_BYTES, sum(param.nbytes for param in self.params) // BUCKETS)
        filling: dict[tuple[torch.dtype, torch.device], Bucket] = {}
        for param, group in reversed(entries):
            key = param.dtype, param.device
            for rows, offset, length in _cut(param, param.numel() if whole else limit):
                bucket = filling.setdefault(key, Bucket(*key, limit))
                bucket.pieces.append(Piece(param, group, rows, offset, bucket.length, length))
                bucket.length += length
                # A bucket that is nearly full does not wait for one more layer's gradient.
                if apart or bucket.length * param.itemsize >= 0.9 * target:
                    self.buckets.append(filling.pop(key))
        self.buckets += filling.values()
        for index, bucket in enumerate(self.buckets):
            bucket.index = index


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

"""Where each parameter lies in the flat message.

A *slab* holds the parameters of one dtype and device, last first. It is cut into *buckets*,
which are sent whole, and those into *blocks*, which are computed whole while they are in cache.
The layout follows from shapes alone, so it is the same on all ranks whatever their strides.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gossip_mpi._ops.collectives import wide

# On a CPU a block's operands should fit the cache; on a GPU launches should be few.
BLOCK_NUMBERS = {"cpu": 1 << 17, "cuda": 1 << 21}
# Enough buckets that the first leaves early, and none so small that its handshake matters.
BUCKETS = 8
BUCKET_BYTES = (1 << 18, 1 << 25)
# Temporaries are a block long, so beyond this length a block stays a small part of the model.
_SHORT_BLOCK, _LEAST_BLOCKS = 1 << 17, 32
_ALIGNMENT = 16
_CACHE_LINE = 64
_HUGE_BYTES = 1 << 22


class Entry(NamedTuple):
    """A parameter that is mixed, and the index of its group."""

    param: Tensor
    group: int


class Piece(NamedTuple):
    """A whole parameter or some of its rows; `within` counts numbers inside the parameter."""

    param: Tensor
    rows: slice | None
    within: slice
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.within.stop - self.within.start

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor[self.rows]


@dataclass(eq=False)
class Slab:
    dtype: torch.dtype
    device: torch.device
    wire: torch.dtype
    length: int = 0
    blocks: list[Block] = field(default_factory=list)
    starts: dict[Tensor, int] = field(default_factory=dict)
    scratch: dict[tuple[str, torch.dtype], Tensor] = field(default_factory=dict)

    def zeros(self, dtype: torch.dtype) -> Tensor:
        nbytes = self.length * dtype.itemsize
        if self.device.type != "cpu" or nbytes < _HUGE_BYTES:
            return torch.zeros(self.length, dtype=dtype, device=self.device)
        # NumPy asks Linux for huge pages, which makes passes over the model faster.
        raw = np.zeros(nbytes + _CACHE_LINE, np.uint8)
        return torch.from_numpy(raw[-raw.ctypes.data % _CACHE_LINE :][:nbytes]).view(dtype)

    def views(self, flat: Tensor) -> dict[Tensor, Tensor]:
        return {p: flat[at : at + p.numel()].view(p.shape) for p, at in self.starts.items()}


class Block:
    def __init__(self, slab: Slab, group: int, pieces: list[Piece]) -> None:
        self.slab, self.group, self.pieces = slab, group, pieces
        self.params = [piece.param for piece in pieces]
        self.span = slice(pieces[0].start, pieces[-1].stop)
        self._scratch: dict[tuple[str, torch.dtype], Tensor] = {}
        self._views: dict[str, list[Tensor]] = {}

    def __len__(self) -> int:
        return self.span.stop - self.span.start

    def scratch(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A temporary of this block's length, which all blocks of the slab share by name."""
        key = name, dtype or self.slab.dtype
        if key not in self._scratch:
            if key not in self.slab.scratch:
                longest = max(map(len, self.slab.blocks))
                self.slab.scratch[key] = torch.empty(longest, dtype=key[1], device=self.slab.device)
            self._scratch[key] = self.slab.scratch[key][: len(self)]
        return self._scratch[key]

    def wide_scratch(self, name: str) -> Tensor:
        return self.scratch(name, wide(self.slab.dtype))

    def load(self, name: str, tensors: Sequence[Tensor]) -> Tensor:
        """This block of parameter-shaped tensors, flat: a view if it can be, or else a copy."""
        first = tensors[0]
        if len(tensors) == 1 and first.is_contiguous() and self._is_native(first):
            return first.view(-1)[self.pieces[0].within]
        torch._foreach_copy_(self._shaped(name), self._parts(tensors))
        return self.scratch(name)

    def store(self, name: str, flat: Tensor, tensors: Sequence[Tensor]) -> None:
        """Writes back what `load` returned, if that was a copy."""
        if flat is self._scratch.get((name, self.slab.dtype)):
            torch._foreach_copy_(self._parts(tensors), self._shaped(name))

    def runs(self, is_idle: Callable[[Tensor], bool]) -> Iterator[tuple[Block, slice, bool]]:
        """The stretches that are all idle or all not, each with its place in this block."""
        flags = [is_idle(param) for param in self.params]
        if len(set(flags)) == 1:
            yield self, slice(None), flags[0]
            return
        for idle, run in itertools.groupby(zip(flags, self.pieces, strict=True), lambda p: p[0]):
            part = Block(self.slab, self.group, [piece for _, piece in run])
            offset = part.span.start - self.span.start
            yield part, slice(offset, offset + len(part)), idle

    def _is_native(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.slab.dtype and tensor.device == self.slab.device

    def _parts(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self.pieces[0].of(tensors[0])] if len(tensors) == 1 else list(tensors)

    def _shaped(self, name: str) -> list[Tensor]:
        if name not in self._views:
            parts = self.scratch(name).split([piece.stop - piece.start for piece in self.pieces])
            shapes = [part.shape for part in self._parts(self.params)]
            self._views[name] = [p.view(shape) for p, shape in zip(parts, shapes, strict=True)]
        return self._views[name]


@dataclass(eq=False)
class Bucket:
    index: int
    slab: Slab
    blocks: list[Block]

    @property
    def span(self) -> slice:
        return slice(self.blocks[0].span.start, self.blocks[-1].span.stop)


class Layout:
    def __init__(self, entries: Sequence[Entry], wire_dtype: torch.dtype | None) -> None:
        self.params = [entry.param for entry in entries]
        slabs: dict[tuple[torch.dtype, torch.device], Slab] = {}
        longest = max(_SHORT_BLOCK, sum(param.numel() for param in self.params) // _LEAST_BLOCKS)
        for param, group in reversed(entries):
            wire = wire_dtype_of(param, wire_dtype)
            key = param.dtype, param.device
            limit = min(longest, BLOCK_NUMBERS[param.device.type])
            _place(slabs.setdefault(key, Slab(*key, wire)), param, group, limit)
        self.slabs = list(slabs.values())

        total = sum(slab.length * slab.wire.itemsize for slab in self.slabs)
        target = min(max(total // BUCKETS, BUCKET_BYTES[0]), BUCKET_BYTES[1])
        cuts = [(slab, blocks) for slab in self.slabs for blocks in _cut(slab, target)]
        # Backward completes a bucket when it reaches the bucket's earliest parameter.
        position = {param: i for i, param in enumerate(self.params)}
        cuts.sort(key=lambda cut: -position[cut[1][-1].params[-1]])
        self.buckets = [Bucket(index, *cut) for index, cut in enumerate(cuts)]


def wire_dtype_of(tensor: Tensor, asked: torch.dtype | None) -> torch.dtype:
    return asked if asked and tensor.is_floating_point() and tensor.itemsize > 2 else tensor.dtype


def _place(slab: Slab, param: Tensor, group: int, limit: int) -> None:
    count = param.numel()
    last = slab.blocks[-1] if slab.blocks else None
    # Packing costs two copies, which pays only where a tensor is small beside a launch.
    small = limit // 8
    if (
        last
        and count <= small
        and last.params[0].numel() <= small
        and last.group == group
        and len(last) + count <= limit
    ):
        slab.starts[param] = slab.length
        piece = Piece(param, None, slice(0, count), slab.length)
        slab.blocks[-1] = Block(slab, group, [*last.pieces, piece])
    else:
        start = slab.starts[param] = -(-slab.length // _ALIGNMENT) * _ALIGNMENT
        if count <= limit:
            pieces = [Piece(param, None, slice(0, count), start)]
        else:
            row = count // len(param)
            parts = min(len(param), -(-count // limit))
            edges = [len(param) * i // parts for i in range(parts + 1)]
            pieces = [
                Piece(param, slice(a, b), slice(a * row, b * row), start + a * row)
                for a, b in itertools.pairwise(edges)
            ]
        slab.blocks += [Block(slab, group, [piece]) for piece in pieces]
    slab.length = slab.starts[param] + count


def _cut(slab: Slab, target_bytes: int) -> Iterator[list[Block]]:
    blocks: list[Block] = []
    for block in slab.blocks:
        blocks.append(block)
        filled = (block.span.stop - blocks[0].span.start) * slab.wire.itemsize
        # A bucket that is nearly full does not wait for one more layer's gradient.
        if filled >= 0.9 * target_bytes or block is slab.blocks[-1]:
            yield blocks
            blocks = []

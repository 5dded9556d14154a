"""Numbers rounded to 8, 4, 2 or 1 bit, in blocks that share a scale.

A block is a bfloat16 scale and then 64 signed integers, or 64 signs. Where those take k bytes, byte
j holds numbers j, j + k and so on, from its low bits up. Packing what was unpacked gives the same
numbers, which checkpoints rely on.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BLOCK = 64
# The scale of a block of zeros, which must not be divided by.
LEAST_SCALE = 2.0**-100
# With few bits, sizes are first counted in such parts of the block's largest. Their sums are exact
# in any order, so every device finds the same scale.
PARTS = 256


class Bits(NamedTuple):
    """Stands where a tensor has its dtype."""

    bits: int

    @property
    def largest(self) -> int:
        return max(1, (1 << self.bits - 1) - 1)

    def nbytes(self, count: int) -> int:
        """The size of so many numbers, a whole number of blocks."""
        return count // BLOCK * (2 + BLOCK * self.bits // 8)


class Packed:
    """A flat tensor in this form, over the bytes `data`. It is sliced at whole blocks."""

    def __init__(self, data: Tensor, dtype: Bits) -> None:
        self.data, self.dtype = data, dtype

    @classmethod
    def of(cls, flat: Tensor, dtype: Bits) -> Packed:
        """These numbers, padded with zeros to whole blocks."""
        flat = torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK))
        return cls(flat.new_empty(dtype.nbytes(len(flat)), dtype=torch.uint8), dtype).copy_(flat)

    def __getitem__(self, span: slice) -> Packed:
        size = self.dtype.nbytes
        return Packed(self.data[size(span.start) : size(span.stop)], self.dtype)

    def unpacked(self) -> Tensor:
        """The numbers, in float32."""
        blocks = self.data.view(-1, self.dtype.nbytes(BLOCK))
        scales, codes = blocks.view(torch.bfloat16)[:, :1], blocks.view(torch.int8)[:, 2:]
        if (bits := self.dtype.bits) < 8:
            codes = torch.cat([codes << up for up in range(8 - bits, -1, -bits)], 1) >> 8 - bits
        return ((codes | 1 if bits == 1 else codes) * scales.float()).view(-1)

    def copy_(self, flat: Tensor) -> Packed:
        """Rounds these numbers into it. A value that is not finite makes its block so."""
        scales, codes = quantized(flat.view(-1, BLOCK), self.dtype)
        if (bits := self.dtype.bits) < 8:
            low = codes >> 1 if bits == 1 else codes
            codes, *higher = (low & (1 << bits) - 1).chunk(8 // bits, 1)
            for place, more in enumerate(higher, start=1):
                codes = codes | more << place * bits
        blocks = self.data.view(torch.int8).view(-1, self.dtype.nbytes(BLOCK))
        torch.cat([scales.view(torch.int8), codes], 1, out=blocks)
        return self


def quantized(blocks: Tensor, kind: Bits) -> tuple[Tensor, Tensor]:
    """Each row's scale, and its numbers as int8 multiples of that."""
    blocks = blocks.float()
    peaks = blocks.abs().amax(1, keepdim=True)
    if kind.bits <= 2:
        return _signs_of(blocks, peaks.clamp_(min=LEAST_SCALE), with_zero=kind.bits == 2)
    scales = peaks.div_(kind.largest).clamp_(min=LEAST_SCALE).bfloat16()
    return scales, (blocks / scales).round_().to(torch.int8)


def _signs_of(blocks: Tensor, peaks: Tensor, *, with_zero: bool) -> tuple[Tensor, Tensor]:
    """Numbers become ±scale, or `with_zero` only those above three quarters of the mean size.

    The scale makes up for what is lost, so that the block goes as far in its own direction as
    before. It is capped so that the error is smaller than the block, but for zeros that get a sign.
    """
    sizes = (blocks.abs() / peaks).mul_(PARTS).round_()
    if with_zero:
        kept = (sizes * (4 * BLOCK) > 3 * sizes.sum(1, keepdim=True)).float()
        signs = blocks.sign() * kept
    else:
        # Zeros do not count, since most are padding.
        kept, signs = (blocks != 0).float(), 1 - 2 * blocks.signbit().float()
    count, total = (each.sum(1, keepdim=True).clamp_(min=1) for each in (kept, kept * sizes))
    scales = torch.minimum(sizes.square().sum(1, keepdim=True) / total, total * 1.5 / count)
    return (scales * (peaks / PARTS)).bfloat16(), signs.to(torch.int8)


def to_bits(mask: Tensor) -> Tensor:
    """Eight booleans to a byte, the first in its highest bit."""
    if mask.is_cpu:
        return torch.from_numpy(np.packbits(mask.numpy()))
    rows = torch.nn.functional.pad(mask.view(torch.uint8), (0, -len(mask) % 8)).view(-1, 8)
    return (rows * _bit_values(mask.device)).sum(1, dtype=torch.uint8)


def signs(data: Tensor, dtype: torch.dtype) -> Tensor:
    """For each bit of what `to_bits` gave, −1 if it is set and 1 if not."""
    return _signs_of_bytes(dtype, data.device).index_select(0, data.int()).view(-1)


@functools.cache
def _signs_of_bytes(dtype: torch.dtype, device: torch.device) -> Tensor:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    return torch.from_numpy(1.0 - 2.0 * bits).to(dtype).to(device)


@functools.cache
def _bit_values(device: torch.device) -> Tensor:
    return torch.tensor([128 >> place for place in range(8)], dtype=torch.uint8, device=device)


# A message, as the kernels read and write it.
Flat = Tensor | Packed
Kind = torch.dtype | Bits

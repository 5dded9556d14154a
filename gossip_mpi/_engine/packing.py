"""Numbers rounded to 8 or 4 bits, in blocks that share a scale.

A block is a bfloat16 scale and then 64 signed integers. With 4 bits, byte j holds numbers j and
j + 32. Packing what was unpacked gives the same numbers, which checkpoints rely on.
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


class Bits(NamedTuple):
    """Stands where a tensor has its dtype."""

    bits: int

    @property
    def largest(self) -> int:
        return (1 << self.bits - 1) - 1

    def nbytes(self, count: int) -> int:
        """The size of so many numbers, a whole number of blocks."""
        return count // BLOCK * (2 + BLOCK * self.bits // 8)


class Packed:
    """A flat tensor in this form, over the bytes `data`. It is sliced at whole blocks."""

    def __init__(self, data: Tensor, dtype: Bits) -> None:
        self.data, self.dtype = data, dtype

    def __getitem__(self, span: slice) -> Packed:
        size = self.dtype.nbytes
        return Packed(self.data[size(span.start) : size(span.stop)], self.dtype)

    def unpacked(self) -> Tensor:
        """The numbers, in float32."""
        blocks = self.data.view(-1, self.dtype.nbytes(BLOCK))
        scales, codes = blocks.view(torch.bfloat16)[:, :1], blocks.view(torch.int8)[:, 2:]
        if self.dtype.bits == 4:
            codes = torch.cat([codes << 4, codes], 1) >> 4
        return (codes * scales.float()).view(-1)

    def copy_(self, flat: Tensor) -> Packed:
        """Rounds these numbers into it. A value that is not finite makes its block so."""
        scales, codes = quantized(flat.view(-1, BLOCK), self.dtype)
        if self.dtype.bits == 4:
            codes = codes[:, : BLOCK // 2] & 15 | codes[:, BLOCK // 2 :] << 4
        blocks = self.data.view(torch.int8).view(len(codes), -1)
        torch.cat([scales.view(torch.int8), codes], 1, out=blocks)
        return self


def quantized(blocks: Tensor, kind: Bits) -> tuple[Tensor, Tensor]:
    """Each row's scale, and its numbers as int8 multiples of that."""
    blocks = blocks.float()
    peaks = blocks.abs().amax(1, keepdim=True)
    scales = peaks.div_(kind.largest).clamp_(min=LEAST_SCALE).bfloat16()
    return scales, (blocks / scales).round_().to(torch.int8)


def to_bits(mask: Tensor) -> Tensor:
    """Eight booleans to a byte, the first in its highest bit."""
    if mask.is_cpu:
        return torch.from_numpy(np.packbits(mask.numpy()))
    rows = torch.nn.functional.pad(mask.view(torch.uint8), (0, -len(mask) % 8)).view(-1, 8)
    return (rows * _bit_values(mask.device)).sum(1, dtype=torch.uint8)


def from_bits(data: Tensor, length: int) -> Tensor:
    if data.is_cpu:
        return torch.from_numpy(np.unpackbits(data.numpy(), count=length).view(bool))
    return (data[:, None] & _bit_values(data.device)).view(-1)[:length].bool()


@functools.cache
def _bit_values(device: torch.device) -> Tensor:
    return torch.tensor([128 >> place for place in range(8)], dtype=torch.uint8, device=device)


# A message, as the kernels read and write it.
Flat = Tensor | Packed
Kind = torch.dtype | Bits

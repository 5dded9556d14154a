"""What a message looks like on the wire."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from gossip_mpi._engine import packing
from gossip_mpi._engine.layout import Bucket
from gossip_mpi._engine.packing import Bits, Flat, Packed

# The values of `compression` that the kernels read and write in place.
BITS = {"int8": Bits(8), "int4": Bits(4), "int2": Bits(2), "int1": Bits(1)}
Lengths = tuple[int, ...]


class Codec(ABC):
    """Compresses each parameter's message, for a `Rule`'s `wire_codec`.

    The shapes and dtypes of what `encode` returns must follow from those of its argument.

    Attributes:
        by_parameter: if False, it gets a run of numbers that may span or cut parameters.
    """

    by_parameter = True

    @abstractmethod
    def encode(self, flat: Tensor) -> list[Tensor]:
        """The tensors that are sent in place of this flat, real one."""

    @abstractmethod
    def decode(self, parts: list[Tensor], length: int) -> Tensor:
        """The `length` numbers that these stand for."""


class Joint(Codec):
    """Takes all of a bucket's tensors in one call, so that a GPU needs few launches."""

    @abstractmethod
    def encode_all(self, flat: Tensor, lengths: Lengths) -> list[Tensor]:
        """As `encode`, for tensors of these lengths end to end."""

    @abstractmethod
    def decode_all(self, parts: list[Tensor], lengths: Lengths) -> Tensor:
        """As `decode`. It must not write to the parts."""

    def encode(self, flat: Tensor) -> list[Tensor]:
        return self.encode_all(flat, (len(flat),))

    def decode(self, parts: list[Tensor], length: int) -> Tensor:
        return self.decode_all(parts, (length,))


class BlockTopK(Codec):
    """The largest of every 4,096 numbers, each in 4 bits beside its place in 12."""

    by_parameter = False
    _BLOCK = 1 << 12

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction

    def encode(self, flat: Tensor) -> list[Tensor]:
        count, width = self._shape(len(flat))
        blocks = torch.nn.functional.pad(flat, (0, count * width - len(flat))).view(count, width)
        places = blocks.abs().topk(math.ceil(self._fraction * width), sorted=False).indices
        scales, codes = packing.quantized(blocks.gather(1, places), Bits(4))
        return [scales, codes.short() << 12 | places.short()]

    def decode(self, parts: list[Tensor], length: int) -> Tensor:
        scales, words = parts
        values, places = (words >> 12) * scales.float(), (words & self._BLOCK - 1).long()
        return values.new_zeros(self._shape(length)).scatter_(1, places, values).view(-1)[:length]

    def _shape(self, length: int) -> tuple[int, int]:
        count = -(-length // self._BLOCK)
        return count, -(-length // count)


class Wire:
    """Maps a bucket's message, with its parts end to end, to bytes and back.

    This one sends the numbers as they are, or in 16 bits.
    """

    # Whether the bytes are the numbers themselves, so that they can be cut anywhere and summed.
    plain = True
    # Whether kernels read and write the bytes, with no copy in between.
    in_place = True
    # What the layout must do for it: keep each parameter in one piece, or pad the pieces.
    needs_whole, align = False, 1

    def __init__(self, parts: int, narrow: torch.dtype | None = None, name: str = "") -> None:
        """`name` tells it from other wires, in checkpoints."""
        self.parts, self._narrow, self.name = parts, narrow, name or str(narrow)

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        """One that holds the message exactly, for parameters of this one."""
        return self._narrow if self._narrow and self.rounds(dtype) else dtype

    def rounds(self, dtype: torch.dtype) -> bool:
        """Whether each number loses precision."""
        return bool(self._narrow) and dtype.is_floating_point and dtype.itemsize > 2

    def nbytes(self, bucket: Bucket) -> int:
        return self.parts * bucket.length * self.dtype(bucket.dtype).itemsize

    def read(self, bucket: Bucket, data: Tensor) -> Flat:
        return data.view(self.dtype(bucket.dtype))

    def blank(self, bucket: Bucket, data: Tensor) -> Flat:
        """Where a kernel writes the message. `seal` then makes `data` of it."""
        return self.read(bucket, data)

    def seal(self, bucket: Bucket, message: Any, data: Tensor) -> None:
        pass

    def numbers(self, bucket: Bucket, data: Tensor) -> Tensor:
        flat = self.read(bucket, data)
        return flat.unpacked().to(self.dtype(bucket.dtype)) if isinstance(flat, Packed) else flat


class Quantized(Wire):
    """Real numbers in 8, 4, 2 or 1 bit."""

    plain, align = False, packing.BLOCK

    def __init__(self, parts: int, bits: Bits, *, comparable: bool = True) -> None:
        """Messages are `comparable` if a place means the same in every round."""
        super().__init__(parts, name=f"int{bits.bits}")
        self.bits = bits
        # Whether an exact mean adds what its rounding has dropped to the next one. With few bits
        # that error is large and mostly noise, and training ends better without it.
        self.carries_errors = comparable and bits.bits > 2

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.promote_types(dtype, torch.float32)

    def rounds(self, dtype: torch.dtype) -> bool:
        return dtype.is_floating_point

    def nbytes(self, bucket: Bucket) -> int:
        count = self.parts * bucket.length
        return self.bits.nbytes(count) if self.rounds(bucket.dtype) else super().nbytes(bucket)

    def read(self, bucket: Bucket, data: Tensor) -> Flat:
        return Packed(data, self.bits) if self.rounds(bucket.dtype) else super().read(bucket, data)


class Encoded(Wire):
    """The message through a `Codec`."""

    plain = in_place = False

    def __init__(self, parts: int, codec: Codec, name: str | None) -> None:
        super().__init__(parts, name=str(name))
        self._codec, self.needs_whole = codec, codec.by_parameter
        self._forms = functools.cache(functools.partial(_forms, codec))

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if self.needs_whole else torch.promote_types(dtype, torch.float32)

    def nbytes(self, bucket: Bucket) -> int:
        return sum(size for forms in self._all_forms(bucket) for size, _, _ in forms)

    def blank(self, bucket: Bucket, data: Tensor) -> Tensor:
        return data.new_zeros(self.parts * bucket.length, dtype=self.dtype(bucket.dtype))

    def seal(self, bucket: Bucket, message: Tensor, data: Tensor) -> None:
        calls = self._calls(bucket)
        flats = message.view(message.dtype.to_real()).split([*map(sum, calls)])
        encoded = [
            part.to(data.device)
            for flat, lengths in zip(flats, calls, strict=True)
            for part in _encode(self._codec, flat, lengths)
        ]
        if sum(part.nbytes for part in encoded) != len(data):
            raise ValueError(
                f"the size of what {type(self._codec).__name__}.encode returns depends on the "
                "values; make it follow from their number alone"
            )
        torch.cat([part.reshape(-1).view(torch.uint8) for part in encoded], out=data)

    def read(self, bucket: Bucket, data: Tensor) -> Tensor:
        all_forms, flats = self._all_forms(bucket), []
        chunks = iter(data.split([size for forms in all_forms for size, _, _ in forms]))
        for lengths, forms in zip(self._calls(bucket), all_forms, strict=True):
            parts = [self._part(next(chunks), dtype).view(shape) for _, dtype, shape in forms]
            flats.append(_decode(self._codec, parts, lengths))
        dtype = self.dtype(bucket.dtype)
        flat = torch.cat(flats) if flats[1:] else flats[0].contiguous()
        return flat.to(dtype.to_real()).view(dtype)

    def _part(self, chunk: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy is aligned for its dtype, and a user's codec may write to it."""
        serves = isinstance(self._codec, Joint) and not chunk.storage_offset() % dtype.itemsize
        return (chunk if serves else chunk.clone()).view(dtype)

    def _calls(self, bucket: Bucket) -> list[Lengths]:
        """For each call of the codec, the lengths of the tensors that it gets."""
        runs = bucket.pieces if self.needs_whole else [bucket]
        lengths = [run.length * (1 + bucket.dtype.is_complex) for run in runs] * self.parts
        return [tuple(lengths)] if isinstance(self._codec, Joint) else [(n,) for n in lengths]

    def _all_forms(self, bucket: Bucket) -> list[list[tuple[int, torch.dtype, torch.Size]]]:
        return [
            self._forms(lengths, self.dtype(bucket.dtype).to_real(), bucket.device)
            for lengths in self._calls(bucket)
        ]


def _encode(codec: Codec, flat: Tensor, lengths: Lengths) -> list[Tensor]:
    return codec.encode_all(flat, lengths) if isinstance(codec, Joint) else codec.encode(flat)


def _decode(codec: Codec, parts: list[Tensor], lengths: Lengths) -> Tensor:
    if isinstance(codec, Joint):
        return codec.decode_all(parts, lengths)
    return codec.decode(parts, *lengths)


def _forms(
    codec: Codec, lengths: Lengths, dtype: torch.dtype, device: torch.device
) -> list[tuple[int, torch.dtype, torch.Size]]:
    parts = _encode(codec, torch.ones(sum(lengths), dtype=dtype, device=device), lengths)
    return [(part.nbytes, part.dtype, part.shape) for part in parts]

"""What a message looks like on the wire."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gossip_mpi._engine.layout import Bucket


class Codec(ABC):
    """Compresses each parameter's message, for a `Rule`'s `wire_codec`.

    The shapes and dtypes of what `encode` returns must follow from those of its argument.
    """

    @abstractmethod
    def encode(self, flat: Tensor) -> list[Tensor]:
        """The tensors that are sent in place of this flat, real one."""

    @abstractmethod
    def decode(self, parts: list[Tensor], length: int) -> Tensor:
        """The `length` numbers that these stand for."""


class TopK(Codec):
    """The largest numbers of a tensor, and their places."""

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction

    def encode(self, flat: Tensor) -> list[Tensor]:
        places = flat.abs().topk(math.ceil(self._fraction * len(flat)), sorted=False).indices
        return [flat[places], places.to(torch.int32 if len(flat) < 1 << 31 else torch.int64)]

    def decode(self, parts: list[Tensor], length: int) -> Tensor:
        values, places = parts
        return values.new_zeros(length).index_put_((places,), values)


class Sign(Codec):
    """One bit for each number, and their mean size."""

    def encode(self, flat: Tensor) -> list[Tensor]:
        bits = np.packbits((flat < 0).cpu().numpy())
        return [flat.abs().mean().nan_to_num().reshape(1), torch.from_numpy(bits)]

    def decode(self, parts: list[Tensor], length: int) -> Tensor:
        size, bits = parts
        negative = torch.from_numpy(np.unpackbits(bits.cpu().numpy(), count=length).view(bool))
        return torch.where(negative.to(size.device), -size, size)


class Wire(Protocol):
    """Maps a bucket's message, a flat tensor with its parts end to end, to bytes and back."""

    # Whether the bytes are the numbers themselves, so that they can be cut, summed and compared.
    plain: bool

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        """That of the message, for parameters of this one."""

    def nbytes(self, bucket: Bucket) -> int: ...

    def blank(self, bucket: Bucket, data: Tensor) -> Tensor:
        """Where to write the message. `seal` then makes `data` of it."""

    def seal(self, bucket: Bucket, message: Tensor, data: Tensor) -> None: ...

    def read(self, bucket: Bucket, data: Tensor) -> Tensor: ...


class Rounded:
    """The numbers as they are, or in 16 bits. Kernels read and write these bytes in place."""

    plain = True

    def __init__(self, parts: int, narrow: torch.dtype | None) -> None:
        self._parts, self._narrow = parts, narrow

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        return (
            self._narrow
            if self._narrow and dtype.is_floating_point and dtype.itemsize > 2
            else dtype
        )

    def nbytes(self, bucket: Bucket) -> int:
        return self._parts * bucket.length * self.dtype(bucket.dtype).itemsize

    def read(self, bucket: Bucket, data: Tensor) -> Tensor:
        return data.view(self.dtype(bucket.dtype))

    blank = read

    def seal(self, bucket: Bucket, message: Tensor, data: Tensor) -> None:
        pass


class Encoded:
    """Each parameter's message through a `Codec`."""

    plain = False

    def __init__(self, parts: int, codec: Codec) -> None:
        self._parts, self._codec = parts, codec
        self._forms = functools.cache(functools.partial(_forms, codec))

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def nbytes(self, bucket: Bucket) -> int:
        return sum(size for forms in self._all_forms(bucket) for size, _, _ in forms)

    def blank(self, bucket: Bucket, data: Tensor) -> Tensor:
        return data.new_empty(self._parts * bucket.length, dtype=bucket.dtype)

    def seal(self, bucket: Bucket, message: Tensor, data: Tensor) -> None:
        flats = message.view(bucket.dtype.to_real()).split(self._lengths(bucket))
        encoded = [part.to(data.device) for flat in flats for part in self._codec.encode(flat)]
        if sum(part.nbytes for part in encoded) != len(data):
            raise ValueError(
                f"the size of what {type(self._codec).__name__}.encode returns depends on the "
                "values; make it follow from their number alone"
            )
        torch.cat([part.reshape(-1).view(torch.uint8) for part in encoded], out=data)

    def read(self, bucket: Bucket, data: Tensor) -> Tensor:
        all_forms, flats = self._all_forms(bucket), []
        chunks = iter(data.split([size for forms in all_forms for size, _, _ in forms]))
        for length, forms in zip(self._lengths(bucket), all_forms, strict=True):
            # A copy is aligned for its dtype.
            parts = [next(chunks).clone().view(dtype).view(shape) for _, dtype, shape in forms]
            flats.append(self._codec.decode(parts, length))
        return torch.cat(flats).to(bucket.dtype.to_real()).view(bucket.dtype)

    def _lengths(self, bucket: Bucket) -> list[int]:
        return [
            piece.length * (1 + bucket.dtype.is_complex) for piece in bucket.pieces
        ] * self._parts

    def _all_forms(self, bucket: Bucket) -> list[list[tuple[int, torch.dtype, torch.Size]]]:
        return [
            self._forms(n, bucket.dtype.to_real(), bucket.device) for n in self._lengths(bucket)
        ]


def _forms(
    codec: Codec, length: int, dtype: torch.dtype, device: torch.device
) -> list[tuple[int, torch.dtype, torch.Size]]:
    parts = codec.encode(torch.ones(length, dtype=dtype, device=device))
    return [(part.nbytes, part.dtype, part.shape) for part in parts]

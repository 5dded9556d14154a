"""Turns what a user gives to an operation into a host tensor, and the result back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# What operations take, and give back in kind. An average of an `int` is a `float`.
Value = TypeVar("Value", Tensor, NDArray[Any], int, float, complex, np.generic)
Inexact = TypeVar("Inexact", Tensor, NDArray[Any], float, complex, np.generic)


class Operand(NamedTuple):
    """A contiguous host tensor, and the way back to the kind of thing that the user gave."""

    host: Tensor
    restore: Callable[[Tensor], Any]

    def describe(self, *, any_length: bool = False) -> str:
        shape = [str(length) for length in self.host.shape]
        if any_length and shape:
            shape[0] = "any"
        return f"{str(self.host.dtype).removeprefix('torch.')} of shape ({', '.join(shape)})"

    def in_rank_order(self, inbox: dict[int, Tensor]) -> list[Any]:
        return [self.restore(inbox[peer]) for peer in sorted(inbox)]

    def as_float(self) -> Operand:
        if self.host.is_floating_point() or self.host.is_complex():
            return self
        return self._replace(host=self.host.double())


def operand_of(x: Any, *, copy: bool) -> Operand:
    if isinstance(x, Tensor):
        if x.layout != torch.strided:
            raise TypeError(f"the tensor has layout {x.layout}; pass x.to_dense()")
        # Leaving a GPU waits for the current stream, so a running kernel's values are complete.
        host = x.detach().to("cpu", copy=copy, memory_format=torch.contiguous_format)
        device = x.device
        return Operand(host.resolve_conj().resolve_neg().contiguous(), lambda y: y.to(device))
    if not isinstance(x, np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"got a {type(x).__name__}; pass a tensor, a NumPy array or a number")
    array = np.asarray(x)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"got dtype {array.dtype}; pass booleans or numbers of at most 64 bits")
    host = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    if isinstance(x, np.ndarray):
        return Operand(host, Tensor.numpy)
    return Operand(host, (lambda y: y.numpy()[()]) if isinstance(x, np.generic) else Tensor.item)

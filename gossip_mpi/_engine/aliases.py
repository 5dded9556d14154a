"""Finds parameters that share memory, as after `head.weight.data = embedding.weight.data`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def find(params: Sequence[Tensor], name: Callable[[Tensor], str]) -> dict[Tensor, Tensor]:
    """Maps each parameter that covers exactly the memory of an earlier one to that one."""
    aliases: dict[Tensor, Tensor] = {}
    reaching: list[Tensor] = []
    for param in sorted(filter(Tensor.numel, params), key=Tensor.data_ptr):
        reaching = [other for other in reaching if _end(other) > param.data_ptr()]
        for other in reaching:
            if other.device != param.device or not (shared := _shared_bytes(other, param)):
                continue
            if not (shared == param.nbytes == other.nbytes and param.dtype == other.dtype):
                raise ValueError(
                    f"{name(other)} and {name(param)} share a part of their memory, which would be "
                    "mixed twice. Keep one of them as the parameter, and take the other as a view "
                    "of it in forward()."
                )
            aliases[param] = other
        reaching += [] if param in aliases else [param]
    return aliases


def as_for(first: Tensor, alias: Tensor, values: Tensor) -> Tensor:
    """Numbers that belong to those of `alias`, in the order of `first`."""
    memory = values.new_empty((_end(first) - first.data_ptr()) // first.itemsize)
    memory.as_strided(alias.shape, alias.stride()).copy_(values)
    return memory.as_strided(first.shape, first.stride())


def _end(tensor: Tensor) -> int:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _shared_bytes(first: Tensor, second: Tensor) -> int:
    """Columns of one matrix lie between each other, and still share nothing."""
    marks = torch.zeros(max(_end(first), _end(second)) - first.data_ptr(), dtype=torch.bool)

    def view(tensor: Tensor) -> Tensor:
        strides = [step * tensor.itemsize for step in tensor.stride()]
        offset = tensor.data_ptr() - first.data_ptr()
        return marks.as_strided((*tensor.shape, tensor.itemsize), (*strides, 1), offset)

    view(first).fill_(True)
    return int(view(second).count_nonzero())

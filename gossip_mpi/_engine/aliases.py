"""Finds parameters that share memory, as after `head.weight.data = embedding.weight.data`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def find(params: Sequence[Tensor], name: Callable[[Tensor], str]) -> dict[Tensor, Tensor]:
    """Maps each parameter that covers exactly the memory of an earlier one to that one."""
    aliases: dict[Tensor, Tensor] = {}
    for run in _runs(params):
        # Columns of one matrix lie between each other and share nothing, so mark who has what.
        start, unit = run[0].data_ptr(), min(param.itemsize for param in run)
        owners = torch.full([(max(map(_end, run)) - start) // unit], -1, dtype=torch.int32)
        for place, param in enumerate(run):
            width, offset = param.itemsize // unit, (param.data_ptr() - start) // unit
            strides = [step * width for step in param.stride()]
            own = owners.as_strided((*param.shape, width), (*strides, 1), offset)
            if (owner := int(own.max())) < 0:
                own.fill_(place)
                continue
            first = aliases[param] = run[owner]
            if (own.min(), param.numel(), param.dtype) != (owner, first.numel(), first.dtype):
                raise ValueError(
                    f"{name(first)} and {name(param)} share a part of their memory, which would be "
                    "mixed twice. Keep one of them as the parameter, and take the other as a view "
                    "of it in forward()."
                )
    return aliases


def overlapping(tensors: Sequence[Tensor]) -> set[Tensor]:
    """Those whose range of addresses reaches into another's. It is quick where none is a view."""
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    holders = Counter(storages)
    views = [tensor for tensor, at in zip(tensors, storages, strict=True) if holders[at] > 1]
    return {tensor for run in _runs(views) for tensor in run}


def as_for(first: Tensor, alias: Tensor, values: Tensor) -> Tensor:
    """Numbers that belong to those of `alias`, in the order of `first`."""
    memory = values.new_empty((_end(first) - first.data_ptr()) // first.itemsize)
    memory.as_strided(alias.shape, alias.stride()).copy_(values)
    return memory.as_strided(first.shape, first.stride())


def _end(tensor: Tensor) -> int:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _runs(params: Sequence[Tensor]) -> list[list[Tensor]]:
    """The sets of parameters whose ranges of addresses reach into each other."""
    runs: list[list[Tensor]] = []
    reach = "", 0
    for param in sorted(filter(Tensor.numel, params), key=lambda p: (str(p.device), p.data_ptr())):
        if (str(param.device), param.data_ptr()) >= reach:
            runs.append([])
        runs[-1].append(param)
        reach = max(reach, (str(param.device), _end(param)))
    return [run for run in runs if run[1:]]

"""The norms of gradients, by which a later look tells whether they have been edited."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gossip_mpi._engine import native
from gossip_mpi._engine.kernels import addressable
from gossip_mpi._engine.vector import Program
from gossip_mpi._ops.collectives import wide

# A compiled loop adds in float64, in an order that depends on its pieces and threads.
_ROUNDING = 1e-8


def of_gradients(params: list[Tensor], squares: Mapping[Tensor, float] | None = None) -> Tensor:
    """In float64, on the first parameter's device. A missing gradient has 0.

    `squares` has the sums that the pass which wrote the gradients has found, if they are not NaN.
    """
    sums = [0.0] * max(1, len(params))
    kinds: dict[tuple[Any, ...], dict[int, Tensor]] = {}
    for place, param in enumerate(params):
        if squares and not math.isnan(known := squares.get(param, math.nan)):
            sums[place] = known
        elif (grad := param.grad) is not None:
            values = grad.coalesce().values() if grad.is_sparse else grad
            in_a_loop = addressable(values, grad.dtype, 0) and native.computes(grad.dtype)
            kinds.setdefault((in_a_loop, grad.dtype, grad.device), {})[place] = values
    device = params[0].device if params else "cpu"
    by_torch: dict[int, Tensor] = {}
    for (in_a_loop, dtype, _), grads in kinds.items():
        if in_a_loop:
            program = Program(dtype, (dtype,), (("load", 0),), ((0, 0, "measure"),))
            rows = [word for grad in grads.values() for word in (grad.numel(), grad.data_ptr())]
            for place, total in zip(itertools.cycle(grads), native.run(program, rows, []).squares):
                sums[place] += total
        else:
            found = torch.stack(torch._foreach_norm([*grads.values()], 2, wide(dtype)))
            by_torch.update(zip(grads, found.to(device, torch.float64), strict=True))
    # Copying the host's numbers to a GPU makes the host wait.
    if any(sums):
        rest = torch.tensor(sums, dtype=torch.float64, device=device).sqrt()
    else:
        rest = torch.zeros(len(sums), dtype=torch.float64, device=device)
    return torch.stack([by_torch.get(i, n) for i, n in enumerate(rest)]) if by_torch else rest


def unchanged(now: Tensor, before: Tensor) -> list[bool]:
    return torch.isclose(now, before, rtol=_ROUNDING, atol=0, equal_nan=True).tolist()

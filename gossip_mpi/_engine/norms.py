"""The norms of gradients, and marks by which a later look tells whether they have been edited."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gossip_mpi._engine import native
from gossip_mpi._engine.flags import Sums
from gossip_mpi._engine.kernels import addressable
from gossip_mpi._engine.vector import Program
from gossip_mpi._ops.collectives import wide


class Imprint(NamedTuple):
    """In float64, on the first parameter's device. A missing gradient has zeros."""

    norms: Tensor
    # A row for each gradient. A compiled loop gives a digest of its bits. Torch would need a launch
    # for each, so it gives the norm, and the largest number of each half to show changes of sign.
    marks: Tensor

    def same_as(self, other: "Imprint") -> list[bool]:
        return self.marks.isclose(other.marks, rtol=0, atol=0, equal_nan=True).all(1).tolist()


def of_gradients(params: list[Tensor]) -> Tensor:
    return _table(params, Sums(), marked=False)[:, 0]


def imprint(params: list[Tensor], written: Sums | None = None) -> Imprint:
    """`written` is what the pass that wrote the gradients has found, which saves reading them."""
    table = _table(params, written or Sums(), marked=True)
    return Imprint(table[:, 0], table[:, 1:])


def _table(params: list[Tensor], written: Sums, *, marked: bool) -> Tensor:
    """For each gradient its norm, and if `marked` three marks."""
    kinds: dict[tuple[Any, ...], dict[Tensor, Tensor]] = {}
    for param in params:
        if (grad := param.grad) is not None:
            values = grad.coalesce().values() if grad.is_sparse else grad
            in_a_loop = addressable(values, grad.dtype, 0) and native.computes(grad.dtype)
            known = in_a_loop and not grad.is_sparse and param in written
            if values.numel():
                kinds.setdefault((known, in_a_loop, grad.dtype, grad.device), {})[param] = values
    device, width = params[0].device if params else "cpu", 4 if marked else 1
    on_host: dict[Tensor, list[float]] = {}
    by_torch: dict[Tensor, Tensor] = {}
    for (known, in_a_loop, dtype, _), grads in kinds.items():
        if in_a_loop:
            sums = written if known else _by_loop(grads, dtype, marked)
            # A float64 holds 53 bits of the digest.
            on_host |= {p: [sums.squares[p] ** 0.5, sums.digests[p] % 2**53, 0, 0] for p in grads}
        else:
            found = _by_torch([*grads.values()], dtype, marked).to(device, torch.float64)
            by_torch.update(zip(grads, found, strict=True))
    # Copying the host's numbers to a GPU makes the host wait.
    if on_host:
        rows = [on_host.get(param, [0.0] * 4)[:width] for param in params]
        rest = torch.tensor(rows, dtype=torch.float64, device=device)
    else:
        rest = torch.zeros(max(1, len(params)), width, dtype=torch.float64, device=device)
    if not by_torch:
        return rest
    return torch.stack([by_torch.get(p, row) for p, row in zip(params, rest, strict=True)])


def _by_loop(grads: dict[Tensor, Tensor], dtype: torch.dtype, marked: bool) -> Sums:
    results = tuple((0, 0, action) for action in ("measure", "mark")[: 1 + marked])
    rows = [word for grad in grads.values() for word in (grad.numel(), 0, grad.data_ptr())]
    sums = Sums()
    sums.add([*grads], native.run(Program(dtype, (dtype,), (("load", 0),), results), rows, []))
    return sums


def _by_torch(grads: list[Tensor], dtype: torch.dtype, marked: bool) -> Tensor:
    norms = torch.stack(torch._foreach_norm(grads, 2, wide(dtype)))[:, None]
    if not marked:
        return norms
    peaks = torch._foreach_max([half for grad in grads for half in _halves(grad)])
    # The user's backward() may be inside it, and it refuses to stack the other 16-bit dtype.
    with torch.autocast(norms.device.type, enabled=False):
        return torch.cat([norms, norms, torch.stack(peaks).view(-1, 2)], 1)


def _halves(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Negating the gradient of a `Linear` with two classes only swaps its halves."""
    real = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
    halves = torch.atleast_1d(real).chunk(2)
    return halves[0], halves[-1]

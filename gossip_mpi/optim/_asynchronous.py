"""Training in which no rank waits for another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gossip_mpi._engine.trace import span
from gossip_mpi._job import runtime
from gossip_mpi._ops import averaging, survival
from gossip_mpi._ops.windows.push_sum import PushSum, work_until_all
from gossip_mpi.errors import GossipError
from gossip_mpi.optim._base import Closure, simulated_size
from gossip_mpi.optim._planning import signature
from gossip_mpi.optim._wrappers import Wrapper
from gossip_mpi.topology import Topology


class AsyncPushSum(Wrapper):
    """Steps the wrapped optimizer, takes in whatever has come, and passes a share on.

    Ranks may run at any speeds, and take different numbers of steps. Every rank builds it, with
    the same arguments. See docs/asynchronous.md.

    Example:
        opt = gm.optim.AsyncPushSum(torch.optim.SGD(model.parameters(), 0.1), topology="ring")
        with opt.join():
            for batch in loader:
                ...
    """

    _algorithm = "AsyncPushSum"
    _refused_options = ("overlap", "wire_dtype", "average_every", "shared_memory", "grad_scaler")
    _balances = True

    def __init__(self, optimizer: Optimizer, *, topology: Topology | str, **options: Any) -> None:
        if simulated_size.get():
            raise TypeError("AsyncPushSum depends on ranks' speeds, which a simulation lacks")
        super().__init__(optimizer, topology=topology, **options)
        self._average: PushSum | None = None
        self._mixed: list[Tensor] = []
        self._replan()

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Wraps the loop on every rank. One that reaches its end keeps mixing until all have."""
        self._replan()
        yield
        self._settle()

    @torch.no_grad()
    def _settle(self) -> None:
        work_until_all("opt.join()", self._mix)
        self._mix(last=True)
        if self._recovery:
            survival.stop_if_too_few()

    def _after_loss(self) -> None:
        # Its PushSum goes on by itself, since ranks that run freely have no point to meet at.
        planned = self._planned
        super()._after_loss()
        self._planned = planned

    def _step(self, closure: Closure, idle: bool) -> Any:
        self._replan()
        loss = self._adapt(closure, idle)
        if self._mixes:
            self._mix()
        self._steps += 1
        runtime.world().free_steps += 1
        if runtime.world().recovery.too_few:
            self._settle()
        return loss

    def _replan(self) -> None:
        """Every rank starts anew once the parameters are others, or have been loaded."""
        if self._is_planned() or self._size == 1:
            return
        params = list(dict(self._live()))
        self._admit("step()")
        trained = set(params)
        facts = [
            (f"whether parameter {i} is trained", str(p in trained))
            for i, p in enumerate(self._params())
        ]
        averaging.check_same(facts, "AsyncPushSum")
        if self._average:
            self._average.free()
        self._mixed, self._planned = params, signature(self._live())
        self._average = PushSum(flattened(params), self._topology) if params else None

    def _mix(self, *, last: bool = False) -> None:
        if average := self._average:
            push_parameters(average, self._mixed, average.drain if last else average.step)


def push_parameters(average: PushSum, params: Sequence[Tensor], mix: Callable[[], None]) -> None:
    """Makes the parameters the value of `average`, calls `mix`, and takes the new value."""
    with span("mix"):
        # A step moves x itself and not the mass, so that a small weight cannot magnify it.
        views = unflattened(average.mass, params)
        for view, param in zip(views, params, strict=True):
            view.copy_(param)
        if not average.mass.mul_(average.weight).sum().isfinite():
            raise GossipError(
                f"rank {runtime.rank()} has parameters that are not finite, and no other rank "
                "has mixed them in. Lower the rate or clip."
            )
        mix()
        average.mass.div_(average.weight)
        assign(params, views)


def flattened(params: Sequence[Tensor]) -> Tensor:
    """All of them in one tensor on the first one's device, in a dtype that holds each."""
    return torch.cat([param.detach().reshape(-1).to(params[0].device) for param in params])


def unflattened(flat: Tensor, params: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([param.numel() for param in params])
    return [part.view(param.shape) for part, param in zip(parts, params, strict=True)]


def assign(params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for param, value in zip(params, values, strict=True):
        param.data.copy_(value if param.is_complex() else value.real)

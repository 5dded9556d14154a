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
from gossip_mpi._ops import survival
from gossip_mpi._ops.windows.push_sum import PushSum, work_until_all
from gossip_mpi.errors import GossipError
from gossip_mpi.optim._inner import Closure
from gossip_mpi.optim._optimizer import GossipOptimizer
from gossip_mpi.optim._options import Nonfinite
from gossip_mpi.optim._plan import Plan
from gossip_mpi.optim._rule import Agent
from gossip_mpi.optim._team import Ranks, simulated
from gossip_mpi.optim._wrappers import Combine
from gossip_mpi.topology import Topology


class _AnyGraph(Combine):
    def on_graph(self, agent: Agent) -> None:
        """Checks nothing, since push-sum weighs the ranks evenly on any graph."""


class AsyncPushSum(GossipOptimizer):
    """Steps the wrapped optimizer, takes in whatever has come, and passes a share on.

        u = w(x + Δ) + Σuⱼ
        w⁺ = w + Σwⱼ
        x⁺ = u/w⁺

    Δ is the wrapped optimizer's update, and the sums are over the shares that have arrived. A rank
    then sends equal shares of u and w⁺ on, and keeps the rest. Choose it where some rank is slower
    throughout: ranks may run at any speeds, and take different numbers of steps. Every rank builds
    it, with the same arguments. See docs/asynchronous.md.

    Paper: [Assran and Rabbat, 2018](https://arxiv.org/abs/1803.08950).

    Examples:
        >>> opt = gm.optim.AsyncPushSum(torch.optim.SGD(model.parameters(), 0.1), topology="ring")
        >>> with opt.join():
        ...     model(inputs).sum().backward()
        ...     opt.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        topology: Topology | str,
        broadcast_parameters: bool = True,
        mix_every: int = 1,
        nonfinite: Nonfinite = "raise",
    ) -> None:
        if simulated.get():
            raise TypeError("AsyncPushSum depends on ranks' speeds, which a simulation lacks")
        if runtime.replica_size() > 1:
            raise TypeError("AsyncPushSum cannot keep a replica's ranks in step; use Auto")
        super().__init__(_AnyGraph(), locals())
        # Ranks that run freely have no rounds, so a `PushSum` takes the place of the mixer.
        self._average: PushSum | None = None
        self._plan: Plan | None = None
        self._replan()

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Wraps the loop on every rank. One that reaches its end keeps mixing until all have."""
        self._replan()
        yield
        self._settle()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._plan = None

    @torch.no_grad()
    def _settle(self) -> None:
        work_until_all("opt.join()", self._mix)
        self._mix(last=True)
        survival.stop_if_too_few()

    def _advance(self, ranks: Ranks, closure: Closure, *, idle: bool, grad_mode: bool) -> Any:
        self._replan()
        loss = self._stepper.begin(closure, idle=idle, grad_mode=grad_mode)
        with self._stepper.guarded():
            if self._stepper.mixes:
                self._mix()
            self._stepper.end()
        ranks.world.free_steps += 1
        if ranks.world.recovery.too_few:
            self._settle()
        return loss

    def _replan(self) -> None:
        """Builds a new `PushSum`, on all ranks, if the set of parameters changed or was loaded."""
        stepper = self._stepper
        if stepper.agent.size == 1 or (plan := stepper.planner.current()) is self._plan:
            return
        stepper.agreement.admit("step()")
        stepper.team.check_same(plan.facts, "AsyncPushSum")
        if self._average:
            self._average.free()
        self._plan, params = plan, plan.layout.params
        self._average = PushSum(flattened(params), self.topology) if params else None

    def _mix(self, *, last: bool = False) -> None:
        if (average := self._average) and self._plan:
            params = self._plan.layout.params
            push_parameters(average, params, average.drain if last else average.step)


def push_parameters(average: PushSum, params: Sequence[Tensor], mix: Callable[[], None]) -> None:
    """Makes the parameters the value of `average`, calls `mix`, and takes the new value."""
    with span("mix"):
        # The optimizer updates x and not the mass wx, so a small w cannot magnify the update.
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

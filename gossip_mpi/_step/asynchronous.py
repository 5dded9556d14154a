"""The way in which ranks run freely. They have no rounds, so a `PushSum` stands in for a mixer."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gossip_mpi._engine.trace import span
from gossip_mpi._job import runtime
from gossip_mpi._ops import survival
from gossip_mpi._ops.windows.push_sum import PushSum, work_until_all
from gossip_mpi._step.free_drift import FreeDrift
from gossip_mpi._step.method import Change
from gossip_mpi._step.plan import Plan
from gossip_mpi._step.way import Outcome, Way
from gossip_mpi._step.wiring import Wiring
from gossip_mpi.errors import GossipError


class Asynchronous(Way):
    def __init__(self, wiring: Wiring, follow_parameters: Callable[[], None]) -> None:
        super().__init__(wiring, follow_parameters)
        self._average: PushSum | None = None
        self._plan: Plan | None = None
        self._drift: FreeDrift | None = None

    def start(self) -> None:
        self.begin()

    def begin(self) -> None:
        """Builds a new `PushSum`, on all ranks, if the set of parameters changed or was loaded."""
        wiring, plan = self._wiring, self._wiring.plan()
        if wiring.team.size == 1 or (self._plan and self._plan.signature == plan.signature):
            return
        wiring.team.check_same(plan.facts, "AsyncPushSum")
        if self._average:
            self._average.free()
        self._plan, params = plan, plan.layout.params
        self._average = PushSum(flattened(params), wiring.state.agent.topology) if params else None
        self._drift = FreeDrift(wiring) if params and wiring.method.correct_drift else None

    def offer(self, *, idle: bool) -> None:
        if self._drift and self._wiring.team.size > 1:
            self._drift.offer(idle=idle)

    def renew_correction(self) -> None:
        if self._drift:
            self._drift.renew()

    def mix(self, *, idle: bool) -> Callable[[], Outcome]:
        self._push(PushSum.step)
        return lambda: Outcome(idle)

    def end(self, outcome: Outcome) -> None:
        pass

    def drain(self, change: Change) -> None:
        # A `PushSum` goes on past a failure by itself, and ranks could not meet to build another.
        if change is not Change.MEMBERS:
            self._plan = None
        elif self._drift:
            self._drift.restart()

    def settle(self) -> None:
        """Keeps mixing until all ranks have come here, and then takes in the last shares."""
        work_until_all("opt.join()", lambda: self._push(PushSum.step))
        self._push(PushSum.drain)
        survival.stop_if_too_few()

    def _push(self, mix: Callable[[PushSum], None]) -> None:
        if (average := self._average) and self._plan:
            push_parameters(average, self._plan.layout.params, lambda: mix(average))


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

"""Lays out the parameters as they are now, and keeps the ranks agreed on that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gossip_mpi._engine import aliases
from gossip_mpi._engine.exchange import Exchange
from gossip_mpi._engine.layout import Entry, Layout
from gossip_mpi._engine.mixer import Mixer
from gossip_mpi._ops.averaging import describe
from gossip_mpi.optim._agreement import names_of
from gossip_mpi.optim._rule import Agent
from gossip_mpi.optim._team import Facts, Team


def signature(trained: dict[Tensor, int]) -> list[Any]:
    """Changes whenever a new plan is needed, also if parameters come to share memory."""
    each = [(id(p), group, p.dtype, p.device, p.shape) for p, group in trained.items()]
    return [*each, len(set(map(Tensor.data_ptr, trained)))]


class Needs(NamedTuple):
    # As for `Layout`.
    whole: bool
    fragments: int
    align: int
    # Whether the rule itself applies the gradients, and whether it changes the parameters at all.
    descends: bool
    moves: bool


class Plan:
    def __init__(self, agent: Agent, trained: dict[Tensor, int], needs: Needs) -> None:
        self.trained, self.signature = trained, signature(trained)
        # Parameters over the same memory, listed under the only one of them that is mixed.
        self.sharing: dict[Tensor, list[Tensor]] = {}
        names = names_of(agent)
        found = (
            aliases.find(list(trained), names.__getitem__) if agent.size > 1 and needs.moves else {}
        )
        for alias, first in found.items():
            if needs.descends and trained[alias] != trained[first]:
                raise ValueError(
                    f"{names[first]} and {names[alias]} share their memory; put them in one group"
                )
            self.sharing.setdefault(first, [first]).append(alias)
        # A lone rank gives torch's bits. So it steps parameters one by one if they share memory, or
        # have 16 bits, where a CPU's rounding depends on a number's place in its tensor.
        storages = [param.untyped_storage().data_ptr() for param in trained if param.numel()]
        narrow = any(param.is_cpu and param.itemsize == 2 for param in trained)
        apart = agent.size == 1 and (narrow or len(set(storages)) < len(storages))
        entries = [Entry(*pair) for pair in trained.items() if pair[0] not in found]
        self.layout = Layout(
            entries,
            whole=needs.whole or apart,
            apart=apart,
            fragments=needs.fragments if agent.size > 1 else 1,
            align=needs.align,
        )

        devices: list[torch.device] = list(dict.fromkeys(param.device for param in trained))
        places = {param: place for place, param in enumerate(names)}

        def condition(p: Tensor) -> str:
            if p in found:
                return f"the same memory as parameter {places[found[p]]}"
            where = p in trained and f"{p.device.type} {devices.index(p.device)}"
            return f"trained ({describe(p)}, {where})" if where else "frozen"

        # What the ranks must agree on to exchange messages of this layout.
        self.facts = [(f"parameter {place}", condition(param)) for param, place in places.items()]


class Connection(NamedTuple):
    """A plan that all ranks have agreed on, and an exchange for each lane of the schedule."""

    plan: Plan
    exchanges: list[Exchange]

    def fail(self, reason: str) -> None:
        for exchange in self.exchanges:
            exchange.mixer.fail(reason)


class Planner:
    def __init__(self, agent: Agent, team: Team, needs: Needs, lanes: int) -> None:
        self._agent, self._team, self._needs, self._lanes = agent, team, needs, lanes
        self._plan: Plan | None = None
        self.connection: Connection | None = None
        # A replaced connection stays open until all ranks have reconnected: some may still use it.
        self.last: Connection | None = None

    def current(self, trained: dict[Tensor, int] | None = None) -> Plan:
        trained = self._agent.trained() if trained is None else trained
        if not self._plan or self._plan.signature != signature(trained):
            self._plan = Plan(self._agent, trained, self._needs)
        return self._plan

    def serves(self, plan: Plan) -> bool:
        known = self.connection and self.connection.plan
        return known is plan or bool(known and known.signature == plan.signature)

    def connect(
        self, plan: Plan, make_mixer: Callable[[Layout], Mixer], settings: Facts
    ) -> Connection:
        """Every rank calls this."""
        changed = "step() after freezing, unfreezing, adding or loading parameters"
        what = changed if self.last else "the first step"

        def regrouping() -> Connection:
            facts = [("the optimizer's step", str(self._agent.step)), *settings, *plan.facts]
            self._team.check_same(facts, what)
            if self.last:
                self.last.fail("the optimizer's parameters have changed")
            # The old buffers go first, so that memory never holds both.
            self.connection = self.last = None
            mixers = [make_mixer(plan.layout) for _ in range(self._lanes)]
            made = Connection(plan, [Exchange(mixer, self._agent.name) for mixer in mixers])
            # Set here, so that a loss in the agreement that follows drops it again.
            self.connection = self.last = made
            return made

        return self._team.together(regrouping)

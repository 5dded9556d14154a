"""What ranks must agree on, and what they probably should."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gossip_mpi._engine import early
from gossip_mpi._ops.averaging import describe
from gossip_mpi.errors import GossipError
from gossip_mpi.optim._rule import Agent
from gossip_mpi.optim._team import Facts, Team

log = logging.getLogger("gossip_mpi")

_DEVICES = "cpu", "cuda"


def names_of(agent: Agent) -> dict[Tensor, str]:
    """What to call each parameter. Torch knows its name if it came from `named_parameters()`."""
    return {
        param: f"parameter {repr(names[i]) if names else i} of group {number}"
        for number, group in enumerate(agent.param_groups)
        for names in [group.get("param_names")]
        for i, param in enumerate(group["params"])
    }


class Agreement:
    def __init__(self, agent: Agent, team: Team, *, broadcast: bool) -> None:
        self._agent, self._team, self._broadcast = agent, team, broadcast
        # By identity, which is faster than a tensor's hash.
        self._admitted: dict[int, Tensor] = {}
        # Two ranks whose rates have differed, once this rank has heard of any.
        self._apart: Sequence[float] = math.nan, math.nan
        self._warned = False

    def start(self, facts: Facts, then: Callable[[], object]) -> None:
        """Compares how the optimizer was built. Inside `then`, `agent.agreed` communicates."""
        agent, team, what = self._agent, self._team, "building an optimizer"
        ours = [("the algorithm", agent.name), ("the topology", agent.topology._fingerprint)]

        def building_an_optimizer() -> None:
            team.check_same([*ours, *facts], what)
            self.admit(what)

        team.together(building_an_optimizer)
        alone, agent.agreed = agent.agreed, lambda value: team.gather(value, what)[0]
        try:
            then()
        finally:
            agent.agreed = alone

    def admit(self, what: str) -> None:
        """Compares the parameters if any are new, and gives all ranks rank 0's values of those."""
        params = [param for group in self._agent.param_groups for param in group["params"]]
        if self._admitted.keys() >= set(map(id, params)):
            return

        def taking_in_parameters() -> None:
            self._compare(what)
            new = [param for param in params if id(param) not in self._admitted]
            if self._broadcast and self._team.size > 1:
                self._team.broadcast(new, 0, what)
            early.disown(new)

        self._team.together(taking_in_parameters)
        self._admitted |= {id(param): param for param in params}

    def note(self, idle: bool) -> list[float]:
        """What goes to the neighbors with each message: this rank's rates, and `_apart`."""
        rates = (group.get("lr") for group in self._agent.param_groups)
        # A rate on a GPU would cost a wait to read.
        total = sum(float(r) for r in rates if r is not None and getattr(r, "is_cpu", True))
        return [math.nan if idle else total, *self._apart]

    def hear(self, own: Sequence[float], notes: dict[int, Sequence[float]]) -> None:
        """Word that rates differ spreads from neighbor to neighbor, until rank 0 can log it."""
        for rank, (rate, *apart) in notes.items():
            if abs(rate - own[0]) > 1e-6 * max(rate, own[0]):
                self._apart = sorted([rank, self._agent.rank])
            elif apart[0] >= 0:
                self._apart = apart
        if self._apart[0] >= 0 and not self._warned:
            self._warned = True
            self._agent.warn(
                "the learning rates of ranks {:.0f} and {:.0f} have drifted apart. Unless you mean "
                "that, step the scheduler alike on all ranks; give ReduceLROnPlateau the loss "
                "gm.allreduce(loss, op='mean').".format(*self._apart)
            )

    def _compare(self, what: str) -> None:
        agent, groups = self._agent, self._agent.param_groups
        names = names_of(agent)
        problems = [f"{names[p]} {problem}" for p in names if (problem := _problem(p))]
        mine: dict[str, Any] = {
            "problem": problems[:1],
            "names": [name for group in groups for name in group.get("param_names", ())],
            "labels": [names[param] for group in groups for param in group["params"]],
            "kinds": [[not problems and describe(p) for p in group["params"]] for group in groups],
            "settings": {
                f"{key} of group {number}": _plain(value)
                for number, group in enumerate(groups)
                for key, value in group.items()
                if _plain(value) is not None and key != "peak_lr"
            },
        }
        digest = hashlib.sha256(repr(mine).encode()).hexdigest()[:16]
        alike = len(set(self._team.gather(digest, what))) == 1
        first, *others = everyones = [mine] if alike else self._team.gather(mine, what)
        for rank, theirs in enumerate(everyones):
            for problem in theirs["problem"]:
                raise TypeError(f"in {what}{f' on rank {rank}' * (not alike)}, {problem}")
        for rank, theirs in enumerate(others, start=1):
            if difference := _difference(first, theirs):
                raise GossipError(
                    f"in {what}, {difference} on rank {rank}. Make it the same on all."
                )
        differing = {
            name: f"{name} is {value} on rank 0 but {theirs['settings'][name]} on rank {rank}"
            for name, value in first["settings"].items()
            for rank, theirs in reversed(list(enumerate(everyones)))
            if theirs["settings"].get(name, value) != value
        }.values()
        if differing and not self._warned:
            self._warned = True
            agent.warn(f"{'; '.join(differing)}. Unless you mean that, make it the same on all.")


def _problem(param: Tensor) -> str | None:
    if torch.nn.parameter.is_lazy(param):
        return "is lazy and has no shape yet; run the model once before you build the optimizer"
    if param.device.type not in _DEVICES or param.layout != torch.strided:
        cure = "; load the model, or call to_empty(), first" if param.is_meta else ""
        return f"is {param.layout} on {param.device}, and must be dense on the CPU or CUDA{cure}"
    return None


def _plain(value: Any) -> Any:
    """A hyperparameter as JSON holds it, or None for anything else."""
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bool):
        return value
    scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
    return float(value) if scalar and not isinstance(value, torch.nn.Parameter) else None


def _difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    # Other names altogether may be meant, as under torch.compile on one rank.
    if sorted(ours["names"]) == sorted(theirs["names"]):
        for place, pair in enumerate(zip(ours["names"], theirs["names"], strict=True)):
            if pair[0] != pair[1]:
                return f"parameter {place} is {pair[0]!r} on rank 0 but {pair[1]!r}"
    labels: dict[tuple[int, int], str] = {}
    kinds = []
    for side in (ours, theirs):
        kinds.append({(g, i): k for g, row in enumerate(side["kinds"]) for i, k in enumerate(row)})
        labels = dict(zip(kinds[-1], side["labels"], strict=True)) | labels
    for key, label in sorted(labels.items()):
        first, second = (side.get(key, "missing") for side in kinds)
        if first != second:
            return f"{label} is {first} on rank 0 but {second}"
    return None

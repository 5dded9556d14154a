"""All that lasts from step to step, beyond torch's own. docs/checkpoints.md has its format."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gossip_mpi._engine.low_rank import Directions
from gossip_mpi._engine.owners import Errors
from gossip_mpi._step.method import Method, Order
from gossip_mpi._step.snapshots import Snapshot
from gossip_mpi.rule import Agent

# A saved snapshot that lists no fragments holds fragment 0 of 1.
_WHOLE_MODEL = [[0, 1]]
# Older files have these measurements in the rule's memory.
_MOVED = {"share of the mean gradient": "share", "share that is not in use yet": "next share"}
# These parts of a saved state belong to the ranks of that job, and have no mean.
OF_ONE_JOB = "snapshot", "rounding errors", "directions", "pooled", "measured", "tables"

_OF_ONE_WIRE = "reference", "snapshot", "rounding errors", "directions"


class Pooled(NamedTuple):
    """A mean over all ranks that is taken in the background, and used at a fixed later step."""

    kind: str
    due: int
    mean: Callable[[], Tensor]
    # What its user has to remember of it: plain values and tensors.
    details: Any = None


@dataclass(eq=False)
class State:
    # The step, the rule's memory and the rule's tensors, in the form that hooks see.
    agent: Agent
    # The memory before the first step. It fills in what a checkpoint lacks.
    first_memory: dict[str, Any] = field(default_factory=dict)
    # What a narrow wire subtracts from each parameter. It is None after loading a checkpoint of a
    # run that rounded the weights themselves, which then resumes to the same values.
    references: dict[Tensor, Tensor] | None = field(default_factory=dict)
    # Delayed messages that wait for a connection.
    held: Snapshot | None = None
    # `after_send` has run for the rounds that end up to this step. A message may be sent again.
    sent_through: int = -1
    rounding_errors: Errors = field(default_factory=dict)
    directions: dict[int, Directions] = field(default_factory=dict)
    pooled: list[Pooled] = field(default_factory=list)
    # What the ranks have measured of each other, as plain values.
    measured: dict[str, Any] = field(default_factory=dict)
    # By name, a tensor or a number for some of the parameters.
    tables: dict[str, dict[Tensor, Any]] = field(default_factory=lambda: defaultdict(dict))

    def take_due(self, kind: str) -> list[Pooled]:
        """Removes and returns those of this kind that are to be used before the next step."""
        if not self.pooled:
            return []
        due = [each for each in self.pooled if each.kind == kind and each.due <= self.agent.step]
        self.pooled = [each for each in self.pooled if not any(each is other for other in due)]
        return due

    def save(self, method: Method, in_flight: Snapshot | None) -> dict[str, Any]:
        agent, snapshot, params = self.agent, in_flight or self.held, self.agent.parameters()
        errors = self.rounding_errors
        saved = {
            "algorithm": agent.name,
            "topology": agent.topology._fingerprint,
            "size": agent.size,
            "step": agent.step,
            "rule": copy.deepcopy(agent.memory),
            "sent through": self.sent_through,
            "rounding errors": [[*key, errors[key]] for key in sorted(errors)],
            "directions": [[key, *self.directions[key]] for key in sorted(self.directions)],
            "pooled": [[each.kind, each.due, each.mean(), each.details] for each in self.pooled],
            "measured": copy.deepcopy(self.measured),
            "tables": {name: [*map(t.get, params)] for name, t in self.tables.items() if t},
        }
        if self.references is not None:
            saved["wire"] = method.wire.name
        if turns := self._turns(method):
            saved["in flight"] = turns
        tables: dict[str, Mapping[Tensor, Any] | None] = {
            "reference": self.references or None,
            "tensors": agent._state if method.rule.state else None,
            "snapshot": snapshot.copies if snapshot else None,
        }
        return saved | {key: list(map(t.get, params)) for key, t in tables.items() if t is not None}

    def load(self, method: Method, saved: Mapping[str, Any]) -> None:
        agent, turns = self.agent, self._turns(method, saved.get("step", 0))
        agent.step, self.sent_through = saved.get("step", 0), saved.get("sent through", -1)
        if saved.get("wire", method.wire.name) != method.wire.name:
            saved = {key: value for key, value in saved.items() if key not in _OF_ONE_WIRE}
        # This belongs to one rank of the job that saved it. The rest serves a job of any size.
        own = saved if saved.get("size") == agent.size else {}

        def table(values: Any) -> dict[Tensor, Any]:
            pairs = zip(agent.parameters(), values or (), strict=False)
            return {p: _copy(value, p.device) for p, value in pairs if value is not None}

        agent.memory = copy.deepcopy(self.first_memory | own.get("rule", {}))
        agent._state = None if method.order is Order.NO_INNER else table(saved.get("tensors"))
        self.measured = copy.deepcopy(own.get("measured", {}))
        self.measured |= {
            _MOVED[key]: agent.memory.pop(key) for key in agent.memory.keys() & _MOVED
        }
        self.tables = defaultdict(dict, {k: table(v) for k, v in own.get("tables", {}).items()})
        self.rounding_errors = {(f, b): error for f, b, error in own.get("rounding errors", ())}
        self.pooled = [
            Pooled(k, due, mean.cpu, more) for k, due, mean, more in own.get("pooled", ())
        ]
        self.held = None
        if own.get("snapshot") is not None and own.get("in flight", _WHOLE_MODEL) == turns:
            self.held = Snapshot(table(own["snapshot"]), [fragment for fragment, _ in turns])
        self.directions = {
            fragment: Directions(bases, sent if self.held else [])
            for fragment, bases, sent in own.get("directions", ())
        }
        without_reference = method.shared_options["wire_dtype"] and own and "wire" not in own
        self.references = None if without_reference else table(saved.get("reference"))

    def carry_over(self, method: Method) -> None:
        """Keeps what the next method can use, since making it anew would send the whole model."""
        for tensors in (self.agent._state or {}).values():
            for name in tensors.keys() - set(method.rule.state):
                del tensors[name]
        wire, kept = method.wire, self.references or {}
        self.references = {
            param: reference.to(wire.dtype(param.dtype))
            for param, reference in kept.items()
            if "model" in method.rule.message_parts and wire.rounds(param.dtype)
        }
        self.sent_through = -1

    def _turns(self, method: Method, step: int | None = None) -> list[list[int]]:
        """[fragment, number of fragments] for each fragment that is in flight."""
        turns = method.schedule.in_flight(self.agent.step if step is None else step)
        return [[turn.fragment, method.schedule.fragments] for turn in turns]


def check_fit(saved: Mapping[str, Any], name: str, topology: str, size: int) -> None:
    ours = {"algorithm": name, "topology": topology} if saved else {}
    if saved.get("size") != size:
        ours.pop("topology", None)
    for key, value in ours.items():
        if saved[key] != value:
            raise ValueError(
                f"the state was saved with {key} {saved[key]}, but this optimizer has {value}; "
                "build it as it was built then"
            )


def _copy(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item, device) for key, item in value.items()}
    return value.to(device, copy=True) if torch.is_tensor(value) else value

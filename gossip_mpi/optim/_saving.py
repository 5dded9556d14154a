"""What an optimizer's `state_dict` holds beyond torch's. docs/checkpoints.md has the format."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gossip_mpi.errors import GossipError
from gossip_mpi.optim._snapshots import Snapshot
from gossip_mpi.optim._stepper import Stepper

# A saved snapshot that lists no fragments holds fragment 0 of 1.
_WHOLE_MODEL = [[0, 1]]


def save(stepper: Stepper) -> dict[str, Any]:
    agent, connection = stepper.agent, stepper.planner.connection
    # Save the pending measurement of `match_rate`, unless a failure or shutdown has lost it.
    with contextlib.suppress(GossipError):
        if stepper.rate and not stepper.broken:
            stepper.rate.settle()
    saved = {
        "algorithm": agent.name,
        "topology": agent.topology._fingerprint,
        "size": agent.size,
        "step": agent.step,
        "rule": copy.deepcopy(agent.memory),
    }
    references, snapshot = stepper.origins.references, stepper.held
    if references is not None:
        saved["wire"] = _wire(stepper)
    if turns := _turns(stepper):
        saved["in flight"] = turns
        if connection and not stepper.broken:
            snapshot = Snapshot.in_flight(connection, stepper.wire)
    tables: dict[str, Mapping[Tensor, Any] | None] = {
        "reference": references or None,
        "tensors": agent.state if stepper.inner and stepper.rule.state else None,
        "snapshot": snapshot.copies if snapshot else None,
    }
    params = _params(stepper)
    return saved | {key: list(map(t.get, params)) for key, t in tables.items() if t is not None}


def check(stepper: Stepper, saved: Mapping[str, Any]) -> None:
    agent = stepper.agent
    ours = {"algorithm": agent.name, "topology": agent.topology._fingerprint}
    for key in ours if saved.get("size") == agent.size else ["algorithm"] if saved else []:
        if saved[key] != ours[key]:
            raise ValueError(
                f"the state was saved with {key} {saved[key]}, but this optimizer has "
                f"{ours[key]}; build it as it was built then"
            )


def load(stepper: Stepper, saved: Mapping[str, Any]) -> None:
    agent, wire = stepper.agent, _wire(stepper)
    agent.step = saved.get("step", 0)
    # All but the step belongs to one rank, so on another number of ranks it is dropped.
    own = dict(saved) if saved.get("size") == agent.size else {}
    if own.get("wire", wire) != wire:
        own |= {"reference": (), "snapshot": None}
    turns = _turns(stepper)
    if own.get("in flight", _WHOLE_MODEL) != turns:
        own.pop("snapshot", None)

    def table(key: str) -> dict[Tensor, Any]:
        pairs = zip(_params(stepper), own.get(key, ()), strict=False)
        return {param: _copy(value, param.device) for param, value in pairs if value is not None}

    agent.memory = copy.deepcopy(stepper.first_memory | own.get("rule", {}))
    agent._state = table("tensors") if stepper.inner else None
    stepper.held = None
    if own.get("snapshot") is not None:
        stepper.held = Snapshot(table("snapshot"), [fragment for fragment, _ in turns])
    # A checkpoint without "wire" is of a run that rounded the weights, not their distance from a
    # reference (`_origins.py`). Keep to that, so that it resumes to the same values.
    rounded = stepper.options.wire_dtype and own and "wire" not in own
    stepper.origins.references = None if rounded else table("reference")
    stepper.broken = None
    if stepper.rate:
        stepper.rate.forget()
    stepper.disconnect()


def _wire(stepper: Stepper) -> str:
    return stepper.options.compression or str(stepper.options.wire_dtype)


def _turns(stepper: Stepper) -> list[list[int]]:
    """[fragment, number of fragments] for each fragment that is in flight."""
    schedule = stepper.schedule
    return [[t.fragment, schedule.fragments] for t in schedule.in_flight(stepper.agent.step)]


def _params(stepper: Stepper) -> list[Tensor]:
    return [param for group in stepper.agent.param_groups for param in group["params"]]


def _copy(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item, device) for key, item in value.items()}
    return value.to(device, copy=True)

"""What an optimizer's `state_dict` holds beyond torch's. docs/checkpoints.md has the format."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gossip_mpi.optim import _snapshots
from gossip_mpi.optim._stepper import Stepper


def save(stepper: Stepper) -> dict[str, Any]:
    agent, connection = stepper.agent, stepper.planner.connection
    saved = {
        "algorithm": agent.name,
        "topology": agent.topology._fingerprint,
        "size": agent.size,
        "step": agent.step,
        "rule": copy.deepcopy(agent.memory),
    }
    if stepper.references is not None:
        saved["wire"] = str(stepper.options.wire_dtype)
    sending = stepper.schedule.delayed and connection and not stepper.broken
    tables = {
        "reference": stepper.references or None,
        "tensors": agent.state if stepper.inner and stepper.rule.state else None,
        "snapshot": _snapshots.in_flight(connection.exchange)
        if connection and sending
        else stepper.held,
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
    agent, wire = stepper.agent, stepper.options.wire_dtype
    agent.step = saved.get("step", 0)
    # The rest belongs to single ranks, so on another number of them it starts anew.
    own = dict(saved) if saved.get("size") == agent.size else {}
    if own.get("wire", str(wire)) != str(wire):
        own |= {"reference": (), "snapshot": None}

    def table(key: str) -> dict[Tensor, Any]:
        pairs = zip(_params(stepper), own.get(key, ()), strict=False)
        return {param: _copy(value, param.device) for param, value in pairs if value is not None}

    agent.memory = copy.deepcopy(stepper.first_memory | own.get("rule", {}))
    agent._state = table("tensors") if stepper.inner else None
    stepper.held = None if own.get("snapshot") is None else table("snapshot")
    # A run that rounded the weights themselves goes on doing so, and resumes to the same values.
    stepper.references = None if wire and own and "wire" not in own else table("reference")
    stepper.broken = None
    stepper.disconnect()


def _params(stepper: Stepper) -> list[Tensor]:
    return [param for group in stepper.agent.param_groups for param in group["params"]]


def _copy(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item, device) for key, item in value.items()}
    return value.to(device, copy=True)

"""What one pass computes: a rule's `message` or `finish`, with its `v` and its pull."""

from __future__ import annotations

import enum
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from gossip_mpi._engine.kernels import Frame
from gossip_mpi._engine.packing import Bits, Kind
from gossip_mpi._step.gradients import unscaled
from gossip_mpi.rule import Rule, overrides

# To "relay" is to finish and then write the next message. To "mix" is only to write out Wz.
Job = Literal["write", "compare", "after_send", "finish", "relay", "mix"]
STORING = "after_send", "finish", "relay"
# The engine's own operands. They are no strings, so that a rule's state may have any name.
Operand = enum.Enum("Operand", "X G WHOLE_G NEW_G REFERENCE OWN NEXT MIXED")


class Case(NamedTuple):
    """All that tells one pass from another in a step."""

    job: Job
    group: int
    # Whether the rule may leave these pieces out, and whether this rank lacks their gradient.
    idle: bool
    unused: bool
    # Whether the message's "model" parts are sent less a reference.
    relative: bool
    dtype: torch.dtype
    device: torch.device
    # The dtype of this rank's message.
    wire: Kind
    # The sources' weights and the dtype of their messages, or None if nothing has come.
    weights: tuple[float, ...] | None
    theirs: Kind | None
    # In an exact mean, the place of this rank's own message among the sources.
    own_place: int | None


class Setting(NamedTuple):
    """What all passes of a group share in a step. A pass may outlive it, so it has no gradients."""

    rule: Rule
    numbers: dict[str, Any]
    # What scales this rank's message, and what undoes a GradScaler's scale.
    weight: float
    factor: Tensor | None
    has_whole_gradients: bool
    # Whether `after_send` has run in an earlier step.
    delayed: bool
    # Whether the wire carries each number by itself, at most rounded.
    plain_wire: bool


def compute(setting: Setting, case: Case, frame: Frame) -> None:
    rule, v = setting.rule, _Values(frame, setting, case)
    parts, follows = range(len(rule.message_parts)), rule.runs_when_idle or not case.idle
    if case.job == "mix":
        for part in parts:
            frame.emit((Operand.MIXED, part), v._mixed(part), compare=False, final=True)
    if case.job == "after_send" and follows:
        rule.after_send(v)
    if case.job in ("finish", "relay"):
        if follows:
            if setting.numbers["weight_decay"] or setting.has_whole_gradients:
                v.g  # noqa: B018  # It depends on x, which the rule is about to change.
            if case.weights is not None and not setting.delayed:
                rule.after_send(v)
            rule.finish(v, bundle([*map(v._pull, parts)]) if rule.reads_pull else None)
        elif (model := _model_part(rule)) is not None and case.weights:
            v.x.add_(v._pull(model))
    if case.job in STORING:
        for name, operand in v._stored.items():
            if name in vars(v):
                frame.store(operand, vars(v)[name])
        if rule.mixes_in_backward and "new_g" in vars(v):
            frame.measure(Operand.NEW_G, v.new_g)
    if case.job in ("write", "compare", "relay"):
        compare, final = case.job == "compare", case.job == "relay"
        for part, value in enumerate(v._message(idle=case.idle)):
            reference = v._reference(part)
            relative = value if reference is None else value - reference
            relative = relative if setting.weight == 1 else relative * setting.weight
            frame.emit((Operand.NEXT, part), relative, compare=compare, final=final)


def bundle(parts: list[Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _model_part(rule: Rule) -> int | None:
    return rule.message_parts.index("model") if "model" in rule.message_parts else None


class _Values:
    """A rule's `v`. A tensor is read from memory only if the rule asks for it."""

    def __init__(self, frame: Frame, setting: Setting, case: Case) -> None:
        rule = self._rule = setting.rule
        vars(self).update(
            {name: n for name, n in setting.numbers.items() if name not in rule.state}
        )
        self._frame, self._setting, self._case = frame, setting, case
        self._stored: dict[str, Any] = {"x": Operand.X}
        self._stored |= {"new_g": Operand.NEW_G} if rule.inner_steps_last else {}
        self._stored |= {name: name for name in rule.state}
        self._decoded: dict[int, Tensor] = {}
        self._repeated: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        frame, setting, case = self._frame, self._setting, self._case
        parts = range(len(self._rule.message_parts))
        value: Any
        if name in self._stored:
            value = frame.read(self._stored[name])
        elif name in ("g", "raw_g") and case.unused:
            value = frame.zeros()
        elif name == "g" and setting.has_whole_gradients:
            value = frame.read(Operand.WHOLE_G)
        elif name in ("g", "raw_g"):
            value = unscaled(frame.read(Operand.G), setting.factor)
            if name == "g" and (decay := setting.numbers["weight_decay"]):
                value = value.add(self.x, alpha=decay)
        elif name == "mixes":
            value = case.weights is not None or case.job != "finish"
        elif name == "eps":
            wire = case.wire
            rounding = 1 / wire.largest if isinstance(wire, Bits) else torch.finfo(wire).eps
            value = max(torch.finfo(case.dtype).eps, rounding)
        elif name == "sent" and case.weights is not None:
            value = bundle([self._absolute(self._own(part), part) for part in parts])
        elif (
            name in ("mixed", "raw_mixed") and case.weights is not None and case.job != "after_send"
        ):
            hooked = name == "mixed" and overrides(self._rule, "whole_mixed")
            value = bundle(
                [self._part(Operand.MIXED, p) if hooked else self._mixed(p) for p in parts]
            )
        else:
            raise AttributeError(f"v has no {name!r} here; see docs/new-algorithms.md")
        setattr(self, name, value)
        return value

    def _message(self, *, idle: bool) -> list[Tensor]:
        rule = self._rule
        z = [self._frame.zeros() for _ in rule.message_parts]
        if rule.runs_when_idle or not idle:
            rule.message(self, bundle(z))
        elif (model := _model_part(rule)) is not None:
            z[model].copy_(self.x)
        return z

    def _part(self, message: Operand | int, part: int) -> Tensor:
        frame, setting, case = self._frame, self._setting, self._case
        as_computed = setting.plain_wire and case.wire == case.dtype and not case.relative
        is_current = case.job == "finish" and not setting.delayed and setting.weight == 1
        if message in (Operand.OWN, case.own_place) and as_computed and is_current and frame.fused:
            # The loop reads the message's operands anyway, and arithmetic is cheaper than memory.
            if not self._repeated:
                self._repeated = _Values(frame, setting, case)._message(idle=case.unused)
            return self._repeated[part]
        return frame.read((message, part), widened=True)

    def _own(self, part: int) -> Tensor:
        if part not in self._decoded:
            own, weight = self._part(Operand.OWN, part), self._setting.weight
            self._decoded[part] = own if weight == 1 else own / weight
        return self._decoded[part]

    def _reference(self, part: int) -> Tensor | None:
        relative = self._case.relative and self._rule.message_parts[part] == "model"
        return self._frame.read(Operand.REFERENCE, widened=True) if relative else None

    def _absolute(self, value: Tensor, part: int) -> Tensor:
        return value if (reference := self._reference(part)) is None else value + reference

    def _mixed(self, part: int) -> Tensor:
        weights = self._case.weights or ()
        if len(set(weights)) == 1 and abs(sum(weights) - 1) < 1e-12:
            # Without this rank's own message as a base, all ranks get the bits of an all-reduce.
            first, *others = (self._part(source, part) for source in range(len(weights)))
            return self._absolute(sum(others, first) / len(weights) if others else first, part)
        return self._absolute(self._own(part) + self._pull(part), part)

    def _pull(self, part: int) -> Tensor:
        """Σ w(zⱼ − z) in rank order, which is exactly zero where agents agree."""
        if not self._case.weights:
            return self._frame.zeros()
        own, (first, *others) = self._own(part), self._case.weights
        total = (self._part(0, part) - own).mul_(first)
        for source, weight in enumerate(others, start=1):
            total.add_(self._part(source, part) - own, alpha=weight)
        return total

"""Binds a rule to a model's tensors, for the passes of one step."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.kernels import Flags, Frame, Pass, Shaped
from gossip_mpi._engine.layout import Bucket, Layout, Piece
from gossip_mpi._engine.mixer import Inputs
from gossip_mpi._engine.packing import Bits, Flat, Kind
from gossip_mpi.optim._gradients import Gradients, unscaled
from gossip_mpi.optim._rule import Agent, Rule

_States = dict[Tensor, dict[str, Tensor]]
_OWN, _NEXT, _REFERENCE = "own message", "next message", "shared reference"
# A random graph can have new weights at every step.
_MOST_PASSES = 256


class _Case(NamedTuple):
    """All that tells one pass from another in a step."""

    group: int
    # Whether the rule may leave these pieces out, and whether this rank lacks their gradient.
    idle: bool
    unused: bool
    dtype: torch.dtype
    device: torch.device
    # That of the message, and whether its "model" parts are sent less a reference.
    wire: Kind
    relative: bool
    # The sources' weights and the dtype of their messages, or None if nothing has come.
    weights: tuple[float, ...] | None
    theirs: Kind | None
    finishes: bool
    writes: bool
    compares: bool


Passes = dict[_Case, Pass]


class _GradientForm(NamedTuple):
    """What a pass needs to know of `Gradients`, whose tensors it must not keep alive."""

    factor: Tensor | None
    are_whole: bool


class Arithmetic:
    def __init__(
        self,
        rule: Rule,
        agent: Agent,
        layout: Layout,
        wire: Wire,
        gradients: Gradients,
        numbers: list[dict[str, Any]],
        references: Mapping[Tensor, Tensor],
        lasting: Passes,
    ) -> None:
        """`numbers` are the plain values of `v`, for each group.

        `lasting` keeps, from step to step, the passes in which no number can change.
        """
        self._rule, self._agent, self._layout, self._numbers = rule, agent, layout, numbers
        self._gradients, self._references, self._wire = gradients, references, wire
        # Where ranks are kept equal, the parameters that no rank has used.
        self._idle: set[Tensor] | None = None
        # State that is made for a message stays here, since only `finish` may change any.
        self._made: _States = {}
        if len(lasting) > _MOST_PASSES:
            lasting.clear()
        self._passes = {} if rule._reads_numbers or gradients.factor is not None else lasting

    def used(self) -> list[bool]:
        params = self._layout.params if self._rule.keeps_ranks_equal else ()
        return [not self._gradients.is_idle(param) for param in params]

    def restrict(self, used: Sequence[bool]) -> None:
        if self._rule.keeps_ranks_equal:
            unused = itertools.compress(self._layout.params, (not flag for flag in used))
            self._idle = set(unused)

    def message(self, bucket: Bucket, z: Flat, *, compare: bool = False) -> Flags:
        return self._run(bucket, None, z, finishes=False, compare=compare)

    def finish(self, bucket: Bucket, inputs: Inputs | None, z: Flat | None = None) -> Flags:
        # A loop that writes through pointers would hide the change from autograd's checks.
        torch.autograd.graph.increment_version([piece.param for piece in bucket.pieces])
        return self._run(bucket, inputs, z, finishes=True, compare=False)

    def _run(
        self, bucket: Bucket, inputs: Inputs | None, z: Any, *, finishes: bool, compare: bool
    ) -> Flags:
        messages: dict[Hashable, Flat] = {} if z is None else {_NEXT: z}
        weights, theirs = None, None
        if inputs:
            weights = tuple(weight for weight, _ in inputs.sources)
            messages.update([(_OWN, inputs.own), *enumerate(flat for _, flat in inputs.sources)])
            theirs = messages[0].dtype if weights else None
        wire = next((flat.dtype for flat in messages.values()), bucket.dtype)
        columns = partial(self._column, bucket, messages, finishes)

        runs: dict[tuple[int, bool, bool, bool], list[Piece]] = {}
        is_idle, references = self._gradients.is_idle, self._references
        for piece in bucket.pieces:
            unused, relative = is_idle(piece.param), bool(references) and piece.param in references
            idle = unused if self._idle is None else piece.param in self._idle
            runs.setdefault((piece.group, idle, unused, relative), []).append(piece)
        flags = Flags()
        for (group, idle, unused, relative), pieces in runs.items():
            where = bucket.dtype, bucket.device, wire, relative
            case = _Case(
                group, idle, unused, *where, weights, theirs, finishes, z is not None, compare
            )
            if not (known := self._passes.get(case)):
                form = _GradientForm(self._gradients.factor, self._gradients.are_whole)
                function = partial(_compute, self._rule, form, self._numbers[group], case)
                known = self._passes[case] = Pass(function, bucket, columns)
            known.run(bucket, pieces, columns, flags)
        return flags

    def _column(
        self,
        bucket: Bucket,
        messages: dict[Hashable, Flat],
        keeps: bool,
        name: Any,
    ) -> Flat | Shaped:
        if isinstance(name, tuple):
            flat, start, length = messages[name[0]], name[1] * bucket.length, bucket.length
            return flat if len(self._rule.message_parts) == 1 else flat[start : start + length]
        if name == _REFERENCE:
            return Shaped(self._references.__getitem__, self._wire.dtype(bucket.dtype))
        if name == "x":
            return Shaped(_itself, bucket.dtype)
        if name in ("g", "whole g"):
            return Shaped(
                self._gradients.of if name == "g" else self._gradients.whole, bucket.dtype
            )
        states = self._agent.state
        return Shaped(partial(_state, states, states if keeps else self._made, name), bucket.dtype)


def _itself(param: Tensor) -> Tensor:
    return param


def _state(states: _States, new: _States, name: str, param: Tensor) -> Tensor:
    """A parameter's tensor of this name. One that has to be made or converted goes into `new`."""
    tensor = states.get(param, {}).get(name)
    if tensor is not None and tensor.dtype == param.dtype and tensor.layout == param.layout:
        return tensor
    if new is states or name not in new.get(param, ()):
        made = torch.zeros_like(param) if tensor is None else tensor.to_dense().to(param.dtype)
        new.setdefault(param, {})[name] = made
    return new[param][name]


class _Values:
    """A rule's `v`. A tensor is read from memory only if the rule asks for it."""

    def __init__(
        self,
        frame: Frame,
        rule: Rule,
        gradients: _GradientForm,
        numbers: dict[str, Any],
        case: _Case,
    ) -> None:
        vars(self).update({name: n for name, n in numbers.items() if name not in rule.state})
        self._frame, self._rule, self._gradients, self._case = frame, rule, gradients, case
        self._numbers = numbers
        self._decoded: dict[int, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        frame, case = self._frame, self._case
        value: Any
        if name == "x" or name in self._rule.state:
            value = frame.read(name)
        elif name in ("g", "raw_g") and case.unused:
            value = frame.zeros()
        elif name == "raw_g":
            value = unscaled(frame.read("g"), self._gradients.factor)
        elif name == "g" and self._gradients.are_whole:
            value = frame.read("whole g")
        elif name == "g":
            decay = self._numbers["weight_decay"]
            value = self.raw_g.add(self.x, alpha=decay) if decay else self.raw_g
        elif name == "mixes":
            value = case.weights is not None or not case.finishes
        elif name == "eps":
            wire = case.wire
            rounding = 1 / wire.largest if isinstance(wire, Bits) else torch.finfo(wire).eps
            value = max(torch.finfo(case.dtype).eps, rounding)
        elif name in ("sent", "mixed") and case.weights is not None:
            value = _bundle([self._message(name, part) for part in self._parts])
        else:
            raise AttributeError(f"v has no {name!r} here; see docs/new-algorithms.md")
        setattr(self, name, value)
        return value

    @property
    def _parts(self) -> range:
        return range(len(self._rule.message_parts))

    def _own(self, part: int) -> Tensor:
        if part not in self._decoded:
            own = self._frame.read((_OWN, part), widened=True)
            self._decoded[part] = own if self._weight == 1 else own / self._weight
        return self._decoded[part]

    def _reference(self, part: int) -> Tensor | None:
        relative = self._case.relative and self._rule.message_parts[part] == "model"
        return self._frame.read(_REFERENCE, widened=True) if relative else None

    def _message(self, name: str, part: int) -> Tensor:
        weights = self._case.weights or ()
        if name == "mixed" and len(set(weights)) == 1 and abs(sum(weights) - 1) < 1e-12:
            # Without this rank's own message as a base, all ranks get the bits of an all-reduce.
            terms = [self._frame.read((at, part), widened=True) for at in range(len(weights))]
            value = sum(terms[1:], terms[0]) / len(terms) if terms[1:] else terms[0]
        else:
            value = self._own(part)
            value = value + self._pull(part) if name == "mixed" else value
        return value if (reference := self._reference(part)) is None else value + reference

    def _pull(self, part: int) -> Tensor:
        """Σ w(zⱼ − z) in rank order, which is exactly zero where agents agree."""
        if not self._case.weights:
            return self._frame.zeros()
        own, (first, *others) = self._own(part), self._case.weights
        total = (self._frame.read((0, part), widened=True) - own).mul_(first)
        for source, weight in enumerate(others, start=1):
            total.add_(self._frame.read((source, part), widened=True) - own, alpha=weight)
        return total


def _bundle(parts: list[Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _compute(
    rule: Rule, gradients: _GradientForm, numbers: dict[str, Any], case: _Case, frame: Frame
) -> None:
    v = _Values(frame, rule, gradients, numbers, case)
    follows = rule.runs_when_idle or not case.idle
    model = rule.message_parts.index("model") if "model" in rule.message_parts else None
    if case.finishes:
        if follows:
            if numbers["weight_decay"] or gradients.are_whole:
                v.g  # noqa: B018  # It depends on x, which the rule is about to change.
            pull: Any = _bundle([v._pull(part) for part in v._parts]) if rule._reads_pull else None
            rule.finish(v, pull)
        elif model is not None and case.weights:
            v.x.add_(v._pull(model))
        for name in ("x", *rule.state):
            if name in vars(v):
                frame.store(name, vars(v)[name])
    if case.writes:
        z = [frame.zeros() for _ in v._parts]
        if follows:
            rule.message(v, _bundle(z))
        elif model is not None:
            z[model].copy_(v.x)
        for part, value in enumerate(z):
            reference = v._reference(part)
            relative = value if reference is None else value - reference
            relative = relative if v._weight == 1 else relative * v._weight
            frame.emit((_NEXT, part), relative, compare=case.compares)

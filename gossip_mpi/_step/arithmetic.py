"""Binds a rule to a model's tensors, for the passes of one step."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gossip_mpi._engine import aliases
from gossip_mpi._engine.flags import Flags, Sums
from gossip_mpi._engine.kernels import Pass, Shaped
from gossip_mpi._engine.layout import Bucket, Piece
from gossip_mpi._engine.mixer import Inputs
from gossip_mpi._engine.packing import Flat
from gossip_mpi._ops.collectives import wide
from gossip_mpi._step import rate, values
from gossip_mpi._step.gradients import Gradients
from gossip_mpi._step.method import Method
from gossip_mpi._step.plan import Plan
from gossip_mpi._step.state import State
from gossip_mpi._step.values import Case, Operand, Setting
from gossip_mpi.rule import overrides

_States = dict[Tensor, dict[str, Tensor]]
# The flags of a parameter in a closing: it has a gradient, and the user has written to it.
USED, WRITTEN = 1, 2
# A random graph can have new weights at every step.
_MOST_PASSES = 256


class Arithmetic:
    def __init__(
        self,
        method: Method,
        state: State,
        plan: Plan,
        *,
        weight: float,
        idle: bool,
        factor: Tensor | None,
    ) -> None:
        """`weight` scales this rank's message, and `factor` its gradients."""
        rule, agent = self._rule, self._agent = method.rule, state.agent
        self._layout, self._wire, self._references = (
            plan.layout,
            method.wire,
            state.references or {},
        )
        self._gradients = Gradients(rule, agent, plan.sharing, idle=idle, factor=factor)
        self.values = rule.step_values(agent)
        shared = {**agent.memory, "step": agent.step, **self.values}
        delayed = bool(method.schedule.delay)
        alike = weight, factor, self._gradients.are_whole, delayed, method.wire.plain
        self._settings = [
            Setting(rule, {"rate_factor": by} | method.read_group(group) | shared, *alike)
            for group, by in zip(agent.param_groups, rate.of_groups(state, method), strict=True)
        ]
        # Parameters that `finish` leaves out, and the flags that any rank has raised for each.
        self.left_out: Collection[Tensor] = ()
        self.flags = b""
        # What the rule has written to `v.new_g`, and what the loops have measured of it.
        self.new_gradients: dict[Tensor, Tensor] = {}
        self.measured = Sums()
        # Where ranks are kept equal, the parameters that no rank has used.
        self._idle: set[Tensor] | None = None
        # State that is made for a message stays here, since only `finish` may change any.
        self._made: _States = {}
        if len(plan.passes) > _MOST_PASSES:
            plan.passes.clear()
        self._passes = {} if rule.reads_numbers or factor is not None else plan.passes

    @property
    def numbers(self) -> Mapping[str, Any]:
        """What `v` holds besides tensors, for the first group."""
        return self._settings[0].numbers

    def all_new_gradients(self) -> dict[Tensor, Tensor]:
        """With those of empty shards, since a norm needs the same tensors on a replica's ranks."""
        empty = [param for param in self._layout.params if not param.numel()]
        if not (self.new_gradients and empty):
            return self.new_gradients
        idle = [*filter(self._gradients.is_idle, empty)] if self._idle is None else self._idle
        unused = set(() if self._rule.runs_when_idle else idle)
        return self.new_gradients | {p: torch.empty_like(p) for p in empty if p not in unused}

    def used(self) -> bytes:
        """For each parameter, `USED` if it has a gradient. Only an exact mean needs to know."""
        params = self._layout.params if self._rule.keeps_ranks_equal else ()
        return bytes(not self._gradients.is_idle(param) for param in params)

    def flagged(self, flag: int) -> list[Tensor]:
        return [
            p for p, raised in zip(self._layout.params, self.flags, strict=False) if raised & flag
        ]

    def restrict(self, used: bytes) -> None:
        if self._rule.keeps_ranks_equal:
            self.flags = used
            self._idle = set(itertools.compress(self._layout.params, (not f & USED for f in used)))

    def after_send(self, bucket: Bucket, sent: Flat) -> None:
        torch.autograd.graph.increment_version([piece.param for piece in bucket.pieces])
        self._run("after_send", bucket, Inputs(sent, []), {}, Flags())

    def message(self, bucket: Bucket, z: Flat, flags: Flags, *, compare: bool = False) -> None:
        self._run("compare" if compare else "write", bucket, None, {Operand.NEXT: z}, flags)

    def finish(self, bucket: Bucket, inputs: Inputs | None, z: Flat | None = None) -> Flags:
        # A loop that writes through pointers would hide the change from autograd's checks.
        torch.autograd.graph.increment_version([piece.param for piece in bucket.pieces])
        flats: dict[Hashable, Flat] = {} if z is None else {Operand.NEXT: z}
        if inputs and overrides(self._rule, "whole_mixed"):
            flats[Operand.MIXED] = self._whole_mixed(bucket, inputs)
        flags = Flags(measured=self.measured)
        self._run("finish" if z is None else "relay", bucket, inputs, flats, flags)
        return flags

    def finish_alone(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            self.finish(bucket, None)

    def _whole_mixed(self, bucket: Bucket, inputs: Inputs) -> Tensor:
        """Wz, after the rule's hook has seen each tensor of it."""
        parts = len(self._rule.message_parts)
        mixed = torch.zeros(parts, bucket.length, dtype=wide(bucket.dtype), device=bucket.device)
        self._run("mix", bucket, inputs, {Operand.MIXED: mixed.view(-1)}, Flags())
        for piece in bucket.pieces:
            shape = piece.of(piece.param).shape
            tensors = [part[piece.start :][: piece.length].view(shape) for part in mixed]
            group = self._agent.param_groups[piece.group]
            found = self._rule.whole_mixed(self._agent, values.bundle(tensors), group)
            for tensor, value in zip(tensors, found if parts > 1 else [found], strict=True):
                tensor.copy_(value)
        return mixed.view(-1)

    def _run(
        self,
        job: values.Job,
        bucket: Bucket,
        inputs: Inputs | None,
        flats: dict[Hashable, Flat],
        flags: Flags,
    ) -> None:
        """`flats` are the operands that are as long as the bucket's message."""
        weights = theirs = own_place = None
        if inputs:
            weights = tuple(weight for weight, _ in inputs.sources)
            flats[Operand.OWN] = inputs.own
            flats.update(enumerate(flat for _, flat in inputs.sources))
            theirs = flats[0].dtype if weights else None
            own_place = next((i for i in range(len(weights)) if flats[i] is inputs.own), None)
        own = flats.get(Operand.OWN, flats.get(Operand.NEXT))
        wire = bucket.dtype if own is None else own.dtype
        columns = partial(self._column, bucket, flats, job in values.STORING)

        runs: dict[tuple[int, bool, bool, bool], list[Piece]] = {}
        is_idle, references = self._gradients.is_idle, self._references
        for piece in bucket.pieces:
            if self.left_out and piece.param in self.left_out:
                continue
            unused, relative = is_idle(piece.param), bool(references) and piece.param in references
            idle = unused if self._idle is None else piece.param in self._idle
            runs.setdefault((piece.group, idle, unused, relative), []).append(piece)
        for run, pieces in runs.items():
            case = Case(job, *run, bucket.dtype, bucket.device, wire, weights, theirs, own_place)
            if not (known := self._passes.get(case)):
                function = partial(values.compute, self._settings[case.group], case)
                known = self._passes[case] = Pass(function, bucket, columns)
            known.run(bucket, pieces, columns, flags)

    def _column(
        self, bucket: Bucket, flats: dict[Hashable, Flat], keeps: bool, name: Any
    ) -> Flat | Shaped:
        """A name is that of a rule's state, an `Operand`, or a message and one of its parts."""
        if isinstance(name, tuple):
            flat, start, length = flats[name[0]], name[1] * bucket.length, bucket.length
            return flat if len(self._rule.message_parts) == 1 else flat[start : start + length]
        if name is Operand.REFERENCE:
            return Shaped(self._references.__getitem__, self._wire.dtype(bucket.dtype))
        if isinstance(name, str):
            states = self._agent.state
            return Shaped(
                partial(_state, states, states if keeps else self._made, name), bucket.dtype
            )
        if name is Operand.X:
            return Shaped(_itself, bucket.dtype)
        if name is Operand.NEW_G:
            return Shaped(self._new_gradient, bucket.dtype)
        if name is Operand.G:
            return Shaped(self._gradients.of, bucket.dtype)
        return Shaped(partial(self._gradients.whole, bucket), bucket.dtype)

    def _new_gradient(self, param: Tensor) -> Tensor:
        """It overwrites this rank's gradient where it can, and so needs no memory of its own."""
        if (new := self.new_gradients.get(param)) is None:
            new = None if self._gradients.is_idle(param) else param.grad
            if new is None or new.is_sparse or new.dtype != param.dtype or new in self._overlapping:
                new = torch.zeros_like(param)
            self.new_gradients[param] = new
        return new

    @cached_property
    def _overlapping(self) -> set[Tensor]:
        """Autograd may give several parameters views of one gradient, as after `torch.cat`."""
        grads = (param.grad for param in self._layout.params)
        return aliases.overlapping([g for g in grads if g is not None and not g.is_sparse])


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

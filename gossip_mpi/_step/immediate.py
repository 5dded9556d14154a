"""The way in which a step's message is mixed in by that step. It may leave during backward."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import torch

from gossip_mpi._engine.early import EarlySender
from gossip_mpi._engine.layout import Bucket
from gossip_mpi._step import gradients, writes
from gossip_mpi._step.arithmetic import Arithmetic
from gossip_mpi._step.method import Change
from gossip_mpi._step.way import Outcome, Way
from gossip_mpi._step.wiring import Connection
from gossip_mpi.errors import Interrupted


class Immediate(Way):
    early: EarlySender | None = None
    # The passes with which gradient hooks write this step's buckets.
    _provisional: Arithmetic | None = None

    def start(self) -> None:
        method = self._wiring.method
        if method.overlap == "force" and method.reads_gradients and method.members[1] > 1:
            self._connect()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if early := self.early:
                stack.callback(setattr, early, "paused", early.paused)
                early.paused = True
            yield

    def mix(self, *, idle: bool) -> Callable[[], Outcome]:
        # It may hold whole gradients, which this step computes again.
        self._provisional = None
        self._follow_parameters()
        wiring, method = self._wiring, self._wiring.method
        plan, (exchange,) = connection = self._connect()
        skips = method.skips_nonfinite and method.reads_gradients
        if skips and method.schedule.fragments > 1:
            # The message would show only a part of the gradient.
            idle = idle or not gradients.are_finite(plan.trained)

        turn, state = method.schedule.turn(wiring.state.agent.step), wiring.state
        checksum = wiring.checksum(plan, turn.step)

        def publish(idle: bool) -> tuple[Arithmetic, list[Bucket]]:
            arithmetic = wiring.bind(plan, idle=idle)
            if used := arithmetic.used():
                used = writes.flags(state, plan, method.schedule, turn, used)
            closing = wiring.closing(idle=idle, used=used, checksum=checksum)
            return arithmetic, exchange.publish(arithmetic, closing)

        exchange.open(turn)
        left_early = bool(exchange.sent)
        arithmetic, not_finite = publish(idle)
        if self.early and left_early:
            self.early.learn(resent=exchange.resent and not (not_finite or idle))
        if not_finite and skips:
            arithmetic, not_finite = publish(idle := True)
        wiring.refuse(exchange, not_finite)
        return partial(self._finish, connection, arithmetic, idle)

    def end(self, outcome: Outcome) -> None:
        self._provisional = None
        if self.early:
            self.early.end_step()

    def drain(self, change: Change) -> None:
        """Between two steps only provisional buckets are in flight, which no rank uses."""
        self.early = self._provisional = None

    def _finish(self, connection: Connection, arithmetic: Arithmetic, idle: bool) -> Outcome:
        wiring, (exchange,) = self._wiring, connection.exchanges
        if wiring.connection is not connection:
            raise Interrupted
        exchange.collect(arithmetic, sends_soon=False)
        self._finish_the_rest(connection.plan, exchange, arithmetic)
        return Outcome(idle, arithmetic, unequal=wiring.agreement.hear(*exchange.notes))

    def _connect(self) -> Connection:
        wiring, method = self._wiring, self._wiring.method
        if wiring.connection:
            return wiring.connection
        plan, (exchange,) = connection = wiring.connect(wiring.plan())
        force = method.overlap == "force"
        gains = method.overlap and exchange.mixer.gains_from_early
        if (force or gains) and method.wire.in_place and method.reads_gradients:
            self.early = EarlySender(plan.layout, self._send_early, wiring.team.rank, force=force)
        return connection

    def _send_early(self, ready: deque[Bucket]) -> None:
        wiring, method, step = self._wiring, self._wiring.method, self._wiring.state.agent.step
        if not (wiring.connection and method.schedule.mixes(step)) or wiring.broken:
            return ready.clear()
        plan, (exchange,) = wiring.connection
        if not self._provisional:
            factor = None
            # A mean that backward leaves in `.grad` keeps its scale.
            scaler = None if method.mixes_in_backward else method.grad_scaler
            if scaler and scaler.is_enabled():
                one = torch.ones((), device=ready[0].device)
                factor = gradients.unscaling_factor(scaler.scale(one))
            self._provisional = wiring.bind(plan, factor=factor)
        with wiring.guarded():
            opened = exchange.open(method.schedule.turn(step))
            if not (opened.gains_from_early or method.overlap == "force"):
                ready.clear()
            while ready and exchange.send_early(ready[0], self._provisional):
                ready.popleft()

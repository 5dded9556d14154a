"""One agent's step, and the one way to change how it steps.

Real ranks call `step`. The simulator runs each of its phases for all agents before the next.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gossip_mpi._step import drift, gradients, lookahead, rate, references, survey, writes
from gossip_mpi._step.agreement import Agreement
from gossip_mpi._step.arithmetic import WRITTEN
from gossip_mpi._step.asynchronous import Asynchronous
from gossip_mpi._step.delayed import Delayed
from gossip_mpi._step.immediate import Immediate
from gossip_mpi._step.in_backward import InBackward
from gossip_mpi._step.local import Closure, Local
from gossip_mpi._step.method import Change, Method, Order
from gossip_mpi._step.snapshots import Snapshot
from gossip_mpi._step.state import State, check_fit
from gossip_mpi._step.team import Ranks, Team
from gossip_mpi._step.way import Outcome, Way
from gossip_mpi._step.wiring import Wiring
from gossip_mpi.errors import GossipError
from gossip_mpi.rule import Agent


class Stepper:
    def __init__(
        self, method: Method, team: Team, optimizer: Any, local: Local, *, broadcast: bool
    ) -> None:
        """`optimizer` has the groups and the state. With `broadcast`, ranks start from rank 0's."""
        self.team, self.local = team, local
        self.agent = Agent(
            method.name,
            *method.members,
            topology=team.topology(method.topology),
            mix_every=method.schedule.period,
            _optimizer=optimizer,
            _state=None if method.order is Order.NO_INNER else {},
        )
        self.state = State(self.agent)
        self.agreement = Agreement(self.agent, team, broadcast=broadcast)
        self.wiring = Wiring(method, self.state, team, local, self.agreement)
        self.way = self._new_way()
        self._writes = writes.WriteWatch(self.state)
        method.rule.on_graph(self.agent)
        team.watch(self._after_failure)

    @property
    def method(self) -> Method:
        return self.wiring.method

    def start(self) -> None:
        """Compares the settings between ranks, and gives all of them the same parameters."""
        inner = self.local.inner
        wrapped = [("the wrapped optimizer", type(inner).__name__)] if inner else []
        self.agreement.start([*wrapped, *self.method.facts], self.read_settings)
        self.state.first_memory = copy.deepcopy(self.agent.memory)
        self.wiring.plan()
        self.way.start()

    def reconfigure(
        self, method: Method, change: Change, saved: Mapping[str, Any] | None = None
    ) -> None:
        """Drains what is in flight, carries the state over, and has the next message connect again.

        For a new method, every rank calls it between the same two steps. No other change
        communicates here. `saved` is a checkpoint's state, which replaces the present one.
        """
        self.way.drain(change)
        agent, before = self.agent, self.method
        method = dataclasses.replace(method, members=(self.team.rank, self.team.size))
        self.wiring.reset(method, after_failure=change is Change.MEMBERS)
        if change is Change.MEMBERS or method.rule is not before.rule:
            agent.rank, agent.size = method.members
            agent.topology = self.team.topology(method.topology)
            agent.mix_every = method.schedule.period
            method.rule.on_graph(agent)
        self._carry_over(before, change, saved or {})
        if type(self.way) is not _way_of(method):
            self.way = self._new_way()
            self.way.start()

    def step(self, ranks: Ranks, closure: Closure, *, idle: bool, grad_mode: bool) -> Any:
        """An idle agent ignores its gradients, and still mixes. Returns the closure's loss."""
        loss = self.begin(closure, idle=idle, grad_mode=grad_mode)
        schedule, step, free = self.method.schedule, self.agent.step, self.method.asynchronous
        with self.wiring.guarded():
            outcome = None
            if schedule.mixes(step):
                outcome = ranks.round(lambda: self.mix(idle=idle)(), free=free)
            outcome = outcome or self.alone(idle=idle)
            if self.averages:
                params = self.wiring.plan().layout.params
                ranks.mean(params, params, f"the exact average after step {step}")
            ranks.count_step(free=free)
            self.end(outcome)
        if not free:
            ranks.stop_if_too_few(was_due=schedule.mixes(step))
        return loss

    def begin(self, closure: Closure, *, idle: bool, grad_mode: bool = True) -> Any:
        """Everything before the rule runs. Returns the closure's loss."""
        method = self.method
        with self.wiring.guarded():
            self.agreement.admit("step()")
            self._writes.check(method)
            references.make_missing(self.state, method, self.team)
            self.way.begin()
        loss = self._local_step(closure, idle=idle, grad_mode=grad_mode)
        self._writes.check_late(method)
        self.read_settings()
        return loss

    def mix(self, *, idle: bool) -> Callable[[], Outcome]:
        """Sends this step's message, and returns the function that mixes in the neighbors'."""
        return self.way.mix(idle=idle)

    def alone(self, *, idle: bool) -> Outcome:
        """In place of `mix`. After a wrapped optimizer, the rule runs only in steps that mix."""
        order = self.method.order
        if order is Order.INNER_FIRST or (order is Order.INNER_LAST and self.agent.size == 1):
            return Outcome(idle)
        plan = self.wiring.plan()
        idle = idle or (self.method.skips_nonfinite and not gradients.are_finite(plan.trained))
        arithmetic = self.wiring.bind(plan, idle=idle)
        arithmetic.finish_alone(plan.layout.all_buckets[::-1])
        return Outcome(idle, arithmetic)

    def end(self, outcome: Outcome) -> None:
        method, agent, arithmetic = self.method, self.agent, outcome.arithmetic
        if method.order is Order.INNER_LAST:
            new = arithmetic.all_new_gradients() if arithmetic else None
            with lookahead.applied(self.state, method.rule.lookahead):
                self.local.after_rule(method, list(agent.trained()), new, outcome.idle)
        if self.averages:
            references.reset(self.state)
        if outcome.unequal:
            params = self.wiring.plan().layout.params
            self.team.unify(params, params, "step() after a write to the model")
        if arithmetic and method.rule.model_state:
            writes.agree(self.state, method, self.team, arithmetic.flagged(WRITTEN))
        values = arithmetic.values if arithmetic else method.rule.step_values(agent)
        method.rule.after_step(agent, values)
        agent.step += 1
        factor = rate.factor(self.state, method)
        if survey.take(self.state, self.team):
            rate.steer(self.state, factor)
            drift.decide(self.state)
        references.renew(self.wiring)
        self.way.end(outcome)
        self.way.renew_correction()
        self._writes.note(method)

    @property
    def averages(self) -> bool:
        return self.agent.size > 1 and self.method.schedule.averages(self.agent.step)

    def settings(self) -> dict[str, Any]:
        """How the optimizer steps, in a JSON-serializable form."""
        names = {"algorithm": self.agent.name, "topology": self.agent.topology.name}
        return names | self.method.settings

    def read_settings(self) -> None:
        """Checks the groups, which anyone may have changed."""
        for group in self.agent.param_groups:
            self.method.read_group(group)
        self.method.rule.on_settings(self.agent)

    def save(self) -> dict[str, Any]:
        connection, in_flight = self.wiring.connection, None
        if not self.wiring.broken:
            self._writes.settle()
            if connection and self.method.schedule.in_flight(self.agent.step):
                in_flight = Snapshot.in_flight(connection.exchanges, connection.plan.trained)
        try:
            return self.state.save(self.method, in_flight)
        except GossipError:
            # A failure or a shutdown has lost the means that were under way.
            return dataclasses.replace(self.state, pooled=[]).save(self.method, in_flight)

    def check_fit(self, method: Method, saved: Mapping[str, Any]) -> None:
        """Raises unless `saved` can be loaded with this method."""
        same = method.rule is self.method.rule
        topology = self.agent.topology if same else self.team.topology(method.topology)
        check_fit(saved, method.name, topology._fingerprint, self.agent.size)

    def _carry_over(self, before: Method, change: Change, saved: Mapping[str, Any]) -> None:
        state, method = self.state, self.method
        if change is Change.CHECKPOINT:
            state.load(method, saved)
            self.wiring.broken = None
            self._writes.forget()
            return
        state.rounding_errors.clear()
        state.directions.clear()
        writes.tell_again(state)
        if change is Change.MEMBERS:
            method.rule.after_loss(self.agent)
            method.rule.on_settings(self.agent)
            return
        # A renewal belongs to a fragment, and those are dealt anew.
        references.give_up_renewals(state)
        if change is Change.METHOD:
            state.carry_over(method)
            if method.keeps_equal and not before.keeps_equal:
                self._pool_inner_state()
            references.make_missing(state, method, self.team)
            self._writes.note(method)

    def _local_step(self, closure: Closure, *, idle: bool, grad_mode: bool) -> Any:
        state, method, edits = self.state, self.method, 0

        def edit() -> None:
            nonlocal edits
            if not edits:
                self._compare_with_others(idle=False)
            if drift.is_on(state, method):
                drift.correct(state, method, remember=not edits)
            edits += 1

        matches = method.match_rate and self.agent.size > 1
        with rate.applied(state, method, self.local.inner) if matches else contextlib.nullcontext():
            loss = self.local.before_rule(method, closure, edit, idle=idle, grad_mode=grad_mode)
        if not edits:
            # Beside a wrapped optimizer, it has had no gradient to step on.
            self._compare_with_others(idle=idle or not method.reads_gradients)
        return loss

    def _compare_with_others(self, *, idle: bool) -> None:
        """Runs once in a step, while the gradients are still this rank's own."""
        # Ranks that run freely never meet, and those that mix in backward compare there.
        with self.wiring.guarded():
            if not (self.method.asynchronous or self.method.mixes_in_backward):
                self.agreement.compare_gradients()
            self.way.offer(idle=idle)

    def _new_way(self) -> Way:
        # Through a proxy, so that dropping the optimizer frees it at once.
        stepper = weakref.proxy(self)
        return _way_of(self.method)(self.wiring, lambda: stepper._follow_parameters())

    def _follow_parameters(self) -> None:
        if self.wiring.is_outdated():
            self.reconfigure(self.method, Change.PARAMETERS)
            references.make_missing(self.state, self.method, self.team)

    def _after_failure(self) -> None:
        self.agent.losses += 1
        self.reconfigure(self.method, Change.MEMBERS)

    def _pool_inner_state(self) -> None:
        """From here on the ranks must be equal, in the wrapped optimizer's state too."""
        state, what = self.local.inner.state, self.agent.name
        params = [param for group in self.local.inner.param_groups for param in group["params"]]
        everyones = self.team.gather([sorted(state.get(param, ())) for param in params], what)
        for param, *keys in zip(params, *everyones, strict=True):
            # Some rank has not had a gradient for it yet.
            if any(each != keys[0] for each in keys):
                state.pop(param, None)
            # Such as SGD's momentum of a sparse gradient.
            for name, value in state.get(param, {}).items():
                if torch.is_tensor(value) and value.is_sparse:
                    state[param][name] = value.to_dense()
        self.wiring.equalize(None, what)
        # Those that are frozen now may have been trained before.
        trained = self.agent.trained()
        frozen = [param for param in self.agent.parameters() if param not in trained]
        self.team.unify(frozen, frozen, what)


def _way_of(method: Method) -> type[Way]:
    if method.asynchronous:
        return Asynchronous
    if method.mixes_in_backward:
        return InBackward
    return Delayed if method.schedule.delay else Immediate

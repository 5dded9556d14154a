"""One agent's step. It holds a rule, a schedule, a codec and a mixer.

A step is `begin`, then `send` and `finish` if it mixes and `alone` if not, then `end`. Real ranks
run these phases in a row. The simulator runs each for all its agents before the next.
"""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.early import EarlySender
from gossip_mpi._engine.exchange import Exchange
from gossip_mpi._engine.layout import Bucket, Layout
from gossip_mpi._engine.mixer import Closing, Mixer
from gossip_mpi.errors import GossipError, Interrupted
from gossip_mpi.optim import _gradients, _options, _rate
from gossip_mpi.optim._agreement import Agreement
from gossip_mpi.optim._arithmetic import Arithmetic, Passes
from gossip_mpi.optim._inner import AfterMixing, Closure, Inner
from gossip_mpi.optim._origins import Origins
from gossip_mpi.optim._plan import Connection, Needs, Plan, Planner
from gossip_mpi.optim._rule import Agent, Rule
from gossip_mpi.optim._snapshots import Snapshot
from gossip_mpi.optim._team import Team
from gossip_mpi.topology import Topology


class Stepper:
    def __init__(
        self,
        name: str,
        rule: Rule,
        options: _options.Options,
        topology: Topology | str,
        team: Team,
        optimizer: Any,
        inner: Inner | None = None,
    ) -> None:
        """`optimizer` has the groups and the state. `inner` is the one that it wraps, if any."""
        self.rule, self.options, self.team = rule, options, team
        self.topology, self.inner = topology, inner
        self.schedule = schedule = options.schedule
        self.wire: Wire = options.wire(rule, name)
        # Whether the message depends on gradients, and not on what an inner optimizer made of them.
        self._reads_gradients = not (inner and inner.steps_first)
        place = team.rank, team.size, team.topology(topology), schedule.period
        self.agent = agent = Agent(name, *place, optimizer, {} if inner else None)
        self.agreement = Agreement(agent, team, broadcast=options.broadcast_parameters)
        cuts = team.needs_whole or self.wire.needs_whole, schedule.fragments, self.wire.align
        needs = Needs(*cuts, descends=not inner, moves=not inner or inner.steps_first)
        self.planner = Planner(agent, team, needs, schedule.lanes)
        self.origins = Origins(rule, agent, self.wire, team)
        self.rate: _rate.RateMatcher | None = None
        if options.match_rate and inner and _rate.is_adaptive(inner.optimizer):
            self.rate = _rate.RateMatcher(inner.optimizer, agent, team)
        self.early: EarlySender | None = None
        # Whether the survivors of a loss have all met in this step.
        self.regrouped = False
        # Delayed messages that wait for a connection.
        self.held: Snapshot | None = None
        # Why no more steps can be taken.
        self.broken: str | None = None
        self._arithmetic: Arithmetic | None = None
        self._passes: Passes = {}
        # Buckets of the next message that are not finite. The step that wrote them still counts.
        self._unsent: tuple[Exchange, list[Bucket]] | None = None
        self._values: Mapping[str, Any] = {}
        self._idle = self._tried = self._resent = self._mixed = self._unequal = False
        rule.on_graph(agent)
        team.watch(self._after_loss)

    def start(self, facts: list[tuple[str, str]]) -> None:
        """Compares the settings between ranks, and gives all of them rank 0's parameters."""
        agent = self.agent
        self.agreement.start([*facts, *self._facts()], self.read_settings)
        self.first_memory = copy.deepcopy(agent.memory)
        plan = self.planner.current()
        if self.options.overlap == "force" and agent.size > 1 and self._reads_gradients:
            self._connection(plan)
            self.regrouped = False

    def take_over(self, other: Stepper) -> None:
        """In place of `start`: goes on where a stepper of the same optimizer has stopped."""
        self.agent.step, self.agent.memory = other.agent.step, other.agent.memory
        self.agent.losses, self.first_memory = other.agent.losses, other.first_memory
        self.agreement.admitted = other.agreement.admitted
        self.planner.last = other.planner.last

    @property
    def mixes(self) -> bool:
        return self.agent.size > 1 and self.schedule.mixes(self.agent.step)

    @property
    def averages(self) -> bool:
        return self.agent.size > 1 and self.schedule.averages(self.agent.step)

    @property
    def keeps_equal(self) -> bool:
        """Whether all ranks have the same parameters after each step."""
        return self.rule.keeps_ranks_equal and self._reads_gradients

    def settings(self) -> dict[str, Any]:
        """How the optimizer was built, as JSON holds it."""
        own = {
            f"the rule's {name}": value
            for name, value in vars(self.rule).items()
            if isinstance(value, float | int | str) and not name.startswith("_")
        }
        names = {"algorithm": self.agent.name, "topology": self.agent.topology.name}
        return names | own | self.options.shared()

    def read_settings(self) -> None:
        """Checks the groups, which anyone may have changed."""
        self._numbers()
        self.rule.on_settings(self.agent)

    def begin(self, closure: Closure, *, idle: bool, grad_mode: bool = True) -> Any:
        """Everything up to the update. An idle agent ignores its gradients, and still mixes."""
        self._idle, self._tried, self._resent = idle, False, False
        with self.guarded():
            self.agreement.admit("step()")
            self.origins.take()
            self._dispatch(connects=not self.team.survives)
        if self.inner and self.inner.steps_first:
            with self.rate.applied() if self.rate else contextlib.nullcontext():
                loss = self.inner.step(closure, idle=idle, grad_mode=grad_mode)
        else:
            with torch.enable_grad():
                loss = closure() if closure else None
        self.read_settings()
        if self.rate:
            self.rate.offer(idle=idle)
        return loss

    def send(self) -> None:
        if self.schedule.delay:
            self._dispatch(connects=True)
            assert self.planner.connection
            self._arithmetic = self._bind(self.planner.connection.plan)
            return
        plan, (exchange,) = self._connection(self.planner.current())
        if self.schedule.fragments > 1:
            # The message would show only a part of the gradient.
            self._screen(plan)
        self._arithmetic = arithmetic = self._bind(plan)
        exchange.open(self.schedule.turn(self.agent.step))
        self._tried = bool(exchange.sent)
        broken = exchange.publish(arithmetic, self._closing(arithmetic))
        self._resent = exchange.resent and not (broken or self._idle)
        if broken and self.options.nonfinite == "skip" and self._reads_gradients:
            self._idle = True
            self._arithmetic = arithmetic = self._bind(plan)
            broken = exchange.publish(arithmetic, self._closing(arithmetic))
        self._refuse(exchange, broken)

    def finish(self) -> None:
        if not ((connection := self.planner.connection) and (arithmetic := self._arithmetic)):
            raise Interrupted
        schedule, turn = self.schedule, self.schedule.turn(self.agent.step)
        exchange = connection.exchanges[turn.lane]
        self._refuse(exchange, exchange.verify())
        if isinstance(self.inner, AfterMixing) and not self._idle:
            self.inner.lend_gradients(self.agent)
        if schedule.relays and not self.averages and self.planner.serves(self.planner.current()):
            following = schedule.turn(turn.step, later=schedule.lanes)
            self._unsent = exchange, exchange.relay(arithmetic, self._closing(), following)
        else:
            exchange.collect(arithmetic, sends_soon=schedule.delay >= schedule.mix_every)
        for fragment in connection.plan.layout.fragments if not self.inner else ():
            for bucket in fragment if fragment is not exchange.fragment else ():
                arithmetic.finish(bucket, None)
        self._mixed = True
        self.agreement.hear(*exchange.notes)

    def alone(self) -> None:
        if self.mixes:
            # This rank is behind after a loss, and by its next round that would be too old.
            self.held = None
        if self.inner:
            self.plain_values()
            return
        self._screen(plan := self.planner.current())
        arithmetic = self._bind(plan)
        for bucket in reversed(plan.layout.all_buckets):
            arithmetic.finish(bucket, None)

    def end(self) -> None:
        if isinstance(self.inner, AfterMixing):
            self.inner.step_on_mean(self.agent, mixed=self._mixed, idle=self._idle)
        if self.averages:
            self.origins.renew()
        self.rule.after_step(self.agent, self._values)
        self.agent.step, self._arithmetic, self._mixed = self.agent.step + 1, None, False
        if self.early:
            self.early.end_step(tried=self._tried, resent=self._resent)
        unsent, self._unsent = self._unsent, None
        if unsent and self.planner.connection:
            self._refuse(*unsent)
        if self.rate:
            self.rate.take()
        if not self.schedule.delay:
            return
        self.origins.take()
        with contextlib.suppress(Interrupted):
            self._dispatch(connects=not self.team.survives)
            connection = self.planner.connection
            for exchange in connection.exchanges if connection and not self.options.overlap else ():
                self._refuse(exchange, exchange.verify())
                exchange.mixer.wait(exchange.round.in_flight() if exchange.round else ())

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Goes around whatever could leave a step half taken, or a message half sent."""
        if self.broken:
            raise GossipError(self.broken)
        try:
            yield
        except Interrupted:
            raise
        except BaseException as error:
            self.team.fail()
            # Ranks that found at connecting that they differ may mend that, and try again.
            if isinstance(error, GossipError) and not self.planner.connection:
                raise
            self.broken = self.broken or (
                str(error)
                if isinstance(error, GossipError)
                else f"step {self.agent.step} of {self.agent.name} on rank {self.agent.rank} was "
                f"cut short by {type(error).__name__}. To go on, load a checkpoint or build a new "
                "optimizer, on all ranks."
            )
            if self.planner.connection:
                self.planner.connection.fail(self.broken)
            raise

    def disconnect(self) -> None:
        """Makes the next step that mixes connect anew, as all ranks then must."""
        self.planner.connection = self.early = self._arithmetic = None
        self._passes = {}

    def equalize(self, root: int | None, what: str) -> None:
        """Gives all ranks the root's parameters and state, or without a root their mean."""
        tensors = list(params := self.agent.trained())
        for state in (self.agent.state.get(param, {}) for param in params):
            tensors += [state[name] for name in self.rule.state if state.get(name) is not None]
        if isinstance(self.inner, AfterMixing):
            tensors = self.inner.tensors(self.agent)
        if root is None:
            self.team.mean(tensors, tensors, what)
        else:
            self.team.broadcast(tensors, root, what)

    def plain_values(self) -> list[dict[str, Any]]:
        """What a rule's `v` holds besides tensors, for each group."""
        self._values = self.rule.step_values(self.agent)
        shared = {**self.agent.memory, "step": self.agent.step, **self._values}
        # An exact mean is weighted by scaling the messages. Gossip scales W instead.
        shared["_weight"] = self.team.weight if self.rule.keeps_ranks_equal else 1.0
        return [each | shared for each in self._numbers()]

    def _facts(self) -> list[tuple[str, str]]:
        return [(name, str(value)) for name, value in self.settings().items()][2:]

    def _numbers(self) -> list[dict[str, Any]]:
        name, defaults, wrapped = self.agent.name, self.rule.group_defaults, bool(self.inner)
        return [_options.numbers(name, g, defaults, wrapped) for g in self.agent.param_groups]

    def _bind(self, plan: Plan, factor: Tensor | None = None) -> Arithmetic:
        rule, agent = self.rule, self.agent
        gradients = _gradients.Gradients(rule, agent, plan.sharing, idle=self._idle, factor=factor)
        given = self.plain_values(), self.origins.references or {}, self._passes
        return Arithmetic(rule, agent, plan.layout, self.wire, gradients, *given)

    def _closing(self, arithmetic: Arithmetic | None = None) -> Closing:
        used = arithmetic.used() if arithmetic else ()
        return Closing(self.agent.mixing_rate, self.agreement.note(self._idle), used)

    def _connection(self, plan: Plan) -> Connection:
        if self.planner.connection and self.planner.serves(plan):
            return self.planner.connection
        self.early = self.planner.connection = None
        connection = self.planner.connect(plan, self._mixer, self._facts())
        self.regrouped = self.team.survives
        self._unequal &= not self.planner.connection
        force = self.options.overlap == "force"
        gains = self.options.overlap and connection.exchanges[0].mixer.gains_from_early
        if (force or gains) and self.wire.in_place and self._reads_gradients:
            self.early = EarlySender(plan.layout, self._send_early, self.agent.rank, force=force)
        return connection

    def _mixer(self, layout: Layout) -> Mixer:
        if self._unequal:
            # Ranks that were behind at the loss have taken a step of their own.
            kept = () if isinstance(self.inner, AfterMixing) else self.rule.state
            for param, name in ((p, name) for p in layout.params for name in kept):
                self.agent.state.setdefault(param, {}).setdefault(name, torch.zeros_like(param))
            self.equalize(None, "regrouping")
        topology = None if self.rule.keeps_ranks_equal else self.agent.topology
        share, delayed = self.options.shared_memory, bool(self.schedule.delay)
        return self.team.mixer(layout, self.wire, topology, share=share, delayed=delayed)

    def _send_early(self, ready: deque[Bucket]) -> None:
        if not (self.planner.connection and self.mixes) or self.broken:
            return ready.clear()
        plan, (exchange,) = self.planner.connection
        if not self._arithmetic:
            factor, self._idle = None, False
            if (scaler := self.options.grad_scaler) and scaler.is_enabled():
                one = torch.ones((), device=ready[0].device)
                factor = _gradients.unscaling_factor(scaler.scale(one))
            self._arithmetic = self._bind(plan, factor)
        with self.guarded():
            opened = exchange.open(self.schedule.turn(self.agent.step))
            if not (opened.gains_from_early or self.options.overlap == "force"):
                ready.clear()
            while ready and exchange.send_early(ready[0], self._arithmetic):
                ready.popleft()

    def _dispatch(self, *, connects: bool) -> None:
        """Sends the delayed messages that are due, and that no round before them has relayed.

        Connecting takes all ranks, who after a loss meet only in a step that mixes. So without
        `connects` the messages are held until then.
        """
        turns = self.schedule.in_flight(self.agent.step) if self.agent.size > 1 else []
        exchanges = self.planner.connection.exchanges if self.planner.connection else []
        if all(exchanges and exchanges[turn.lane].round for turn in turns):
            return
        del exchanges
        held, groups = self.held, enumerate(self.agent.param_groups)
        kept = (
            {p: at for at, group in groups for p in group["params"] if p in held.copies}
            if held
            else None
        )
        plan = self.planner.current(kept)
        if not (connects or self.planner.serves(plan)):
            self.disconnect()
            self.held = held = held or Snapshot.blank(plan, self.wire)
            for fragment in {turn.fragment for turn in turns} - held.fragments:
                held.add(plan, fragment, self.wire, self._bind(plan))
            return
        exchanges = self._connection(plan).exchanges
        for turn in turns:
            if not (exchange := exchanges[turn.lane]).round:
                writer = held if held and turn.fragment in held.fragments else self._bind(plan)
                exchange.open(turn)
                self._refuse(exchange, exchange.publish(writer, self._closing(), ahead=True))
        self.held = None

    def _screen(self, plan: Plan) -> None:
        if self.options.nonfinite == "skip" and self._reads_gradients:
            self._idle |= not _gradients.are_finite(plan.trained)

    def _refuse(self, exchange: Exchange, broken: list[Bucket]) -> None:
        """Raises if there are any buckets in which the message is not finite."""
        if not broken:
            return
        where = "a value that is not finite"
        cure = "Lower the rate or clip, or pass nonfinite='skip' to drop such gradients."
        if not all(piece.param.isfinite().all() for bucket in broken for piece in bucket.pieces):
            where = "parameters that are not finite"
        elif any(self.wire.dtype(b.dtype) == torch.float16 != b.dtype for b in broken):
            cure += " If values exceed 65504, use wire_dtype=torch.bfloat16."
        raise GossipError(
            f"rank {self.agent.rank} has {where} in {exchange.mixer.activity.what}, and no other "
            f"rank has mixed it in. {cure}"
        )

    def _after_loss(self) -> None:
        agent, team = self.agent, self.team
        agent.rank, agent.size, agent.losses = team.rank, team.size, agent.losses + 1
        agent.topology = team.topology(self.topology)
        self.disconnect()
        self.held, self._unequal = None, self.rule.keeps_ranks_equal
        self.rule.on_graph(agent)
        self.rule.after_loss(agent)
        self.rule.on_settings(agent)

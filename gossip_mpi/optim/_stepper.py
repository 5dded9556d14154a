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

from gossip_mpi._engine.codecs import Encoded, Rounded, Wire
from gossip_mpi._engine.early import EarlySender
from gossip_mpi._engine.exchange import Exchange
from gossip_mpi._engine.layout import Bucket, Layout
from gossip_mpi._engine.mixer import Closing, Mixer
from gossip_mpi._engine.schedule import Schedule
from gossip_mpi.errors import GossipError, Interrupted
from gossip_mpi.optim import _gradients, _options, _snapshots
from gossip_mpi.optim._agreement import Agreement
from gossip_mpi.optim._arithmetic import Arithmetic
from gossip_mpi.optim._inner import Closure, Inner
from gossip_mpi.optim._plan import Connection, Plan, Planner
from gossip_mpi.optim._rule import Agent, Rule
from gossip_mpi.optim._team import Team
from gossip_mpi.topology import Topology


class Stepper:
    def __init__(
        self,
        name: str,
        rule: Rule,
        schedule: Schedule,
        options: _options.Options,
        topology: Topology | str,
        team: Team,
        optimizer: Any,
        inner: Inner | None = None,
    ) -> None:
        """`optimizer` has the groups and the state. `inner`, if any, takes each step first."""
        self.rule, self.schedule, self.options, self.team = rule, schedule, options, team
        self.topology, self.inner = topology, inner
        parts, codec = len(rule.message_parts), rule.wire_codec
        self.wire: Wire = Encoded(parts, codec) if codec else Rounded(parts, options.wire_dtype)
        place = team.rank, team.size, team.topology(topology), schedule.mix_every
        self.agent = agent = Agent(name, *place, optimizer, {} if inner else None)
        self.agreement = Agreement(agent, team, broadcast=options.broadcast_parameters)
        self.planner = Planner(
            agent, team, whole=team.needs_whole or not self.wire.plain, own=not inner
        )
        self.early: EarlySender | None = None
        # Whether the survivors of a loss have all met in this step.
        self.regrouped = False
        # What ranks take from their messages before a 16-bit wire rounds them, or None for nothing.
        self.references: dict[Tensor, Tensor] | None = {}
        # A delayed message that waits for a connection.
        self.held: dict[Tensor, Tensor] | None = None
        # Why no more steps can be taken.
        self.broken: str | None = None
        self._arithmetic: Arithmetic | None = None
        # Buckets of the next message that are not finite. The step that wrote them still counts.
        self._unsent: list[Bucket] = []
        self._values: Mapping[str, Any] = {}
        self._idle = self._tried = self._resent = self._unequal = False
        rule.on_graph(agent)
        team.watch(self._after_loss)

    def start(self, facts: list[tuple[str, str]]) -> None:
        """Compares the settings between ranks, and gives all of them rank 0's parameters."""
        agent = self.agent
        plain = {k: v for k, v in vars(self.rule).items() if isinstance(v, float | int | str)}
        own = [(f"the rule's {k}", repr(v)) for k, v in plain.items() if not k.startswith("_")]
        self.agreement.start([*facts, *own, *self.options.shared()], self.read_settings)
        self.first_memory = copy.deepcopy(agent.memory)
        plan = self.planner.current()
        if self.options.overlap == "force" and agent.size > 1 and not self.inner:
            self._connection(plan)
            self.regrouped = False

    @property
    def mixes(self) -> bool:
        return self.agent.size > 1 and self.schedule.mixes(self.agent.step)

    @property
    def averages(self) -> bool:
        return self.agent.size > 1 and self.schedule.averages(self.agent.step)

    def read_settings(self) -> None:
        """Checks the groups, which anyone may have changed."""
        self._numbers()
        self.rule.on_settings(self.agent)

    def begin(self, closure: Closure, *, idle: bool, grad_mode: bool = True) -> Any:
        """Everything up to the update. An idle agent ignores its gradients, and still mixes."""
        self._idle, self._tried, self._resent = idle, False, False
        with self.guarded():
            self.agreement.admit("step()")
            self._take_references()
            if self.schedule.delayed and self.agent.size > 1 and not self.planner.connection:
                if not self.team.survives:
                    self._publish_delayed()
                elif self.held is None:
                    # Connecting takes all ranks, who after a loss meet only in a step that mixes.
                    self.held = _snapshots.of(
                        self.agent.trained(), self.references or {}, self.wire
                    )
        if self.inner:
            loss = self.inner.step(closure, idle=idle, grad_mode=grad_mode)
        else:
            with torch.enable_grad():
                loss = closure() if closure else None
        self.read_settings()
        return loss

    def send(self) -> None:
        if self.schedule.delayed:
            self._arithmetic = self._bind((self.planner.connection or self._publish_delayed()).plan)
            return
        plan, exchange = self._connection(self.planner.current())
        self._arithmetic = arithmetic = self._bind(plan)
        exchange.open(*self.schedule.round_of(self.agent.step))
        self._tried = bool(exchange.sent)
        broken = exchange.publish(arithmetic, self._closing(arithmetic))
        self._resent = exchange.resent and not (broken or self._idle)
        if broken and self.options.nonfinite == "skip" and not self.inner:
            self._idle = True
            self._arithmetic = arithmetic = self._bind(plan)
            broken = exchange.publish(arithmetic, self._closing(arithmetic))
        self._refuse(exchange, broken)

    def finish(self) -> None:
        if not (self.planner.connection and (arithmetic := self._arithmetic)):
            raise Interrupted
        exchange, delayed = self.planner.connection.exchange, self.schedule.delayed
        if delayed and not self.averages and self.planner.serves(self.planner.current()):
            following = self.schedule.round_of(self.agent.step + 1)
            self._unsent = exchange.relay(arithmetic, self._closing(), *following)
        else:
            exchange.collect(arithmetic)
        self.agreement.hear(*exchange.notes)

    def alone(self) -> None:
        if self.mixes:
            # This rank is behind after a loss, and by its next round that would be too old.
            self.held = None
        if self.inner:
            self.plain_values()
            return
        plan = self.planner.current()
        self._idle |= self.options.nonfinite == "skip" and not _gradients.are_finite(plan.trained)
        arithmetic = self._bind(plan)
        for bucket in reversed(plan.layout.buckets):
            arithmetic.finish(bucket, None)

    def end(self) -> None:
        self.rule.after_step(self.agent, self._values)
        self.agent.step, self._arithmetic = self.agent.step + 1, None
        if self.early:
            self.early.end_step(tried=self._tried, resent=self._resent)
        if not (self.schedule.delayed and (connection := self.planner.connection)):
            return
        unsent, self._unsent = self._unsent, []
        self._refuse(connection.exchange, unsent)
        with contextlib.suppress(Interrupted):
            if not connection.exchange.round:
                if self.team.survives and not self.planner.serves(self.planner.current()):
                    return self.disconnect()
                del connection
                connection = self._publish_delayed()
            if not self.options.overlap and (sent := connection.exchange.round):
                connection.exchange.mixer.wait(sent.in_flight())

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
                self.planner.connection.exchange.mixer.fail(self.broken)
            raise

    def disconnect(self) -> None:
        """Makes the next step that mixes connect anew, as all ranks then must."""
        self.planner.connection = self.early = self._arithmetic = None

    def equalize(self, root: int | None, what: str) -> None:
        """Gives all ranks the root's parameters and state, or without a root their mean."""
        tensors = list(params := self.agent.trained())
        for state in (self.agent.state.get(param, {}) for param in params):
            tensors += [state[name] for name in self.rule.state if state.get(name) is not None]
        if root is None:
            self.team.mean(tensors, tensors, what)
        else:
            self.team.broadcast(tensors, root, what)

    def plain_values(self) -> list[dict[str, Any]]:
        """What a rule's `v` holds besides tensors, for each group."""
        self._values = self.rule.step_values(self.agent)
        shared = {**self.agent.memory, "step": self.agent.step, **self._values}
        return [each | shared for each in self._numbers()]

    def _numbers(self) -> list[dict[str, Any]]:
        name, defaults, wrapped = self.agent.name, self.rule.group_defaults, bool(self.inner)
        return [_options.numbers(name, g, defaults, wrapped) for g in self.agent.param_groups]

    def _bind(self, plan: Plan, factor: Tensor | None = None) -> Arithmetic:
        rule, agent = self.rule, self.agent
        gradients = _gradients.Gradients(rule, agent, plan.sharing, idle=self._idle, factor=factor)
        numbers = self.plain_values()
        return Arithmetic(rule, agent, plan.layout, gradients, numbers, self.references or {})

    def _closing(self, arithmetic: Arithmetic | None = None) -> Closing:
        used = arithmetic.used() if arithmetic else ()
        return Closing(self.agent.mixing_rate, self.agreement.note(self._idle), used)

    def _connection(self, plan: Plan) -> Connection:
        if self.planner.connection and self.planner.serves(plan):
            return self.planner.connection
        self.early = self.planner.connection = None
        connection = self.planner.connect(plan, self._mixer)
        self.regrouped = self.team.survives
        self._unequal &= not self.planner.connection
        force = self.options.overlap == "force"
        gains = self.options.overlap and connection.exchange.mixer.gains_from_early
        if (force or gains) and self.wire.plain and not self.inner:
            self.early = EarlySender(plan.layout, self._send_early, self.agent.rank, force=force)
        return connection

    def _mixer(self, layout: Layout) -> Mixer:
        if self._unequal:
            # Ranks that were behind at the loss have taken a step of their own.
            for param, name in ((p, name) for p in layout.params for name in self.rule.state):
                self.agent.state.setdefault(param, {}).setdefault(name, torch.zeros_like(param))
            self.equalize(None, "regrouping")
        topology = None if self.rule.keeps_ranks_equal else self.agent.topology
        share, delayed = self.options.shared_memory, self.schedule.delayed
        return self.team.mixer(layout, self.wire, topology, share=share, delayed=delayed)

    def _send_early(self, ready: deque[Bucket]) -> None:
        if not (self.planner.connection and self.mixes) or self.broken:
            return ready.clear()
        plan, exchange = self.planner.connection
        if not self._arithmetic:
            factor, self._idle = None, False
            if (scaler := self.options.grad_scaler) and scaler.is_enabled():
                one = torch.ones((), device=ready[0].device)
                factor = _gradients.unscaling_factor(scaler.scale(one))
            self._arithmetic = self._bind(plan, factor)
        with self.guarded():
            opened = exchange.open(*self.schedule.round_of(self.agent.step))
            if not (opened.gains_from_early or self.options.overlap == "force"):
                ready.clear()
            while ready and exchange.send_early(ready[0], self._arithmetic):
                ready.popleft()

    def _publish_delayed(self) -> Connection:
        """Sends a delayed message that no round before it has relayed."""
        self._take_references()
        held, groups = self.held, enumerate(self.agent.param_groups)
        trained = {p: at for at, group in groups for p in group["params"] if p in (held or ())}
        plan, exchange = connection = self._connection(self.planner.current(trained or None))
        writer = self._bind(plan) if held is None else _snapshots.Writer(held)
        exchange.open(*self.schedule.round_of(self.agent.step))
        self._refuse(exchange, exchange.publish(writer, self._closing()))
        self.held = None
        return connection

    def _take_references(self) -> None:
        """Ranks that differ by less than a rounding step of their weights would hardly mix.

        Their distance from a common reference is small, and so is its rounding step.
        """
        known, narrow = self.references, self.wire.dtype
        if known is None or not self.options.wire_dtype or "model" not in self.rule.message_parts:
            return
        new = [p for p in self.agent.trained() if p not in known and narrow(p.dtype) != p.dtype]
        if new and self.agent.size > 1:
            means = [param.detach().to(narrow(param.dtype)) for param in new]
            self.team.mean(new, means, "the first step with wire_dtype")
            known |= zip(new, means, strict=True)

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

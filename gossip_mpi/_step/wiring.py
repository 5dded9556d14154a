"""An agent's connection to the others, and what all ways of mixing do with it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.exchange import Exchange, Tally
from gossip_mpi._engine.layout import Bucket, Layout
from gossip_mpi._engine.low_rank import Factors, LowRank
from gossip_mpi._engine.mixer import Closing, Mixer
from gossip_mpi._step import lookahead
from gossip_mpi._step.agreement import COMPARE_EVERY, Agreement, checksum
from gossip_mpi._step.arithmetic import Arithmetic
from gossip_mpi._step.local import Local
from gossip_mpi._step.method import Method, Order
from gossip_mpi._step.plan import Plan, signature
from gossip_mpi._step.state import State
from gossip_mpi._step.team import Mixing, Team
from gossip_mpi.errors import GossipError, Interrupted


class Connection(NamedTuple):
    """A plan that all ranks have agreed on, and an exchange for each lane of the schedule."""

    plan: Plan
    exchanges: list[Exchange]

    def fail(self, reason: str) -> None:
        for exchange in self.exchanges:
            exchange.mixer.fail(reason)


class Wiring:
    def __init__(
        self, method: Method, state: State, team: Team, local: Local, agreement: Agreement
    ) -> None:
        self.method, self.state, self.team, self.agreement = method, state, team, agreement
        self.local, self._agent = local, state.agent
        self.tally = Tally()
        self._plan: Plan | None = None
        self.connection: Connection | None = None
        # A replaced connection stays open until all ranks have reconnected: some may still use it.
        self._last: Connection | None = None
        # Whether a failure may have left ranks unequal whose rule keeps them equal.
        self._unequal = False
        # Why no more steps can be taken.
        self.broken: str | None = None
        self._batches: Sequence[int] = ()

    def weigh_by_batches(self, batches: Sequence[int]) -> None:
        """For agents that draw from the same data, so many batches each in a step."""
        if batches != self._batches:
            self._batches = batches
            # A recorded pass holds the weight.
            for plan in filter(None, [self._plan, self.connection and self.connection.plan]):
                plan.passes.clear()

    @property
    def weights(self) -> Sequence[float]:
        """Each agent's weight in an exact mean, over the mean of those."""
        method, size, batches = self.method, self.team.size, self._batches
        if method.keeps_equal and not method.schedule.delay and len(batches) == size:
            return self.team.weights or [count * size / sum(batches) for count in batches]
        return self.team.weights or [1.0] * size

    def reset(self, method: Method, *, after_failure: bool = False) -> None:
        """Makes the next message connect anew, as all ranks then must."""
        self.method, self.connection, self._plan = method, None, None
        self._unequal = (self._unequal or after_failure) and method.rule.keeps_ranks_equal

    def plan(self, trained: dict[Tensor, int] | None = None) -> Plan:
        trained = self._agent.trained() if trained is None else trained
        if not self._plan or self._plan.signature != signature(trained):
            self._plan = Plan(self._agent, trained, self.method, whole=self.team.needs_whole)
        return self._plan

    def is_outdated(self) -> bool:
        """Whether the parameters have changed since the ranks connected."""
        known = self.connection and self.connection.plan
        return bool(known and known.signature != signature(self._agent.trained()))

    def connect(self, plan: Plan) -> Connection:
        """Every rank calls this."""
        changed = "step() after freezing, unfreezing, adding or loading parameters"
        what, method, agent = changed if self._last else "the first step", self.method, self._agent

        def regrouping() -> Connection:
            step = "the optimizer's step", str(agent.step)
            self.team.check_same([step, *method.facts, *plan.facts], what)
            if self._last:
                self._last.fail("the optimizer's parameters have changed")
            # The old buffers go first, so that memory never holds both.
            self.connection = self._last = None
            if self._unequal:
                # Ranks that were behind at the failure have taken a step of their own.
                for param in plan.layout.params:
                    for name in method.rule.state:
                        agent.state.setdefault(param, {}).setdefault(name, torch.zeros_like(param))
                self.equalize(None, "regrouping")
            lanes = [self._rounds(plan.layout) for _ in range(method.schedule.lanes)]
            exchanges = [Exchange(rounds, agent.name, self.tally) for rounds in lanes]
            # Set here, so that a failure in the agreement that follows drops it again.
            self.connection = self._last = made = Connection(plan, exchanges)
            return made

        connection = self.team.together(regrouping)
        self._unequal &= not self.connection
        self.team.has_connected()
        return connection

    def _rounds(self, layout: Layout) -> Mixer | Factors:
        method, state = self.method, self.state
        topology = None if method.rule.keeps_ranks_equal else self._agent.topology
        options = method.shared_memory, bool(method.schedule.delay), state.rounding_errors

        def mixer(layout: Layout, wire: Wire) -> Mixer:
            return self.team.mixer(Mixing(layout, wire, topology, *options))

        if isinstance(method.wire, LowRank):
            return Factors(layout, method.wire, state.directions, mixer)
        return mixer(layout, method.wire)

    def equalize(self, root: int | None, what: str) -> None:
        """Gives all ranks the root's parameters and state, or without a root their mean."""
        agent, rule = self._agent, self.method.rule
        params = list(agent.trained())
        states = [agent.state.get(param, {}) for param in params]
        kept = [each[name] for each in states for name in rule.state if each.get(name) is not None]
        # Before a wrapped optimizer, a rule may hold this rank's gradients, whose sum must stay.
        own, common = [], [*params, *kept]
        if self.method.order is Order.INNER_LAST:
            ahead = lookahead.offsets(self.state) if rule.lookahead else []
            own, common = kept, [*params, *self.local.tensors(params), *ahead]
        if root is None:
            own += common
        else:
            self.team.broadcast(common, root, what)
        if own:
            self.team.unify(own, own, what)

    def bind(self, plan: Plan, *, idle: bool = False, factor: Tensor | None = None) -> Arithmetic:
        """The rule's passes for this step. `factor` undoes a GradScaler's scale."""
        # An exact mean is weighted by scaling the messages. Gossip scales W instead.
        weight = self.weights[self.team.rank] if self.method.rule.keeps_ranks_equal else 1.0
        return Arithmetic(self.method, self.state, plan, weight=weight, idle=idle, factor=factor)

    def checksum(self, plan: Plan, step: int) -> float:
        """Of the weights, now and then, where ranks should be equal. Otherwise it is 0."""
        # The user may load or write weights that differ, and nothing else would ever mend that.
        due = self.method.keeps_equal and step % COMPARE_EVERY < self.method.schedule.mix_every
        return checksum(plan.layout.params) if due else 0.0

    def closing(self, *, idle: bool, used: bytes, checksum: float = 0) -> Closing:
        return Closing(self._agent.mixing_rate, self.agreement.note(idle, checksum), used)

    def refuse(self, exchange: Exchange, buckets: list[Bucket]) -> None:
        """Raises if there are any buckets, in which the message is not finite."""
        if not buckets:
            return
        where = "a value that is not finite"
        cure = "Lower the rate or clip, or pass nonfinite='skip' to drop such gradients."
        if not all(piece.param.isfinite().all() for bucket in buckets for piece in bucket.pieces):
            where = "parameters that are not finite"
        elif any(self.method.wire.dtype(b.dtype) == torch.float16 != b.dtype for b in buckets):
            cure += " If values exceed 65504, use wire_dtype=torch.bfloat16."
        raise GossipError(
            f"rank {self._agent.rank} has {where} in {exchange.mixer.activity.what}, and no other "
            f"rank has mixed it in. {cure}"
        )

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
            if isinstance(error, GossipError) and not self.connection:
                raise
            self.broken = self.broken or self.explain(error)
            if self.connection:
                self.connection.fail(self.broken)
            raise

    def explain(self, error: BaseException) -> str:
        """Why no more steps can be taken after this error."""
        if isinstance(error, GossipError):
            return str(error)
        agent = self._agent
        return (
            f"step {agent.step} of {agent.name} on rank {agent.rank} was cut short by "
            f"{type(error).__name__}. To go on, load a checkpoint or build a new optimizer, on all "
            "ranks."
        )

"""The other agents, as an optimizer needs them: real ranks, or those of a simulation."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from gossip_mpi._engine import nccl, owners
from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.groups import GroupMixer
from gossip_mpi._engine.layout import Layout
from gossip_mpi._engine.mixer import Mixer
from gossip_mpi._engine.neighbors import NeighborMixer
from gossip_mpi._engine.packing import Packed
from gossip_mpi._job import runtime
from gossip_mpi._ops import averaging, data_weights, everyone, survival, whole_model
from gossip_mpi._ops.calls import call
from gossip_mpi._transport import staging
from gossip_mpi.topology import Topology, get
from gossip_mpi.topology._builtin import resolve
from gossip_mpi.topology._derived import Hierarchical, Weighted

T = TypeVar("T")
Facts = Sequence[tuple[str, str]]

_numbers = itertools.count()
# A rank reads so much in about the time of one more wait for the others.
_READ_ALL_BYTES = 1 << 23


class Mixing(NamedTuple):
    """What a mixer is made from."""

    layout: Layout
    wire: Wire
    # Without a topology, it takes the exact mean.
    topology: Topology | None
    shared_memory: bool
    delayed: bool
    errors: owners.Errors


class Team(ABC):
    """These defaults suit agents that are built alike and never die."""

    rank: int
    size: int
    survives = False
    # Whether its mixers need each parameter in one piece.
    needs_whole = False
    # Each agent's data weight over their mean, or nothing if they are all the same.
    weights: Sequence[float] = ()

    @property
    def bytes_sent(self) -> int:
        """What this agent has sent since the team was made."""
        return 0

    @property
    def weight(self) -> float:
        return self.weights[self.rank] if self.weights else 1.0

    def weigh(self, weight: Any, params: Sequence[Tensor]) -> None:  # noqa: B027
        """Tells all agents this one's data weight."""

    def first(self, value: Any, what: str) -> Any:
        """For a JSON value that the agents agree on, but the ranks of one agent may not."""
        return value

    def topology(self, given: Topology | str) -> Topology:
        return resolve(given, self.size)

    def watch(self, method: Callable[[], object]) -> None:  # noqa: B027
        """Calls a bound method after each failure."""

    def together(self, action: Callable[[], T]) -> T:
        """Runs an action that takes every agent, from its start again after a failure."""
        return action()

    def check_same(self, facts: Facts, what: str) -> None:  # noqa: B027
        """Raises on all, naming the first fact in which they differ."""

    def gather(self, value: Any, what: str) -> list[Any]:
        return [value]

    def broadcast(self, tensors: Sequence[Tensor], root: int, what: str) -> None:  # noqa: B027
        pass

    def share_the_rest(self, params: Sequence[Tensor], what: str) -> None:  # noqa: B027
        """Gives all agents the first one's values of what else these parameters' models hold."""

    def has_connected(self) -> None:  # noqa: B027
        """Notes that all agents have just met."""

    def fail(self) -> None:  # noqa: B027
        """Notes that this agent has raised, so that its fewer steps need no other explanation."""

    @abstractmethod
    def mean(self, params: Sequence[Tensor], like: Sequence[Tensor], what: str) -> None:
        """Turns copies of the parameters, in any dtype, into their mean over the agents."""

    def unify(self, params: Sequence[Tensor], like: Sequence[Tensor], what: str) -> None:
        """As `mean`, for copies that may well be equal already."""
        self.mean(params, like, what)

    def pool(self, values: Tensor | Packed, what: str) -> Callable[[], Tensor]:
        """Offers numbers, without waiting. Once all agents have, the function returns their mean.

        The mean of packed numbers is rounded again, and comes as its bytes. It is on the CPU.
        """
        raise NotImplementedError

    @abstractmethod
    def mixer(self, mixing: Mixing) -> Mixer: ...


class Ranks(Team):
    def __init__(self) -> None:
        # A script that was written for torchrun has no such call.
        runtime.init()
        with runtime.across_replicas():
            self.world = runtime.world()
        self._weights: data_weights.Weights = {}
        self._recovery = recovery = self.world.recovery
        self.survives = recovery.enabled
        self._rounds, self._sent_before = "", self.world.progress.bytes_sent
        # Whether the survivors of a failure have all met in this step.
        self._regrouped = False

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.world.rank

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.world.size

    @property
    def bytes_sent(self) -> int:
        return self.world.progress.bytes_sent - self._sent_before

    @property
    def on_one_host(self) -> bool:
        return len(self.world.local_ranks) == self.size

    def topology(self, given: Topology | str) -> Topology:
        return self._recovery.topology(given) if self.survives else resolve(given, self.size)

    @property
    @runtime.across_replicas()
    def weights(self) -> Sequence[float]:  # type: ignore[override]
        return data_weights.relative(self._weights) if self._weights else ()

    def weigh(self, weight: Any, params: Sequence[Tensor]) -> None:
        fit = isinstance(weight, numbers.Real) or getattr(weight, "shape", None) == ()
        mine = self.world.first_number(self.rank), float(weight) if fit else repr(weight)
        everyones = everyone.allgather_objects(mine, "building an optimizer")
        for rank, (number, theirs) in enumerate(everyones):
            if isinstance(theirs, str) or not 0 < theirs < math.inf:
                cure = "give a number above 0, such as the rank's number of samples"
            elif theirs != everyones[rank - rank % runtime.replica_size()][1]:
                cure = f"give the same on all ranks of replica {number}"
            else:
                continue
            raise ValueError(f"data_weight is {theirs} on rank {rank}; {cure}")
        self._weights = dict(everyones) if len({theirs for _, theirs in everyones}) > 1 else {}
        data_weights.declare(params, self._weights)

    def given_weights(self) -> list[float]:
        """Each rank's `data_weight`, or nothing if they are all the same."""
        return list(self._weights.values())

    def first(self, value: Any, what: str) -> Any:
        return everyone.allgather_objects(value, what)[0] if runtime.replica_size() > 1 else value

    def watch(self, method: Callable[[], object]) -> None:
        self._recovery.watch(method)

    def together(self, action: Callable[[], T]) -> T:
        return survival.atomic(action)()

    @runtime.across_replicas()
    def check_same(self, facts: Facts, what: str) -> None:
        averaging.check_same(facts, what)

    @runtime.across_replicas()
    def gather(self, value: Any, what: str) -> list[Any]:
        return everyone.allgather_objects(value, what)

    @runtime.across_replicas()
    def broadcast(self, tensors: Sequence[Tensor], root: int, what: str) -> None:
        averaging.broadcast_in_place(averaging.differing(tensors, what), root, what)

    def share_the_rest(self, params: Sequence[Tensor], what: str) -> None:
        whole_model.share_the_rest(params, what)

    def fail(self) -> None:
        self.world.raised = True

    @runtime.across_replicas()
    def mean(self, params: Sequence[Tensor], like: Sequence[Tensor], what: str) -> None:
        averaging.average_in_place(like, what, self.weight)

    @runtime.across_replicas()
    def unify(self, params: Sequence[Tensor], like: Sequence[Tensor], what: str) -> None:
        def comparing_the_models() -> None:
            averaging.check_alike(((f"tensor {i}", t) for i, t in enumerate(like)), what)
            averaging.average_in_place(averaging.differing(like, what), what, self.weight)

        self.together(comparing_the_models)

    @runtime.across_replicas()
    def pool(self, values: Tensor | Packed, what: str) -> Callable[[], Tensor]:
        if not isinstance(values, Packed):
            return everyone.reduce_for(what, values, "mean", async_op=True).wait
        steps = functools.partial(owners.mean_steps, Packed(values.data.cpu(), values.dtype))
        return call(what, steps, lambda mean: mean, True, f"{len(values.data)} bytes").wait

    @runtime.across_replicas()
    def mixer(self, mixing: Mixing) -> Mixer:
        layout, wire, topology, share, delayed, errors = mixing
        # After a step that raised, ranks go on from here with different counts.
        self.world.steps_taken = max(self.gather(self.world.steps_taken, "connecting"))
        if topology and self.weights:
            topology = Weighted(topology, list(self.weights))
        if topology is None and owners.serves(layout, wire, self.size):
            return owners.OwnersMixer(layout, wire, errors)
        if topology is None and wire.plain and not self._reads_all(layout, wire, share=share):
            between = get("complete", 1)
        elif isinstance(topology, Hierarchical) and topology._local_size > 1 and wire.in_place:
            between = topology._between
        else:
            return NeighborMixer(layout, wire, topology, share=share, delayed=delayed)
        if share and (group := nccl.connect(layout, self.size // between.size)):
            return nccl.NcclMixer(layout, wire, between, group, delayed=delayed)
        return GroupMixer(layout, wire, between, share=share)

    def _reads_all(self, layout: Layout, wire: Wire, *, share: bool) -> bool:
        """Whether reading every rank's message beats the two waits of an all-reduce."""
        buckets = layout.buckets
        in_reach = share and self.on_one_host and not staging.forced()
        small = self.size * sum(map(wire.nbytes, buckets)) <= _READ_ALL_BYTES
        # An all-reduce rounds the mean to 16 bits too, and results must not depend on the hosts.
        alike = all(b.device.type == "cpu" and wire.dtype(b.dtype).itemsize > 2 for b in buckets)
        # Two ranks send as many bytes either way.
        return alike and (self.size == 2 or (in_reach and small))

    def start(self) -> None:
        """All ranks have built the optimizer, so they give its rounds the same name."""
        self._rounds, self._regrouped = f"rounds {next(_numbers)}", False

    def has_connected(self) -> None:
        self._regrouped = self.survives

    def round(self, mix: Callable[[], T], *, free: bool) -> T | None:
        """Calls `mix`, unless this rank is alone or is catching up after a failure.

        Ranks that run `free` have no rounds to catch up with.
        """
        results: list[T] = []
        if self.size > 1 and free:
            return mix()
        if self.size > 1:
            self._recovery.round(self._rounds, lambda: results.append(mix()))
        return results[0] if results else None

    def count_step(self, *, free: bool) -> None:
        self.world.free_steps += free
        self.world.steps_taken += not free

    def stop_if_too_few(self, *, was_due: bool) -> None:
        """Ends a step. Stopping takes all ranks, so it waits for a step in which they have met."""
        if self._regrouped or (was_due and self.survives and self.size == 1):
            self._regrouped = False
            survival.stop_if_too_few()


# While this is set, a new optimizer is an agent of a simulation.
simulated: ContextVar[Team | None] = ContextVar("simulated", default=None)

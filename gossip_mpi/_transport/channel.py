"""Transfers, the tasks that chain them, and the tag ranges that keep their users apart."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gossip_mpi.errors import GossipError, Interrupted

if TYPE_CHECKING:
    from gossip_mpi._transport.library import MPI


class Gate(Protocol):
    """Holds a transfer back until its memory is ready, as a CUDA event does."""

    def query(self) -> bool: ...


class Activity(NamedTuple):
    """What a rank is waiting in, and what to tell the user if that cannot end."""

    what: str
    cure: str = "Every rank must make the same gossip_mpi calls in the same order."


class Route(NamedTuple):
    """MPI matches the n-th send on a route with the n-th receive on the peer's reverse route."""

    peer: int
    tag: int
    sending: bool


@dataclass(eq=False, slots=True)
class Transfer:
    channel: Channel
    route: Route
    memory: Any
    gate: Gate | None
    # It starts only once these are done.
    after: Sequence[Transfer] = ()
    # How many were posted on its route before it.
    index: int = 0
    requests: list[MPI.Request] = field(default_factory=list)
    # Its size if it is large and crosses the network, or else 0.
    bulk_bytes: int = 0
    # Whether it moves only while MPI is called.
    needs_polls: bool = False
    done: bool = False
    done_at: float = 0.0


# A task yields transfers to wait for, or arithmetic, which is run outside the progress lock.
Steps = Generator[Sequence[Transfer] | Callable[[], object], None, Any]


@dataclass(eq=False, slots=True)
class Task:
    """A generator that is resumed whenever the transfers it yielded are done."""

    channel: Channel
    # Tasks with the same key here run in turn. It is their tag, unless `spawn_in` gave another.
    tag: Hashable
    steps: Steps
    gate: Gate | None
    transfers: Sequence[Transfer] = ()
    computing: bool = False
    result: Any = None
    error: BaseException | None = None
    done: bool = False


class Mover(Protocol):
    """What moves a channel's transfers and tasks: `Progress`."""

    @property
    def lock(self) -> Any: ...
    def add(self, item: Transfer | Task) -> None: ...
    def take_in(self) -> None: ...
    def cancel(self, channel: Channel) -> list[Transfer]: ...


class Owner(Protocol):
    """What channels and their tasks need of the job that opened them."""

    rank: int
    size: int
    local_ranks: list[int]
    to_close: deque[tuple[Channel, str]]
    abandon: Callable[[Channel, list[Transfer]], None]

    @property
    def progress(self) -> Mover: ...
    def first_number(self, rank: int) -> int: ...
    def wait(self, items: Sequence[Transfer | Task], activity: Activity | str) -> None: ...


class Channel:
    """A range of tags. Ranks open channels in one order, so their ranges agree."""

    def __init__(self, world: Owner, first_tag: int) -> None:
        self.world = world
        self.first_tag = first_tag
        # On an optimizer's channel, how many of the first tags carry buckets.
        self.buckets = 0
        # The peers that read its buckets from shared memory, and get only short signals.
        self.in_memory: frozenset[int] = frozenset()
        # Whether the progress thread answers on it, whatever the rank itself is waiting for.
        self.served = False
        # Whether its tasks wait for something rare, and so are no reason to poll often.
        self.on_standby = False
        # Whether its transfers are timed, and so must be polled promptly even on a slow link.
        self.timed = False
        self.posted: Counter[Route] = Counter()
        self.closed: str | None = None
        # Whether the channel's user resumes after a rank fails. If not, it stays interrupted.
        self.lasts = False
        self.interrupted = False

    def send(
        self,
        memory: Any,
        peer: int,
        tag: int,
        gate: Gate | None = None,
        after: Sequence[Transfer] = (),
    ) -> Transfer:
        """Starts sending a contiguous tensor or array, or a list of them. None may change yet."""
        return self._post(memory, Route(peer, self.first_tag + tag, True), gate, after)

    def receive(
        self,
        memory: Any,
        peer: int,
        tag: int,
        gate: Gate | None = None,
        after: Sequence[Transfer] = (),
    ) -> Transfer:
        return self._post(memory, Route(peer, self.first_tag + tag, False), gate, after)

    def spawn(self, steps: Steps, tag: int, gate: Gate | None = None) -> Task:
        """Runs `steps` in the background, after the earlier tasks on this tag."""
        self.check()
        task = Task(self, self.first_tag + tag, steps, gate)
        self.world.progress.add(task)
        return task

    def spawn_in(self, queue: Hashable, steps: Steps) -> Task:
        """As `spawn`, for tasks that share their tags and are kept apart by their peers."""
        self.check()
        task = Task(self, (self.first_tag, queue), steps, None)
        self.world.progress.add(task)
        return task

    def check(self) -> None:
        if self.interrupted:
            raise Interrupted
        if self.closed:
            raise GossipError(self.closed)

    def close(self, reason: str) -> None:
        """Gives up what has not arrived. Whoever waits on this channel gets `reason` raised."""
        with self.world.progress.lock:
            if not self.closed:
                self.world.progress.take_in()
                self.closed = reason
                self.world.abandon(self, self.world.progress.cancel(self))

    def close_soon(self, reason: str) -> None:
        """As `close`, for finalizers, which may interrupt a poll or run in a forked child."""
        self.world.to_close.append((self, reason))

    def _post(
        self, memory: Any, route: Route, gate: Gate | None, after: Sequence[Transfer] = ()
    ) -> Transfer:
        self.check()
        transfer = Transfer(self, route, memory, gate, after)
        self.world.progress.add(transfer)
        return transfer


class Link(NamedTuple):
    """One tag of a channel, as a task uses it."""

    channel: Channel
    tag: int

    def send(self, memory: Any, peer: int, gate: Gate | None = None) -> Transfer:
        return self.channel.send(memory, peer, self.tag, gate)

    def receive(self, memory: Any, peer: int, gate: Gate | None = None) -> Transfer:
        return self.channel.receive(memory, peer, self.tag, gate)

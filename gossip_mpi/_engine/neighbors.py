"""Gossip itself: Isend and Irecv between hosts, and shared memory within one.

A *near* rank is on this host, and reads our outbox in place. It hears from us once the whole
message is final, and answers when it has mixed it in. A *far* rank gets each bucket as a message.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.layout import Bucket, Layout
from gossip_mpi._engine.mixer import Closing, Inputs, Pending, RankMixer, Round, any_of
from gossip_mpi._engine.schedule import Turn
from gossip_mpi._job.world import World
from gossip_mpi._transport.channel import Gate, Transfer
from gossip_mpi._transport.staging import Buffer
from gossip_mpi.topology import Topology, get

# With more outboxes a rank can run further ahead of a slow reader. Small ones cost next to nothing.
_SPARE_BYTES, _MOST_OUTBOXES = 1 << 22, 4


class NeighborMixer(RankMixer):
    def __init__(
        self, layout: Layout, wire: Wire, topology: Topology | None, *, share: bool, delayed: bool
    ) -> None:
        """Without a topology each rank hears from all, and gets the same bits of their mean."""
        super().__init__(layout, wire)
        self.topology, self.exact = topology or get("complete", self.world.size), not topology
        count = len(self.sizes)
        # A delayed message is written while near ranks still read the one before.
        turns = min(max(1 + delayed, _SPARE_BYTES // max(1, sum(self.sizes))), _MOST_OUTBOXES)
        self.near = {
            peer: [[*map(Buffer, memory[turn * count :][:count])] for turn in range(turns)]
            for peer, memory in (self.share(self.sizes * turns) if share else {}).items()
        }
        self.outboxes = self.near.pop(self.world.rank, []) or [self.buffers()]
        self.channel.in_memory = frozenset(self.near)
        # For each outbox and bucket, the transfers that end when its last message has been read.
        self.readers: list[list[list[Transfer]]] = [[[] for _ in self.sizes] for _ in self.outboxes]
        self.inboxes: list[list[Buffer]] = []
        # The sends that may still be reading a buffer that has become an inbox.
        self.draining: dict[Buffer, list[Transfer]] = {}
        # The sends whose end says that the last round has nearly left.
        self.nearly_out: list[Transfer] = []
        self.gains_from_early = len(self.near) + 1 < self.world.size
        self.closing_bytes = Closing.nbytes(count, self.exact * len(layout.params))
        self._turns = itertools.cycle(range(len(self.outboxes)))

    def begin(self, turn: Turn) -> Round:
        return _Round(self, turn.number, next(self._turns))

    def buffers(self) -> list[Buffer]:
        return [*map(Buffer, self.allocate(self.sizes))]


@dataclass
class _Source:
    rank: int
    weight: float
    buffers: list[Buffer]
    closing: bytearray
    closed: Transfer
    receives: dict[Bucket, Transfer] = field(default_factory=dict)


class _Hold:
    """A gate that holds transfers back until this rank waits, or the hold is over."""

    def __init__(self, world: World) -> None:
        self._world, self.over = world, False

    def query(self) -> bool:
        return self.over or bool(self._world.waiting)


class _Round(Round):
    def __init__(self, mixer: NeighborMixer, number: int, turn: int) -> None:
        self._mixer, self._buckets = mixer, mixer.layout.buckets
        self._outbox, self._readers = mixer.outboxes[turn], mixer.readers[turn]
        self._unsent = len(self._buckets)
        self._closing: Closing | None = None
        self._sends: list[Transfer] = []
        self._hold: _Hold | None = None
        # Two rounds at once would share the link, and delay the one that a step is waiting for.
        self._after, mixer.nearly_out = mixer.nearly_out, []
        _, sources, destinations = mixer.topology.neighbors(mixer.world.rank, number)
        self._near = [peer for peer in destinations if peer in mixer.near]
        self._far = [peer for peer in destinations if peer not in mixer.near]
        self.gains_from_early = bool(self._far)
        while len(mixer.inboxes) < len(sources.keys() - mixer.near.keys()):
            mixer.inboxes.append(mixer.buffers())
        inboxes, self._sources = iter(mixer.inboxes), []
        for peer, weight in sources.items():
            buffers = mixer.near[peer][turn] if peer in mixer.near else next(inboxes)
            closing = bytearray(mixer.closing_bytes)
            closed = mixer.closings.receive(closing, peer)
            self._sources.append(_Source(peer, weight, buffers, closing, closed))
        self._far_sources = [source for source in self._sources if source.rank not in mixer.near]

    def listen(self) -> None:
        # On a connection that carries both directions, the answer to a handshake queues behind
        # the data that it lets in. So a rank offers its own bucket before it accepts the other's.
        for source in self._far_sources:
            for bucket in self._buckets if source.rank not in self._far else ():
                self._receive(source, bucket)

    def busy(self, bucket: Bucket) -> Pending:
        return self._readers[bucket.index]

    def outbox(self, bucket: Bucket) -> Tensor:
        return self._outbox[bucket.index].tensor

    def send(self, bucket: Bucket, written: Gate | None = None) -> None:
        # A fast link takes in megabytes at once, which would keep backward waiting.
        defers = (
            self._far and not (written or self._hold) and self._mixer.world.progress.pace.is_fast
        )
        with self.defer_sends() if defers else contextlib.nullcontext():
            self._send_far(bucket, hold := written or self._hold)
            for source in self._far_sources:
                if bucket not in source.receives:
                    self._receive(source, bucket, hold)
        self._unsent -= 1
        self._tell_near()

    def close(self, closing: Closing) -> None:
        self._closing = closing
        for peer in self._far:
            self._mixer.closings.send(closing.packed(), peer)
        for bucket in itertools.compress(self._buckets, closing.stale):
            self._send_far(bucket)
        self._tell_near()

    def recycle(self, bucket: Bucket) -> None:
        # A send may end long after its data has left, since the receipt queues behind the peer's
        # own data. So the next message takes the inbox, and it is the next receive that waits.
        if self._far_sources and not self._mixer.near:
            inbox, at = self._far_sources[0].buffers, bucket.index
            inbox[at], self._outbox[at] = self._outbox[at], inbox[at]
            self._mixer.draining[inbox[at]], self._readers[at] = self._readers[at], []

    @contextlib.contextmanager
    def defer_sends(self) -> Iterator[None]:
        # Starting a large send copies it into the kernel. A rank that never has to wait for its
        # link leaves that to the progress thread, and gets back to computing.
        hold = _Hold(world := self._mixer.world)
        self._hold = hold if world.thread else None
        try:
            yield
        finally:
            hold.over, self._hold = True, None

    def in_flight(self) -> Pending:
        return self._receives()

    def arrived_at(self) -> float:
        return max((transfer.done_at for transfer in self._receives()), default=0.0)

    def _receives(self) -> list[Transfer]:
        return [t for source in self._sources for t in (source.closed, *source.receives.values())]

    def arrivals(self) -> Iterator[tuple[Bucket, Inputs]]:
        mixer, far = self._mixer, self._far_sources
        assert self._closing is not None
        # With a bucket among them, the wait goes at the pace of the link.
        firsts = [source.receives[bucket] for source in far for bucket in self._buckets[:1]]
        mixer.wait([source.closed for source in self._sources] + firsts)
        heard = self._hear(self._closing)
        for source in far:
            for bucket in itertools.compress(self._buckets, heard[source.rank].stale):
                into, first = source.buffers[bucket.index].wire, source.receives[bucket]
                source.receives[bucket] = mixer.channel.receive(
                    into, source.rank, bucket.index, after=[first]
                )
        if mixer.interruptible:
            mixer.wait(self.in_flight())
        for bucket in self._buckets:
            if far:
                mixer.wait([source.receives[bucket] for source in far])
            theirs = [
                (source.weight, mixer.wire.read(bucket, source.buffers[bucket.index].admit()))
                for source in self._sources
            ]
            own = mixer.wire.read(bucket, self.outbox(bucket))
            if mixer.exact:
                theirs.insert(mixer.world.rank, (theirs[0][0], own))
            yield bucket, Inputs(own, theirs)
        for source in self._sources:
            if source.rank in mixer.near:
                mixer.releases.send(b"", source.rank)
        if not mixer.world.thread:
            # Nothing would move these while the user's code runs.
            mixer.wait(self._sends)

    def _hear(self, own: Closing) -> dict[int, Closing]:
        heard = {s.rank: Closing.unpacked(s.closing, len(self._buckets)) for s in self._sources}
        for source in self._sources:
            # The lazier end of an edge decides, which keeps a symmetric W symmetric.
            source.weight *= min(own.mixing_rate, heard[source.rank].mixing_rate)
        self.notes = {peer: closing.note for peer, closing in heard.items()}
        self.used = any_of([own.used, *(closing.used for closing in heard.values())])
        return heard

    def _send_far(self, bucket: Bucket, hold: Gate | None = None) -> None:
        buffer, channel = self._outbox[bucket.index], self._mixer.channel
        gate = (buffer.export() or hold) if self._far else None
        sends = [
            channel.send(buffer.wire, peer, bucket.index, gate, self._after) for peer in self._far
        ]
        if bucket.index == len(self._buckets) - 2:
            self._mixer.nearly_out = sends
        self._readers[bucket.index] = sends
        self._sends += sends

    def _receive(self, source: _Source, bucket: Bucket, hold: Gate | None = None) -> None:
        inbox, channel = source.buffers[bucket.index], self._mixer.channel
        source.receives[bucket] = channel.receive(
            inbox.wire,
            source.rank,
            bucket.index,
            inbox.vacate() or hold,
            self._mixer.draining.pop(inbox, ()),
        )

    def _tell_near(self) -> None:
        if self._closing is not None and not self._unsent:
            for peer in self._near:
                self._mixer.closings.send(self._closing.packed(), peer)
                release = self._mixer.releases.receive(bytearray(), peer)
                for readers in self._readers:
                    readers.append(release)

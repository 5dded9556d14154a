"""Gossip itself: Isend and Irecv between hosts, and shared memory within one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from gossip_mpi._ops import collectives
from gossip_mpi._transport import shared, staging
from gossip_mpi._transport.channel import Transfer
from gossip_mpi._transport.staging import Buffer
from gossip_mpi.optim._exchange import CLOSING, RELEASE, Exchange
from gossip_mpi.optim._layout import Block, Bucket, Layout, Slab
from gossip_mpi.topology import Topology

Buffers = dict[Slab, Buffer]
_CACHE_LINE = 64


@dataclass
class _Source:
    rank: int
    weight: float
    buffers: Buffers
    # The source's mixing rate, then for each bucket whether it comes again.
    closing: np.ndarray
    closed: Transfer
    receives: dict[int, Transfer] = field(default_factory=dict)


class NeighborExchange(Exchange):
    def __init__(self, layout: Layout, topology: Topology, share: bool, run_ahead: bool) -> None:
        """With `run_ahead`, a rank may write its next message while this one is being read."""
        super().__init__(layout)
        self._topology = topology
        share = share and not staging.forced() and all(s.device.type == "cpu" for s in layout.slabs)
        self._shared = self._share(2 if run_ahead else 1) if share else {}
        self._outboxes = self._shared.pop(self.world.rank, []) or [self._allocate()]
        self._readers: list[list[list[Transfer]]] = [
            [[] for _ in layout.buckets] for _ in self._outboxes
        ]
        self._inboxes: list[Buffers] = []
        self._sources: list[_Source] = []
        self._turn = 0
        # Whether the next round has begun during the arrivals of this one.
        self._passing_on = False
        self._rate = 1.0
        self.gains_from_early = len(self._shared) + 1 < self.world.size

    def open(self, number: int) -> None:
        if not self._passing_on:
            self._find_neighbors(number)
        # On a connection that carries both directions, the answer to a handshake queues behind
        # the data that it lets in. So a rank offers its own bucket before it accepts the other's.
        one_way = [source for source in self._sources if source.rank not in self._far]
        for bucket in self.layout.buckets:
            self._listen(bucket, one_way)

    def gains_from_relay(self) -> bool:
        return bool(self.world.thread) and not all(
            transfer.done for source in self._sources for transfer in source.receives.values()
        )

    def pass_on(self, bucket: Bucket, number: int) -> None:
        if not self._passing_on:
            self._find_neighbors(number)
            self._close([], self._far)
        self._passing_on = True
        self.send(bucket)

    def readers(self, bucket: Bucket) -> list[Transfer]:
        return self._readers[self._turn][bucket.index]

    def outgoing(self, block: Block) -> Tensor:
        return self._outboxes[self._turn][block.slab].part(block.span)

    def send(self, bucket: Bucket) -> None:
        buffer = self._outboxes[self._turn][bucket.slab]
        gate = buffer.export(bucket.span) if self._far else None
        self.readers(bucket)[:] = [
            self.channel.send(buffer.wire[bucket.span], peer, bucket.index, gate)
            for peer in self._far
        ]
        self._listen(bucket, self._sources)

    def commit(self, stale: list[Bucket], resend: Callable[[Bucket], None], rate: float) -> None:
        self._rate = rate
        if not self._passing_on:
            self._close(stale, self._far)
        self._passing_on = False
        for bucket in stale:
            resend(bucket)
        # These read the outbox itself, so they hear only once it is final, and say when done.
        self._close(stale, self._near)
        releases = [self.link(RELEASE).receive(bytearray(), peer) for peer in self._near]
        for bucket in self.layout.buckets:
            self.readers(bucket).extend(releases)

    def in_flight(self) -> list[Transfer]:
        return [t for source in self._sources for t in (source.closed, *source.receives.values())]

    def arrivals(self) -> Iterator[Bucket]:
        self._arrived, self._own = self._sources, self._outboxes[self._turn]
        readers = self._readers[self._turn]
        self._turn = (self._turn + 1) % len(self._outboxes)
        far = [source for source in self._arrived if source.receives]
        # With a bucket among them, the wait goes at the pace of the link.
        self.wait([source.closed for source in self._arrived] + [s.receives[0] for s in far])
        for source in far:
            for index in np.flatnonzero(source.closing[1:]).tolist():
                bucket, first = self.layout.buckets[index], source.receives[index]
                into = source.buffers[bucket.slab].wire[bucket.span]
                source.receives[index] = self.channel.receive(into, source.rank, index, first)
        for source in self._arrived:
            # The lazier end of an edge decides, which keeps a symmetric W symmetric.
            source.weight *= min(self._rate, float(source.closing[0]))
        if self.world.recovery.enabled:
            # A neighbor may die in mid-message, and a step cannot be half taken.
            self.wait([transfer for source in far for transfer in source.receives.values()])
        for bucket in self.layout.buckets:
            self.wait([source.receives[bucket.index] for source in far])
            for source in far:
                source.buffers[bucket.slab].admit(bucket.span)
            yield bucket
        for source in self._arrived:
            if source.rank in self._shared:
                self.link(RELEASE).send(b"", source.rank)
        if not (self.world.thread or self.world.recovery.enabled):
            # Nothing would move these while the user's code runs.
            self.wait([transfer for transfers in readers for transfer in transfers])

    def pull(self, block: Block) -> Tensor:
        sources = [(s.weight, s.buffers[block.slab].part(block.span)) for s in self._arrived]
        out = block.wide_scratch("work")
        spare = block.wide_scratch("spare") if len(sources) > 1 else out
        return collectives.pull(self._own[block.slab].part(block.span), sources, out, spare)

    def _find_neighbors(self, number: int) -> None:
        _, sources, destinations = self._topology.neighbors(self.world.rank, number)
        self._near = [peer for peer in destinations if peer in self._shared]
        self._far = [peer for peer in destinations if peer not in self._shared]
        self.gains_from_early = bool(self._far)
        while len(self._inboxes) < len(sources.keys() - self._shared.keys()):
            self._inboxes.append(self._allocate())
        inboxes = iter(self._inboxes)
        self._sources = []
        for peer, weight in sources.items():
            buffers = self._shared[peer][self._turn] if peer in self._shared else next(inboxes)
            closing = np.empty(1 + len(self.layout.buckets))
            closed = self.link(CLOSING).receive(closing, peer)
            self._sources.append(_Source(peer, weight, buffers, closing, closed))

    def _listen(self, bucket: Bucket, sources: list[_Source]) -> None:
        for source in sources:
            if source.rank not in self._shared and bucket.index not in source.receives:
                inbox = source.buffers[bucket.slab]
                source.receives[bucket.index] = self.channel.receive(
                    inbox.wire[bucket.span], source.rank, bucket.index, inbox.vacate()
                )

    def _close(self, stale: list[Bucket], peers: list[int]) -> None:
        closing = np.zeros(1 + len(self.layout.buckets))
        closing[0] = self._rate
        for bucket in stale:
            closing[1 + bucket.index] = 1
        for peer in peers:
            self.link(CLOSING).send(closing, peer)

    def _allocate(self) -> Buffers:
        return {slab: Buffer(slab.zeros(slab.wire)) for slab in self.layout.slabs}

    def _share(self, copies: int) -> dict[int, list[Buffers]]:
        slabs = self.layout.slabs
        sizes = [-(-s.length * s.wire.itemsize // _CACHE_LINE) * _CACHE_LINE for s in slabs]
        memories = shared.share(self.link(RELEASE), copies * sum(sizes), self.activity)
        return {
            peer: [
                {s: Buffer(m.view(s.wire)) for s, m in zip(slabs, copy.split(sizes), strict=True)}
                for copy in memory.chunk(copies)
            ]
            for peer, memory in memories.items()
        }

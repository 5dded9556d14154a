"""Exchanges that average exactly within a group of ranks, each member reducing one shard."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from gossip_mpi._job import runtime
from gossip_mpi._ops import collectives
from gossip_mpi._transport.channel import Gate, Link, Steps, Task
from gossip_mpi._transport.staging import Buffer
from gossip_mpi.optim._exchange import CLOSING, Exchange
from gossip_mpi.optim._layout import Block, Bucket, Layout
from gossip_mpi.topology._derived import Hierarchical


class _GroupExchange(Exchange):
    def __init__(self, layout: Layout, members: range, *, wide: bool) -> None:
        super().__init__(layout)
        self._members = members
        # The progress thread does the reductions, so they are on the host.
        self._outbox = {s: Buffer(s.zeros(s.wire), on_host=True) for s in layout.slabs}
        self._result = {
            s: Buffer(s.zeros(collectives.wide(s.dtype) if wide else s.wire), on_host=True)
            for s in layout.slabs
        }
        self._inboxes = [
            torch.empty(b.span.stop - b.span.start + len(members), dtype=b.slab.wire, device="cpu")
            for b in layout.buckets
        ]
        self._tasks: dict[Bucket, Task] = {}
        self._rate = 1.0

    def open(self, number: int) -> None:
        for buffer in self._result.values():
            # No gate is needed: a task starts after its own copy, which is queued behind these.
            buffer.vacate()

    def readers(self, bucket: Bucket) -> list[Task]:
        return [self._tasks[bucket]] if bucket in self._tasks else []

    def outgoing(self, block: Block) -> Tensor:
        return self._outbox[block.slab].tensor[block.span]

    def in_flight(self) -> list[Task]:
        return list(self._tasks.values())

    def arrivals(self) -> Iterator[Bucket]:
        self.wait(self.in_flight())
        for bucket in self.layout.buckets:
            self._result[bucket.slab].admit(bucket.span)
            yield bucket

    def pull(self, block: Block) -> Tensor:
        mixed, out = self._result[block.slab].tensor[block.span], block.wide_scratch("work")
        return collectives.pull(self.outgoing(block), [(self._rate, mixed)], out, out)

    def _start(self, bucket: Bucket, between: Callable[[Link, Tensor], Steps] | None) -> None:
        outbox = self._outbox[bucket.slab]
        gate: Gate | None = outbox.export(bucket.span)
        steps = _average(
            Link(self.channel, bucket.index),
            self._members,
            outbox.wire[bucket.span],
            self._result[bucket.slab].wire[bucket.span],
            self._inboxes[bucket.index],
            between,
        )
        self._tasks[bucket] = self.channel.spawn(steps, bucket.index, gate)


def _average(
    link: Link,
    members: range,
    message: Tensor,
    result: Tensor,
    inbox: Tensor,
    between: Callable[[Link, Tensor], Steps] | None,
) -> Steps:
    shard = yield from collectives.reduce_shard(link, members, message, "mean", result, inbox)
    if between:
        yield from between(link, shard)
    yield from collectives.share_shards(link, members, result)


class MeanExchange(_GroupExchange):
    """The all-reduce of the baseline. It also finds the parameters that any rank has used."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, range(runtime.size()), wide=False)
        self.used = [False] * len(layout.params)
        self._views = {
            param: view
            for slab, buffer in self._result.items()
            for param, view in slab.views(buffer.tensor).items()
        }

    def means(self) -> dict[Tensor, Tensor]:
        """Waits for the mean of each parameter's message, leaving out those no rank used."""
        for _ in self.arrivals():
            pass
        used = itertools.compress(self.layout.params, self.used)
        return {param: self._views[param].to(param.dtype) for param in used}

    def send(self, bucket: Bucket) -> None:
        self._start(bucket, None)

    def commit(self, stale: list[Bucket], resend: Callable[[Bucket], None], rate: float) -> None:
        buckets, link = self.layout.buckets, self.link(CLOSING)
        flags = torch.tensor([b in stale for b in buckets] + self.used, device="cpu")
        task = self.channel.spawn(collectives.allreduce(link, flags, "max"), link.tag)
        self.wait([task])
        anywhere = task.result.tolist()
        self.used = anywhere[len(buckets) :]
        for bucket in buckets:
            if anywhere[bucket.index]:
                resend(bucket)


class HierarchicalExchange(_GroupExchange):
    """Each rank of a host gossips one shard of the host's mean, so a byte leaves a host once."""

    # Neighbors of neighbors would have to redo a bucket that came again.
    gains_from_early = False

    def __init__(self, layout: Layout, topology: Hierarchical) -> None:
        self._topology = topology
        self._host, self._place = divmod(runtime.rank(), topology._local_size)
        first = self._host * topology._local_size
        super().__init__(layout, range(first, first + topology._local_size), wide=True)
        self._shards: list[dict[int, Tensor]] = [{} for _ in layout.buckets]

    def open(self, number: int) -> None:
        super().open(number)
        self._neighbors = self._topology._between.neighbors(self._host, number)

    def send(self, bucket: Bucket) -> None:
        """Nothing leaves before `commit`, since no closing message could take it back."""

    def commit(self, stale: list[Bucket], resend: Callable[[Bucket], None], rate: float) -> None:
        self._rate = rate
        for bucket in stale:
            resend(bucket)
        _, sources, destinations = self._neighbors
        weights = {self._counterpart(host): weight for host, weight in sources.items()}
        targets = [self._counterpart(host) for host in destinations]
        for bucket in self.layout.buckets:
            kept = self._shards[bucket.index]
            self._start(bucket, partial(_gossip, weights, targets, bucket.slab.wire, kept))

    def _counterpart(self, host: int) -> int:
        return host * len(self._members) + self._place


def _gossip(
    weights: dict[int, float],
    destinations: list[int],
    wire: torch.dtype,
    kept: dict[int, Tensor],
    link: Link,
    shard: Tensor,
) -> Steps:
    def buffer(key: int, dtype: torch.dtype) -> Tensor:
        if key not in kept:
            kept[key] = torch.empty_like(shard, dtype=dtype)
        return kept[key]

    own = buffer(-1, wire).copy_(shard)
    inbox = {peer: buffer(i, wire) for i, peer in enumerate(weights)}
    yield from collectives.swap(link, own, destinations, inbox)
    sources = [(weight, inbox[peer]) for peer, weight in weights.items()]
    out = buffer(-2, shard.dtype)
    shard += collectives.pull(own, sources, out, buffer(-3, shard.dtype) if sources[1:] else out)

"""Averages exactly inside a block of ranks, and gossips between blocks.

A bucket has an *owner* in each block, which takes the block's mean, swaps that with the owners in
the neighboring blocks, and shares the result. So a byte leaves a block once. With a single block
this is the all-reduce. Members on one host read and write each other's memory.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.layout import Bucket, Layout
from gossip_mpi._engine.mixer import NOTE, Closing, Inputs, Pending, RankMixer, Round
from gossip_mpi._ops import collectives
from gossip_mpi._transport.channel import Link, Steps, Task, Transfer
from gossip_mpi._transport.staging import Buffer
from gossip_mpi.topology import Topology

_NOTE_BYTES = 8 * NOTE


class GroupMixer(RankMixer):
    def __init__(self, layout: Layout, wire: Wire, between: Topology, *, share: bool) -> None:
        """`between` is the graph of the blocks."""
        super().__init__(layout, wire)
        self.between = between
        count, rank = self.world.size // between.size, self.world.rank
        self.block, self.place = divmod(rank, count)
        self.members = range(rank - self.place, rank - self.place + count)
        # Each begins with its successor, so that all do not send to one rank at once.
        self.others = [*self.members[self.place + 1 :], *self.members[: self.place]]
        self.dtypes = [wire.dtype(b.dtype) if wire.plain else torch.uint8 for b in layout.buckets]
        # Gossip must not round the block's mean, or the network's average would drift.
        self.results_dtypes = [
            collectives.wide(bucket.dtype) if between.size > 1 or not wire.plain else dtype
            for bucket, dtype in zip(layout.buckets, self.dtypes, strict=True)
        ]
        sizes = [
            wire.parts * bucket.length * dtype.itemsize
            for bucket, dtype in zip(layout.buckets, self.results_dtypes, strict=True)
        ]
        # In shared memory there is one result for each bucket, and its owner holds it.
        held = [max(sizes[first : first + count]) for first in range(0, len(sizes), count)]
        memories = self.share(self.sizes + held) if share else {}
        self.near = memories if all(peer in memories for peer in self.members) else {}
        if self.near:
            self.outboxes = memories[rank][: len(sizes)]
            self.results = [
                Buffer(memories[self.members[i % count]][len(sizes) + i // count].tensor[:size])
                for i, size in enumerate(sizes)
            ]
        else:
            # The progress thread does the reductions, so they are on the host.
            self.outboxes = self.allocate(self.sizes, on_host=True)
            self.results = self.allocate(sizes, on_host=True)
        self.gains_from_early = not self.near or between.size > 1
        self.tasks: dict[Bucket, Task] = {}
        self._spares: dict[tuple[Bucket, object], Tensor] = {}

    def begin(self, number: int) -> Round:
        return _Round(self, number)

    def shards(self, bucket: Bucket, data: Tensor, dtype: torch.dtype) -> dict[int, Tensor]:
        """A buffer's part for each owner of the bucket."""
        if self.near or self.between.size > 1 or not self.wire.plain:
            return {self.members[bucket.index % len(self.members)]: data.view(dtype)}
        # An all-reduce over the network cuts it between all, so that all links carry as much.
        return dict(
            zip(self.members, data.view(dtype).tensor_split(len(self.members)), strict=True)
        )

    def spare(self, bucket: Bucket, name: object, like: Tensor, dtype: torch.dtype) -> Tensor:
        """An owner's buffer that is kept from round to round."""
        if (bucket, name) not in self._spares:
            # Another thread may be the next to write it.
            with torch.inference_mode(False):
                self._spares[bucket, name] = torch.empty_like(like, dtype=dtype)
        return self._spares[bucket, name]


class _Round(Round):
    def __init__(self, mixer: GroupMixer, number: int) -> None:
        self._mixer, self._buckets = mixer, mixer.layout.buckets
        self.gains_from_early = mixer.gains_from_early
        _, sources, destinations = mixer.between.neighbors(mixer.block, number)
        count = len(mixer.members)
        self._sources = {block * count + mixer.place: w for block, w in sources.items()}
        self._destinations = [block * count + mixer.place for block in destinations]
        self._tasks: dict[Bucket, Task] = {}

    def busy(self, bucket: Bucket) -> Pending:
        return [self._mixer.tasks[bucket]] if bucket in self._mixer.tasks else []

    def outbox(self, bucket: Bucket) -> Tensor:
        return self._mixer.outboxes[bucket.index].tensor

    def send(self, bucket: Bucket) -> None:
        self._start(bucket, True, self._sources)

    def close(self, closing: Closing, stale: Collection[Bucket] = ()) -> None:
        mixer, self._rate = self._mixer, closing.rate
        flags = bytes([bucket in stale for bucket in self._buckets] + list(closing.used))
        own = np.frombuffer(np.array(closing.note, np.float64).tobytes() + flags, np.uint8)
        self._settled = mixer.channel.spawn(self._settle(own), mixer.closings.tag)

    def in_flight(self) -> Pending:
        return [self._settled, *self._tasks.values()]

    def arrivals(self) -> Iterator[tuple[Bucket, Inputs]]:
        mixer = self._mixer
        mixer.wait([self._settled])
        flags, heard = self._settled.result
        self.notes = {
            p: np.frombuffer(a[:_NOTE_BYTES].tobytes()).tolist() for p, a in heard.items()
        }
        self.used = flags[len(self._buckets) :].astype(bool).tolist()
        for bucket in self._buckets:
            again = [peer for peer in self._sources if heard[peer][_NOTE_BYTES + bucket.index]]
            if flags[bucket.index] or again:
                self._start(bucket, bool(flags[bucket.index]), again)
        if mixer.interruptible:
            mixer.wait(self.in_flight())
        for bucket in self._buckets:
            mixer.wait([self._tasks[bucket]])
            mixed = mixer.results[bucket.index].admit().view(mixer.results_dtypes[bucket.index])
            yield (
                bucket,
                Inputs(mixer.wire.read(bucket, self.outbox(bucket)), [(self._rate, mixed)]),
            )

    def _settle(self, own: np.ndarray) -> Steps:
        """Returns the flags that any member has raised, and what each rank has said."""
        link, others = self._mixer.closings, self._mixer.others
        heard = {peer: np.empty_like(own) for peer in (*others, *self._sources)}
        yield [link.receive(heard[p], p) for p in others] + [link.send(own, p) for p in others]
        flags = np.maximum.reduce([own, *(heard[peer] for peer in others)])[_NOTE_BYTES:]
        ours = np.concatenate([own[:_NOTE_BYTES], flags])
        yield [link.receive(heard[peer], peer) for peer in self._sources] + [
            link.send(ours, peer) for peer in self._destinations
        ]
        return flags, heard

    def _start(self, bucket: Bucket, reduce: bool, sources: Collection[int]) -> None:
        mixer = self._mixer
        # The result needs no gate of its own: the copy below is queued behind its last use.
        mixer.results[bucket.index].vacate()
        gate = mixer.outboxes[bucket.index].export()
        task = mixer.channel.spawn(self._mix(bucket, reduce, sources), bucket.index, gate)
        self._tasks[bucket] = mixer.tasks[bucket] = task

    def _mix(self, bucket: Bucket, reduce: bool, sources: Collection[int]) -> Steps:
        """A second run redoes the mean if `reduce`, and takes new messages from `sources`."""
        mixer, link = self._mixer, Link(self._mixer.channel, bucket.index)
        rank, wire = mixer.world.rank, mixer.dtypes[bucket.index]

        own = mixer.shards(bucket, mixer.outboxes[bucket.index].wire, wire)
        results = mixer.shards(
            bucket, mixer.results[bucket.index].wire, mixer.results_dtypes[bucket.index]
        )
        owners = [peer for peer in mixer.others if peer in results]

        def swap(give: dict[int, Tensor], take: dict[int, Tensor]) -> list[Transfer]:
            # In shared memory, an empty message says that the numbers are in place.
            return [link.receive(bytearray() if mixer.near else t, p) for p, t in take.items()] + [
                link.send(b"" if mixer.near else t, p) for p, t in give.items()
            ]

        offers = {peer: own[peer] for peer in owners if reduce}
        answers = {peer: results[peer] for peer in owners}
        if rank not in results:
            yield swap(offers, answers)
            return
        result = results[rank]
        spare = functools.partial(mixer.spare, bucket, like=result)
        message = functools.partial(mixer.spare, bucket, like=own[rank], dtype=wire)
        numbers = functools.partial(mixer.wire.numbers, bucket)
        mean = spare("mean", dtype=result.dtype) if mixer.between.size > 1 else result
        if reduce:
            parts = {
                peer: mixer.near[peer][bucket.index].wire.view(wire)
                if mixer.near
                else message(peer)
                for peer in mixer.others
            }
            yield swap(offers, parts)
            terms = [parts.get(peer, own[rank]) for peer in mixer.members]
            yield lambda: collectives.reduce([*map(numbers, terms)], "mean", mean, len(terms))
        if mean is not result:
            sent = mean if mean.dtype == wire else message("sent")
            if sent is not mean:
                yield lambda: mixer.wire.read(bucket, sent).copy_(mean)
            inbox = {peer: message(("from", i)) for i, peer in enumerate(self._sources)}
            asked = {peer: inbox[peer] for peer in sources}
            yield from collectives.swap(link, sent, self._destinations if reduce else (), asked)
            scratch = spare("scratch", dtype=result.dtype) if len(inbox) > 1 else result

            def gossip() -> None:
                theirs = [(weight, numbers(inbox[peer])) for peer, weight in self._sources.items()]
                collectives.pull(numbers(sent), theirs, result, scratch).add_(mean)

            yield gossip
        yield swap(dict.fromkeys(mixer.others, result), answers)

"""Averages exactly inside a block of ranks, and gossips between blocks.

A bucket has an *owner* in each block, which takes the block's mean, swaps that with the owners in
the neighboring blocks, and shares the result. So a byte leaves a block once. With a single block
this is the all-reduce. Members on one host read and write each other's memory, and
GPUs do the arithmetic on a side stream.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.layout import Bucket, Layout
from gossip_mpi._engine.mixer import Closing, Inputs, Pending, RankMixer, Round, any_of
from gossip_mpi._engine.packing import Flat
from gossip_mpi._engine.schedule import Turn
from gossip_mpi._ops import collectives
from gossip_mpi._transport import streams
from gossip_mpi._transport.channel import Gate, Link, Steps, Task, Transfer
from gossip_mpi._transport.staging import Buffer
from gossip_mpi.topology import Topology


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
        forms = [*map(self._form_of_result, layout.buckets)]
        self.results_dtypes, sizes = [dtype for dtype, _ in forms], [size for _, size in forms]
        # In shared memory there is one result for each bucket, and its owner holds it.
        held = [max(sizes[first : first + count]) for first in range(0, len(sizes), count)]
        memories = self.share(self.sizes + held) if share else {}
        self.near = memories if all(peer in memories for peer in self.members) else {}
        if self.near:
            self.channel.in_memory = frozenset(self.others)
            self.outboxes = memories[rank][: len(sizes)]
            self.results = [
                memories[self.members[i % count]][len(sizes) + i // count][:size]
                for i, size in enumerate(sizes)
            ]
        else:
            self.outboxes, self.results = self.allocate(self.sizes), self.allocate(sizes)
        # For each bucket, each owner's part of this rank's message, and of the result.
        self.offers = [*map(self._shards, layout.buckets, self.outboxes, self.dtypes)]
        self.answers = [*map(self._shards, layout.buckets, self.results, self.results_dtypes)]
        self.gains_from_early = not self.near or between.size > 1
        self.tasks: dict[Bucket, Task] = {}
        self._spares: dict[tuple[Bucket, object], Tensor] = {}
        self._buffers: dict[Tensor, Buffer] = {}

    def begin(self, turn: Turn) -> Round:
        return GroupRound(self, turn)

    def owner(self, bucket: Bucket) -> int:
        return self.members[bucket.index % len(self.members)]

    def staged(self, tensor: Tensor) -> Buffer:
        """MPI's way to a tensor that is kept from round to round."""
        if tensor not in self._buffers:
            with torch.inference_mode(False):
                self._buffers[tensor] = Buffer(tensor)
        return self._buffers[tensor]

    def spare(self, bucket: Bucket, name: object, like: Tensor) -> Tensor:
        """An owner's buffer that is kept from round to round."""
        if (bucket, name) not in self._spares:
            # Another thread may be the next to write it.
            with torch.inference_mode(False):
                self._spares[bucket, name] = torch.empty_like(like)
        return self._spares[bucket, name]

    def _form_of_result(self, bucket: Bucket) -> tuple[torch.dtype, int]:
        """Its dtype and its bytes."""
        # Gossip must not round the block's mean, or the network's average would drift.
        widens = self.between.size > 1 or not self.wire.plain
        dtype = collectives.wide(bucket.dtype) if widens else self.dtypes[bucket.index]
        return dtype, self.wire.parts * bucket.length * dtype.itemsize

    def _shards(self, bucket: Bucket, data: Tensor, dtype: torch.dtype) -> dict[int, Tensor]:
        if self.near or self.between.size > 1 or not self.wire.plain:
            return {self.owner(bucket): data.view(dtype)}
        # An all-reduce over the network cuts it between all, so that all links carry as much.
        return dict(
            zip(self.members, data.view(dtype).tensor_split(len(self.members)), strict=True)
        )


class GroupRound(Round):
    def __init__(self, mixer: GroupMixer, turn: Turn) -> None:
        self._mixer, self._buckets = mixer, mixer.layout.buckets
        self.gains_from_early = mixer.gains_from_early
        _, sources, destinations = mixer.between.neighbors(mixer.block, turn.number)
        count = len(mixer.members)
        self._sources = {block * count + mixer.place: w for block, w in sources.items()}
        self._destinations = [block * count + mixer.place for block in destinations]
        self._tasks: dict[Bucket, Task] = {}
        self._arrived_at = 0.0

    def busy(self, bucket: Bucket) -> Pending:
        return [self._mixer.tasks[bucket]] if bucket in self._mixer.tasks else []

    def outbox(self, bucket: Bucket) -> Tensor:
        return self._mixer.outboxes[bucket.index]

    def send(self, bucket: Bucket, written: Gate | None = None) -> None:
        self._start(bucket, True, self._sources, written)

    def close(self, closing: Closing) -> None:
        self._mixing_rate = closing.mixing_rate
        self._settled = self._mixer.channel.spawn(self._settle(closing), self._mixer.closings.tag)

    def in_flight(self) -> Pending:
        return [self._settled, *self._tasks.values()]

    def arrived_at(self) -> float:
        return self._arrived_at

    def arrivals(self) -> Iterator[tuple[Bucket, Inputs]]:
        mixer = self._mixer
        mixer.wait([self._settled])
        ours, heard = self._settled.result
        self.notes, self.used = {peer: closing.note for peer, closing in heard.items()}, ours.used
        for bucket in self._buckets:
            again = [peer for peer in self._sources if heard[peer].stale[bucket.index]]
            self._make_final(bucket, bool(ours.stale[bucket.index]), again)
        if mixer.interruptible:
            mixer.wait(self.in_flight())
        for bucket in self._buckets:
            self._take_result(bucket)
            own = mixer.wire.read(bucket, self.outbox(bucket))
            yield bucket, Inputs(own, [(self._mixing_rate, self._mixed(bucket))])

    def _mixed(self, bucket: Bucket) -> Flat:
        return self._result(bucket)

    def _make_final(self, bucket: Bucket, stale: bool, again: Collection[int]) -> None:
        if stale or again:
            self._start(bucket, stale, again)

    def _take_result(self, bucket: Bucket) -> None:
        self._mixer.wait([self._tasks[bucket]])
        for shard in self._of_others(self._mixer.answers, bucket).values():
            self._mixer.staged(shard).admit()

    def _result(self, bucket: Bucket) -> Tensor:
        return self._mixer.results[bucket.index].view(self._mixer.results_dtypes[bucket.index])

    def _take_mean(self, bucket: Bucket, messages: list[Tensor], mean: Tensor) -> None:
        terms = [self._mixer.wire.numbers(bucket, message) for message in messages]
        collectives.reduce(terms, "mean", mean, len(terms))

    def _of_others(self, shards: list[dict[int, Tensor]], bucket: Bucket) -> dict[int, Tensor]:
        owners = shards[bucket.index]
        return {peer: owners[peer] for peer in self._mixer.others if peer in owners}

    def _settle(self, own: Closing) -> Steps:
        """Returns our closing, with the flags that any member has raised, and each peer's."""
        link, heard = self._mixer.closings, {}

        def swap(closing: Closing, to: Collection[int], sources: Collection[int]) -> Steps:
            data = closing.packed()
            inbox = {peer: bytearray(len(data)) for peer in sources}
            yield [link.receive(inbox[p], p) for p in sources] + [link.send(data, p) for p in to]
            heard.update({p: Closing.unpacked(inbox[p], len(self._buckets)) for p in sources})

        yield from swap(own, self._mixer.others, self._mixer.others)
        _, _, used, stale = zip(own, *heard.values(), strict=True)
        ours = own._replace(used=any_of(used), stale=any_of(stale))
        yield from swap(ours, self._destinations, self._sources)
        return ours, heard

    def _start(
        self, bucket: Bucket, reduce: bool, sources: Collection[int], written: Gate | None = None
    ) -> None:
        offers = self._of_others(self._mixer.offers, bucket) if reduce else {}
        # When the gate opens, the GPU has also read the last result for the last time.
        gate = streams.mark(bucket.device)
        for shard in offers.values():
            gate = self._mixer.staged(shard).export()
        self._spawn(bucket, self._mix(bucket, offers, reduce, sources), written or gate)

    def _spawn(self, bucket: Bucket, steps: Steps, gate: Gate | None) -> None:
        task = self._mixer.channel.spawn(self._timed(steps), bucket.index, gate)
        self._tasks[bucket] = self._mixer.tasks[bucket] = task

    def _timed(self, steps: Steps) -> Steps:
        result = yield from steps
        self._arrived_at = time.monotonic()
        return result

    def _mix(
        self, bucket: Bucket, offers: dict[int, Tensor], reduce: bool, sources: Collection[int]
    ) -> Steps:
        """A second run redoes the mean if `reduce`, and takes new messages from `sources`."""
        mixer, rank = self._mixer, self._mixer.world.rank
        swap = functools.partial(self._swap, bucket, in_place=bool(mixer.near))
        answers = self._of_others(mixer.answers, bucket)
        if rank not in mixer.answers[bucket.index]:
            yield swap(offers, answers)
            return
        own, result = mixer.offers[bucket.index][rank], mixer.answers[bucket.index][rank]
        gossips = mixer.between.size > 1
        with aside(bucket):
            mean = mixer.spare(bucket, "mean", result) if gossips else result
            parts = {
                peer: mixer.near[peer][bucket.index].view(own.dtype)
                if mixer.near
                else mixer.spare(bucket, peer, own)
                for peer in mixer.others
            }

        @aside(bucket)
        def take_mean() -> None:
            if not mixer.near:
                for part in parts.values():
                    mixer.staged(part).admit()
            self._take_mean(bucket, [parts.get(peer, own) for peer in mixer.members], mean)

        if reduce:
            yield swap(offers, parts)
            yield take_mean
        if gossips:
            yield from self._gossip(bucket, mean, reduce, sources)
        yield swap(dict.fromkeys(mixer.others, result), answers, computed=result)

    def _gossip(self, bucket: Bucket, mean: Tensor, sends: bool, sources: Collection[int]) -> Steps:
        """Makes the result from the block's mean, and those of the blocks of `sources`."""
        mixer, result = self._mixer, self._result(bucket)
        own = mixer.offers[bucket.index][mixer.world.rank]
        numbers = functools.partial(mixer.wire.numbers, bucket)
        with aside(bucket):
            sent = mean if mean.dtype == own.dtype else mixer.spare(bucket, "sent", own)
            inbox = {p: mixer.spare(bucket, ("from", i), own) for i, p in enumerate(self._sources)}
            scratch = mixer.spare(bucket, "scratch", result) if len(inbox) > 1 else result

        @aside(bucket)
        def round_for_the_wire() -> None:
            mixer.wire.read(bucket, sent).copy_(mean)

        @aside(bucket)
        def pull() -> None:
            for peer in sources:
                mixer.staged(inbox[peer]).admit()
            theirs = [(weight, numbers(inbox[peer])) for peer, weight in self._sources.items()]
            collectives.pull(numbers(sent), theirs, result, scratch).add_(mean)

        if sent is not mean:
            yield round_for_the_wire
        give = dict.fromkeys(self._destinations if sends else (), sent)
        yield self._swap(bucket, give, {peer: inbox[peer] for peer in sources}, computed=sent)
        yield pull

    def _swap(
        self,
        bucket: Bucket,
        give: Mapping[int, Tensor],
        take: Mapping[int, Tensor],
        *,
        computed: Tensor | None = None,
        in_place: bool = False,
    ) -> list[Transfer]:
        """What it gives has been exported, or else has just been `computed` on the side stream."""
        link, staged = Link(self._mixer.channel, bucket.index), self._mixer.staged
        if in_place:
            # In shared memory, an empty message says that the numbers are there.
            return [link.receive(bytearray(), p) for p in take] + [link.send(b"", p) for p in give]
        with aside(bucket):
            gate = staged(computed).export() if computed is not None and give else None
            return [
                link.receive(staged(t).wire, p, staged(t).vacate()) for p, t in take.items()
            ] + [link.send(staged(t).wire, p, gate) for p, t in give.items()]


def aside(bucket: Bucket) -> Any:
    """Goes around, or decorates, what a task asks of the GPU."""
    return streams.using(streams.side(bucket.device, streams.REDUCE))

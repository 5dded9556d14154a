"""The mixer for agents that all live in one process: W as a matrix product."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gossip_mpi._engine import owners
from gossip_mpi._engine.codecs import Quantized, Wire
from gossip_mpi._engine.layout import Bucket, Layout
from gossip_mpi._engine.mixer import Closing, Inputs, Mixer, Round, any_of
from gossip_mpi._engine.owners import Errors
from gossip_mpi._engine.schedule import Turn
from gossip_mpi._ops.collectives import wide
from gossip_mpi._transport.channel import Gate
from gossip_mpi.topology import Topology


class Table:
    """All agents' messages. Every agent sends before any asks for its arrivals."""

    def __init__(
        self, layout: Layout, wire: Wire, topology: Topology | None, size: int, errors: Errors
    ) -> None:
        self._buckets, self._wire, self._topology = layout.buckets, wire, topology
        self._errors = errors if topology is None and owners.serves(layout, wire, size) else None
        self.rows = [
            torch.zeros(size, wire.nbytes(b), dtype=torch.uint8, device=b.device).unbind()
            for b in layout.buckets
        ]
        self.said: dict[int, Closing] = {}
        self._count = 0

    def mixed(self, count: int, turn: Turn) -> tuple[list[tuple[Tensor, ...]], bytes]:
        """In round `count`: Wz by bucket and agent, and which parameters any agent has used."""
        if count != self._count:
            used = any_of([closing.used for closing in self.said.values()])
            self._count = count
            self._mixed = [self._mix(bucket, turn) for bucket in self._buckets], used
        return self._mixed

    def _mix(self, bucket: Bucket, turn: Turn) -> tuple[Tensor, ...]:
        if self._errors is not None:
            rows, key = self.rows[bucket.index], (turn.fragment, bucket.index)
            mean: Any = self._wire.read(bucket, torch.empty_like(rows[0]))
            before, carries = self._errors.get(key), cast(Quantized, self._wire).carries_errors
            self._errors[key] = owners.round_mean(list(rows), mean, before, carries=carries)
            return (mean.unpacked(),) * len(rows)
        sent = torch.stack([self._wire.numbers(bucket, row) for row in self.rows[bucket.index]])
        return _mixed(sent, bucket, self._topology, turn.number).unbind()


def _mixed(sent: Tensor, bucket: Bucket, topology: Topology | None, number: int) -> Tensor:
    """Wz, from a row for each agent. Without a topology, the mean as an all-reduce rounds it."""
    z = sent.to(wide(bucket.dtype))
    if topology is None:
        return z.mean(0).to(sent.dtype).expand_as(z)
    step = number % topology.period if topology.period else number
    # Relative to one agent, so that nothing changes where all agree.
    return z + _without_identity(topology, step, z.dtype, z.device) @ (z - z[0])


@functools.lru_cache(maxsize=16)
def _without_identity(
    topology: Topology, step: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    matrix = topology.matrix(step)
    matrix[np.diag_indices_from(matrix)] -= 1
    dense = torch.from_numpy(matrix).to(device, dtype)
    return dense.to_sparse() if np.count_nonzero(matrix) < matrix.size / 20 else dense


class DenseMixer(Mixer):
    """One simulated agent's mixer. It exchanges through the `Table` that all agents share."""

    def __init__(self, layout: Layout, wire: Wire, table: Table, rank: int) -> None:
        super().__init__(layout, wire)
        self.table, self.rank, self._counts = table, rank, itertools.count(1)

    def begin(self, turn: Turn) -> Round:
        return _Round(self, next(self._counts), turn)


class _Round(Round):
    def __init__(self, mixer: DenseMixer, count: int, turn: Turn) -> None:
        self._mixer, self._which, self.notes = mixer, (count, turn), {}

    def outbox(self, bucket: Bucket) -> Tensor:
        return self._mixer.table.rows[bucket.index][self._mixer.rank]

    def send(self, bucket: Bucket, written: Gate | None = None) -> None:
        pass

    def close(self, closing: Closing) -> None:
        self._closing = self._mixer.table.said[self._mixer.rank] = closing

    def arrivals(self) -> Iterator[tuple[Bucket, Inputs]]:
        mixer = self._mixer
        mixed, self.used = mixer.table.mixed(*self._which)
        for bucket, rows in zip(mixer.layout.buckets, mixed, strict=True):
            own = mixer.wire.read(bucket, self.outbox(bucket))
            yield bucket, Inputs(own, [(self._closing.mixing_rate, rows[mixer.rank])])


class StackMixer(Mixer, Round):
    """For all agents at once, where each parameter is whole and has a row for each of them."""

    def __init__(self, layout: Layout, wire: Wire, topology: Topology | None, size: int) -> None:
        super().__init__(layout, wire)
        self._topology, self._size, self.notes = topology, size, {}
        self._outboxes = Table(layout, wire, topology, 1, {}).rows

    def begin(self, turn: Turn) -> Round:
        self._number = turn.number
        return self

    def outbox(self, bucket: Bucket) -> Tensor:
        return self._outboxes[bucket.index][0]

    def send(self, bucket: Bucket, written: Gate | None = None) -> None:
        pass

    def close(self, closing: Closing) -> None:
        self._mixing_rate, self.used = closing.mixing_rate, closing.used

    def arrivals(self) -> Iterator[tuple[Bucket, Inputs]]:
        for bucket in self.layout.buckets:
            own = self.wire.numbers(bucket, self.outbox(bucket))
            stacks = own.split(
                [piece.length for piece in bucket.pieces] * (len(own) // bucket.length)
            )
            mixed = [
                _mixed(z.view(self._size, -1), bucket, self._topology, self._number) for z in stacks
            ]
            yield (
                bucket,
                Inputs(own, [(self._mixing_rate, torch.cat([z.reshape(-1) for z in mixed]))]),
            )

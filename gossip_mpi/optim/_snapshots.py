"""Copies of delayed messages, for a checkpoint or until the ranks have connected."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.exchange import Writer
from gossip_mpi._engine.kernels import Flags, Frame, Pass, Shaped
from gossip_mpi._engine.layout import Bucket
from gossip_mpi._engine.packing import Flat
from gossip_mpi.optim._plan import Connection, Plan


class Snapshot:
    """The numbers that travel, shaped like the parameters. Only those of `fragments` are set."""

    def __init__(self, copies: dict[Tensor, Tensor], fragments: Collection[int] = ()) -> None:
        self.copies, self.fragments = copies, set(fragments)

    @classmethod
    def blank(cls, plan: Plan, wire: Wire) -> Snapshot:
        mixed = set(plan.layout.params)
        return cls(
            {
                p: p.new_zeros(p.shape if p in mixed else 0, dtype=wire.dtype(p.dtype))
                for p in plan.trained
            }
        )

    @classmethod
    def in_flight(cls, connection: Connection, wire: Wire) -> Snapshot:
        snapshot = cls.blank(connection.plan, wire)
        for exchange in connection.exchanges:
            for bucket, slot in zip(exchange.fragment, exchange.layout.buckets, strict=True):
                if exchange.round:
                    snapshot._keep(bucket, wire.numbers(bucket, exchange.round.outbox(slot)))
        return snapshot

    def add(self, plan: Plan, fragment: int, wire: Wire, writer: Writer) -> None:
        """Takes a fragment's message as it would be sent now."""
        for bucket in plan.layout.fragments[fragment]:
            data = torch.zeros(wire.nbytes(bucket), dtype=torch.uint8, device=bucket.device)
            writer.message(bucket, z := wire.blank(bucket, data))
            wire.seal(bucket, z, data)
            self._keep(bucket, wire.numbers(bucket, data))
        self.fragments.add(fragment)

    def message(self, bucket: Bucket, z: Flat, *, compare: bool = False) -> Flags:
        """Writes the stored copies into z, in place of the message that the rule would compute."""

        def copy(frame: Frame) -> None:
            frame.emit("z", frame.read("copy", widened=True), compare=compare)

        flags = Flags()
        for piece in bucket.pieces[:1]:
            copies = Shaped(self.copies.__getitem__, self.copies[piece.param].dtype)
            columns: Any = {"z": z, "copy": copies}.__getitem__
            Pass(copy, bucket, columns).run(bucket, bucket.pieces, columns, flags)
        return flags

    def _keep(self, bucket: Bucket, flat: Tensor) -> None:
        for piece in bucket.pieces:
            target = self.copies[piece.param].view(-1)[piece.offset :][: piece.length]
            target.copy_(flat[piece.start :][: piece.length])

"""Copies of delayed messages, for a checkpoint or until the ranks have connected."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.exchange import Exchange, Writer
from gossip_mpi._engine.flags import Flags
from gossip_mpi._engine.kernels import Frame, Pass, Shaped
from gossip_mpi._engine.layout import Bucket, Layout
from gossip_mpi._engine.packing import Flat
from gossip_mpi.rule import Agent


class Snapshot:
    """The numbers that travel, shaped like the parameters. Only those of `fragments` are set.

    A message of several parts has them along a new first dimension.
    """

    def __init__(self, copies: dict[Tensor, Tensor], fragments: Collection[int] = ()) -> None:
        self.copies, self.fragments = copies, set(fragments)

    @classmethod
    def blank(cls, layout: Layout, trained: Collection[Tensor], wire: Wire) -> Snapshot:
        mixed, parts = set(layout.params), (wire.parts,) if wire.parts > 1 else ()
        shapes = {param: (*parts, *param.shape) if param in mixed else (0,) for param in trained}
        return cls(
            {p: p.new_zeros(shape, dtype=wire.dtype(p.dtype)) for p, shape in shapes.items()}
        )

    @classmethod
    def in_flight(cls, exchanges: list[Exchange], trained: Collection[Tensor]) -> Snapshot:
        layout, wire = exchanges[0].layout, exchanges[0].wire
        snapshot = cls.blank(layout, trained, wire)
        for exchange in exchanges:
            for bucket, slot in zip(exchange.fragment, layout.buckets, strict=True):
                if exchange.round:
                    snapshot._keep(bucket, wire.numbers(bucket, exchange.round.outbox(slot)))
        return snapshot

    def trained(self, agent: Agent) -> dict[Tensor, int]:
        """The parameters that were trained when it was taken, each with its group's index."""
        groups = enumerate(agent.param_groups)
        return {p: index for index, group in groups for p in group["params"] if p in self.copies}

    def add(
        self, buckets: list[Bucket], fragment: int, wire: Wire, writer: Writer
    ) -> list[tuple[Bucket, Flat]]:
        """Takes a fragment's message as it would be sent now, and returns it."""
        messages = []
        for bucket in buckets:
            data = torch.zeros(wire.nbytes(bucket), dtype=torch.uint8, device=bucket.device)
            writer.message(bucket, z := wire.blank(bucket, data), Flags())
            wire.seal(bucket, z, data)
            self._keep(bucket, wire.numbers(bucket, data))
            messages.append((bucket, wire.read(bucket, data)))
        self.fragments.add(fragment)
        return messages

    def message(self, bucket: Bucket, z: Flat, flags: Flags, *, compare: bool = False) -> None:
        """Writes the stored copies into z, in place of the message that the rule would compute."""

        def copy(frame: Frame) -> None:
            frame.emit("z", frame.read("copy", widened=True), compare=compare)

        if not bucket.pieces:
            return
        param = bucket.pieces[0].param
        for part in range(len(self._parts(param))):
            copies = Shaped(lambda p, i=part: self._parts(p)[i], self.copies[param].dtype)  # type: ignore[misc]
            into = z[part * bucket.length : (part + 1) * bucket.length]
            columns: Any = {"z": into, "copy": copies}.__getitem__
            Pass(copy, bucket, columns).run(bucket, bucket.pieces, columns, flags)

    def _parts(self, param: Tensor) -> Tensor:
        return self.copies[param].view(-1, *param.shape)

    def _keep(self, bucket: Bucket, flat: Tensor) -> None:
        for piece in bucket.pieces:
            parts = self.copies[piece.param].view(-1, piece.param.numel())
            sent = flat.view(len(parts), -1)[:, piece.start :][:, : piece.length]
            parts[:, piece.offset :][:, : piece.length] = sent

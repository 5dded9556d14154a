"""A delayed message outside the exchange: in a checkpoint, or on its way back from one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.exchange import Exchange
from gossip_mpi._engine.kernels import Flags, Frame, Pass, Shaped
from gossip_mpi._engine.layout import Bucket


def of(
    params: Iterable[Tensor], references: Mapping[Tensor, Tensor], wire: Wire
) -> dict[Tensor, Tensor]:
    """The parameters as they would be sent now."""
    return {p: (p - references.get(p, 0)).to(wire.dtype(p.dtype)) for p in params}


def in_flight(exchange: Exchange) -> dict[Tensor, Tensor]:
    """A copy of each parameter's message in the open round."""
    assert exchange.round
    copies: dict[Tensor, Tensor] = {}
    for bucket in exchange.layout.buckets:
        flat = exchange.mixer.wire.read(bucket, exchange.round.outbox(bucket))
        for piece in bucket.pieces:
            if piece.param not in copies:
                copies[piece.param] = flat.new_empty(piece.param.shape)
            target = copies[piece.param].view(-1)[piece.offset :][: piece.length]
            target.copy_(flat[piece.start :][: piece.length])
    empty = [param for param in exchange.layout.params if param not in copies]
    return copies | {param: torch.empty_like(param.detach()) for param in empty}


class Writer:
    """Sends such copies as they are."""

    def __init__(self, copies: Mapping[Tensor, Tensor]) -> None:
        self._copies = copies

    def message(self, bucket: Bucket, z: Tensor, *, compare: bool = False) -> Flags:
        def copy(frame: Frame) -> None:
            frame.emit("z", frame.read("copy"), compare=compare)

        columns = {"z": z, "copy": Shaped(self._copies.__getitem__, z.dtype)}.__getitem__
        Pass(copy, bucket, columns).run(bucket, bucket.pieces, columns, flags := Flags())  # type: ignore[arg-type]
        return flags

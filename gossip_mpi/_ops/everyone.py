"""Operations over all ranks, on tensors, arrays and numbers. Every rank calls each, in order."""

from __future__ import annotations

import json
import operator
from typing import Any

import numpy as np
import torch

from gossip_mpi._job import runtime
from gossip_mpi._ops import collectives
from gossip_mpi._ops.calls import call
from gossip_mpi._ops.operands import operand_of
from gossip_mpi._transport.channel import Link, Steps
from gossip_mpi.errors import GossipError


def barrier(*, async_op: bool = False) -> Any:
    """Returns once every rank has called it."""
    return call("barrier", collectives.agree, lambda _: None, async_op)


def allreduce(x: Any, *, op: str, async_op: bool = False) -> Any:
    """The "sum", "mean", "min" or "max" of x over all ranks, with the same bits on each."""
    return reduce_for(f"allreduce(op={op!r})", x, op, async_op)


def reduce_for(what: str, x: Any, op: str, async_op: bool = False) -> Any:
    if op not in collectives.REDUCTIONS:
        raise ValueError(f"op {op!r} is unknown; use 'sum', 'mean', 'min' or 'max'")
    operand = operand_of(x, copy=async_op)
    host = operand.as_float().host if op == "mean" else operand.host
    if op == "sum" and host.dtype == torch.bool:
        host = host.long()
    # An op that torch lacks for this dtype fails here, on every rank, and not in mid-exchange.
    collectives.REDUCTIONS[op](host.new_zeros(1), host.new_zeros(1))

    def steps(link: Link, header: str) -> Steps:
        yield from collectives.agree(link, header)
        return (yield from collectives.allreduce(link, host.view(-1), op)).view(host.shape)

    return call(what, steps, operand.restore, async_op, operand.describe())


def broadcast(x: Any, root: int = 0, *, async_op: bool = False) -> Any:
    """The root's x. The other ranks pass any value of the same shape and dtype."""
    return broadcast_for(f"broadcast(root={root})", x, root, async_op)


def broadcast_for(what: str, x: Any, root: int, async_op: bool = False) -> Any:
    if not 0 <= operator.index(root) < runtime.size():
        raise ValueError(f"root is {root}; give a rank from 0 to {runtime.size() - 1}")
    with torch.inference_mode(False):
        operand = operand_of(x, copy=True)

    job = runtime.world()
    source = job.first_number(root)

    def steps(link: Link, header: str) -> Steps:
        # After a loss, the same number may mean another rank.
        yield from collectives.agree(link, header + f" from first rank {source}" * (source != root))
        members = job.recovery.members
        if source not in members:
            raise GossipError(f"the root of {what} has died, and its value with it")
        yield from collectives.broadcast(link, operand.host, members.index(source))
        return operand.host

    return call(what, steps, operand.restore, async_op, operand.describe())


def allgather(x: Any, *, async_op: bool = False) -> Any:
    """Every rank's x, as a list in rank order. First dimensions may differ."""
    return _allgather_for("allgather", x, async_op)


def _allgather_for(what: str, x: Any, async_op: bool = False) -> Any:
    operand = operand_of(x, copy=True)

    def steps(link: Link, header: str) -> Steps:
        rank = link.channel.world.rank
        others = [peer for peer in range(link.channel.world.size) if peer != rank]
        yield from collectives.agree(link, header)
        inbox = yield from collectives.gather(link, operand.host, others, others)
        return {**inbox, rank: operand.host}

    return call(what, steps, operand.in_rank_order, async_op, operand.describe(any_length=True))


def allgather_objects(value: Any, what: str) -> list[Any]:
    """Every rank's JSON value. Ranks that give another `what` all raise."""
    text = np.frombuffer(json.dumps(value).encode(), dtype=np.uint8)
    return [json.loads(part.tobytes()) for part in _allgather_for(what, text)]

"""A `torch.distributed` process group that runs on this library's operations.

Frameworks gather their metrics through `torch.distributed`. On this group they need no address or
port, and a call that only some ranks make is reported, where gloo or NCCL would hang.
"""

from __future__ import annotations

import os
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from gossip_mpi._job import runtime
from gossip_mpi._job.workers import in_worker
from gossip_mpi._ops import everyone
from gossip_mpi.errors import GossipError

_BACKEND = "gossip"
_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max"}


def start() -> None:
    """Joins the job, and starts `torch.distributed` on it unless the program already has."""
    runtime.init()
    if in_worker():
        return
    if runtime.replica_size() > 1:
        raise GossipError(
            "the adapters need a whole model on each rank; with gm.replica_mesh(), write the loop "
            "yourself"
        )
    rank, size = runtime.rank(), runtime.size()
    if not dist.is_initialized():
        dist.Backend.register_backend(_BACKEND, _Group, devices=["cpu", "cuda"])
        dist.init_process_group(_BACKEND, store=_STORE, rank=rank, world_size=size)
    if (dist.get_rank(), dist.get_world_size()) != (rank, size):
        raise GossipError(
            f"this process is rank {dist.get_rank()} of {dist.get_world_size()} in "
            f"torch.distributed, but rank {rank} of {size} in MPI. Start the script with "
            "gossip-mpi run or srun, in place of torchrun or accelerate launch."
        )


def start_for_accelerate() -> None:
    """Accelerate reads its place from torchrun's variables."""
    start()
    os.environ.update(
        RANK=str(runtime.rank()),
        WORLD_SIZE=str(runtime.size()),
        LOCAL_RANK=str(runtime.local_rank()),
        LOCAL_WORLD_SIZE=str(runtime.local_size()),
    )
    # It insists on an address, though it connects to none once a group exists.
    os.environ.setdefault("MASTER_ADDR", "localhost")
    if not torch.cuda.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"


def reduction(op: Any) -> str:
    """Our name for a `ReduceOp`."""
    if (name := getattr(op, "op", op).name) not in _OPS:
        _refuse(f"ReduceOp.{name}")
    return _OPS[name]


def _refuse(what: str) -> NoReturn:
    raise GossipError(
        f"the process group of gossip_mpi's adapters does not offer {what}. Call "
        "torch.distributed.init_process_group yourself before you import the adapter."
    )


def _done(result: Any) -> dist.Work:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


class _Group(dist.ProcessGroup):
    def __init__(self, store: object, rank: int, size: int, timeout: object) -> None:
        if size != runtime.size():
            _refuse("groups of some ranks")
        super().__init__(rank, size)  # type: ignore[call-arg]

    def getBackendName(self) -> str:
        return _BACKEND

    @property
    def group_name(self) -> Any:
        return dist.distributed_c10d._world.pg_names[self]

    def barrier(self, *_: Any, **__: Any) -> dist.Work:
        everyone.barrier()
        return _done(None)

    def broadcast(self, tensors: Any, opts: Any, *_: Any) -> dist.Work:  # type: ignore[override]
        for tensor in tensors:
            tensor.data.copy_(everyone.broadcast(tensor.detach(), opts.rootRank))
        return _done(tensors)

    def allreduce(self, tensors: Any, opts: Any, *_: Any) -> dist.Work:  # type: ignore[override]
        for tensor in tensors:
            tensor.data.copy_(everyone.allreduce(tensor.detach(), op=reduction(opts.reduceOp)))
        return _done(tensors)

    def allgather(self, outputs: Any, inputs: Any, *_: Any) -> dist.Work:
        for places, tensor in zip(outputs, inputs, strict=True):
            parts = everyone.allgather(tensor.detach().reshape(-1))
            for place, part in zip(places, parts, strict=True):
                place.data.copy_(part.view(place.shape))
        return _done(outputs)

    def all_gather_single(self, output: Tensor, own: Tensor, *_: Any) -> dist.Work:
        return self.allgather([output.view(self.size(), -1).unbind()], [own])

    # Its name before torch 2.13.
    _allgather_base = all_gather_single  # type: ignore[assignment]


class _NoStore(dist.Store):
    """Another backend would wait here for addresses that never come."""

    def set(self, *_: Any) -> NoReturn:
        _refuse("groups on another backend")

    get = add = wait = set  # type: ignore[assignment]


_STORE = _NoStore()

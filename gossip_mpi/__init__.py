"""Decentralized PyTorch training over MPI. Importing this starts neither MPI nor torch."""

import importlib
from typing import TYPE_CHECKING, Any

from gossip_mpi._job.runtime import device, init, local_rank, local_size, rank, shutdown, size
from gossip_mpi.errors import GossipError

if TYPE_CHECKING:
    from gossip_mpi import checkpoint, data, optim, topology
    from gossip_mpi._ops.calls import Handle
    from gossip_mpi._ops.everyone import allgather, allreduce, barrier, broadcast
    from gossip_mpi._ops.models import averaged, consensus_distance
    from gossip_mpi._ops.neighbors import neighbor_allgather, neighbor_allreduce
    from gossip_mpi._ops.objects import allgather_object, broadcast_object
    from gossip_mpi._ops.replicas import replica_mesh
    from gossip_mpi._ops.survival import on_loss
    from gossip_mpi._ops.windows import PushSum, Window
    from gossip_mpi._run_log.writer import RunLog
    from gossip_mpi._simulation import simulate

__version__ = "0.1.0"
__all__ = [
    "GossipError",
    "Handle",
    "PushSum",
    "RunLog",
    "Window",
    "allgather",
    "allgather_object",
    "allreduce",
    "averaged",
    "barrier",
    "broadcast",
    "broadcast_object",
    "checkpoint",
    "consensus_distance",
    "data",
    "device",
    "init",
    "local_rank",
    "local_size",
    "neighbor_allgather",
    "neighbor_allreduce",
    "on_loss",
    "optim",
    "rank",
    "replica_mesh",
    "shutdown",
    "simulate",
    "size",
    "topology",
]
_HOMES = {
    "Handle": "_ops.calls",
    "PushSum": "_ops.windows",
    "RunLog": "_run_log.writer",
    "Window": "_ops.windows",
    "allgather_object": "_ops.objects",
    "averaged": "_ops.models",
    "broadcast_object": "_ops.objects",
    "consensus_distance": "_ops.models",
    "neighbor_allgather": "_ops.neighbors",
    "neighbor_allreduce": "_ops.neighbors",
    "on_loss": "_ops.survival",
    "replica_mesh": "_ops.replicas",
    "simulate": "_simulation",
}


def __getattr__(name: str) -> Any:
    if name in ("checkpoint", "data", "optim", "topology"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, '_ops.everyone')}"), name)


def __dir__() -> list[str]:
    return __all__

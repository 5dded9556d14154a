"""Starts the library, and says where in the job this process is."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from gossip_mpi._job import device as devices
from gossip_mpi._job import launch_check
from gossip_mpi._job.workers import PLACE, in_worker
from gossip_mpi.errors import GossipError

if TYPE_CHECKING:
    import torch

    from gossip_mpi._job.world import World

# These carry options of `gossip-mpi run`.
SURVIVE, TIMEOUT = "GOSSIP_MPI_SURVIVE", "GOSSIP_MPI_TIMEOUT"
# However short the timeout, ranks may take this long to load their libraries.
_LEAST_START_SECONDS = 300

_world: World | None = None
_comm: Any = None
# This rank's `Circle`, set by `gm.replica_mesh`, and whether `world()` now returns it.
_circle: Any = None
_across = ContextVar("across replicas", default=False)
# Which of the host's GPUs is this rank's. It stays the same when a death renumbers the ranks.
_card: int | None = None


def init(comm: Any = None, *, timeout: float = 1800, survive: bool = False) -> None:
    """Joins the job. Every rank calls it first; later calls change nothing.

    Args:
        comm: an mpi4py communicator, by default the world. The library works on a duplicate,
            so your own messages are safe.
        timeout: the seconds after which a wait for another rank raises `GossipError`.
        survive: go on when other ranks die, as under `gossip-mpi run --survive`. It needs
            Open MPI 5, and flags for mpiexec: see docs/reliability.md.

    With GOSSIP_MPI_REQUIRE_GPU=1 it raises `GossipError` unless this rank can use a GPU.
    """
    global _world, _comm, _card
    timeout = float(os.environ.get(TIMEOUT, timeout))
    survive = survive or os.environ.get(SURVIVE) == "1"
    if not timeout > 0:
        raise ValueError(f"timeout is {timeout}; give a positive number of seconds")
    if in_worker():
        return
    if _world is not None:
        if _world.left:
            _world.check()
        if comm is not None and comm != _comm:
            raise GossipError("gm.init() was already called with another communicator")
        if survive and not _world.recovery.enabled and _world.size > 1:
            raise GossipError("gm.init() was already called without survive=True")
        return
    launch_check.check_before_mpi()

    from gossip_mpi._job import ending, fate
    from gossip_mpi._job.world import World
    from gossip_mpi._transport import library

    if comm is not None and not (isinstance(comm, library.MPI.Intracomm) and comm):
        raise TypeError(f"comm is {comm!r}; give an mpi4py intracommunicator that has this rank")
    card = devices.launchers_local_rank()
    if devices.is_required():
        devices.check_usable(card or 0)
    elif library.takes_device_memory() and card is not None:
        # An MPI that reads device memory binds to the card that is current as it starts.
        devices.choose_device(card)
    library.start(max(timeout, _LEAST_START_SECONDS), lambda: fate.tell(fate.ABORTING, 1))
    launch_check.check_world(library.MPI.COMM_WORLD.Get_size(), library.version())
    _comm = library.MPI.COMM_WORLD if comm is None else comm
    if survive := survive and _comm.Get_size() > 1:
        library.check_survival(library.launched_to_survive())
        if library.thread_level() != "multiple":
            raise GossipError("surviving needs MPI_THREAD_MULTIPLE; let gm.init() start MPI")
    _world = World(_comm, timeout, survive)
    # Each group of a job that is split up counts its local ranks from 0.
    is_part = _world.size < library.MPI.COMM_WORLD.Get_size()
    _card = card if is_part and card is not None else local_rank()
    if devices.is_required():
        device()
    ending.install(_world)
    _publish_place()
    _world.recovery.on_loss(_publish_place)


def shutdown() -> None:
    """Leaves the job, as the end of the program would. Every rank calls it, or ends its program.

    It waits for all ranks, stops the progress thread, and drops whatever is still in flight. MPI
    stays usable. After it, `rank`, `size` and the like still answer, a second `shutdown` does
    nothing, and every other call raises `GossipError`, `init` too.
    """
    if _world is None or _world.left or _world.ended:
        return
    from gossip_mpi._job import ending

    if complaint := ending.leave(_world, sys.exc_info()[1]):
        raise GossipError(complaint)


def rank() -> int:
    """This agent's number, from 0. A rank may call it alone."""
    return _place()[0]


def size() -> int:
    """The number of agents. A rank may call it alone."""
    return _place()[1]


def local_rank() -> int:
    """This agent's number among those on its host. A rank may call it alone."""
    return _place()[2]


def local_size() -> int:
    """The number of agents on this host. A rank may call it alone."""
    return _place()[3]


def device() -> torch.device:
    """One of the host's GPUs, by local rank, or else the CPU. A rank may call it alone.

    The GPU becomes torch's current device. If the job was given GPUs and torch can use none, it
    logs a warning that says why.
    """
    return devices.choose_device(local_rank() if _card is None else _card)


def world() -> World:
    if in_worker():
        raise GossipError("a worker process cannot communicate; call this in the rank itself")
    if _world is None:
        raise GossipError("call gm.init() first, on every rank")
    _world.check()
    return _circle if _circle and _across.get() else _world


def set_circle(circle: Any) -> None:
    global _circle
    _circle = circle


def replica_size() -> int:
    return _circle.ranks.step if _circle else 1


@contextlib.contextmanager
def across_replicas() -> Iterator[None]:
    """Inside, `world()` has only the ranks that hold this rank's shard. Run no user code there."""
    token = _across.set(True)
    try:
        yield
    finally:
        _across.reset(token)


def _publish_place(*_: object) -> None:
    os.environ[PLACE] = " ".join(map(str, _place()))


def _place() -> tuple[int, ...]:
    if in_worker():
        return tuple(map(int, os.environ[PLACE].split()))
    job = _world or world()
    return job.rank, job.size, job.local_ranks.index(job.rank), len(job.local_ranks)

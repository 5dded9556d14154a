"""Carries the job past a dead rank, with MPI's own fault tolerance (ULFM).

Whoever meets a fault revokes the communicator, so that all meet it, and nothing more moves. Each
rank then comes here from its next wait. The survivors shrink the communicator, tell each other
how far they have come, and hand that to the parts of the library that must pick up again.
"""

from __future__ import annotations

import array
import contextlib
import logging
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from gossip_mpi._transport import pace
from gossip_mpi._transport.library import MPI
from gossip_mpi.errors import GossipError, Interrupted

if TYPE_CHECKING:
    from gossip_mpi._job.world import World

log = logging.getLogger("gossip_mpi")

_LONGEST_PAUSE = 0.005


class Listener(Protocol):
    def _after_loss(self) -> None: ...


class Recovery:
    def __init__(self, world: World) -> None:
        self._world = world
        # The ranks of the job after each loss, by the numbers that they began with.
        self.eras = [list(range(world.size))]
        # This rank's counters, and their values on each survivor of the last loss.
        self.counts: dict[str, int] = {}
        self.everyones_counts: list[dict[str, int]] = []
        # The calls whose result this rank still lacks, and those that any survivor lacked.
        self.lacking: set[tuple[str, int]] = set()
        self.lacked: set[tuple[str, int]] = set()
        # The era that the sequence of calls in progress belongs to.
        self.required_era: int | None = None
        self.callbacks: list[Callable[[list[int]], object]] = []
        self._listeners: list[weakref.ref[Listener]] = []
        self._highest: dict[str, int] = {}
        # MPI may still write to the buffers of requests that it has not given up.
        self._abandoned: list[MPI.Request] = []

    @property
    def era(self) -> int:
        return len(self.eras) - 1

    def listen(self, listener: Listener) -> None:
        self._listeners = [ref for ref in (*self._listeners, weakref.ref(listener)) if ref()]

    def highest(self, counter: str) -> int:
        """The furthest that any survivor had come at a loss."""
        return self._highest.get(counter, 0)

    def check_era(self) -> None:
        if self.required_era not in (None, self.era):
            raise Interrupted

    def run(self) -> bool:
        """Returns whether any survivor goes on, or else all have left their programs."""
        world, comm = self._world, self._world.comm
        first_rank = self.eras[-1][world.rank]
        while True:
            finished = self._all(comm, world.left)
            comm.Revoke()
            comm, reports = MPI.Intracomm(comm.Shrink()), None
            try:
                reports = comm.allgather((first_rank, self.counts, self.lacking))
            except MPI.Exception:
                comm.Revoke()
            if self._all(comm, reports is not None):
                break
        assert reports
        members = [member for member, _, _ in reports]
        lost = sorted(set(self.eras[-1]) - set(members))
        if not (lost or finished):
            raise GossipError(f"MPI failed although all ranks are alive: {world.progress.fault}")
        with world.progress.lock:
            self._regroup(comm, members, reports)
            if finished:
                return False
            for listener in [ref() for ref in self._listeners]:
                if listener is not None:
                    listener._after_loss()
        if world.rank == 0:
            log.warning("lost rank %s; %d go on", ", ".join(map(str, lost)), len(members))
        for callback in self.callbacks:
            callback(lost)
        return True

    def _regroup(self, comm: MPI.Intracomm, members: list[int], reports: list[Any]) -> None:
        world = self._world
        local = {self.eras[-1][peer] for peer in world.local_ranks}
        self.eras.append(members)
        self.everyones_counts = [counts for _, counts, _ in reports]
        self.lacked = set().union(*(lacking for _, _, lacking in reports))
        for counts in self.everyones_counts:
            self._highest |= {name: max(n, self.highest(name)) for name, n in counts.items()}
        for request in self._abandoned:
            with contextlib.suppress(MPI.Exception):
                world.progress.test([request])
        self._abandoned = [*filter(None, self._abandoned)]
        self._abandoned += world.move_to(comm, [i for i, m in enumerate(members) if m in local])

    def _all(self, comm: MPI.Intracomm, flag: bool) -> bool:
        """Whether it holds on all survivors. They get the same answer, whoever dies meanwhile."""
        flags, began = array.array("i", [flag]), time.monotonic()
        request = comm.Iagree(flags)
        # MPI gives the answer and also reports the deaths, which are known or will be met again.
        with contextlib.suppress(MPI.Exception):
            while not request.Test():
                waited = time.monotonic() - began
                if waited > self._world.timeout and not self._world.left:
                    raise GossipError(
                        f"rank {self._world.rank} has waited {waited:.0f} s for the others to "
                        "regroup after a loss: one is slow, frozen or cut off. If it needs longer, "
                        "raise `timeout` in gm.init()."
                    )
                time.sleep(min(_LONGEST_PAUSE, pace.pause(waited)))
        return bool(flags[0])

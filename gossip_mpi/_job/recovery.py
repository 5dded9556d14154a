"""Carries the job past a dead rank, with MPI's own fault tolerance (ULFM).

The death of a rank is called a *loss*. The first rank to notice one revokes the communicator, so
that communication fails on all ranks, and each enters `Recovery` from its next wait. The survivors
shrink the communicator, tell each other how many calls and rounds they have made, and notify the
parts of the library that must resume.
"""

from __future__ import annotations

import array
import contextlib
import logging
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gossip_mpi._job.place import Place
from gossip_mpi._job.watchdog import Watchdog
from gossip_mpi._transport import pace
from gossip_mpi._transport.library import MPI
from gossip_mpi.errors import GossipError, Interrupted
from gossip_mpi.topology import Topology
from gossip_mpi.topology._builtin import resolve
from gossip_mpi.topology._derived import shrunk

log = logging.getLogger("gossip_mpi")

_LONGEST_PAUSE = 0.005


class Recovery:
    """Knows which ranks are alive. Unless it is `enabled`, it answers as if none had died."""

    def __init__(self, world: Place, watchdog: Watchdog) -> None:
        self._world, self._watchdog = world, watchdog
        self.enabled = world.progress.survives
        self.first_size = world.size
        self.first_number = world.first_number
        # An *era* is the time between two deaths. Each lists its ranks by their original numbers.
        self._eras = [world.members]
        # This rank's counters, their values on each survivor of the last loss, and the highest.
        self._counts: dict[str, int] = {}
        self._everyones_counts: list[dict[str, int]] = []
        self._highest: dict[str, int] = {}
        # The calls whose result this rank still lacks, and those that any survivor lacked.
        self._lacking: set[tuple[str, int]] = set()
        self._lacked: set[tuple[str, int]] = set()
        # Inside an `atomic` function (`_ops/survival.py`), the era in which it began.
        self.sequence_era: int | None = None
        self._watchers: list[weakref.WeakMethod[Callable[[], object]]] = []
        self._callbacks: list[Callable[[list[int]], object]] = []
        self._floor: tuple[int, Callable[[], object]] = 0, lambda: None
        # MPI may still write to the buffers of requests that it has not given up.
        self._abandoned: list[MPI.Request] = []

    @property
    def era(self) -> int:
        """The number of losses so far."""
        return len(self._eras) - 1

    @property
    def members(self) -> list[int]:
        """The ranks that are left, by the numbers that they began with."""
        return self._world.members

    def topology(self, given: Topology | str) -> Topology:
        """The topology for the ranks that are left, from one for the job at any earlier size."""
        if not self.era:
            return resolve(given, self.first_size)
        size = getattr(given, "size", self.first_size)
        then = next((members for members in self._eras if len(members) == size), self.members)
        return shrunk(resolve(given, len(then)), tuple(map(then.index, self.members)))

    def watch(self, method: Callable[[], object]) -> None:
        """Calls a bound method after each loss, while its object lives. It must not communicate."""
        if self.enabled:
            self._watchers = [ref for ref in (*self._watchers, weakref.WeakMethod(method)) if ref()]

    def on_loss(self, callback: Callable[[list[int]], object]) -> None:
        """Calls `callback` with the lost ranks, once the library has picked up again."""
        self._callbacks.append(callback)

    def set_floor(self, ranks: int, stop: Callable[[], object]) -> None:
        """Registers `stop`, which saves and ends the job once fewer than `ranks` are left."""
        self._floor = ranks, stop

    @property
    def has_floor(self) -> bool:
        return self._floor[0] > 0

    @property
    def too_few(self) -> bool:
        return self._world.size < self._floor[0]

    def stop(self) -> None:
        self._floor[1]()

    def round(self, name: str, mix: Callable[[], object]) -> bool:
        """Calls `mix`, again if a loss cuts it short, and says whether it ran to its end.

        After a loss, ranks that are behind skip the rounds of this name up to the furthest rank's.
        """
        self.heal()
        done, mixed = self._counts.get(name, 0), False
        while not mixed and self._world.size > 1 and not self.was_begun(name, done):
            with contextlib.suppress(Interrupted):
                mix()
                mixed = True
        self._counts[name] = done + 1
        return mixed

    def begin_call(self, name: str, number: int) -> None:
        self._counts[name] = number + 1

    def set_lacking(self, name: str, number: int, lacking: bool) -> None:
        """Notes whether this rank still needs the others for the result of a call."""
        (self._lacking.add if lacking else self._lacking.discard)((name, number))

    def was_begun(self, name: str, number: int) -> bool:
        """Whether, at a loss, any survivor had begun this call or finished this round."""
        return number < self._highest.get(name, 0)

    def all_had(self, name: str, number: int) -> bool:
        """Whether every survivor had the result of this call at the last loss."""
        begun = all(number < counts.get(name, 0) for counts in self._everyones_counts)
        return begun and (name, number) not in self._lacked

    @contextlib.contextmanager
    def sequence(self, era: int) -> Iterator[None]:
        """Inside, once `era` is over, a collective call raises `Interrupted` and is not retried."""
        self.sequence_era = era
        try:
            yield
        finally:
            self.sequence_era = None

    def check_era(self) -> None:
        if self.sequence_era not in (None, self.era):
            raise Interrupted

    def heal(self) -> bool:
        """Regroups with the survivors if a rank has died. Only the rank's own thread calls it."""
        return bool(self._world.progress.fault) and self._run()

    def finish(self, counts: dict[str, int], wait: Callable[[], object]) -> list[dict[str, int]]:
        """Each survivor's `counts`, once all have ended their programs.

        `wait` must block until they have, or until another rank dies.
        """
        self._counts |= counts
        # The last regrouping finds who is alive, and undoes whatever is still in flight.
        while self._run():
            wait()
        return self._everyones_counts

    def _run(self) -> bool:
        """Regroups the survivors. Returns False if all of them have ended their programs."""
        world, comm = self._world, self._world.comm
        first_rank = self.first_number(world.rank)
        while True:
            finished = self._all(comm, world.left)
            comm.Revoke()
            comm, reports = MPI.Intracomm(comm.Shrink()), None
            try:
                reports = comm.allgather((first_rank, self._counts, self._lacking))
            except MPI.Exception:
                comm.Revoke()
            if self._all(comm, reports is not None):
                break
        assert reports
        members = [member for member, _, _ in reports]
        lost = sorted(set(self.members) - set(members))
        if not (lost or finished):
            raise GossipError(f"MPI failed although all ranks are alive: {world.progress.fault}")
        with world.progress.lock:
            self._regroup(comm, members, reports)
            if finished:
                return False
            for method in [ref() for ref in self._watchers]:
                if method is not None:
                    method()
        if world.rank == 0:
            log.warning("lost rank %s; %d go on", ", ".join(map(str, lost)), len(members))
        for callback in self._callbacks:
            callback(lost)
        return True

    def _regroup(self, comm: MPI.Intracomm, members: list[int], reports: list[Any]) -> None:
        world = self._world
        self._eras.append(members)
        self._everyones_counts = [counts for _, counts, _ in reports]
        self._lacked = set().union(*(lacking for _, _, lacking in reports))
        for counts in self._everyones_counts:
            self._highest |= {
                name: max(n, self._highest.get(name, 0)) for name, n in counts.items()
            }
        for request in self._abandoned:
            with contextlib.suppress(MPI.Exception):
                world.progress.test([request])
        self._abandoned = [*filter(None, self._abandoned)]
        self._abandoned += self._watchdog.reset() + world.move_to(comm, members)

    def _all(self, comm: MPI.Intracomm, flag: bool) -> bool:
        """Whether `flag` is true on all survivors. They agree on that, whoever dies meanwhile."""
        flags, began = array.array("i", [flag]), time.monotonic()
        request = comm.Iagree(flags)
        # Iagree sets `flags` even if it raises for a death, which is known or is noticed later.
        with contextlib.suppress(MPI.Exception):
            while not request.Test():
                waited = time.monotonic() - began
                if waited > self._world.timeout:
                    raise GossipError(
                        f"rank {self.first_number(self._world.rank)} has waited {waited:.0f} s for "
                        "the others to regroup after a loss: one is slow, frozen or cut off. If it "
                        "needs longer, raise `timeout` in gm.init()."
                    )
                time.sleep(min(_LONGEST_PAUSE, pace.pause(waited)))
        return bool(flags[0])

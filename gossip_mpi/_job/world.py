"""The job as one rank sees it: its communicator, its progress thread and its waits."""

from __future__ import annotations

import bisect
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from gossip_mpi._job.recovery import Recovery
from gossip_mpi._job.watchdog import CONTROL_TAG, Watchdog
from gossip_mpi._transport import library, pace
from gossip_mpi._transport.channel import Activity, Channel, Task, Transfer
from gossip_mpi._transport.library import MPI
from gossip_mpi._transport.progress import Progress
from gossip_mpi.errors import GossipError

log = logging.getLogger("gossip_mpi")

THREAD_NAME = "gossip-mpi"
WARN_SECONDS = 60.0
_FIRST_PROBE_SECONDS = 0.5
_LONGEST_PROBE_GAP = 3.0
_SPIN_SECONDS = 50e-6


class World:
    def __init__(self, comm: MPI.Intracomm, timeout: float, survive: bool = False) -> None:
        self.timeout = timeout
        self.comm = self._duplicate(comm)
        self.rank = self.comm.Get_rank()
        self.size = self.comm.Get_size()
        host = self.comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank)
        self.local_ranks: list[int] = MPI.Intracomm(host).allgather(self.rank)
        host.Free()

        self.progress = Progress(self.comm, self.local_ranks)
        self.progress.survives = survive
        self.recovery = Recovery(self) if survive else None
        self.watchdog = Watchdog(self)
        self.channels: list[Channel] = []
        self.to_close: deque[tuple[Channel, str]] = deque()
        self.waiting: tuple[Activity, list[Transfer | Task]] | None = None
        self.steps_taken = 0
        # Those of asynchronous optimizers, whose number may differ by rank.
        self.free_steps = 0
        self.left = False
        self.raised = False
        self.last_tag: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0
        self.next_tag = CONTROL_TAG + 1

        self.thread: threading.Thread | None = None
        if self.size > 1 and library.thread_level() == "multiple":
            self.thread = threading.Thread(target=self._drive, name=THREAD_NAME, daemon=True)
            self.thread.start()
        elif self.size > 1 and self.rank == 0:
            log.warning(
                "MPI runs at thread level '%s', so messages cannot move during computation. "
                "Start it with MPI_THREAD_MULTIPLE, or let gm.init() start it.",
                library.thread_level(),
            )

    def first_number(self, rank: int) -> int:
        """What a rank was called when the job began, as its launcher still calls it."""
        return self.recovery.eras[-1][rank] if self.recovery else rank

    def open_channel(self, tags: int) -> Channel:
        """Every rank must call this, in the same order."""
        if self.recovery:
            self.recovery.check_era()
        if self.next_tag + tags > self.last_tag:
            raise GossipError("this job has used up MPI's message tags; build fewer optimizers")
        channel = Channel(self, self.next_tag)
        with self.progress.lock:
            self.channels.append(channel)
            self.next_tag += tags
        return channel

    def channel_of(self, tag: int) -> Channel | None:
        if tag >= self.next_tag:
            return None
        return self.channels[bisect.bisect(self.channels, tag, key=lambda c: c.first_tag) - 1]

    def blocking(self, items: Iterable[Transfer | Task]) -> list[Transfer]:
        """The transfers that must end before these items can."""
        transfers: list[Transfer] = []
        for item in items:
            if isinstance(item, Transfer):
                transfers.append(item)
            elif not item.done and item.tag in self.progress.tasks:
                transfers += self.progress.tasks[item.tag][0].transfers
        return [transfer for transfer in transfers if not transfer.done]

    def poll(self) -> bool:
        with self.progress.lock, self.progress.guard():
            while self.to_close:
                Channel.close(*self.to_close.popleft())
            if not self.progress.fault:
                self.watchdog.listen()
                return self.progress.poll()
        return False

    def heal(self) -> bool:
        """Regroups with the survivors if a rank has died. Only the rank's own thread calls it."""
        return bool(self.recovery and self.progress.fault and self.recovery.run())

    def move_to(self, comm: MPI.Intracomm, local_ranks: list[int]) -> list[MPI.Request]:
        """Goes on among fewer ranks, and returns the requests that are left behind."""
        self.comm, self.local_ranks = comm, local_ranks
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        notes, self.watchdog = self.watchdog._housekeeping, Watchdog(self)
        for channel in self.channels:
            channel.posted.clear()
            if not (channel.lasts or channel.closed):
                channel.closed, channel.interrupted = "a rank has died", True
        return notes + self.progress.move_to(comm, local_ranks)

    def wait(
        self,
        items: Sequence[Transfer | Task],
        activity: Activity | str,
        meanwhile: Callable[[], object] | None = None,
    ) -> None:
        """Returns when all items are done, or raises with the reason why they cannot be."""
        outer = self.waiting
        try:
            if not all(item.done for item in items):
                activity = Activity(activity) if isinstance(activity, str) else activity
                self.waiting = activity, list(items)
                began = time.monotonic()
                self._block(*self.waiting, meanwhile)
                for meter in self.progress.meters:
                    meter.waited(items, began, time.monotonic())
            for item in items:
                # A cancelled receive is done too, but holds nothing.
                item.channel.check()
                if isinstance(item, Task) and item.error:
                    raise item.error
        except GossipError:
            self.raised = True
            raise
        finally:
            self.waiting = outer

    def _block(
        self,
        activity: Activity,
        items: list[Transfer | Task],
        meanwhile: Callable[[], object] | None,
    ) -> None:
        began = last_moved = time.monotonic()
        probe_at, warn_at, deadline = _FIRST_PROBE_SECONDS, WARN_SECONDS, self.timeout
        bulk = any(isinstance(item, Transfer) and item.bulk_bytes for item in items)
        while True:
            moved = self.poll()
            if all(item.done for item in items) or any(item.channel.closed for item in items):
                return
            if self.heal():
                began, probe_at = time.monotonic(), _FIRST_PROBE_SECONDS
                continue
            if meanwhile:
                meanwhile()
            now = time.monotonic()
            waited = now - began
            if waited > min(probe_at, warn_at, deadline):
                with self.progress.lock:
                    transfers = self.blocking(items)
                    self.watchdog.probe(activity, transfers)
                probe_at = waited + min(waited, _LONGEST_PROBE_GAP)
                awaited = sorted({transfer.route.peer for transfer in transfers})
                lately = max(began, now - _LONGEST_PROBE_GAP - 1)
                silent = [peer for peer in awaited if self.watchdog.held_up[peer] < lately]
                if not silent and waited > deadline == self.timeout:
                    # The rank that waits for the real cause gets the first word.
                    deadline += _LONGEST_PROBE_GAP
                peers = ", ".join(str(self.first_number(peer)) for peer in (silent or awaited)[:8])
                stuck = f"rank {self.first_number(self.rank)} has waited {waited:.0f} s"
                stuck += f" in {activity.what} for rank {peers}"
                if waited > deadline:
                    items[0].channel.close(
                        f"{stuck}, which is slow, frozen or cut off. If it needs longer, raise "
                        "`timeout` in gm.init()."
                    )
                elif waited > warn_at:
                    log.warning("%s; it gives up after %.0f s", stuck, self.timeout)
                    warn_at = math.inf
            if moved:
                last_moved = now
            patience = self.progress.patience(now) if bulk else 0
            if patience > pace.LONGEST_PAUSE / 2 or now - last_moved > _SPIN_SECONDS:
                # MPI's own waits spin, which starves compute where ranks outnumber cores.
                time.sleep(max(patience, pace.pause(now - last_moved)))

    def _drive(self) -> None:
        last_moved = time.monotonic()
        while not self.left:
            self.progress.has_work.clear()
            moved = bool(self.waiting) or self.poll()
            now = time.monotonic()
            if moved:
                last_moved = now
            patience = self.progress.patience(now)
            pause = pace.IDLE_PAUSE if self.progress.idle else pace.pause(now - last_moved)
            if pause > max(patience, pace.LONGEST_PAUSE) and not self.waiting:
                if self.progress.has_work.wait(pause):
                    last_moved = time.monotonic()
            elif self.waiting or not moved or patience > pace.LONGEST_PAUSE:
                time.sleep(max(patience, pace.LONGEST_PAUSE))

    def _duplicate(self, comm: MPI.Intracomm) -> MPI.Intracomm:
        duplicate, request = comm.Idup()
        began = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - began
            if waited > self.timeout:
                raise GossipError(
                    f"rank {comm.Get_rank()} has waited {waited:.0f} s in gm.init(), which every "
                    "rank of the communicator must call."
                )
            time.sleep(pace.pause(waited))
        return duplicate

"""The job as one rank sees it: its communicator, its progress thread and its waits."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from gossip_mpi._job.place import Place
from gossip_mpi._job.polling import Poller
from gossip_mpi._job.recovery import Recovery
from gossip_mpi._job.watchdog import Watchdog
from gossip_mpi._transport import library
from gossip_mpi._transport.channel import Activity, Channel, Task, Transfer
from gossip_mpi._transport.communicator import Communicator
from gossip_mpi._transport.progress import THREAD_NAME
from gossip_mpi.errors import GossipError

log = logging.getLogger("gossip_mpi")


class World(Place):
    def __init__(self, comm: Communicator, timeout: float, survive: bool = False) -> None:
        super().__init__(_duplicate(comm, timeout, "gm.init()"), timeout, survive)
        self.watchdog = Watchdog(self)
        self.abandon: Callable[[Channel, list[Transfer]], None] = self.watchdog.abandon
        self.recovery = Recovery(self, self.watchdog)
        self._poller = Poller(self, self.watchdog, self.recovery)
        # Why this process can no longer communicate.
        self.ended: str | None = None
        # The steps of asynchronous optimizers, whose number may differ by rank.
        self.free_steps = 0
        self.raised = False
        self.before_leaving: list[Callable[[], object]] = []
        self.once_all_have_left: list[Callable[[], object]] = []

        self.thread: threading.Thread | None = None
        if self.size > 1 and library.thread_level() == "multiple":
            self.thread = threading.Thread(target=self._poller.drive, name=THREAD_NAME, daemon=True)
            self.thread.start()
        elif self.size > 1 and self.rank == 0:
            log.warning(
                "MPI runs at thread level '%s', so messages cannot move during computation. "
                "Start it with MPI_THREAD_MULTIPLE, or let gm.init() start it.",
                library.thread_level(),
            )

    def check(self) -> None:
        if self.ended:
            raise GossipError(self.ended)

    def end(self, reason: str) -> None:
        """Makes every later use raise `reason`. It touches neither MPI nor the lock."""
        self.ended = reason
        for channel in self.channels:
            channel.closed, channel.interrupted = reason, False

    def poll(self) -> bool:
        self.check()
        return self._poller.poll()

    def open_channel(self, tags: int, kind: type[Channel] = Channel) -> Channel:
        """Every rank must call this, in the same order."""
        self.check()
        self.recovery.check_era()
        # A tag is never reused, since a late message from its earlier channel could still arrive.
        while self.next_tag + tags > len(self.progress.comms) * (self.progress.last_tag + 1):
            if self.recovery.enabled:  # A failure revokes the first communicator only.
                raise GossipError("this job has used up MPI's message tags; build fewer optimizers")
            self.progress.comms.append(_duplicate(self.comm, self.timeout, "opening a channel"))
        channel = kind(self, self.next_tag)
        with self.progress.lock:
            self.channels.append(channel)
            self.next_tag += tags
        return channel

    def wait(
        self,
        items: Sequence[Transfer | Task],
        activity: Activity | str,
        meanwhile: Callable[[], object] | None = None,
    ) -> None:
        """Returns when all items are done, or raises with the reason why they cannot be."""
        self.check()
        outer = self.waiting
        try:
            if not all(item.done for item in items):
                activity = Activity(activity) if isinstance(activity, str) else activity
                self.waiting = activity, list(items)
                began = time.monotonic()
                self._poller.block(*self.waiting, meanwhile)
                ended = time.monotonic()
                for meter in self.progress.meters:
                    meter.waited(items, began, ended)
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


def _duplicate(comm: Communicator, timeout: float, what: str) -> Communicator:
    try:
        return comm.duplicate(timeout)
    except TimeoutError:
        raise GossipError(
            f"rank {comm.rank} has waited {timeout:.0f} s in {what}, which every rank of the "
            "communicator must call."
        ) from None

"""A rank's place in the job: the state that its waits, its watchdog and its recovery share."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Iterable

from gossip_mpi._transport.channel import Activity, Channel, Task, Transfer
from gossip_mpi._transport.library import MPI
from gossip_mpi._transport.progress import Progress

# The watchdog's tag. Channels have those after it.
CONTROL_TAG = 0


class Place:
    def __init__(self, comm: MPI.Intracomm, timeout: float, survive: bool) -> None:
        self.comm, self.timeout = comm, timeout
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        host = comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank)
        self.local_ranks: list[int] = MPI.Intracomm(host).allgather(self.rank)
        host.Free()
        # The number that each rank began with.
        self.members = list(range(self.size))
        self.progress = Progress(comm, self.local_ranks)
        self.progress.survives = survive
        self.channels: list[Channel] = []
        self.to_close: deque[tuple[Channel, str]] = deque()
        self.next_tag = CONTROL_TAG + 1
        self.waiting: tuple[Activity, list[Transfer | Task]] | None = None
        self.steps_taken = 0
        self.left = False

    def first_number(self, rank: int) -> int:
        """What a rank was called when the job began, as its launcher still calls it."""
        return self.members[rank]

    def channel_of(self, tag: int) -> Channel | None:
        if tag >= self.next_tag:
            return None
        return self.channels[bisect.bisect(self.channels, tag, key=lambda c: c.first_tag) - 1]

    def blocking(self, items: Iterable[Transfer | Task]) -> list[Transfer]:
        """The transfers that must end before these items can."""
        transfers: list[Transfer] = []
        for item in items:
            if isinstance(item, Transfer):
                transfers += [*item.after, item]
            elif not item.done and item.tag in self.progress.tasks:
                transfers += self.progress.tasks[item.tag][0].transfers
        return [transfer for transfer in transfers if not transfer.done]

    def move_to(self, comm: MPI.Intracomm, members: list[int]) -> list[MPI.Request]:
        """Switches to the survivors' communicator, and returns the old one's pending requests."""
        local = {self.members[peer] for peer in self.local_ranks}
        self.local_ranks = [rank for rank, member in enumerate(members) if member in local]
        self.comm, self.members = comm, members
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        for channel in self.channels:
            channel.posted.clear()
            if not (channel.lasts or channel.closed):
                channel.closed, channel.interrupted = "a rank has died", True
        return self.progress.move_to(comm, self.local_ranks)

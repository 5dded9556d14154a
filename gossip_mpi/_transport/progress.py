"""Keeps the requests in flight and drives them: MPI moves little unless it is called."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from itertools import zip_longest
from typing import Any

from gossip_mpi._transport.channel import Channel, Route, Task, Transfer
from gossip_mpi._transport.communicator import Communicator
from gossip_mpi._transport.library import MPI
from gossip_mpi._transport.meter import Meter
from gossip_mpi._transport.pace import BULK_BYTES, Pace

THREAD_NAME = "gossip-mpi"
# Counts are C ints before MPI 4, so longer messages travel in parts.
PART_BYTES = 1 << 30
# Any MPI hands over a message of this size in the call that sends it.
_EAGER_BYTES = 1 << 10
# A call into MPI that takes longer than the first was moving bytes, and a quicker one than the
# second was not. Between the two it depends on the machine.
_BUSY_SECONDS, _IDLE_SECONDS = 50e-6, 5e-6
# Over TCP, UCX takes in only 64 kB in a call. So many calls empty a socket's buffer.
_MOST_CALLS = 16


def _parts_of(memory: Any) -> list[MPI.buffer]:
    """A message for MPI each. They do not keep a tensor alive."""
    if isinstance(memory, list):
        return [part for segment in memory for part in _parts_of(segment)]
    if hasattr(memory, "data_ptr"):
        data = MPI.buffer.fromaddress(memory.data_ptr(), memory.nbytes)
    else:
        data = MPI.buffer(memory)
    return [data[at : at + PART_BYTES] for at in range(0, max(len(data), 1), PART_BYTES)]


def _dropped(owner: Transfer | Task) -> bool:
    """A closed channel still starts its sends."""
    return bool(owner.channel.closed) and not (isinstance(owner, Transfer) and owner.route.sending)


class Progress:
    def __init__(self, comm: Communicator, local_ranks: list[int]) -> None:
        self.lock = threading.RLock()
        self.has_work = threading.Event()
        self.tasks: dict[Hashable, deque[Task]] = {}
        self.bytes_sent = 0
        self.messages_sent = 0
        self.last_done_at = 0.0
        self.meters: list[Meter] = []
        self.survives = False
        # The peer, while a call that starts a send has not returned.
        self.sending_to: int | None = None
        self._arithmetic: deque[tuple[Task, Callable[[], object]]] = deque()
        self._requests: list[MPI.Request] = []
        self._owners: list[Transfer] = []
        # The requests of notes and of dropped messages, for which nobody waits.
        self.unowned: list[MPI.Request] = []
        # After a revoke MPI may still use their memory, until each request has completed.
        self._abandoned: list[tuple[MPI.Request, Transfer | None]] = []
        self.last_tag: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0
        self.move_to(comm, local_ranks)

    def move_to(self, comm: Communicator, local_ranks: list[int]) -> None:
        """Starts afresh on `comm`, and abandons what is in flight."""
        self._comm, self._local_ranks = comm.mpi, set(local_ranks)
        # MPI promises only 32,767 tags, so higher ones go on in further communicators.
        self.comms = [comm]
        for request, _ in self._abandoned:
            with contextlib.suppress(MPI.Exception):
                self.test([request])
        self._abandoned = [pair for pair in self._abandoned if pair[0]]
        self._abandoned += zip_longest(self._requests + self.unowned, self._owners)
        # Once this is set nothing moves, until the survivors have regrouped.
        self.fault: MPI.Exception | None = None
        self._requests, self._owners, self.unowned, self.tasks = [], [], [], {}
        self._incoming: deque[Transfer | Task] = deque()
        self._gated: list[Transfer] = []
        self._needing_polls = 0
        self._gates: list[Transfer | Task] = []
        self.pace = Pace()

    def locate(self, tag: int) -> tuple[MPI.Intracomm, int]:
        """The communicator that carries one of our tags, and the tag there."""
        lap, own = divmod(tag, self.last_tag + 1)
        return self.comms[lap].mpi, own

    def guard(self) -> Progress:
        """Goes around calls into MPI. In a job that survives, it notes their failure."""
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not (kind and self.survives and isinstance(error, MPI.Exception)):
            return False
        if not self.fault:
            self.fault = error.with_traceback(None)
            self._comm.Revoke()
        return True

    @property
    def idle(self) -> bool:
        return not (self._requests or self._incoming or self._gated or self.tasks)

    @property
    def needs_polls(self) -> bool:
        with self.lock:
            working = any(not task.channel.on_standby for q in self.tasks.values() for task in q)
            return bool(self._needing_polls or self._incoming or self._gated or working)

    def in_flight(self) -> list[Transfer]:
        with self.lock:
            self.take_in()
            return list(dict.fromkeys(self._owners + self._gated))

    def patience(self, now: float) -> float:
        """How long what is in flight can do without a poll."""
        with self.lock:
            bulk = self.pace.in_flight and not (self._behind_a_gate() or self._arithmetic)
            return self.pace.patience(now) if bulk else 0.0

    def add(self, item: Transfer | Task) -> None:
        """A poll may hold the lock for milliseconds. What has a gate can wait for the next one."""
        self._incoming.append(item)
        if not self.lock.acquire(blocking=not item.gate):
            return self.has_work.set()
        try:
            self.take_in()
            if isinstance(item, Transfer):
                self._release()
            elif item.tag in self.tasks:
                self._advance(item.tag)
            if self.needs_polls and not self.has_work.is_set():
                self.has_work.set()
        finally:
            self.lock.release()

    def take_in(self) -> None:
        """From here on, what was added counts as posted."""
        with self.lock:
            while self._incoming:
                if (item := self._incoming.popleft()).channel.closed:
                    continue
                if isinstance(item, Task):
                    self.tasks.setdefault(item.tag, deque()).append(item)
                else:
                    item.index = item.channel.posted[item.route]
                    item.channel.posted[item.route] += 1
                    self._gated.append(item)
                if item.gate:
                    self._gates.append(item)

    def poll(self) -> bool:
        """Moves everything that can move, and says whether anything did."""
        with self.lock:
            now, moved = time.monotonic(), False
            if self._incoming or self._behind_a_gate():
                self._move_on()
            # A call may take in a message that is none of ours, or a part of one, and not say so.
            # In a job that survives, each test makes many calls.
            most = _MOST_CALLS if self._needing_polls and not self.survives else 2
            calls = idle = 0
            while not self.fault and calls < most and idle < 2:
                began = time.monotonic()
                finished = self.test(self._requests)
                calls += 1
                idle = idle + 1 if time.monotonic() - began < _IDLE_SECONDS else 0
                for index in sorted(finished, reverse=True):
                    del self._requests[index]
                    self._end(self._owners.pop(index), now)
                if finished:
                    self._move_on()
                    moved, calls, idle = True, 0, 0
            return moved or time.monotonic() - now > _BUSY_SECONDS * max(2, calls)

    def compute(self) -> bool:
        """Does one piece of the tasks' arithmetic, if there is any. Other threads go on polling."""
        try:
            task, work = self._arithmetic.popleft()
        except IndexError:
            return False
        try:
            work()
        except BaseException as error:
            # A half-made result must not go on to the other ranks.
            task.error = error
            if not isinstance(error, Exception):
                raise
        finally:
            with self.lock:
                task.computing = False
                if task.tag in self.tasks:
                    self._advance(task.tag)
        return True

    def test(self, requests: list[MPI.Request]) -> list[int]:
        """The places of the requests that have just finished."""
        if not self.survives:
            return (requests and MPI.Request.Testsome(requests)) or []
        # Open MPI fails and frees a request that is tested after a fault, and aborts the job if
        # the transfer then ends after all. Asking for its status leaves it alone.
        return [i for i, request in enumerate(requests) if request.Get_status() and request.Test()]

    def send(self, comm: MPI.Intracomm, buffer: Any, peer: int, tag: int) -> MPI.Request:
        self.sending_to = peer
        try:
            return comm.Isend(buffer, peer, tag)
        finally:
            self.sending_to = None

    def settled(self) -> bool:
        """Whether all `unowned` requests have finished."""
        self.test(self.unowned)
        self.unowned = [request for request in self.unowned if request]
        return not self.unowned

    def look_for_faults(self) -> None:
        if self.survives:
            failed = self._comm.Get_failed()
            count = failed.Get_size()
            failed.free()
            if count or self._comm.Is_revoked():
                raise MPI.Exception(MPI.ERR_PROC_FAILED)

    def cancel(self, channel: Channel) -> list[Transfer]:
        """Drops a channel's tasks and receives, and returns its sends, which MPI cannot cancel."""
        self.tasks = {tag: q for tag, q in self.tasks.items() if q[0].channel is not channel}
        pending = [t for t in self.in_flight() if t.channel is channel]
        for transfer in pending:
            if not transfer.route.sending:
                channel.posted[transfer.route] = min(channel.posted[transfer.route], transfer.index)
                for request in filter(None, transfer.requests):
                    with self.guard():
                        request.Cancel()
        self._gated = [t for t in self._gated if t.channel is not channel or t.route.sending]
        return [t for t in pending if t.route.sending]

    def _behind_a_gate(self) -> bool:
        """Whether anything waits behind a gate, which only polling can find open."""
        if self._gates:
            self._gates = [owner for owner in self._gates if owner.gate and not _dropped(owner)]
        return bool(self._gates)

    def _move_on(self) -> None:
        self.take_in()
        if self._gated:
            self._release()
        for tag in list(self.tasks):
            self._advance(tag)

    def _release(self) -> None:
        # A transfer may not overtake one on its route, or the peer would match the wrong one.
        held: set[Route] = set()
        waiting, self._gated = self._gated, []
        for transfer in waiting:
            if transfer.after and all(earlier.done for earlier in transfer.after):
                transfer.after = ()
            if transfer.gate and transfer.gate.query():
                transfer.gate = None
            if transfer.after or transfer.gate or transfer.route in held:
                held.add(transfer.route)
                self._gated.append(transfer)
            elif not self.fault:
                with self.guard():
                    self._start(transfer)

    def _end(self, transfer: Transfer, now: float) -> None:
        if not any(transfer.requests):
            transfer.done_at, transfer.done, transfer.memory = time.monotonic(), True, None
            self.last_done_at = transfer.done_at
            self._needing_polls -= transfer.needs_polls
            for meter in self.meters:
                meter.finished(transfer, transfer.done_at)
            if transfer.bulk_bytes:
                self.pace.ended(now, transfer.bulk_bytes, not transfer.route.sending)

    def _start(self, transfer: Transfer) -> None:
        peer, tag, sending = transfer.route
        parts = _parts_of(transfer.memory)
        nbytes = sum(map(len, parts))
        remote = peer not in self._local_ranks
        # A send to another host may have to open a connection first.
        transfer.needs_polls = nbytes > _EAGER_BYTES or (sending and remote)
        self._needing_polls += transfer.needs_polls
        if nbytes >= BULK_BYTES and remote and not transfer.channel.timed:
            transfer.bulk_bytes = nbytes
            self.pace.posted(time.monotonic(), not sending)
        for meter in self.meters:
            meter.started(transfer, nbytes, time.monotonic())
        comm, tag = self.locate(tag)
        for part in parts:
            buffer = [part, MPI.BYTE]
            request = (
                self.send(comm, buffer, peer, tag) if sending else comm.Irecv(buffer, peer, tag)
            )
            transfer.requests.append(request)
            self._requests.append(request)
            self._owners.append(transfer)
        if sending:
            self.bytes_sent += nbytes
            self.messages_sent += len(transfer.requests)

    def _advance(self, tag: Hashable) -> None:
        queue = self.tasks[tag]
        while queue:
            task = queue[0]
            closed = task.computing or (task.gate and not task.gate.query())
            if closed or not all(transfer.done for transfer in task.transfers):
                return
            task.gate = None
            try:
                asked = task.steps.throw(task.error) if task.error else next(task.steps)
                if callable(asked):
                    task.computing = True
                    self._arithmetic.append((task, asked))
                else:
                    task.transfers = asked
                continue
            except StopIteration as end:
                task.result = end.value
            except BaseException as error:  # Raised in the thread that waits for the task.
                if not isinstance(error, Exception) and error is not task.error:
                    raise
                task.error = error
            task.done = True
            queue.popleft()
        del self.tasks[tag]

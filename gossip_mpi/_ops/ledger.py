"""When a rank dies, makes each collective call succeed on all survivors or on none.

A call that has its result passes one more barrier before it returns. So if any rank has returned,
all have the result, and if any lacks it, none has returned and all can run it again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gossip_mpi._job.recovery import Recovery
from gossip_mpi._ops import collectives
from gossip_mpi._transport.channel import Channel, Link, Steps, Task
from gossip_mpi.errors import Interrupted


@dataclass
class _Call:
    number: int
    tag: int
    begin: Callable[[], Steps]
    alone: Callable[[], Any] | None
    required_era: int | None
    result: Any = None


class Ledger:
    def __init__(self, channel: Channel, recovery: Recovery) -> None:
        self._channel, self._recovery, self._name = channel, recovery, f"calls {channel.first_tag}"
        self._open: dict[int, tuple[_Call, Task]] = {}
        channel.lasts = True
        recovery.watch(self._resume)

    def spawn(
        self, number: int, tag: int, begin: Callable[[], Steps], alone: Callable[[], Any] | None
    ) -> Task:
        call = _Call(number, tag, begin, alone, self._recovery.sequence_era)
        with self._channel.world.progress.lock:
            self._channel.check()
            self._recovery.begin_call(self._name, number)
            task = Task(self._channel, self._channel.first_tag + tag, self._steps(call), None)
            self._run(call, task)
        return task

    def _run(self, call: _Call, task: Task) -> None:
        if call.required_era not in (None, self._recovery.era):
            task.error, task.done = Interrupted(), True
            task.error.in_a_call = True
        elif call.alone and self._recovery.was_begun(self._name, call.number):
            # Neighbors that finished this call before the death will not repeat it.
            task.result, task.done = call.alone(), True
        else:
            self._open[call.number] = call, task
            self._recovery.set_lacking(self._name, call.number, True)
            self._channel.world.progress.add(task)

    def _steps(self, call: _Call) -> Steps:
        try:
            call.result = yield from call.begin()
            self._recovery.set_lacking(self._name, call.number, False)
            if not call.alone:
                yield from collectives.extremes(Link(self._channel, call.tag), "done")
        except Exception:
            self._forget(call)
            raise
        self._forget(call)
        return call.result

    def _forget(self, call: _Call) -> None:
        self._recovery.set_lacking(self._name, call.number, False)
        del self._open[call.number]

    def _resume(self) -> None:
        for number, (call, task) in sorted(self._open.items()):
            self._forget(call)
            if self._recovery.all_had(self._name, number):
                task.result, task.done = call.result, True
            else:
                task.steps, task.transfers = self._steps(call), ()
                self._run(call, task)

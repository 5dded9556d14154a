"""Makes each collective call succeed on all survivors of a loss, or on none.

A call that has its result passes one more barrier before it returns. So if any rank has returned,
all have the result, and if any lacks it, none has returned and all can run it again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gossip_mpi._ops import collectives
from gossip_mpi._transport.channel import Channel, Link, Steps, Task
from gossip_mpi.errors import Interrupted

if TYPE_CHECKING:
    from gossip_mpi._job.recovery import Recovery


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
        recovery.listen(self)

    def spawn(
        self, number: int, tag: int, begin: Callable[[], Steps], alone: Callable[[], Any] | None
    ) -> Task:
        call = _Call(number, tag, begin, alone, self._recovery.required_era)
        with self._channel.world.progress.lock:
            self._channel.check()
            self._recovery.counts[self._name] = number + 1
            task = Task(self._channel, self._channel.first_tag + tag, self._steps(call), None)
            self._run(call, task)
        return task

    def _run(self, call: _Call, task: Task) -> None:
        if call.required_era not in (None, self._recovery.era):
            task.error, task.done = Interrupted(), True
            task.error.in_a_call = True
        elif call.alone and call.number < self._recovery.highest(self._name):
            # Some neighbors may be past it.
            task.result, task.done = call.alone(), True
        else:
            self._open[call.number] = call, task
            self._recovery.lacking.add((self._name, call.number))
            self._channel.world.progress.add_task(task)

    def _steps(self, call: _Call) -> Steps:
        try:
            call.result = yield from call.begin()
            self._recovery.lacking.discard((self._name, call.number))
            if not call.alone:
                yield from collectives.extremes(Link(self._channel, call.tag), "done")
        except Exception:
            self._forget(call)
            raise
        self._forget(call)
        return call.result

    def _forget(self, call: _Call) -> None:
        self._recovery.lacking.discard((self._name, call.number))
        del self._open[call.number]

    def _after_loss(self) -> None:
        recovery = self._recovery
        begun_by_all = min(counts.get(self._name, 0) for counts in recovery.everyones_counts)
        for number, (call, task) in sorted(self._open.items()):
            self._forget(call)
            if number < begun_by_all and (self._name, number) not in recovery.lacked:
                task.result, task.done = call.result, True
            else:
                task.steps, task.transfers = self._steps(call), ()
                self._run(call, task)

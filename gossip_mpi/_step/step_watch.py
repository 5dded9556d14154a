"""Times an optimizer's steps and exchanges, so that `Auto` knows when to choose again."""

import statistics
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gossip_mpi._step import survey
from gossip_mpi._step.stepper import Stepper
from gossip_mpi._step.team import Ranks

# Ranks pool their times once in so many steps, and read the result a few steps later. Where each
# step waits for its own message, a link that falls costs most, and they do both twice as soon.
_WINDOW, _LAG = 16, 4
# All that have stepped lately share the link, and the time of one turn of the loop.
_watches: weakref.WeakSet["StepWatch"] = weakref.WeakSet()


class Load(NamedTuple):
    """In steps of compute: the wait for messages, and the time for which they were on their way."""

    stall: float
    busy: float


class StepWatch:
    def __init__(self, stepper: Stepper, ranks: Ranks) -> None:
        self._stepper, self._ranks = stepper, ranks
        # For each step since `restart`: the seconds of compute, of waiting and of messages.
        self.steps: list[tuple[float, float, float]] = []
        # The steps before those, with the same method.
        self._earlier: list[tuple[float, float, float]] = []
        self._ended = time.perf_counter()
        self._ended_before = self._ended
        self._totals = self._tallied()
        self._pooled: Callable[[], Tensor] | None = None
        _watches.add(self)

    def restart(self) -> None:
        self.steps, self._earlier, self._pooled = [], [], None
        self._ended, self._totals = time.perf_counter(), self._tallied()

    def count_anew(self) -> None:
        """The steps so far still count for `seconds`, unless a GPU may have been behind in them."""
        on_cpu = all(param.is_cpu for param in self._stepper.agent.trained())
        self.steps, self._earlier = [], (self._earlier + self.steps) * on_cpu

    def count(self, *, idle: bool, exactly: bool) -> None:
        """After a step. To time it `exactly`, the host waits for its GPUs."""
        agent = self._stepper.agent
        if exactly:
            for device in {param.device for param in agent.trained() if not param.is_cpu}:
                torch.accelerator.synchronize(device)
        now, totals = time.perf_counter(), self._tallied()
        waited, busy = (max(0.0, new - old) for new, old in zip(totals, self._totals, strict=True))
        # The step before a survey may have waited for the one before.
        apart = idle or (self._stepper.method.surveys and survey.is_due(agent.step))
        self.steps.append((0.0 if apart else max(1e-6, now - self._ended - waited), waited, busy))
        self._ended_before, self._ended, self._totals = self._ended, now, totals

    def seconds(self) -> float:
        """Of a step's compute. The first steps compile, and any may hold an evaluation."""
        steps = self._earlier + self.steps[2:]
        return statistics.median_low([each for each, _, _ in steps if each] or [0.0])

    def load(self) -> Load | None:
        """Every rank calls this after each step. Now and then it returns the same news on all."""
        team, schedule = self._ranks, self._stepper.method.schedule
        # A mean takes several hops, and on a busy link each queues behind a message.
        lag = max(_LAG, 3 * schedule.delay) if schedule.delay else _LAG // 2
        window = max(_WINDOW, 2 * lag) if schedule.delay else _WINDOW // 2
        # Whole rounds, or one window could hold no message at all.
        if len(self.steps) == window + -window % schedule.mix_every:
            self._earlier = []
            # By the numbers that ranks began with, since some may not know of a failure yet.
            rows = torch.zeros(team.world.recovery.first_size, 4, device="cpu", dtype=torch.float32)
            _, waited, busy = map(statistics.fmean, zip(*self.steps, strict=True))
            rows[team.world.first_number(team.rank)] = rows.new_tensor(
                [1, self.seconds(), waited, busy]
            )
            self._pooled, self._earlier, self.steps = team.pool(rows, "Auto"), self.steps, []
        if not (self._pooled and len(self.steps) == lag):
            return None
        rows, self._pooled = self._pooled(), None
        _, compute, waited, busy = rows[rows[:, 0] > 0].T
        # The slowest rank waits for no other, so what it sees is the link alone.
        step = max(float(compute.max()), 1e-9)
        return Load(*team.first([float(waited.min()) / step, float(busy.min()) / step], "Auto"))

    def sharing_the_link(self) -> list[Tensor]:
        """The trained parameters of all optimizers that have stepped since this one last did."""
        others = [watch for watch in _watches if watch._ended > self._ended_before]
        return list(
            {param: None for watch in [self, *others] for param in watch._stepper.agent.trained()}
        )

    def _tallied(self) -> tuple[float, float]:
        tallies = [watch._stepper.wiring.tally for watch in {self, *_watches}]
        return sum(tally.waited for tally in tallies), sum(tally.in_flight for tally in tallies)

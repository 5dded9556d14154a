"""The surveys and the drift correction of ranks that run freely, and so share no step numbers.

A rank offers its numbers, trains on, and takes the means whenever they have come. Only then does it
offer again. So all ranks take part in the same means in the same order, and none waits for one.
"""

import weakref

import torch
from torch import Tensor

from gossip_mpi._engine import owners
from gossip_mpi._engine.packing import Packed
from gossip_mpi._job import runtime
from gossip_mpi._ops import collectives
from gossip_mpi._step import drift, survey
from gossip_mpi._step.wiring import Wiring
from gossip_mpi._transport.channel import Link, Steps, Task

# A correction that has missed so many renewals, as when a rank has finished, is given up.
_MOST_MISSED = 8


class FreeDrift:
    def __init__(self, wiring: Wiring) -> None:
        """Every rank builds it, for the present set of parameters."""
        self._wiring, channel = wiring, runtime.world().open_channel(1)
        channel.lasts = channel.on_standby = True
        weakref.finalize(self, channel.close_soon, "its optimizer has gone on").atexit = False
        self._link = Link(channel, 0)
        self.restart()

    def restart(self) -> None:
        """Forgets the mean that is under way, as all ranks do after a failure."""
        self._task: Task | None = None
        self._offered = self._due = self._wiring.state.agent.step

    def offer(self, *, idle: bool) -> None:
        """Runs once in a step, while the gradients are still this rank's own."""
        state, step = self._wiring.state, self._wiring.state.agent.step
        if self._task or step < self._due or idle:
            return
        buckets = self._wiring.plan().layout.all_buckets
        self._sent = drift.offer(state, buckets, weight=1.0)
        self._steps, self._offered = max(1, step - self._offered), step
        rows = survey.rows(state, idle=False)
        numbers = torch.cat([rows.view(-1), rows.new_tensor([self._steps, not self._sent])])
        usual = self._sent and Packed(self._sent.data.cpu(), drift.BITS)
        self._task = self._link.channel.spawn(_means(self._link, numbers, usual), self._link.tag)

    def renew(self) -> None:
        """Runs between two steps."""
        state, method, task = self._wiring.state, self._wiring.method, self._task
        step, gap = state.agent.step, drift.gap(method.schedule)
        if task and task.done:
            runtime.world().wait([task], "correct_drift")
            self._task, (numbers, usual) = None, task.result
            survey.note(state, survey.findings(numbers[:-2].view(-1, survey.SAMPLES)))
            drift.decide(state)
            if self._sent and usual is not None:
                drift.adopt(state, self._sent, usual)
            # A slow rank offers after fewer steps, so that all do at about the same time.
            pace = self._steps / float(numbers[-2])
            self._due = self._offered + round(min(gap, step / 2) * min(1, pace))
        overdue = self._task and step - self._offered > _MOST_MISSED * gap
        drift.keep_tables(state, drift.is_on(state, method) and not overdue)


def _means(link: Link, numbers: Tensor, usual: Packed | None) -> Steps:
    """The last of `numbers` says whether this rank lacks `usual`, which then none sends."""
    means = yield from collectives.allreduce(link, numbers, "mean")
    if not usual or means[-1]:
        return means, None
    return means, (yield from owners.mean_steps(usual, link, "correct_drift"))

"""The wrapper that measures the job, and then becomes the method that suits it."""

from __future__ import annotations

import logging
import statistics
import sys
import time
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gossip_mpi._job import runtime
from gossip_mpi._ops import ring
from gossip_mpi.optim import _advice, _rate
from gossip_mpi.optim._advice import Choice, Job
from gossip_mpi.optim._inner import Closure
from gossip_mpi.optim._optimizer import GossipOptimizer
from gossip_mpi.optim._options import Nonfinite
from gossip_mpi.optim._rule import log
from gossip_mpi.optim._team import Ranks, simulated
from gossip_mpi.optim._wrappers import Combine, KeepMean

TIMED_STEPS = 8
_PASSED_ON = "data_weight", "broadcast_parameters", "nonfinite", "grad_scaler"
_RULES = {"AverageGradients": KeepMean, "AdaptWithCombine": Combine}
_ALONE = Choice(
    "AdaptWithCombine",
    {"topology": "one-peer-exponential", "match_rate": True, "mix_every": sys.maxsize, "delay": 0},
)


class Auto(GossipOptimizer):
    """Makes any torch optimizer decentralized, in the way that suits this job's links.

    The ranks time their first few steps, without exchanges, and then their links. On fast links
    they go on as `AverageGradients`. On slow ones they go on as `AdaptWithCombine` with
    `match_rate`, and send as much as a step's computation hides. Those two have the equations and
    the papers.

    Choose it unless you need a particular algorithm. Rank 0 logs the choice, and checkpoints hold
    it. Since the choice depends on timings, build the logged call yourself to repeat a run. Every
    rank builds it, with the same arguments.

    Examples:
        >>> opt = gm.optim.Auto(torch.optim.AdamW(model.parameters(), lr=3e-4))
        >>> model(inputs).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        data_weight: float = 1,
        broadcast_parameters: bool = True,
        nonfinite: Nonfinite = "raise",
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self._given = {k: v for k, v in locals().items() if k in _PASSED_ON}
        self._choice: Choice | None = None
        # The steps that have been timed, when the last one ended, and the weights before the first.
        self._seconds: list[float] = []
        self._ended: float | None = None
        self._first: dict[Tensor, Tensor] = {}
        simulation = simulated.get()
        if simulation or Ranks().size == 1:
            # There is no link to wait for.
            exact = bool(simulation) and _takes_the_mean(optimizer)
            self._choice = _advice.choose(Job(0, 0, 1.0, (), exact=exact))
        rule, arguments = self._parts(self._choice, 1)
        super().__init__(rule, arguments | {"optimizer": optimizer})

    @property
    def choice(self) -> str | None:
        """The explicit call that it has become, or None while it measures."""
        weight = {"data_weight": self._given["data_weight"]} if self._team.weights else {}
        return self._choice and self._choice.call(**weight)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["gossip"] |= {"choice": self._choice and list(self._choice)}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As for the other optimizers. Without a choice for as many ranks, it measures again."""
        saved, size = state_dict.get("gossip", {}), self._team.size
        saved = saved if saved.get("size") == size else {}
        choice = Choice(*saved["choice"]) if saved.get("choice") else None
        before = self._stepper, self._choice
        if choice != self._choice and self._ranks and size > 1:
            self._become(choice)
        try:
            super().load_state_dict(state_dict)
        except Exception:
            self._stepper, self._choice = before
            raise
        self._seconds, self._ended, self._first = [], None, {}

    def _parts(self, choice: Choice | None, size: int) -> tuple[Any, dict[str, Any]]:
        choice = choice or _ALONE
        delay = {"delay": 1} if choice.method == "AdaptWithCombine" else {}
        where = {"topology": choice.topology(size)}
        return _RULES[choice.method](), self._given | delay | choice.options | where

    def _become(self, choice: Choice | None) -> None:
        stepper = self._build(*self._parts(choice, self._team.size))
        stepper.take_over(self._stepper)
        self._stepper, self._choice = stepper, choice

    def _advance(self, ranks: Ranks, closure: Closure, *, idle: bool, grad_mode: bool) -> Any:
        if self._choice:
            return super()._advance(ranks, closure, idle=idle, grad_mode=grad_mode)
        trained = list(self._stepper.agent.trained())
        if self._ended is None:
            # While the ranks are still equal, a common reference costs no transfer.
            self._stepper.agreement.admit("step()")
            self._first = {param: param.detach().clone() for param in trained}
            ranks.unify(trained, list(self._first.values()), "the first step")
        loss = super()._advance(ranks, closure, idle=idle, grad_mode=grad_mode)
        for device in {param.device for param in trained if not param.is_cpu}:
            torch.accelerator.synchronize(device)
        now = time.perf_counter()
        # The step before a measurement of the rate may have waited for the one before.
        apart = idle or _rate.measures(self._stepper.agent.step)
        self._seconds.append(0.0 if apart else now - (self._ended or now))
        self._ended = now
        if len(self._seconds) == TIMED_STEPS:
            with self._stepper.guarded():
                self._choose(ranks, trained)
        return loss

    def _choose(self, ranks: Ranks, trained: list[Tensor]) -> None:
        # The first steps compile and allocate, and any may hold an evaluation.
        own = statistics.median_low([s for s in self._seconds[2:] if s] or [0.0])
        sizes = sum(map(Tensor.numel, trained)), sum(param.nbytes for param in trained)
        mine = *sizes, own, _takes_the_mean(self.optimizer)

        def choosing_a_method() -> Job:
            numbers, nbytes, seconds, exact = zip(*ranks.gather(mine, "Auto"), strict=True)
            one_host = len(ranks.world.local_ranks) == ranks.size
            with runtime.across_replicas():
                hops = [] if one_host else ring.measuring_the_links()
            facts = one_host, all(exact), not ranks.weights
            job = Job(max(numbers), max(nbytes), max(seconds), hops, *facts)
            self._become(Choice(*ranks.first(_advice.choose(job), "Auto")))
            if self._stepper.keeps_equal:
                self._pool()
            return job

        job = ranks.together(choosing_a_method)
        self._stepper.origins.known, self._first = self._first, {}
        self._stepper.origins.take()
        if runtime.rank() == 0:
            line = f"gossip_mpi: {_advice.reason(job)}, so Auto is now {self.choice}"
            log.info("%s", line)
            # It is no warning, and yet everyone should see it.
            if not log.isEnabledFor(logging.INFO):
                print(line, file=sys.stderr, flush=True)

    def _pool(self) -> None:
        """From here on they must be equal, in the wrapped optimizer's state too."""
        state, params = self.optimizer.state, self._params()
        everyones = self._team.gather([sorted(state.get(p, ())) for p in params], "Auto")
        for param, *keys in zip(params, *everyones, strict=True):
            # Some rank has not had a gradient for it yet.
            if any(each != keys[0] for each in keys):
                state.pop(param, None)
        self._stepper.equalize(None, "Auto")
        trained = self._stepper.agent.trained()
        frozen_since = [param for param in self._first if param not in trained]
        self._team.mean(frozen_since, frozen_since, "Auto")


def _takes_the_mean(optimizer: Optimizer) -> bool:
    """Torch's own keep all their state in tensors, which can be averaged when `Auto` chooses."""
    odd = isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam)
    return type(optimizer).__module__.startswith("torch.optim.") and not odd

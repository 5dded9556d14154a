"""The wrapper that measures the job, and becomes the method that suits it."""

import dataclasses
import logging
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from gossip_mpi._job import runtime
from gossip_mpi._step import drift
from gossip_mpi._step.local import Closure
from gossip_mpi._step.method import Change, Method
from gossip_mpi._step.step_watch import Load, StepWatch
from gossip_mpi._step.team import Ranks, simulated
from gossip_mpi.optim import _advice, _measuring
from gossip_mpi.optim._advice import EXACT, Choice, Measurements
from gossip_mpi.optim._diloco import Outer
from gossip_mpi.optim._optimizer import GossipOptimizer, gossip_part
from gossip_mpi.optim._options import CorrectDrift, Nonfinite, Options
from gossip_mpi.optim._trend import Direction, Trend
from gossip_mpi.optim._wrappers import Combine, mean_rule, needs_closure
from gossip_mpi.rule import Rule, log
from gossip_mpi.topology import Topology

# A single rank only steps the wrapped optimizer.
_SOLO = Choice("AdaptWithCombine", {"topology": "one-peer-exponential", "match_rate": True})
# It never mixes. Its outer weights are the first ones, which cost no transfer.
_ALONE = Choice("DiLoCo", {"sync_every": sys.maxsize, "isotropic": True, "match_rate": True})
# A file that names no method was saved while Auto measured as this.
_MEASURING_ONCE = Choice(
    "AdaptWithCombine",
    {"topology": "one-peer-exponential", "match_rate": True, "mix_every": sys.maxsize, "delay": 0},
)
# The steps that are timed before a choice: while ranks train alone, and otherwise.
_TIMED_ALONE, _TIMED = 8, 4
# Before a step is timed, the exact mean is taken if it needs fewer seconds, or links carry more.
_QUICK_SECONDS, _FAST_BYTES = 1.0, 5e9 / 8
# If the links could carry so many times as much, steps stall for another reason.
_BEYOND_NOISE = 4


class Auto(GossipOptimizer):
    """Makes any torch optimizer decentralized, in the way that suits this job's links.

    On one host and on fast links it is `AverageGradients`, from the first step. On slow links it
    becomes `DiLoCo`, isotropic for Adam and its kin, and sends as much as the steps' computation
    hides. Those two have the equations and the papers. It keeps timing its steps and exchanges, and
    chooses again when they have changed.

    Choose it unless you need a particular algorithm. Rank 0 logs each choice, and checkpoints hold
    it. Every rank builds it, with the same arguments.

    Args:
        history: an earlier run's `history`. It then measures nothing, and repeats that run.

    Examples:
        >>> opt = gm.optim.Auto(torch.optim.AdamW(model.parameters(), lr=3e-4), max_grad_norm=1.0)
        >>> model(inputs).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        max_grad_norm: float | None = None,
        correct_drift: CorrectDrift = "auto",
        history: Sequence[Sequence[Any]] | None = None,
        data_weight: float = 1,
        broadcast_parameters: bool = True,
        nonfinite: Nonfinite = "raise",
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self._options = Options(
            max_grad_norm=max_grad_norm,
            correct_drift=correct_drift,
            data_weight=data_weight,
            broadcast_parameters=broadcast_parameters,
            nonfinite=nonfinite,
            grad_scaler=grad_scaler,
        )
        self._replayed = {step: Choice(*choice) for step, *choice in history or ()}
        if history is not None and 0 not in self._replayed:
            raise ValueError(f"history is {history!r}; give the `history` of an earlier Auto")
        self._history: list[list[Any]] = []
        # Whether it has chosen, and how many steps it times before it chooses next, if any.
        self._chosen, self._timed = False, 0
        self._trend, self._corrects = Trend(), False
        # What the load has said of the links, while it times its steps for that reason.
        self._direction: Direction | None = None
        self._began_on_one_host = False
        self._current = _ALONE
        rule, topology, options = self._parts(_ALONE, 1)
        if simulated.get():
            # There is no link to wait for.
            job = Measurements(0, 0, 0, (), one_host=True, exact=not needs_closure(optimizer))
            self._current, self._chosen = _advice.choose(job), True
            rule, topology, options = self._parts(self._current, 1)
        super().__init__(rule, optimizer, topology, options)
        self._watch = self._ranks and StepWatch(self._stepper, self._ranks)
        if self._ranks:
            with torch.no_grad():
                self._begin(self._ranks)

    @property
    def choice(self) -> str | None:
        """The explicit call that it has become, or None until it has timed its first steps."""
        if not self._chosen:
            return None
        more = {"max_grad_norm": repr(self.max_grad_norm)} if self.max_grad_norm else {}
        if self._options.correct_drift != "auto" and self._current.method != EXACT.method:
            more["correct_drift"] = repr(self._options.correct_drift)
        if self._ranks and (weights := self._ranks.given_weights()):
            more["data_weight"] = f"{weights}[gm.rank()]"
        return self._current.call(**more)

    @property
    def history(self) -> list[list[Any]]:
        """The step and the method of each choice so far, as JSON-serializable lists."""
        return [list(entry) for entry in self._history]

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        choice = list(self._current) if self._chosen else None
        state["gossip"] |= {
            "choice": choice,
            "method": list(self._current),
            "history": self.history,
        }
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As for the other optimizers. It goes on with the saved method, and keeps watching."""
        super().load_state_dict(state_dict)
        if saved := gossip_part(state_dict):
            self._current, self._history = self._choice_in(saved), list(saved.get("history", ()))
            self._chosen = bool(saved.get("choice"))
            # A run that had not chosen yet does so when it would have, if it has steps to time.
            first = _TIMED if self._current == EXACT else _TIMED_ALONE
            self._timed = 0 if self._chosen else max(3, first - saved["step"])
        self._trend, self._direction = Trend(self._stepper.agent.step), None
        if self._watch:
            self._watch.restart()

    def _choice_in(self, saved: Mapping[str, Any]) -> Choice:
        if not saved:
            return self._current
        choice = Choice(*(saved.get("method") or saved.get("choice") or _MEASURING_ONCE))
        # The sites of a job of another size are not known.
        return choice if saved["size"] == self._team.size else choice._replace(site=1)

    def _method_of(self, saved: Mapping[str, Any]) -> Method:
        return self._method(*self._parts(self._choice_in(saved), self._team.size))

    def _parts(self, choice: Choice, size: int) -> tuple[Rule, Topology | str, Options]:
        topology, given = choice.topology(size), dict(choice.options)
        given.pop("topology", None)
        if choice.method == "AverageGradients":
            options = dataclasses.replace(self._options, **given, correct_drift=False)
            return mean_rule(options), topology, options
        if choice.method == "AdaptWithCombine":
            given.setdefault("delay", 1)
            return Combine(), topology, dataclasses.replace(self._options, **given)
        sending = {name: given.pop(name) for name in ("compression", "match_rate") if name in given}
        outer, options = Outer(**given), dataclasses.replace(self._options, **sending)
        return outer.rule(topology, options.compression), topology, outer.applied_to(options)

    def _begin(self, ranks: Ranks) -> None:
        """Where the exact mean may turn out to suit, it is taken from the first step on."""
        if self._replayed or ranks.size == 1:
            self._chosen = True
            return self._become(self._replayed.get(0) or _SOLO)
        job = ranks.together(lambda: self._measure(ranks))
        self._began_on_one_host = job.one_host
        if job.one_host:
            return self._adopt(ranks, job, cost=0)
        fast = min(hop.bandwidth for hop in job.hops) >= _FAST_BYTES
        exact = ranks.first(
            job.exact and (fast or job.all_reduce_seconds <= _QUICK_SECONDS), "Auto"
        )
        self._timed = _TIMED if exact else _TIMED_ALONE
        self._become(EXACT if exact else _ALONE)

    def _advance(self, ranks: Ranks, closure: Closure, *, idle: bool, grad_mode: bool) -> Any:
        loss = super()._advance(ranks, closure, idle=idle, grad_mode=grad_mode)
        stepper, watch = self._stepper, self._watch
        assert watch
        if choice := self._replayed.get(stepper.agent.step):
            with stepper.wiring.guarded():
                self._become(choice)
        if self._replayed or self._is_final(ranks):
            return loss
        watch.count(idle=idle, exactly=bool(self._timed))
        with stepper.wiring.guarded():
            if self._timed and len(watch.steps) >= self._timed:
                ranks.together(lambda: self._choose(ranks))
            elif not self._timed and (load := watch.load()) and self._has_changed(load):
                self._timed = _TIMED
                watch.count_anew()
        return loss

    def _is_final(self, ranks: Ranks) -> bool:
        """Whether nothing could make it choose otherwise. A failure must not change the answer."""
        settled = self._current in (EXACT, _SOLO) and self._began_on_one_host
        return ranks.world.recovery.first_size == 1 or (self._chosen and settled)

    def _has_changed(self, load: Load) -> bool:
        stepper, exact = self._stepper, self._current == EXACT
        self._direction = None
        if drift.is_on(stepper.state, stepper.method) != self._corrects:
            return True
        direction = self._trend.direction(stepper.agent.step, load, exact * _advice.BUSY_IF_EXACT)
        if not (exact and direction is Direction.FASTER):
            self._direction = direction
        return bool(self._direction)

    def _measure(self, ranks: Ranks) -> Measurements:
        assert self._watch
        return _measuring.measure(
            self._stepper, ranks, self._watch, heeds_skew=bool(self._options.correct_drift)
        )

    def _choose(self, ranks: Ranks) -> None:
        began = time.perf_counter()
        job = self._measure(ranks)
        cost = max(ranks.gather(time.perf_counter() - began, "Auto")) / max(job.seconds, 1e-6)
        self._adopt(ranks, job, ranks.first(cost, "Auto"))

    def _adopt(self, ranks: Ranks, job: Measurements, cost: float) -> None:
        """Becomes what suits the job, unless that is noise. Measuring it took `cost` steps."""
        choice = Choice(*ranks.first(_advice.choose(job), "Auto"))
        stays = self._chosen and ranks.first(self._differs_by_noise(choice, job), "Auto")
        change = 1 if stays or not self._chosen else _advice.growth(self._current, choice, job)
        self._trend.measured(self._stepper.agent.step, cost, change)
        self._chosen, self._timed, self._corrects = True, 0, job.corrects
        if stays:
            assert self._watch
            return self._watch.restart()
        self._become(choice)
        self._corrects = drift.is_on(self._stepper.state, self._stepper.method)
        if runtime.rank() == 0:
            when = f"after step {step} " if (step := self._stepper.agent.step) else ""
            line = f"gossip_mpi: {_advice.reason(job)}, so {when}Auto is now {self.choice}"
            line += _advice.cost(choice)
            if step:
                line += f"\ngossip_mpi: to repeat this run, give Auto history={self.history}"
            log.info("%s", line)
            # It is no warning, and yet everyone should see it.
            if not log.isEnabledFor(logging.INFO):
                print(line, file=sys.stderr, flush=True)

    def _differs_by_noise(self, choice: Choice, job: Measurements) -> bool:
        current, slower = self._current, self._direction is Direction.SLOWER
        if slower and choice.options.get("delay", 0) > current.options.get("delay", 0):
            return False
        # A short measurement that contradicts many steps has only caught an odd moment.
        change = _advice.growth(current, choice, job)
        contradicts = 1 < change < _BEYOND_NOISE if slower else self._direction and change < 1
        if contradicts and choice.site == current.site:
            return True
        return _advice.still_suits(current, choice, job)

    def _become(self, choice: Choice) -> None:
        if choice != self._current:
            method = self._method(*self._parts(choice, self._team.size))
            self._stepper.reconfigure(method, Change.METHOD)
        self._current = choice
        self._history.append([self._stepper.agent.step, *choice])
        if self._watch:
            self._watch.restart()

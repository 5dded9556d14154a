"""The way in which `.grad` is the ranks' mean when `backward()` returns, as under DDP.

Ranks may take different numbers of backward passes in a step. So each pass ends with a round, to
which every rank gives its own sum so far: also one that is waiting in `step()`. Usually the ranks
then hold the same gradients, clipped or not, and `step()` sends nothing. If not, it mixes again.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gossip_mpi._engine import norms
from gossip_mpi._engine.layout import Bucket
from gossip_mpi._ops.collectives import wide
from gossip_mpi._step import agreement, gradients, meeting, shards
from gossip_mpi._step.backward_hooks import BackwardHooks
from gossip_mpi._step.immediate import Immediate
from gossip_mpi._step.meeting import Word
from gossip_mpi._step.method import Change
from gossip_mpi._step.way import Outcome
from gossip_mpi._step.wiring import Wiring
from gossip_mpi.errors import GossipError, Interrupted

_numbers = itertools.count(1)
# All ranks make these in the same order, so they have the same numbers.
_ways: weakref.WeakValueDictionary[int, InBackward] = weakref.WeakValueDictionary()


class Holds(enum.IntEnum):
    """What a rank's gradients are as it comes to `step()`."""

    # Its own: there was no round, or it has gone on or dropped its batch since.
    OWN = 0
    # The mean that its last pass ended with, as the user's loop has edited it.
    MEAN = 1
    # A mean that came while it was waiting, and that its loop has therefore not seen.
    UNSEEN = 2
    # Nothing, since a GradScaler has found the mean not to be finite.
    OVERFLOW = 3


@dataclass
class _Mean:
    """What the last round has left in `.grad`, and the way back to this rank's own gradients."""

    params: list[Tensor]
    imprint: norms.Imprint
    finite: bool
    # What this rank gave, still in its outboxes, and the parameters that had a gradient. It is None
    # if that was not finite.
    given: list[tuple[Bucket, Any]] | None
    had: set[Tensor]
    waited: bool


class InBackward(Immediate):
    def __init__(self, wiring: Wiring, follow_parameters: Callable[[], None]) -> None:
        super().__init__(wiring, follow_parameters)
        self._number = next(_numbers)
        _ways[self._number] = self
        self._hooks: BackwardHooks | None = None
        self._mean: _Mean | None = None
        # After a failure, ranks are in different steps until they have met in one that mixes.
        self._scattered = False

    def start(self) -> None:
        meeting.reopen()
        super().start()
        self._hook()

    def mix(self, *, idle: bool) -> Callable[[], Outcome]:
        wiring, step = self._wiring, self._wiring.state.agent.step
        if self._scattered:
            wiring.team.together(meeting.reopen)
            finish = self._mix_own(idle=idle)
            self._scattered = False
            return finish
        params = list(wiring.state.agent.trained())
        checksum = agreement.checksum(params) if step % agreement.COMPARE_EVERY == 0 else 0.0
        with self._ending_the_meeting():
            while True:
                own = Word(0, *self._holdings(params, idle), checksum)
                if not _follow(words := self._listen(meeting.say(own)), idle=idle):
                    break
        finish = self._conclude(words, params, idle=idle)
        return lambda: finish()._replace(unequal=any(word.checksum != checksum for word in words))

    def end(self, outcome: Outcome) -> None:
        super().end(outcome)
        self._mean = None
        if not (self._hooks and self._hooks.active):
            self._hook()

    def drain(self, change: Change) -> None:
        super().drain(change)
        self._mean, self._scattered = None, self._scattered or change is Change.MEMBERS
        if change is Change.CHECKPOINT and not self._scattered:
            # A step that was cut short has closed it.
            meeting.reopen()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with super().no_sync(), contextlib.ExitStack() as stack:
            if hooks := self._hooks:
                stack.callback(setattr, hooks, "paused", hooks.paused)
                hooks.paused = True
            yield

    def before_gradients(self) -> None:
        """A further pass adds to this rank's own gradients, unless the mean was edited."""
        if mean := self._mean:
            with torch.no_grad():
                shards.refresh(mean.params)
                self._take_back(self._untouched(mean))

    def cannot_end_pass(self, reason: str) -> None:
        """Otherwise a loop that clips would silently clip this rank's own gradient."""
        if self._wiring.team.size > 1:
            raise GossipError(
                f"backward() cannot leave the mean gradient in .grad, since {reason}. Put it "
                "inside `with optimizer.no_sync():`. Then step() takes the mean, so clip with the "
                "optimizer's max_grad_norm, and not in your loop."
            )

    def average(self, *, waiting: bool, idle: bool) -> None:
        """One round. It leaves the mean in `.grad`."""
        wiring = self._wiring
        with wiring.guarded(), self._ending_the_meeting():
            if waiting and (mean := self._mean):
                # An edit of a mean that was not final, such as clipping, is undone with it. A batch
                # that was dropped or has gone wrong since stays so.
                shards.refresh(mean.params)
                now, then = norms.of_gradients(mean.params), mean.imprint.norms
                kept = (now.isfinite() | (not mean.finite)) & ((now != 0) | (then == 0))
                self._take_back([*itertools.compress(mean.params, kept.tolist())])
            self._prepare()
            connection = self._connect()
            plan, (exchange,) = connection
            had = {p for p in plan.trained if p.grad is not None and not idle}
            exchange.open(wiring.method.schedule.turn(wiring.state.agent.step))
            for finite in True, False:
                arithmetic = wiring.bind(plan, idle=idle or not finite)
                closing = wiring.closing(idle=idle, used=arithmetic.used(), checksum=not finite)
                if not exchange.publish(arithmetic, closing):
                    break
            given = list(exchange.messages())
            all_finite = not self._finish(connection, arithmetic, idle).unequal and finite
            super().end(Outcome(idle))
        params, new = list(plan.trained), arithmetic.all_new_gradients()
        if not all_finite:
            # As under DDP, so that every rank's GradScaler sees it, and all keep the same scale.
            new = {param: torch.full_like(param, math.nan) for param in params}
        wiring.local.set_gradients(params, new)
        imprint = norms.imprint(params, arithmetic.measured if all_finite else None)
        self._mean = _Mean(params, imprint, all_finite, given if finite else None, had, waiting)

    def _conclude(
        self, words: list[Word], params: list[Tensor], *, idle: bool
    ) -> Callable[[], Outcome]:
        """All ranks are in `step()`, and decide alike what the wrapped optimizer steps on."""
        holds, mean = {word.holds for word in words}, self._mean
        if Holds.OVERFLOW in holds:
            return lambda: Outcome(idle=True)
        if Holds.OWN in holds:
            if mean and not idle:
                spoiled = [p for p in params if not gradients.are_finite([p])]
                self._take_back(self._untouched(mean) + (spoiled if not mean.finite else []))
            return self._mix_own(idle=idle)
        assert mean
        # Unlike processors may round a norm differently.
        rounding = 100 * max((torch.finfo(wide(p.dtype)).eps for p in params), default=0.0)
        if all(math.isclose(w.fingerprint, words[0].fingerprint, rel_tol=rounding) for w in words):
            return lambda: Outcome(idle=all(param.grad is None for param in params))
        # The ranks that have seen the whole mean speak for all.
        weights = self._wiring.weights
        seen = sum(w for w, word in zip(weights, words, strict=True) if word.holds == Holds.MEAN)
        if seen and seen != sum(weights) and not mean.waited:
            for grad in (param.grad for param in params if param.grad is not None):
                grad.mul_(len(words) / seen)
        return self._mix_own(idle=bool(seen) and mean.waited)

    def _mix_own(self, *, idle: bool) -> Callable[[], Outcome]:
        self._prepare()
        return super().mix(idle=idle)

    def _prepare(self) -> None:
        wiring = self._wiring
        wiring.agreement.compare_gradients()
        self._follow_parameters()
        if not wiring.connection:
            self._hook()

    def _holdings(self, params: list[Tensor], idle: bool) -> tuple[Holds, float]:
        if not (mean := self._mean):
            return Holds.OWN, 0.0
        if not mean.finite:
            return Holds.OVERFLOW if idle and not mean.waited else Holds.OWN, 0.0
        sizes, then = norms.of_gradients(params), mean.imprint.norms
        # Each place has its own weight, so that changes do not cancel.
        places = torch.arange(1, len(sizes) + 1, device=sizes.device).sqrt()
        now, before = torch.stack([(sizes * places).sum(), then.sum().to(sizes.device)]).tolist()
        if mean.waited:
            return Holds.UNSEEN, now
        dropped = idle or not math.isfinite(now) or (before and not now)
        return Holds.OWN if dropped else Holds.MEAN, now

    def _untouched(self, mean: _Mean) -> list[Tensor]:
        if all(param.grad is None for param in mean.params):
            return []
        same = norms.imprint(mean.params).same_as(mean.imprint)
        return [*itertools.compress(mean.params, same)]

    def _take_back(self, params: list[Tensor]) -> None:
        """Gives these parameters this rank's own gradients again, and forgets the mean."""
        mean, self._mean, chosen = self._mean, None, set(params)
        if not mean or mean.given is None:
            return
        for param in chosen:
            dense = param.grad is not None and not param.grad.is_sparse
            new = param.grad if dense else torch.zeros_like(param)
            shards.set_gradient(param, new if param in mean.had else None)
        for bucket, flat in mean.given:
            for piece in bucket.pieces:
                if piece.param in chosen and piece.param.grad is not None:
                    own = piece.of(piece.param.grad)
                    own.copy_(flat[piece.start :][: piece.length].view(own.shape))
                    own.div_(self._wiring.weights[self._wiring.team.rank])

    def _listen(self, hear: Callable[[], list[Word]]) -> list[Word]:
        began = time.monotonic()
        words = hear()
        self._wiring.tally.waited += time.monotonic() - began
        return words

    def _hook(self) -> None:
        paused = bool(self._hooks and self._hooks.paused)
        params = map(shards.whole, self._wiring.state.agent.parameters())
        self._hooks = BackwardHooks(params, self, _after_backward)
        self._hooks.paused = paused

    @contextlib.contextmanager
    def _ending_the_meeting(self) -> Iterator[None]:
        """If this rank gives up, the others must not wait for its word."""
        try:
            yield
        except Interrupted:
            raise
        except BaseException as error:
            if self._wiring.connection:
                meeting.close(self._wiring.explain(error))
            raise


def follow_once() -> None:
    """A rank whose data has run out takes part in another's round."""
    with contextlib.suppress(Interrupted), torch.no_grad():
        _follow(meeting.say(Word(0))(), idle=True)


def _follow(words: list[Word], *, idle: bool) -> bool:
    """Takes part in the round that some rank wants, if any does."""
    if wanted := min((word.wanted for word in words if word.wanted), default=0):
        _ways[wanted].average(waiting=True, idle=idle)
    return bool(wanted)


def _after_backward(reached: list[InBackward]) -> None:
    ready = (way for way in reached if way._wiring.team.size > 1 and not way._wiring.broken)
    pending = {way._number: way for way in ready}
    # After a failure the gradients stay this rank's own, until step().
    with contextlib.suppress(Interrupted):
        while pending and not any(way._scattered for way in pending.values()):
            way = pending[wanted := min(pending)]
            with way._wiring.guarded(), way._ending_the_meeting():
                hear = meeting.say(Word(wanted))
                # With a single optimizer, no rank can want another round.
                if len(_ways) > 1:
                    wanted = min(word.wanted for word in way._listen(hear) if word.wanted)
            _ways[wanted].average(waiting=pending.pop(wanted, None) is None, idle=False)

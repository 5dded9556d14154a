"""Takes out of each rank's gradient how it lastingly differs from the ranks' mean.

Otherwise a rank whose data differs drifts toward its own optimum between two exchanges. And Adam,
which divides by the size of the rank's own gradient, would converge to the wrong model.

Each rank keeps a running mean h of its gradients. A fragment at a time, the ranks take the mean of
h in the background. The inner optimizer then gets g − c, with c = h − mean(h), which sums to zero
over the ranks. This is the control variate of SCAFFOLD, applied before the optimizer.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gossip_mpi._engine.layout import Bucket
from gossip_mpi._engine.packing import Bits, Packed
from gossip_mpi._engine.schedule import Schedule
from gossip_mpi._step import spans
from gossip_mpi._step.method import Method
from gossip_mpi._step.state import Pooled, State
from gossip_mpi._step.wiring import Wiring

# The skews of `survey.py` above which "auto" turns it on, and below which off again. On shuffled
# data the correction would only add noise.
_ON, _OFF = 0.2, 0.05
# The fewest steps between two renewals of a parameter's correction.
_SHORTEST = 16
# The correction must leave little of a difference that may be far larger than the mean gradient.
BITS = Bits(4)
_USUAL, _CORRECTION = "usual gradient", "correction"


class Offer(NamedTuple):
    """A rank's running means, times its data weight and packed."""

    where: list[spans.Span]
    data: Tensor
    weight: float


def is_on(state: State, method: Method) -> bool:
    wanted = (
        state.measured.get("skewed") if method.correct_drift == "auto" else method.correct_drift
    )
    return bool(wanted) and state.agent.size > 1 and not method.reads_gradients


def decide(state: State) -> None:
    """After a survey."""
    limit = _OFF if state.measured.get("skewed") else _ON
    state.measured["skewed"] = state.measured.get("skew", 0.0) > limit


def gap(schedule: Schedule) -> int:
    """The steps between the renewals of two fragments: two rounds at least."""
    return max(2 * schedule.mix_every, math.ceil(_SHORTEST / schedule.fragments))


def correct(state: State, method: Method, *, remember: bool) -> None:
    """Changes the gradients in place. A closure's further ones in a step are not to `remember`."""
    usual, corrections = state.tables[_USUAL], state.tables[_CORRECTION]
    params = [p for p in state.agent.trained() if p.grad is not None and p in usual]
    params = [p for p in params if not p.grad.is_sparse]  # type: ignore[union-attr]
    if not params:
        return
    grads: list = [param.grad for param in params]
    if remember:
        count = state.measured["gradients"] = state.measured.get("gradients", 0) + 1
        horizon = gap(method.schedule) * method.schedule.fragments
        torch._foreach_lerp_([usual[param] for param in params], grads, 1 / min(count, horizon))
    torch._foreach_sub_(grads, [corrections[param] for param in params])


def renew(wiring: Wiring) -> None:
    """Every rank calls this between two steps."""
    state, team, schedule = wiring.state, wiring.team, wiring.method.schedule
    arrived = state.take_due(_CORRECTION)
    if not is_on(state, wiring.method):
        keep_tables(state, on=False)
        return
    for pooled in arrived:
        adopt(state, Offer(*pooled.details), pooled.mean())
    number, offset = divmod(state.agent.step, gap(schedule))
    if offset and state.tables[_USUAL]:
        return
    fragment = wiring.plan().layout.fragments[number % schedule.fragments]
    if sent := offer(state, fragment, team.weight):
        # It takes as long as a message of the rule, and shares the link with those.
        due = state.agent.step + max(2, 2 * schedule.delay)
        mean = team.pool(Packed(sent.data, BITS), "correct_drift")
        state.pooled.append(Pooled(_CORRECTION, due, mean, list(sent)))
    keep_tables(state, on=True)


def keep_tables(state: State, on: bool) -> None:
    """Makes the running means and the corrections that are missing, or else frees all."""
    usual, corrections = state.tables[_USUAL], state.tables[_CORRECTION]
    if not on:
        usual.clear(), corrections.clear(), state.measured.pop("gradients", None)  # type: ignore[func-returns-value]
        return
    for param in state.agent.trained():
        if param.is_floating_point() and param not in usual:
            usual[param], corrections[param] = torch.zeros_like(param), torch.zeros_like(param)


def offer(state: State, buckets: list[Bucket], weight: float) -> Offer | None:
    """This rank's running means for these buckets, if it has any."""
    agent, usual = state.agent, state.tables[_USUAL]
    if not (where := spans.of(agent, buckets, usual)):
        return None
    sent = spans.pack(agent, where, BITS, lambda p, rows: spans.part(usual[p], rows) * weight)
    return Offer(where, sent.data, weight)


def adopt(state: State, sent: Offer, mean: Tensor) -> None:
    """Renews the corrections from the mean of all ranks' offers."""
    both, corrections = (Packed(sent.data, BITS), Packed(mean, BITS)), state.tables[_CORRECTION]
    for correction, own, common in spans.unpack(state.agent, sent.where, corrections, *both):
        correction.copy_(own / sent.weight - common)

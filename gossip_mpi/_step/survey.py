"""Now and then the ranks pool a few numbers of their gradients and weights, to see how they differ.

No step waits for a survey: its result is used at a fixed later step, the same on all ranks. The
findings are in `State.measured`:

    share      of the mean gradient in a rank's own, by their squares: 1/n if all is noise
    distance   of the ranks' weights from their mean, relative to the size of the weights
    skew       the share of a rank's gradient that sets it apart from the others, and that lasts
"""

import statistics

import torch
from torch import Tensor

from gossip_mpi._step.state import Pooled, State
from gossip_mpi._step.team import Team
from gossip_mpi.rule import Agent

SAMPLES = 128
_LONGEST_GAP, _LONGEST_LAG = 64, 32
# The skew is the mean of up to so many surveys, since one is mostly noise in a small model.
_SKEWS = 4
# The share, the distance, and the skew if there was a survey before.
Findings = tuple[float, float, float | None]


def is_due(step: int) -> bool:
    """Steps 0, 1, 2, 4, 8 and so on."""
    return step % min(_LONGEST_GAP, 1 << max(0, step.bit_length() - 1)) == 0


def offer(state: State, team: Team, *, idle: bool) -> None:
    """Every rank calls this in a step that `is_due`, with its own gradients in place."""
    step = state.agent.step
    due = next(later for later in range(step + 1, step + _LONGEST_LAG + 1) if _is_used(later))
    mean = team.pool(rows(state, idle=idle) * team.weight, "step()")
    state.pooled.append(Pooled("survey", due, mean))


def rows(state: State, *, idle: bool) -> Tensor:
    """What this rank adds to a survey."""
    x, g = _sample(state.agent, idle)
    before = g.new_tensor(state.measured.get("sample", [0.0] * SAMPLES))
    state.measured["sample"] = g.tolist()
    return torch.stack([g, g.square(), g * before, before, before.square(), x, x.square()])


def take(state: State, team: Team) -> bool:
    """Every rank calls this between two steps. Says whether there are new findings."""
    measured, surveys = state.measured, state.take_due("survey")
    if "next share" in measured and _is_used(state.agent.step):
        _add_share(state, measured.pop("next share"))
    for survey in surveys:
        # The ranks of a replica see different shards, and must act alike.
        note(state, team.first(findings(survey.mean()), "step()"))
    return bool(surveys)


def note(state: State, found: Findings) -> None:
    measured, (share, distance, skew) = state.measured, found
    _add_share(state, share)
    measured["distance"] = distance
    if skew is not None:
        measured["skews"] = [*measured.get("skews", []), skew][-_SKEWS:]
    if len(measured.get("skews", ())) >= _SKEWS - 1:
        measured["skew"] = statistics.fmean(measured["skews"])


def typical_weight(agent: Agent) -> float:
    """The median magnitude, scaled to be the standard deviation of normal weights."""
    return float(_sample(agent, idle=True)[0].abs().median()) / 0.675


def _is_used(step: int) -> bool:
    return is_due(step) or step % _LONGEST_LAG == 0


def _add_share(state: State, share: float) -> None:
    if share:
        share = max(1 / state.agent.size, share)
        state.measured["share"] = (state.measured.get("share", share) + share) / 2


def findings(means: Tensor) -> Findings:
    """From the ranks' means of their `rows`."""
    g, g2, product, before, before2, x, x2 = means
    share = (g.square() / g2)[g2 > 0].mean().nan_to_num()
    # A few weights near 1, as a norm's, must not stand for all. 1.15 suits normal weights.
    size = x.abs().quantile(0.75) / 1.15
    distance = ((x2 - x.square()).clamp(min=0).mean().sqrt() / size).nan_to_num(0, 1)
    # Noise differs from survey to survey, so only a lasting difference shows in the covariance.
    lasting = ((product - g * before) / (g2 * before2).sqrt())[g2 * before2 > 0]
    return float(share), float(distance), float(lasting.mean()) if len(lasting) else None


def _sample(agent: Agent, idle: bool) -> Tensor:
    """Weights and gradients, at the same places every time. A missing gradient counts as zero."""
    params = [param for param in agent.trained() if param.requires_grad]
    ends = torch.tensor([0, *(param.numel() for param in params)], device="cpu").cumsum(0)
    draw = torch.Generator().manual_seed(0)
    shift = torch.rand(SAMPLES, dtype=torch.float64, generator=draw, device="cpu")
    places = ((torch.arange(SAMPLES, device="cpu") + shift) * (int(ends[-1]) / SAMPLES)).long()
    owners = (torch.searchsorted(ends, places, right=True) - 1).tolist() if ends[-1] else []
    taken: dict[torch.device, dict[int, Tensor]] = {}
    for owner in dict.fromkeys(owners):
        param, own = params[owner], [i for i, each in enumerate(owners) if each == owner]
        for row, tensor in enumerate(
            [param] if idle or param.grad is None else [param, param.grad]
        ):
            flat, offsets = tensor.detach().to_dense().reshape(-1).real, places[own] - ends[owner]
            numbers = {
                row * SAMPLES + i: flat[at] for i, at in zip(own, offsets.tolist(), strict=True)
            }
            taken.setdefault(param.device, {}).update(numbers)
    sample = shift.new_zeros(2 * SAMPLES)
    # They leave a GPU together, since the host waits for each copy.
    for numbers in taken.values():
        sample[list(numbers)] = torch.stack(list(numbers.values())).cpu().double()
    return sample.nan_to_num_(0, 0, 0).view(2, SAMPLES)

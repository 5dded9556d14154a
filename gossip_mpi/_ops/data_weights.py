"""How much each rank's data counts. An optimizer is told, and the mean model must know too."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gossip_mpi._job import runtime

# By the numbers that the ranks began with. It is empty if all weigh the same.
Weights = Mapping[int, float]

_known = WeakIdKeyDictionary()


def declare(params: Iterable[Tensor], weights: Weights) -> None:
    for param in params:
        _known[param] = weights


def relative(weights: Weights) -> list[float]:
    """For each rank that is left, its weight over the mean of theirs."""
    job = runtime.world()
    left = [weights.get(job.first_number(rank), 1.0) for rank in range(job.size)]
    return [weight * len(left) / sum(left) for weight in left]


def of_all(params: Iterable[Tensor]) -> list[float]:
    """The ranks' relative weights in the mean of a model with these parameters."""
    return relative(next(filter(None, map(_known.get, params)), {}))


def weight_of(params: Iterable[Tensor]) -> float:
    return of_all(params)[runtime.world().rank]

"""Draws samples in proportion to their weights."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gossip_mpi.data._splits import chunks


def checked(weights: Any, count: int) -> tuple[np.ndarray, str]:
    """A copy in which the largest weight is 1, so that no sum overflows, and its digest."""
    if isinstance(weights, torch.Tensor):
        weights = weights.detach().to("cpu", torch.float64).numpy()
    try:
        values = np.array(weights, np.float64)
    except (TypeError, ValueError) as failure:
        raise ValueError(f"weights must be a list or an array of numbers: {failure}") from None
    if values.shape != (count,):
        raise ValueError(
            f"weights must hold one number for each of the {count} samples, not the shape "
            f"{values.shape}; for weights by class, pass class_weights[labels]"
        )
    if not (valid := np.isfinite(values) & (values >= 0)).all():
        at = valid.argmin()
        raise ValueError(f"weights must be finite and 0 or more, but weights[{at}] is {values[at]}")
    if not values.any():
        raise ValueError("all weights are 0, so there is nothing to draw")
    values /= values.max()
    return values, hashlib.sha256(values.data).hexdigest()


def drawn(
    samples: np.ndarray, weights: np.ndarray, random: np.random.RandomState
) -> Iterator[np.ndarray]:
    """As many samples as were given, by systematic sampling.

    The weights lie end to end, and are read at even intervals from a random start. So each sample
    comes its expected number of times, rounded up or down.
    """

    def ends() -> Iterator[np.ndarray]:
        so_far = 0.0
        for part in chunks(samples):
            yield (sums := so_far + np.cumsum(weights[part]))
            so_far = sums[-1]

    total, start, taken = max(sums[-1] for sums in ends()), random.uniform(), 0
    for part, sums in zip(chunks(samples), ends(), strict=True):
        reached = np.minimum(sums / total * len(samples) + start, len(samples)).astype(np.int64)
        yield np.repeat(part, np.diff(reached, prepend=taken))
        taken = reached[-1]

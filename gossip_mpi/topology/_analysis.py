"""How fast a topology mixes, and what some algorithms must know of its spectrum."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ._base import SAMPLED_STEPS, Topology
from ._weights import Floats

MOST_RANKS = 1024
# Consensus counts as reached once disagreement has fallen to this share of its starting size.
LEFT = 1e-3
_MOST_DOUBLINGS = 30
_ITERATIONS = 300


class Analysis(NamedTuple):
    degree: int
    """The most neighbors that a rank receives from or sends to in one step."""
    sends: float
    """Messages a step from the busiest rank."""
    gap: float
    steps: int | None
    """To consensus, or None for never."""


def analyze(topology: Topology) -> Analysis:
    """Works on dense matrices. A topology without a period is taken to repeat its first steps."""
    size = topology.size
    if size == 1:
        return Analysis(0, 0.0, 1.0, 0)
    count = topology.period or SAMPLED_STEPS
    degree, sends, product = 0, np.zeros(size), np.eye(size)
    for step in range(count):
        matrix = topology.matrix(step)
        edges = (matrix != 0) & ~np.eye(size, dtype=bool)
        degree = max(degree, edges.sum(0).max(), edges.sum(1).max())
        sends += edges.sum(0)
        product = _centered(matrix @ product)
    radius = np.abs(np.linalg.eigvals(product)).max() if _left(product) > 1e-14 else 0.0
    gap = max(0.0, round(1 - radius ** (1 / count), 12))
    return Analysis(int(degree), sends.max() / count, gap, _steps(topology, product, count))


def _steps(topology: Topology, product: Floats, count: int) -> int | None:
    powers = [product]
    while _left(powers[-1]) > LEFT:
        if len(powers) > _MOST_DOUBLINGS:
            return None
        powers.append(powers[-1] @ powers[-1])
    state, steps = _centered(np.eye(topology.size)), 0
    for doublings, power in reversed(list(enumerate(powers[:-1]))):
        if _left(further := power @ state) > LEFT:
            state, steps = further, steps + (count << doublings)
    while _left(state) > LEFT:
        state, steps = _centered(topology.matrix(steps % count) @ state), steps + 1
    return steps


def _centered(values: Floats) -> Floats:
    return values - values.mean(axis=0)


def _left(product: Floats) -> float:
    return float(np.linalg.norm(product)) / math.sqrt(len(product) - 1)


@functools.lru_cache(maxsize=64)
def smallest_eigenvalue(topology: Topology) -> float | None:
    """The least over all steps, to about 0.002, or None if some W is not symmetric."""
    raw = np.random.PCG64(0).random_raw((2, topology.size))
    u, start = raw / 2.0**64 - 0.5
    least = 1.0
    for step in range(topology.period or SAMPLED_STEPS):
        if abs(u @ topology._apply(start, step) - start @ topology._apply(u, step)) > 1e-6:
            return None
        # Power iteration on I − W, whose largest eigenvalue is 1 − λ_min.
        v, top = start / np.linalg.norm(start), 0.0
        for _ in range(_ITERATIONS):
            v = v - topology._apply(v, step)
            before, top = top, float(np.linalg.norm(v))
            if abs(top - before) < 1e-12:
                break
            v /= top
        least = min(least, 1 - top)
    # So that ranks on unlike processors decide alike.
    return round(least, 6)

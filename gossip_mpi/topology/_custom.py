"""Topologies from a user's matrix, networkx graph or function of the step."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._base import SAMPLED_STEPS, Topology, whole_number
from ._checks import disconnection, graph_weights, is_graph, matrix_weights
from ._weights import SparseWeights, Weights

# A function without a period must connect the ranks within this many steps.
_STEPS_TO_CONNECT = 1024
# Limited, since every step of a period is checked and kept in memory.
_MAX_PERIOD = 100_000


def from_matrix(W: ArrayLike) -> Topology:
    """A static topology in which rank i gives the weight `W[i, j]` to rank j.

    Weights may not be negative, and every rank must reach every other. Each row sums to 1. A
    difference of up to 0.01 counts as rounding, and goes to the rank's own weight.
    """
    return Listed("matrix", [matrix_weights(W)])


def from_graph(nx_graph: Any, *, weight: str | None = "weight") -> Topology:
    """A static topology from a networkx graph, whose nodes in sorted order are the ranks.

    Along a directed edge (i, j), rank i sends to rank j. An undirected graph gets
    Metropolis-Hastings weights, and in a directed one each rank weighs itself and its sources
    alike. But if edges have the attribute named by `weight`, and it is not 1 on all of them, it is
    the weight that j gives to i, and a rank without a self-loop keeps what is left of 1.
    """
    if not is_graph(nx_graph):
        raise TypeError(
            f"from_graph takes a networkx graph, not {type(nx_graph).__name__}; "
            "use networkx.Graph(edges) for a list of edges, or topology.from_matrix(W) for a matrix"
        )
    return Listed("graph", [graph_weights(nx_graph, weight, "pass weight=None")])


def from_function(
    function: Callable[[int], Any], size: int, *, period: int | None = None
) -> Topology:
    """A time-varying topology: `function(step)` returns that step's matrix or networkx graph.

    The result must depend on the step alone, and be the same on every rank. With a `period`, the
    function is called here for steps 0 to `period - 1`, and those repeat. Without one, it is
    called here for the first steps, and then whenever a step is needed, in any order.
    One step may be disconnected, as long as the steps together are not.
    """
    if not callable(function):
        raise TypeError(f"from_function takes a function of the step, not {function!r}")
    size = whole_number(size, "size", 1)
    if period is None:
        return _Unending(function, size)
    period = whole_number(period, "period", 1)
    if period > _MAX_PERIOD:
        raise ValueError(f"period may be at most {_MAX_PERIOD:,}, not {period:,}; leave it out")
    return Listed("function", _first_steps(function, size, period))


class Listed(Topology):
    """Repeats a list of steps."""

    def __init__(self, name: str, steps: Sequence[SparseWeights]) -> None:
        size, period = steps[0].size, len(steps)
        if problem := disconnection(steps):
            when = f" over its period of {period} steps" if period > 1 else ""
            raise ValueError(f"the topology is disconnected{when}: {problem}")
        # The fingerprint leaves out the name, so that checkpoints survive the renaming of a file.
        super().__init__(
            name,
            size,
            period,
            fingerprint=f"custom(size={size}, period={period}, hash={_digest(steps)})",
            doubly_stochastic=all(weights.columns_sum_to_one() for weights in steps),
        )
        self._steps = steps

    def _build(self, step: int) -> Weights:
        return self._steps[step]


class _Unending(Topology):
    """Calls a function at every step. Its first steps stand in for all in the checks."""

    def __init__(self, function: Callable[[int], Any], size: int) -> None:
        steps = _first_steps(function, size, SAMPLED_STEPS)
        super().__init__(
            "function",
            size,
            None,
            fingerprint=f"custom(size={size}, period=None, hash={_digest(steps)})",
            doubly_stochastic=all(weights.columns_sum_to_one() for weights in steps),
        )
        self._function = function
        while problem := disconnection(steps):
            if len(steps) >= _STEPS_TO_CONNECT:
                raise ValueError(
                    f"the topology is disconnected over its first {len(steps)} steps: {problem}, "
                    "or give a period that is long enough"
                )
            steps += [_call(function, size, step) for step in range(len(steps), 2 * len(steps))]

    def _build(self, step: int) -> Weights:
        return _call(self._function, self.size, step)


def _first_steps(function: Callable[[int], Any], size: int, count: int) -> list[SparseWeights]:
    steps = [_call(function, size, step) for step in range(count)]
    # Ranks that drew different graphs would wait for messages that never come.
    for step in range(min(count, 4)):
        if _digest([_call(function, size, step)]) != _digest([steps[step]]):
            raise ValueError(
                f"the topology's function gave two different graphs for step {step}; it must "
                "depend on the step alone, so seed any random numbers with the step"
            )
    return steps


def _call(function: Callable[[int], Any], size: int, step: int) -> SparseWeights:
    result = function(step)
    try:
        if is_graph(result):
            weights = graph_weights(result, "weight", "remove the edges' weights")
        else:
            weights = matrix_weights(result)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"the topology's function, at step {step}: {error}") from None
    if weights.size != size:
        raise ValueError(
            f"the topology's function gave {weights.size} ranks at step {step}, not {size}; "
            "every rank needs a row or a node, even one that sits out"
        )
    return weights


def _digest(steps: Sequence[SparseWeights]) -> str:
    digest = hashlib.sha256()
    for weights in steps:
        # Machines may differ in the last bits of weights that they computed alike.
        rounded = np.rint(weights.values * 1e12)
        for numbers in ([len(rounded)], weights.rows, weights.columns, rounded):
            digest.update(np.asarray(numbers, dtype="<i8").tobytes())
    return digest.hexdigest()[:12]

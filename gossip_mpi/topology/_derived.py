"""Topologies made from another: hierarchical, with data weights, or without dead ranks."""

import contextlib
import functools

import numpy as np

from ._base import Topology, whole_number
from ._builtin import POWER_OF_TWO, get, names, resolve
from ._custom import from_function
from ._weights import Floats, Neighbors, SparseWeights, Weights


def hierarchical(between: Topology | str, size: int, local_size: int) -> Topology:
    """Average exactly inside each block of `local_size` consecutive ranks, and mix across blocks.

    `between` is a name, or a Topology whose ranks are the `size // local_size` blocks.
    W is kron(W_between, J / local_size), where J is all ones.
    """
    size, local_size = whole_number(size, "size", 1), whole_number(local_size, "local_size", 1)
    blocks, left_over = divmod(size, local_size)
    if left_over:
        raise ValueError(
            f"{size} ranks do not split into blocks of {local_size}; local_size must divide size"
        )
    split = f"{size} ranks in blocks of {local_size} make {blocks} blocks"
    if isinstance(between, Topology) and between.size != blocks:
        raise ValueError(
            f"{split}, but topology {between.name!r} has size {between.size}; "
            f"build it with size {blocks}"
        )
    try:
        return Hierarchical(resolve(between, blocks), local_size)
    except ValueError as error:
        raise ValueError(f"{split}, and {error}") from None


class Hierarchical(Topology):
    def __init__(self, between: Topology, local_size: int) -> None:
        super().__init__(
            f"hierarchical({between.name})",
            between.size * local_size,
            between.period,
            fingerprint=f"hierarchical({between._fingerprint}, local_size={local_size})",
            doubly_stochastic=between._doubly_stochastic,
        )
        self._between, self._local_size = between, local_size

    def _build(self, step: int) -> Weights:
        return _BlockWeights(self._between._weights(step), self._local_size)


class _BlockWeights:
    def __init__(self, between: Weights, local_size: int) -> None:
        self._between, self._local_size = between, local_size

    def neighbors(self, rank: int) -> Neighbors:
        block = rank // self._local_size
        own_weight, sources, destinations = self._between.neighbors(block)
        if own_weight:
            sources, destinations = {**sources, block: own_weight}, (*destinations, block)

        def others_in(block: int) -> list[int]:
            start = block * self._local_size
            return [other for other in range(start, start + self._local_size) if other != rank]

        return Neighbors(
            own_weight / self._local_size,
            {
                other: weight / self._local_size
                for source, weight in sorted(sources.items())
                for other in others_in(source)
            },
            tuple(other for target in sorted(destinations) for other in others_in(target)),
        )

    def apply(self, values: Floats) -> Floats:
        shape = (len(values) // self._local_size, self._local_size, *values.shape[1:])
        means = values.reshape(shape).mean(axis=1)
        return np.repeat(self._between.apply(means), self._local_size, axis=0)

    def dense(self) -> Floats:
        ones = np.ones((self._local_size, self._local_size))
        return np.kron(self._between.dense(), ones) / self._local_size


class Weighted(Topology):
    """Mixing preserves the ranks' weighted mean, where `graph` preserves the plain one.

    A rank with a larger data weight wᵢ moves less. For a symmetric W, rank i scales the weight that
    it gives to j by min(wᵢ, wⱼ)/wᵢ. For any other it must scale by min(w)/wᵢ, with the least w of
    all ranks.
    """

    def __init__(self, graph: Topology, weights: list[float]) -> None:
        super().__init__(graph.name, graph.size, graph.period, doubly_stochastic=False)
        self._graph, self._own = graph, np.array(weights)

    def _build(self, step: int) -> Weights:
        w, own = self._graph.matrix(step), self._own
        np.fill_diagonal(w, 0)
        w *= (np.minimum.outer(own, own) if np.allclose(w, w.T) else own.min()) / own[:, None]
        rows, columns = np.nonzero(w)
        return SparseWeights(1 - w.sum(1), rows, columns, w[rows, columns])


@functools.lru_cache(maxsize=64)
def shrunk(graph: Topology, kept: tuple[int, ...]) -> Topology:
    """The graph for the `kept` ranks: a built-in one is rebuilt, any other goes to `_bridged`."""
    size = len(kept)
    if size == graph.size:
        return graph
    if graph.name in names() and not graph._fingerprint.startswith("custom"):
        name = POWER_OF_TWO.get(graph.name, graph.name) if size & (size - 1) else graph.name
        return get(name, size, getattr(graph, "_seed", 0))
    # A graph that changes over time may have been joined only through a lost rank.
    with contextlib.suppress(ValueError):
        return from_function(lambda k: _bridged(graph.matrix(k), kept), size, period=graph.period)
    return get("base-2", size)


def _bridged(matrix: Floats, kept: tuple[int, ...]) -> Floats:
    """W without the dead ranks: the weight that a rank gave to one goes to that one's sources.

    This stochastic complement keeps rows and columns that sum to 1, symmetry, and connection.
    """
    ours, lost = np.array(kept), np.setdiff1d(np.arange(len(matrix)), kept)
    through = np.linalg.pinv(np.eye(len(lost)) - matrix[np.ix_(lost, lost)])
    bridged = matrix[np.ix_(ours, ours)]
    bridged += matrix[np.ix_(ours, lost)] @ through @ matrix[np.ix_(lost, ours)]
    bridged[bridged < 1e-12] = 0
    return bridged + np.diag(np.maximum(0, 1 - bridged.sum(axis=1)))

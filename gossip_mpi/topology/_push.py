"""Push-sum on a directed graph, as a topology whose rows sum to 1.

With C the weights whose columns sum to 1, push-sum has u⁺ = Cu, w⁺ = Cw and x = u/w. That is
x⁺ = Px with P[i, j] = C[i, j]·w[j]/w⁺[i]. Every rank can work out w, so it is never sent.
"""

from typing import Any

import numpy as np

from ._base import Topology
from ._builtin import resolve
from ._custom import from_matrix
from ._derived import Hierarchical
from ._weights import Floats, SparseWeights, Weights


def pushed(given: Any, size: int) -> Topology:
    """P for a topology, or for a matrix C. A doubly stochastic topology is its own P.

    On any other topology, each rank splits evenly between itself and its destinations.
    """
    if isinstance(given, Topology | str):
        graph = resolve(given, size)
        if graph._doubly_stochastic:
            return graph
        if isinstance(graph, Hierarchical):
            return Hierarchical(Pushed(graph._between, transposed=False), graph._local_size)
        return Pushed(graph, transposed=False)
    try:
        reverse = from_matrix(np.transpose(given))
    except ValueError as error:
        raise ValueError(f"the matrix's columns must sum to 1. In its transpose: {error}") from None
    return Pushed(resolve(reverse, size), transposed=True)


def push_weights(topology: Topology, step: int) -> Floats:
    """Every rank's w before this step."""
    if isinstance(topology, Hierarchical):
        return np.repeat(push_weights(topology._between, step), topology._local_size)
    return topology.weights_before(step) if isinstance(topology, Pushed) else np.ones(topology.size)


class Pushed(Topology):
    def __init__(self, graph: Topology, *, transposed: bool) -> None:
        fingerprint = f"push({graph._fingerprint}{', transposed' * transposed})"
        super().__init__(
            graph.name, graph.size, None, fingerprint=fingerprint, doubly_stochastic=False
        )
        self._graph, self._transposed = graph, transposed
        self._reached, self._w = 0, np.ones(graph.size)

    def weights_before(self, step: int) -> Floats:
        if step < self._reached:
            self._reached, self._w = 0, np.ones(self.size)
        for earlier in range(self._reached, step):
            self._reached, self._w = earlier + 1, self._split(earlier).apply(self._w)
        return self._w

    def _build(self, step: int) -> Weights:
        c, w = self._split(step), self.weights_before(step)
        after = c.apply(w)
        values = c.values * w[c.columns] / after[c.rows]
        return SparseWeights(c.diagonal * w / after, c.rows, c.columns, values)

    def _split(self, step: int) -> SparseWeights:
        edges = self._graph._weights(step)
        assert isinstance(edges, SparseWeights)
        if self._transposed:
            return SparseWeights(edges.diagonal, edges.columns, edges.rows, edges.values)
        share = 1 / (1 + np.bincount(edges.columns, minlength=self.size))
        return SparseWeights(share, edges.rows, edges.columns, share[edges.columns])

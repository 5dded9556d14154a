"""What every topology must satisfy, given its matrix built some other way."""

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose


def metropolis(graph):
    matrix = np.zeros((len(graph), len(graph)))
    degree = {node: len(set(graph[node]) - {node}) for node in graph}
    for i, j in graph.edges():
        if i != j:
            matrix[i, j] = matrix[j, i] = 1 / (1 + max(degree[i], degree[j]))
    return matrix + np.diag(1 - matrix.sum(axis=1))


def graph_of(size, edges):
    graph = nx.empty_graph(size)
    graph.add_edges_from(edges)
    return graph


def assert_is(topology, expected, step=0):
    """The matrix, every rank's neighbors and the sparse product all describe `expected`."""
    expected = np.asarray(expected, dtype=float)
    size = len(expected)
    assert topology.size == size
    assert topology.matrix(step).dtype == np.float64
    assert_allclose(topology.matrix(step), expected, atol=1e-13, rtol=0)

    for rank in range(size):
        self_weight, sources, destinations = topology.neighbors(rank, step)
        others = [other for other in range(size) if other != rank]
        assert list(sources) == [other for other in others if expected[rank, other]]
        assert destinations == tuple(other for other in others if expected[other, rank])
        assert [self_weight, *sources.values()] == pytest.approx(
            expected[rank, [rank, *sources]].tolist(), abs=1e-13, rel=0
        )
        assert {type(other) for other in (*sources, *destinations)} <= {int}
        assert {type(weight) for weight in (self_weight, *sources.values())} == {float}

    for shape in (size,), (size, 3):
        values = np.random.default_rng(step).normal(size=shape)
        before = values.copy()
        mixed = topology._apply(values, step)
        assert mixed.shape == shape
        assert_allclose(mixed, expected @ before, atol=1e-12, rtol=0)
        assert np.array_equal(values, before)
        assert not np.shares_memory(mixed, values)

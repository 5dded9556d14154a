from fractions import Fraction

import networkx as nx
import numpy as np
import pytest

from gossip_mpi import topology
from tests.topology.checks import assert_is, graph_of, metropolis

DIRECTED = np.array([[0.5, 0, 0.5], [0.25, 0.75, 0], [0, 0.125, 0.875]])


def test_random_matrices_are_kept_or_refused_as_networkx_judges_them():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(150):
        size = rng.integers(1, 9)
        matrix = rng.random((size, size)) * (rng.random((size, size)) < 0.35)
        matrix += np.diag(matrix.sum(axis=1) == 0)
        matrix /= matrix.sum(axis=1, keepdims=True)
        graph = nx.from_numpy_array(matrix.T, create_using=nx.DiGraph)
        outcomes.add(nx.is_strongly_connected(graph))
        if not nx.is_strongly_connected(graph):
            with pytest.raises(ValueError, match="disconnected"):
                topology.from_matrix(matrix)
            continue
        built = topology.from_matrix(matrix)
        assert_is(built, matrix, step=7)
        assert built._doubly_stochastic == np.allclose(matrix.sum(axis=0), 1, atol=1e-6, rtol=0)
        if np.any((matrix > 0) & (matrix < 1)):
            assert_is(topology.from_graph(graph), matrix)
    assert outcomes == {True, False}


def test_a_matrix_is_copied_and_may_hold_any_real_numbers():
    matrix = DIRECTED.copy()
    built = topology.from_matrix(matrix)
    matrix.fill(0)
    assert_is(built, DIRECTED)
    assert_is(topology.from_matrix([[1]]), [[1]])
    assert_is(topology.from_matrix([[Fraction(1, 3)] * 3] * 3), np.full((3, 3), 1 / 3))
    assert topology.from_matrix(topology.get("mesh", 6).matrix().astype("f4"))._doubly_stochastic


@pytest.mark.parametrize("digits", [2, 3, 6])
def test_typed_rounding_goes_to_the_self_weight_and_keeps_symmetry(digits):
    typed = metropolis(nx.path_graph(4)).round(digits)
    built = topology.from_matrix(typed)
    assert_is(built, typed + np.diag(1 - typed.sum(axis=1)))
    assert built._doubly_stochastic


def test_typed_rounding_scales_a_row_without_a_self_weight():
    others = 1 - np.eye(4)
    assert_is(topology.from_matrix(0.333 * others), others / 3)


@pytest.mark.parametrize(
    ("matrix", "error", "message"),
    [
        ([[0.5, 0.5], [0.5, 0.48]], ValueError, "row 1 of W.* sums to 0.98, not 1; correct"),
        (np.full((4, 4), 0.3), ValueError, r"row 0 .*\(also wrong: rows 1-3\)"),
        (DIRECTED.T, ValueError, "transpose"),
        (np.ones((3, 3)), ValueError, "adjacency matrix.*from_graph"),
        (np.zeros((2, 2)), ValueError, "sums to 0,"),
        ([[1.5, -0.5], [0.5, 0.5]], ValueError, r"W\[0, 1\].* is -0.5"),
        ([[0.5, 0.5], [np.nan, 0.5]], ValueError, r"W\[1, 0\].* is nan"),
        (np.kron(np.eye(2), np.full((2, 2), 0.5)), ValueError, "joins ranks 0-1 to ranks 2-3"),
        ([[1, 0], [0.5, 0.5]], ValueError, "nothing from rank 1 ever reaches rank 0"),
        ([[0.5, 0.5], [0, 1]], ValueError, "nothing from rank 0 ever reaches rank 1"),
        (np.ones((2, 3)), ValueError, r"square.*\(2, 3\)"),
        ([], ValueError, "square"),
        ([[1], [0.5, 0.5]], ValueError, "rows differ in length"),
        ([[1j]], TypeError, "real numbers"),
        ("ring", TypeError, "not str"),
        (nx.path_graph(3), TypeError, "from_graph"),
    ],
)
def test_from_matrix_refuses(matrix, error, message):
    with pytest.raises(error, match=message):
        topology.from_matrix(matrix)


def test_undirected_graphs_get_metropolis_weights():
    for seed in range(5):
        graph = nx.connected_watts_strogatz_graph(11, 4, 0.5, seed=seed)
        expected = metropolis(graph)
        assert_is(topology.from_graph(graph), expected)
        assert_is(topology.from_graph(nx.from_numpy_array(expected > 0)), expected)
        repeated = nx.MultiGraph([*graph.edges, *graph.edges, (0, 0)])
        assert_is(topology.from_graph(repeated), expected)
    assert_is(topology.from_graph(nx.empty_graph(1)), [[1]])


def test_a_directed_edge_runs_from_sender_to_receiver():
    built = topology.from_graph(nx.DiGraph([(0, 1), (1, 2), (2, 0), (0, 2)]))
    assert_is(built, [[1 / 2, 0, 1 / 2], [1 / 2, 1 / 2, 0], [1 / 3, 1 / 3, 1 / 3]])
    assert not built._doubly_stochastic


@pytest.mark.parametrize("label", [lambda i: i + 1, str, lambda i: f"host{i:02}", lambda i: (0, i)])
def test_ranks_are_the_nodes_in_sorted_order(label):
    graph = nx.lollipop_graph(4, 8)
    backwards = nx.Graph([(label(i), label(j)) for i, j in reversed(list(graph.edges))])
    assert_is(topology.from_graph(backwards), metropolis(graph))


def test_edge_weights_are_used_and_a_rank_keeps_the_rest():
    graph = nx.Graph([(0, 1, {"weight": 0.25}), (1, 2, {"weight": 0.5})])
    assert_is(topology.from_graph(graph), [[0.75, 0.25, 0], [0.25, 0.25, 0.5], [0, 0.5, 0.5]])
    assert_is(topology.from_graph(graph, weight=None), metropolis(graph))


@pytest.mark.parametrize(
    ("graph", "error", "message"),
    [
        (nx.karate_club_graph(), ValueError, "row 0 .*weight=None"),
        (nx.Graph([(0, 1, {"weight": 0.5}), (1, 2)]), ValueError, r"edge \(1, 2\) has no number"),
        (nx.MultiGraph([(0, 1, {"weight": w}) for w in (0.1, 0.2)]), ValueError, "two weights"),
        (graph_of(4, [(0, 1), (1, 3)]), ValueError, "no edge joins ranks 0-1, 3 to rank 2"),
        (graph_of(40, [(i, i + 2) for i in range(38)]), ValueError, "12, 14, and 12 more to"),
        (nx.Graph(), ValueError, "no nodes"),
        (nx.Graph([(0, "a")]), TypeError, "convert_node_labels_to_integers"),
        ([(0, 1)], TypeError, "takes a networkx graph, not list"),
    ],
)
def test_from_graph_refuses(graph, error, message):
    with pytest.raises(error, match=message):
        topology.from_graph(graph)


def one_edge_of_a_path(step):
    return graph_of(4, [(step % 3, step % 3 + 1)])


@pytest.mark.parametrize("period", [3, None])
@pytest.mark.parametrize("form", [lambda graph: graph, metropolis])
def test_a_function_may_connect_the_ranks_over_several_steps(form, period):
    built = topology.from_function(lambda step: form(one_edge_of_a_path(step)), 4, period=period)
    assert (built.period, built._doubly_stochastic) == (period, True)
    for step in 0, 1, 2, 1000, 1:
        assert_is(built, metropolis(one_edge_of_a_path(step)), step)


def test_a_periodic_function_is_never_called_past_its_period():
    steps = [np.eye(3), DIRECTED]
    built = topology.from_function(steps.__getitem__, 3, period=2)
    assert_is(built, DIRECTED, step=101)
    assert not built._doubly_stochastic


def test_a_function_may_mix_rarely_and_is_checked_at_every_step():
    def function(step):
        return {200: DIRECTED, 5000: 2 * DIRECTED}.get(step, np.eye(3))

    built = topology.from_function(function, 3)
    assert_is(built, DIRECTED, step=200)
    with pytest.raises(ValueError, match="at step 5000: row 0"):
        built.neighbors(0, 5000)


def test_from_function_refuses():
    with pytest.raises(ValueError, match=r"period of 2 steps: .* ranks 0-2 to rank 3"):
        topology.from_function(one_edge_of_a_path, 4, period=2)
    with pytest.raises(ValueError, match=r"first 1024 steps: .* rank 0 to rank 1"):
        topology.from_function(lambda step: np.eye(2), 2)
    with pytest.raises(ValueError, match="gave 4 ranks at step 0, not 5"):
        topology.from_function(one_edge_of_a_path, 5)
    with pytest.raises(TypeError, match=r"at step 0: .* not NoneType"):
        topology.from_function(lambda step: None, 2)
    with pytest.raises(TypeError, match="takes a function"):
        topology.from_function(DIRECTED, 3)
    for period in 0, 10**9:
        with pytest.raises(ValueError, match="period m"):
            topology.from_function(one_edge_of_a_path, 4, period=period)
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="two different graphs for step 0"):
        topology.from_function(lambda step: rng.dirichlet(np.ones(3), size=3), 3)


def test_fingerprints_follow_the_weights_and_nothing_else():
    path = nx.path_graph(4)
    assert (
        topology.from_graph(path)._fingerprint
        == topology.from_matrix(np.nextafter(metropolis(path), 0))._fingerprint
    )
    different = [
        topology.from_graph(path),
        topology.from_graph(nx.path_graph([0, 2, 1, 3])),
        topology.from_matrix((1 - 1e-9) * metropolis(path) + 1e-9 * np.eye(4)),
        topology.from_function(one_edge_of_a_path, 4, period=3),
        topology.from_function(lambda step: one_edge_of_a_path(-step), 4, period=3),
        topology.from_function(one_edge_of_a_path, 4),
        topology.from_function(lambda step: one_edge_of_a_path(step + (step > 20)), 4),
    ]
    assert len({each._fingerprint for each in different}) == len(different)
    # Checkpoints store it.
    pinned = topology.from_matrix([[0.5, 0.5], [0.25, 0.75]])
    assert pinned._fingerprint == "custom(size=2, period=1, hash=ef184d1dae83)"

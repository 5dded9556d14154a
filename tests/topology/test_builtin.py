import copy
import math
import pickle
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gossip_mpi import topology
from tests.topology.checks import assert_is, graph_of, metropolis

SIZES = [*range(1, 14), 16, 18]


def grid(size, periodic):
    shapes = [(rows, size // rows) for rows in range(1, size + 1) if size % rows == 0]
    rows, columns = min(shapes, key=lambda shape: abs(shape[0] - shape[1]))
    graph = nx.grid_2d_graph(rows, columns, periodic=periodic)
    return nx.relabel_nodes(graph, lambda node: node[0] * columns + node[1])


def symmetric_exponential(size):
    edges = []
    for i in range(1, size, 2):
        edges.append((i, i - 1))
        edges += [(i, (i + 2**j - 1) % size) for j in range(1, int(math.log2(size - 1)) + 1)]
    return graph_of(size, edges)


def receive_from_behind(size, hop):
    return np.roll(np.eye(size), hop, axis=0)


UNDIRECTED = {
    "complete": nx.complete_graph,
    "mesh": lambda size: grid(size, periodic=False),
    "ring": nx.cycle_graph,
    "star": lambda size: nx.star_graph(size - 1),
    "symmetric-exponential": symmetric_exponential,
    "torus": lambda size: grid(size, periodic=True),
}


@pytest.mark.parametrize("name", UNDIRECTED)
def test_undirected_graphs_have_metropolis_weights(name):
    for size in SIZES:
        graph, built = UNDIRECTED[name](size), topology.get(name, size)
        assert nx.is_connected(graph)
        assert (built.name, built.period) == (name, 1)
        assert_is(built, metropolis(graph), step=size)


def test_smallest_eigenvalues_of_the_mesh_and_the_ring():
    mesh, ring = (np.linalg.eigvalsh(topology.get(n, 8).matrix())[0] for n in ("mesh", "ring"))
    assert mesh == pytest.approx(-0.384, abs=5e-4, rel=0)
    assert ring == pytest.approx(-1 / 3, abs=1e-12, rel=0)


@pytest.mark.parametrize("bits", range(5))
def test_hypercubes(bits):
    size = 2**bits
    dimensions = [[(i, i ^ 2**bit) for i in range(size)] for bit in range(bits)] or [[]]
    cube = graph_of(size, [edge for edges in dimensions for edge in edges])
    assert_is(topology.get("hypercube", size), metropolis(cube))
    one_peer = topology.get("one-peer-hypercube", size)
    assert one_peer.period == len(dimensions)
    for step, edges in enumerate(2 * dimensions):
        assert_is(one_peer, metropolis(graph_of(size, edges)), step)


@pytest.mark.parametrize("size", SIZES)
def test_exponential_graphs(size):
    shifts = [receive_from_behind(size, 2**k) for k in range(math.ceil(math.log2(size)))]
    assert_is(topology.get("exponential", size), np.mean([np.eye(size), *shifts], axis=0))
    one_peer = topology.get("one-peer-exponential", size)
    assert one_peer.period == max(1, len(shifts))
    for step, shift in enumerate(2 * shifts or [np.eye(1)]):
        assert_is(one_peer, (np.eye(size) + shift) / 2, step)


def test_base_2_averages_exactly_in_one_period_with_one_peer():
    for size in range(1, 70):
        built, product = topology.get("base-2", size), np.eye(size)
        assert built.period <= 2 * int(math.log2(size)) + 1
        for step in range(built.period):
            matrix = built.matrix(step)
            assert np.array_equal(matrix, matrix.T)
            assert np.array_equal(matrix, built.matrix(step + built.period))
            assert matrix.min() >= 0
            assert np.count_nonzero(matrix, axis=1).max() <= 2
            if size in SIZES:
                assert_is(built, matrix, step)
            product = matrix @ product
        assert_allclose(product, 1 / size, atol=1e-14, rtol=0)


def test_base_2_on_seven_ranks_step_by_step():
    # The blocks are ranks 0-3, ranks 4-5 and rank 6.
    steps = [
        {(0, 1): 1 / 2, (2, 3): 1 / 2, (4, 5): 1 / 2},
        {(0, 2): 1 / 2, (1, 3): 1 / 2},
        {(0, 4): 4 / 7, (1, 5): 4 / 7, (2, 6): 4 / 7},
        {(0, 1): 1 / 2, (2, 3): 1 / 2, (4, 6): 2 / 3},
        {(0, 2): 1 / 2, (1, 3): 1 / 2, (4, 5): 1 / 2},
    ]
    for step, pairs in enumerate(steps):
        expected = np.eye(7)
        for pair, weight in pairs.items():
            expected[np.ix_(pair, pair)] = [[1 - weight, weight], [weight, 1 - weight]]
        assert_is(topology.get("base-2", 7), expected, step)


@pytest.mark.parametrize("size", SIZES)
def test_random_match_pairs_the_halves_of_a_shuffle(size):
    built = topology.get("random-match", size, seed=5)
    assert built.period is None
    for step in 3, 0, 10**9, 3:
        raw = np.random.PCG64(np.random.SeedSequence(5, spawn_key=(step,))).random_raw(size)
        order, half = sorted(range(size), key=raw.__getitem__), size // 2
        pairs = zip(order[:half], order[half : 2 * half], strict=True)
        assert_is(built, metropolis(graph_of(size, pairs)), step)


@pytest.mark.parametrize(
    ("seed", "step", "peers"),
    [
        (0, 0, [4, 7, 3, 2, 0, 6, 5, 1]),
        (0, 1, [1, 0, 4, 7, 2, 6, 5, 3]),
        (1, 0, [6, 5, 4, 7, 2, 1, 0, 3]),
        (3, 10**12, [5, 6, 3, 2, 4, 0, 1]),
    ],
)
def test_random_match_is_the_same_on_every_machine(seed, step, peers):
    built = topology.get("random-match", len(peers), seed)
    assert_is(built, metropolis(graph_of(len(peers), enumerate(peers))), step)


def test_random_match_picks_every_peer_equally_often():
    built = topology.get("random-match", 5)
    counts = Counter(built.neighbors(2, step).destinations for step in range(2000))
    assert set(counts) == {(), (0,), (1,), (3,), (4,)}
    assert all(330 < count < 470 for count in counts.values())


@pytest.mark.parametrize("name", topology.names())
def test_what_the_engine_is_told_matches_the_matrices(name):
    for size in (1, 2, 8) if "hypercube" in name else (1, 2, 3, 7, 8):
        built = topology.get(name, size)
        matrices = np.array([built.matrix(step) for step in range(12)])
        assert built._doubly_stochastic
        assert_allclose([matrices.sum(axis=1), matrices.sum(axis=2)], 1, atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", topology.names())
def test_thousands_of_ranks_need_no_square_matrix(name):
    size = 8192
    tracemalloc.start()
    try:
        built = topology.get(name, size)
        self_weight, sources, _ = built.neighbors(size - 1, step=3)
        mixed = built._apply(np.arange(size, dtype=float), step=3)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size * size / 2
    expected = self_weight * (size - 1) + sum(rank * weight for rank, weight in sources.items())
    assert mixed[-1] == pytest.approx(expected, abs=0, rel=1e-9)


def test_fingerprints_tell_graphs_apart():
    built = [topology.get(name, size) for name in topology.names() for size in (4, 8)]
    built.append(topology.get("random-match", 8, seed=1))
    assert len({each._fingerprint for each in built}) == len(built)
    assert built[-1]._fingerprint == "random-match(size=8, seed=1)"
    assert topology.get("ring", np.int64(8), seed=1)._fingerprint == "ring(size=8)"


@pytest.mark.parametrize("name", topology.names())
def test_copies_and_edited_results_leave_the_graph_alone(name):
    built = topology.get(name, 4)
    expected = built.matrix(1).copy()
    built.matrix(1).fill(0)
    built.neighbors(0, 1).sources.clear()
    for each in built, copy.deepcopy(built), pickle.loads(pickle.dumps(built)):
        assert_is(each, expected, step=1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("rign", 4), ValueError, r"topology 'rign' is unknown; did you mean 'ring'\?"),
        (("Random_Match", 4), ValueError, "did you mean 'random-match'"),
        (("zzz", 4), ValueError, "the names are base-2, complete"),
        (("graph.csv", 4), ValueError, "from_file"),
        (("hypercube", 6), ValueError, "power of two ranks, such as 4 or 8, not 6"),
        (("one-peer-hypercube", 3), ValueError, "'base-2' works for every size"),
        (("ring", 0), ValueError, "size must be at least 1, not 0"),
        (("ring", 4.0), TypeError, "size must be an integer"),
        (("random-match", 4, -1), ValueError, "seed must be at least 0"),
        ((4, "ring"), TypeError, "name is a string"),
    ],
)
def test_get_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        topology.get(*arguments)


def test_ranks_steps_and_values_are_checked():
    ring = topology.get("ring", 4)
    with pytest.raises(ValueError, match=r"no rank 4.*0 to 3"):
        ring.neighbors(4)
    with pytest.raises(ValueError, match="rank must be at least 0"):
        ring.neighbors(-1)
    with pytest.raises(ValueError, match="step must be at least 0"):
        ring.matrix(-1)
    with pytest.raises(TypeError, match="step must be an integer"):
        ring.neighbors(0, None)
    with pytest.raises(ValueError, match="one row for each rank"):
        ring._apply(np.zeros(5))


def test_importing_loads_neither_torch_nor_mpi_nor_networkx():
    # A bare parent package keeps whatever gossip_mpi itself imports out of the question.
    script = f"""
import sys, types
sys.modules["gossip_mpi"] = parent = types.ModuleType("gossip_mpi")
parent.__path__ = [{str(Path(topology.__file__).parents[1])!r}]
from gossip_mpi import topology
topology.from_matrix(topology.get("ring", 4).matrix())
print(sorted({{"torch", "mpi4py", "networkx"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"

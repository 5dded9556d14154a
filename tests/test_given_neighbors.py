"""Weights and neighbors that are given with a call, and averaging in blocks."""

import numpy as np
import pytest
import torch

import gossip_mpi as gm
from gossip_mpi._job.runtime import world
from gossip_mpi.topology import Neighbors

pytestmark = pytest.mark.mpi


def given(matrix, rank, factors=None):
    edges = (matrix != 0) & ~np.eye(len(matrix), dtype=bool)
    targets = np.flatnonzero(edges[:, rank])
    sources = {peer: matrix[rank, peer] for peer in np.flatnonzero(edges[rank])}
    return Neighbors(
        matrix[rank, rank],
        sources,
        targets if factors is None else {peer: factors[peer, rank] for peer in targets},
    )


@pytest.mark.parametrize("local_size", [1, 2])
@pytest.mark.parametrize("check", [False, True])
def test_any_matrix_at_every_call(check, local_size):
    if gm.size() % local_size:
        with pytest.raises(ValueError, match="must divide"):
            gm.neighbor_allreduce(1.0, "ring", local_size=local_size)
        return
    random, blocks = np.random.default_rng(0), gm.size() // local_size
    x, pending = random.normal(size=(gm.size(), 3, 5)), []
    means = x.reshape(blocks, local_size, 3, 5).mean(axis=1)
    for _ in range(6):
        matrix = random.normal(size=(blocks, blocks)) * random.integers(2, size=(blocks, blocks))
        factors = random.uniform(size=matrix.shape)
        np.fill_diagonal(factors, 1)
        neighbors = given(matrix, gm.rank() // local_size, factors)
        options = {"local_size": local_size, "check": check, "async_op": True}
        expected = np.tensordot(matrix * factors, means, 1)[gm.rank() // local_size]
        pending.append((gm.neighbor_allreduce(x[gm.rank()], neighbors, **options), expected))
    for handle, expected in reversed(pending):
        np.testing.assert_allclose(handle.wait(), expected, atol=1e-12, rtol=0)


@pytest.mark.ranks(8)
def test_a_hierarchical_topology_sends_each_byte_to_another_block_once():
    graph, x = gm.topology.hierarchical("ring", 8, 4), torch.full([40_000], float(gm.rank()))
    before = world().progress.bytes_sent
    mixed = gm.neighbor_allreduce(x, graph)
    # Three quarters to reduce, three to share, and one across.
    assert (world().progress.bytes_sent - before) / x.nbytes == pytest.approx(7 / 4, abs=0.1)
    assert mixed.tolist() == [3.5] * len(x)


@pytest.mark.ranks(3)
def test_edges_that_one_end_lacks():
    only_one_listens = Neighbors(1, {0: 1} if gm.rank() == 1 else {}, [])
    with pytest.raises(gm.GossipError, match="rank 1 has rank 0 send to rank 1, but rank 0 does"):
        gm.neighbor_allreduce(1.0, only_one_listens, check=True)
    if gm.rank() == 2:
        assert gm.neighbor_allgather(1.0, Neighbors(1, {}, [])) == []
    else:
        with pytest.raises(gm.GossipError, match=r"0 sending to 1.*1 sending to 0"):
            gm.neighbor_allgather(1.0, Neighbors(1, {}, [1 - gm.rank()]))
    assert gm.allreduce(1, op="sum") == 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("sources", "message"), [({5: 1}, "include 5"), ({0: np.nan}, "finite"), ([0, 0], "once")]
)
def test_bad_neighbors(sources, message):
    with pytest.raises(ValueError, match=message):
        gm.neighbor_allreduce(1.0, Neighbors(1, sources, []))

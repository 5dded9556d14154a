"""What is particular to exact diffusion, tracking, push and CHOCO."""

import networkx as nx
import numpy as np
import pytest
import torch

import gossip_mpi as gm
from gossip_mpi._job.runtime import world
from tests.optim.table import EARLY, ours
from tests.optim.test_rms import DECAY, LR, problem, run

pytestmark = pytest.mark.mpi


def lopsided(size):
    graph = nx.cycle_graph(size, nx.DiGraph)
    graph.add_edges_from((0, rank) for rank in range(size))
    return gm.topology.from_graph(graph)


@pytest.mark.ranks(3, 4, 8)
@pytest.mark.parametrize("as_matrix", [False, True])
def test_push_on_a_lopsided_graph(as_matrix):
    graph = lopsided(gm.size())
    c = graph.matrix() if as_matrix else (graph.matrix() > 0) * 1.0
    c /= c.sum(axis=0)
    result = run(gm.optim.StochasticGradientPush, topology=c if as_matrix else graph, **EARLY)
    targets, curvatures = problem()
    x = u = np.ones_like(targets)
    weights = np.ones((gm.size(), 1))
    for reached in result:
        u, weights = c @ (u - LR * (curvatures * (x - targets) + DECAY * x)), c @ weights
        x = u / weights
        np.testing.assert_allclose(reached, x[gm.rank()], atol=1e-10, rtol=0)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(("compression", "share"), [("top-k", 0.2), ("sign", 1 / 32)])
def test_compression_shrinks_what_is_sent(compression, share):
    x = torch.nn.Parameter(torch.randn(1000, 400).T)
    opt = gm.optim.ChocoSGD([x], LR, topology="ring", compression=compression, shared_memory=False)
    x.grad, before = torch.ones_like(x), world().progress.bytes_sent
    opt.step()
    to_each = (world().progress.bytes_sent - before) / (gm.size() - 1)
    assert to_each / x.nbytes == pytest.approx(share, abs=0.002)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["GradientTracking", "ChocoSGD-sign"])
def test_join_and_a_value_that_is_not_finite(name):
    x = torch.nn.Parameter(torch.ones(5))
    opt = ours(name, [x], "ring", weight_decay=0)
    with opt.join():
        for _ in range(2 + gm.rank()):
            x.grad = torch.ones(5)
            opt.step()
    assert gm.allreduce(x[0].item(), op="mean") == pytest.approx(1 - 3 * LR)
    before = x.detach().clone()
    x.grad[0] = torch.inf if gm.rank() == 1 else 0
    with pytest.raises(gm.GossipError, match="rank 1 has a value that is not finite in step 4"):
        opt.step()
    assert torch.equal(x, before)


@pytest.mark.ranks(4)
def test_graphs_that_a_rule_cannot_use():
    params = [torch.nn.Parameter(torch.ones(1))]
    for name, graph, message in [
        ("ExactDiffusion", "base-2", "ExactDiffusion needs the same symmetric W"),
        ("ChocoSGD-sign", "base-2", "needs the same W at every step"),
        ("GradientTracking", lopsided(4), "needs columns that sum to 1"),
        ("StochasticGradientPush", lopsided(4).matrix(), "columns must sum to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours(name, params, graph)
    assert gm.optim.ExactDiffusion(params, LR, topology="ring").mixing_rate == 0.5

"""Exact diffusion, tracking, quasi-global momentum, push and CHOCO, each against its recursion."""

import math

import networkx as nx
import numpy as np
import pytest
import torch

import gossip_mpi as gm
from gossip_mpi._job.runtime import world
from tests.optim.table import EARLY
from tests.optim.test_rms import DECAY, LR, SIZES, problem, run

pytestmark = pytest.mark.mpi

MORE = {
    "ExactDiffusion": {"mixing_rate": 0.5},
    "GradientTracking": {},
    "QuasiGlobalMomentum": {"momentum": 0.8},
    "StochasticGradientPush": {},
    "ChocoSGD top-k": {"compression": "top-k", "fraction": 0.25},
    "ChocoSGD sign": {"compression": "sign"},
}
IDLE = [(2, 0), (3, 1)]


def kind_of(name):
    return getattr(gm.optim, name.split()[0])


def make(name, params, topology):
    return kind_of(name)(params, LR, topology=topology, **MORE[name])


def lopsided(size):
    graph = nx.cycle_graph(size, nx.DiGraph)
    graph.add_edges_from((0, rank) for rank in range(size))
    return gm.topology.from_graph(graph)


def compress(name, row):
    parts = []
    for part in np.split(row, np.cumsum(SIZES)[:-1]):
        if name.endswith("sign"):
            parts.append(np.where(part < 0, -1, 1) * np.abs(part).mean())
        else:
            parts.append(part * (np.abs(part) >= np.sort(np.abs(part))[-math.ceil(len(part) / 4)]))
    return np.concatenate(parts)


def published(name, matrix, steps=8, idle=()):
    targets, curvatures = problem()
    x = u = psi = np.ones_like(targets)
    y = g_previous = m = h = 0 * x
    weight, history = np.ones((len(x), 1)), []
    for step in range(steps):
        w, g = matrix(step), curvatures * (x - targets) + DECAY * x
        g[[rank for at, rank in idle if at == step and rank < len(x)]] = 0
        if name == "ExactDiffusion":
            x, psi = (w + np.eye(len(x))) / 2 @ (2 * x - LR * g - psi), x - LR * g
        elif name == "GradientTracking":
            u = y + g - g_previous
            x, y, g_previous = w @ (x - LR * u), w @ u, g
        elif name == "QuasiGlobalMomentum":
            before, x = x, w @ (x - LR * (0.8 * m + g))
            m = 0.8 * m + 0.2 * (before - x) / LR
        elif name == "StochasticGradientPush":
            u, weight = w @ (u - LR * g), w @ weight
            x = u / weight
        else:
            h = h + np.array([compress(name, row) for row in x - LR * g - h])
            x = x - LR * g + 0.2 * (w @ h - h)
        history.append(x[gm.rank()])
    return np.array(history)


@pytest.mark.parametrize("name", MORE)
def test_it_follows_its_recursion(name):
    static = name.startswith(("Exact", "Choco"))
    graph = gm.topology.get("mesh" if static else "random-match", gm.size())
    idle = [] if name.startswith("Quasi") else IDLE
    result = run(kind_of(name), idle=idle, topology=graph, **MORE[name])
    np.testing.assert_allclose(result, published(name, graph.matrix, idle=idle), atol=1e-10)
    if not name.startswith("Choco"):
        early = run(kind_of(name), idle=idle, topology=graph, **MORE[name], **EARLY)
        np.testing.assert_array_equal(early, result)


@pytest.mark.ranks(3, 4, 8)
@pytest.mark.parametrize("as_matrix", [False, True])
def test_push_on_a_lopsided_graph(as_matrix):
    graph = lopsided(gm.size())
    c = graph.matrix() if as_matrix else (graph.matrix() > 0) * 1.0
    c /= c.sum(axis=0)
    result = run(gm.optim.StochasticGradientPush, topology=c if as_matrix else graph, **EARLY)
    np.testing.assert_allclose(result, published("StochasticGradientPush", lambda _: c), atol=1e-10)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("compression", "share"), [("top-k", 0.2), ("sign", 1 / 32)])
def test_compression_shrinks_what_is_sent(compression, share):
    x = torch.nn.Parameter(torch.randn(1000, 400).T)
    opt = gm.optim.ChocoSGD([x], LR, topology="ring", compression=compression)
    x.grad, before = torch.ones_like(x), world().progress.bytes_sent
    opt.step()
    assert (world().progress.bytes_sent - before) / x.nbytes == pytest.approx(share, abs=0.002)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["GradientTracking", "ChocoSGD sign"])
def test_join_and_a_value_that_is_not_finite(name):
    x = torch.nn.Parameter(torch.ones(5))
    opt = make(name, [x], "ring")
    with opt.join():
        for _ in range(2 + gm.rank()):
            x.grad = torch.ones(5)
            opt.step()
    assert gm.allreduce(x[0].item(), op="mean") == pytest.approx(1 - 2.5 * LR)
    before = x.detach().clone()
    x.grad[0] = torch.inf if gm.rank() else 0
    with pytest.raises(gm.GossipError, match="rank 1 has a value that is not finite in step 3"):
        opt.step()
    assert torch.equal(x, before)


@pytest.mark.ranks(4)
def test_graphs_that_a_rule_cannot_use():
    params = [torch.nn.Parameter(torch.ones(1))]
    for name, graph, message in [
        ("ExactDiffusion", "base-2", "ExactDiffusion needs the same symmetric W"),
        ("ChocoSGD sign", "base-2", "needs the same W at every step"),
        ("GradientTracking", lopsided(4), "needs columns that sum to 1"),
        ("StochasticGradientPush", lopsided(4).matrix(), "columns must sum to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(name, params, graph)
    assert gm.optim.ExactDiffusion(params, LR, topology="ring").mixing_rate == 0.5

"""The simulator gives what real ranks give."""

import copy
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import gossip_mpi as gm
from tests.launching import run
from tests.optim.table import SYNCHRONOUS, assert_close, ours
from tests.optim.test_more_rules import lopsided

MAKERS = {name: partial(ours, name) for name in SYNCHRONOUS} | {
    "auto": partial(gm.optim.DecentLaM, lr=0.05, momentum=0.9, topology="one-peer-exponential"),
    "noise": partial(ours, "EDSGRMS", sigma=0.5, key=1),
    "push": lambda params: ours(
        "StochasticGradientPush", params, lopsided(4) if gm.size() == 4 else "ring"
    ),
    "local steps": partial(ours, "DecentLaM-stabilized", mix_every=2, average_every=5),
    "local wrapper": partial(ours, "AdaptWithCombine", mix_every=2, average_every=5),
    "16 bits": partial(ours, "DmSGD", wire_dtype=torch.bfloat16),
    "4 bits": partial(ours, "AdaptWithCombine-streamed", compression="int4", match_rate=True),
    "accumulated": partial(ours, "AverageGradients", fragments=3, delay=1, compression="int4"),
    "low rank": partial(ours, "AverageGradients", directions=2, delay=1, compression="int4"),
    "1 bit": partial(ours, "DiLoCo-isotropic-streamed", compression="int1"),
    "top-k": partial(ours, "DiLoCo", compression="top-k", fraction=0.5),
    "no elementwise": partial(ours, "AdaptThenCombine", inner=torch.optim.Adafactor),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.scale, self.unused = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2))
        self.frozen = nn.Parameter(torch.ones(1), requires_grad=False)
        self.double()

    def forward(self, x):
        return self.body(x) * self.scale + self.frozen


def loss(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def batches(step, size):
    inputs = torch.randn(size, 5, 3, generator=torch.Generator().manual_seed(step)).double()
    return [(x, x.sum(1, keepdim=True) + rank) for rank, x in enumerate(inputs)]


def simulate(name, size, model=None):
    return gm.simulate(model or Net(), lambda model: MAKERS[name](model.parameters()), size=size)


@pytest.mark.mpi
@pytest.mark.ranks(1, 4)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", MAKERS)
def test_it_agrees_with_real_ranks(name):
    model, simulation = Net(), simulate(name, gm.size())
    opt = MAKERS[name](model.parameters())
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 3, 0.5) for o in (opt, simulation.optimizer)]
    for step in range(8):
        everyones = batches(step, gm.size())
        if step in (3, 4):
            everyones[-1] = None
        losses = simulation.step(loss, everyones)
        opt.zero_grad()
        if everyones[gm.rank()]:
            (own := loss(model, everyones[gm.rank()])).backward()
            assert losses[gm.rank()].item() == pytest.approx(own.item())
        opt.step()
        for scheduler in schedulers:
            scheduler.step()
    assert_close(simulation.agent(gm.rank()), model)
    assert simulation.consensus_distance() == pytest.approx(gm.consensus_distance(model), abs=1e-10)
    with gm.averaged(model):
        assert_close(simulation.averaged(), model)


@pytest.mark.parametrize("name", ["auto", "noise", "AdaptWithCombine"])
def test_vectorized_gradients_give_the_same_and_the_model_is_left_alone(name):
    model = Net()
    before, in_turn, at_once = copy.deepcopy(model), *(simulate(name, 5, model) for _ in range(2))
    for step in range(4):
        losses = in_turn.step(loss, batches(step, 5))
        torch.testing.assert_close(at_once.step(loss, batches(step, 5), vectorize=True), losses)
        assert_close(at_once.agent(3), in_turn.agent(3))
    assert_close(model, before, 0)


def test_a_thousand_agents_follow_the_dense_recursion():
    targets = torch.randn(1000, 4, generator=torch.Generator().manual_seed(0)).double()
    model = nn.Linear(4, 1, bias=False).double()
    simulation = gm.simulate(
        model, lambda m: gm.optim.DSGD(m.parameters(), 0.1, topology="random-match"), size=1000
    )
    x = model.weight.detach().numpy()
    for step in range(10):
        simulation.step(lambda m, t: (m.weight - t).square().sum() / 2, targets, vectorize=True)
        x = simulation.optimizer.topology.matrix(step) @ (x - 0.1 * (x - targets.numpy()))
    np.testing.assert_allclose(simulation.agent(777).weight.detach()[0], x[777], atol=1e-12, rtol=0)


def test_a_buffer_that_forward_replaces():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.seen = self.seen + x.sum()
            return super().forward(x)

    simulation = simulate("DSGD", 2, Counting())
    step = partial(simulation.step, lambda m, x: m(x).sum(), torch.tensor([[1.0], [2.0]]))
    step()
    step()
    assert [simulation.agent(rank).seen.item() for rank in range(2)] == [2, 4]
    with pytest.raises(ValueError, match="replaces a buffer"):
        step(vectorize=True)


def test_mistakes():
    model, simulation = Net(), simulate("DSGD", 3)
    with pytest.raises(ValueError, match="2 batches for 3 agents"):
        simulation.step(loss, batches(0, 2))
    with pytest.raises(gm.GossipError, match="agent 1 has a gradient that is not finite in step 0"):
        simulation.step(lambda m, factor: m.scale * factor, [1, torch.inf, 1])
    with pytest.raises(TypeError, match="belongs to a simulation"):
        simulation.optimizer.step()
    with pytest.raises(ValueError, match="parameters of another model"):
        gm.simulate(model, lambda _: MAKERS["DSGD"](model.parameters()), size=2)
    with pytest.raises(TypeError, match="returned a SGD"):
        gm.simulate(model, lambda m: torch.optim.SGD(m.parameters()), size=2)
    with pytest.raises(ValueError, match="at most 4096"):
        simulate("DSGD", 5000)


def test_it_does_not_start_mpi():
    source = (
        "from tests.test_simulation import *; simulate('auto', 4).step(loss, batches(0, 4));"
        "from mpi4py import MPI; print('started', MPI.Is_initialized())"
    )
    assert "started False" in run([sys.executable, "-c", source]).stdout


@pytest.mark.parametrize("name", ["DmSGD", "PmSGD", "AdaptThenCombine"])
def test_only_the_agent_whose_gradient_is_not_finite_is_skipped(name):
    def after(second_batch):
        def make(model):
            return ours(name, model.parameters(), "ring", nonfinite="skip")

        simulation = gm.simulate(Net(), make, size=3)
        simulation.step(lambda m, factor: m.scale * factor, [1, second_batch, 1])
        return [simulation.agent(rank).scale.item() for rank in range(3)]

    assert after(torch.inf) == after(None) and max(after(None)) < 1

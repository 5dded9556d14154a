"""DSG-RMS and EDSG-RMS against the recursions as they are published."""

import logging

import numpy as np
import pytest
import torch

import gossip_mpi as gm
from gossip_mpi._engine import layout
from tests.optim.dense import gather
from tests.optim.loops import LOOPS
from tests.optim.table import EARLY, assert_close, mlp, train

pytestmark = pytest.mark.mpi

KINDS = [gm.optim.DSGRMS, gm.optim.EDSGRMS]
SIZES = (410, 10, 20, 10)
LR, DECAY = 0.05, 0.01


def problem():
    random = np.random.default_rng(0)
    return random.normal(size=(gm.size(), sum(SIZES))), random.uniform(size=(gm.size(), sum(SIZES)))


def run(kind, steps=8, idle=(), **options):
    """Returns this rank's x after each step. It has no gradient at the (step, rank) in `idle`."""
    target, curvature = (torch.from_numpy(a[gm.rank()]) for a in problem())
    params = [torch.nn.Parameter(torch.ones(n, dtype=torch.float64)) for n in SIZES]
    opt = kind(params, LR, **{"topology": "mesh", "weight_decay": DECAY} | options)
    history = []
    for step in range(steps):
        opt.zero_grad()
        if (step, gm.rank()) not in idle:
            (curvature * (torch.cat(params) - target).square() / 2).sum().backward()
        opt.step()
        history.append(torch.cat(params).detach().numpy())
    return np.array(history)


def published(kind, tau, steps=8, idle=(), topology="mesh", noise=lambda step, g: 0):
    targets, curvatures = problem()
    x = psi_previous = np.ones_like(targets)
    lagging, history = 0, []
    for step in range(steps):
        w = (np.eye(len(x)) + gm.topology.get(topology, len(x)).matrix(step)) / 2
        g = curvatures * (x - targets) + DECAY * x
        g[[rank for at, rank in idle if at == step and rank < len(x)]] = 0
        psi = x - LR * (g + noise(step, g))
        mask = tau * np.linalg.norm(x, axis=1, keepdims=True) / np.sqrt(x.shape[1])
        if kind is gm.optim.DSGRMS:
            x = w @ (psi + mask) - mask
        else:
            x = w @ (psi + x - psi_previous + lagging) - lagging
        psi_previous, lagging = psi, mask
        history.append(x[gm.rank()])
    return np.array(history)


@pytest.mark.parametrize("tau", [0, 0.4])
@pytest.mark.parametrize("kind", KINDS)
def test_follows_the_published_recursion_with_idle_ranks(kind, tau):
    idle = [(2, 0), (3, 1), (4, 1)]
    x = run(kind, idle=idle, sigma=0, tau=tau, mixing_rate=0.5, **EARLY)
    np.testing.assert_allclose(x, published(kind, tau, idle=idle), atol=1e-10, rtol=0)


@pytest.mark.ranks(1, 4)
def test_without_noise_or_mask_dsgrms_is_dsgd():
    graph = {"topology": "random-match"}
    hidden = run(gm.optim.DSGRMS, sigma=0, tau=0, **graph)
    np.testing.assert_allclose(hidden, run(gm.optim.DSGD, **graph), atol=1e-15, rtol=0)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("kind", KINDS)
def test_with_noise_it_follows_the_recursion_and_overlap_changes_no_bit(kind, monkeypatch):
    options = {"sigma": 0.7, "tau": 0.4, "key": 5, "mixing_rate": 0.5}
    x = run(kind, **options, **EARLY)
    monkeypatch.setattr(layout, "BUCKET_BYTES", (10_000, 10_000))

    drawn = []

    class Recording(np.random.Generator):
        def standard_normal(self, **arguments):
            drawn.append(super().standard_normal(**arguments).copy())

    with monkeypatch.context() as patch:
        patch.setattr(np.random, "Generator", Recording)
        np.testing.assert_array_equal(x, run(kind, **options, overlap=False))
    assert len(drawn) == 8 * len(SIZES)
    # The engine goes through the parameters last first.
    steps = [np.concatenate(drawn[at : at + 4][::-1]) for at in range(0, len(drawn), 4)]
    xi = np.stack(gather(steps), axis=1)
    assert len(np.unique(xi)) == xi.size

    def noise(step, g):
        parts = np.split(g, np.cumsum(SIZES)[:-1], axis=1)
        scales = [np.sqrt(np.square(part).mean(axis=1, keepdims=True)) + 0 * part for part in parts]
        return 0.7 * np.hstack(scales) * xi[step]

    np.testing.assert_allclose(x, published(kind, 0.4, noise=noise), atol=1e-10, rtol=0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", KINDS)
def test_masks_cancel_in_the_average(kind):
    x = torch.nn.Parameter(torch.arange(7, dtype=torch.float64) * gm.rank() ** 2)
    before = gm.allreduce(x.detach(), op="mean")
    opt = kind([x], 0.1, topology="star", sigma=1, tau=0.9, broadcast_parameters=False)
    for _ in range(5):
        opt.step()
    torch.testing.assert_close(gm.allreduce(x.detach(), op="mean"), before, atol=1e-12, rtol=0)
    assert not torch.allclose(x, before, atol=1e-3, rtol=0)


@pytest.mark.ranks(3)
def test_the_noise_is_private_unless_a_key_is_given():
    def noise(**options):
        torch.manual_seed(0)
        np.random.seed(0)
        x = torch.nn.Parameter(torch.zeros(20_000))
        opt = gm.optim.DSGRMS([x], 1, topology="ring", sigma=2, tau=0, mix_every=2, **options)
        x.grad, state = torch.full_like(x, 3), torch.get_rng_state()
        opt.step()
        assert torch.equal(state, torch.get_rng_state()) and x.grad.unique().tolist() == [3]
        return x.detach() + 3

    assert not torch.equal(noise(), noise())
    fixed = noise(key=1)
    assert torch.equal(fixed, noise(key=1)) and not torch.equal(*gm.allgather(fixed)[:2])
    assert (fixed.mean(), fixed.std()) == pytest.approx((0, 6), abs=0.15)


@pytest.mark.ranks(3)
def test_a_state_of_another_number_of_ranks_does_not_share_its_key():
    def make():
        return gm.optim.EDSGRMS(mlp().parameters(), 0.1, topology="ring", sigma=1, tau=0.2)

    saved, other = make().state_dict(), make()
    saved["gossip"]["size"] = 5
    other.load_state_dict(saved)
    assert other.state_dict()["gossip"]["rule"]["key"] != saved["gossip"]["rule"]["key"]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("habit", LOOPS)
def test_overlap_changes_no_bit_of_any_loop(habit):
    def result(**options):
        def make(params, inner=None, **own):
            settings = {"sigma": 0.5, "tau": 0.3, "key": 0, "weight_decay": DECAY}
            return gm.optim.EDSGRMS(params, LR, topology="mesh", **settings, **own, **options)

        return LOOPS[habit][0](make)

    assert_close(result(**EARLY), result(overlap=False), 0)


@pytest.mark.ranks(4, 8)
def test_only_the_exact_form_reaches_the_solution():
    targets, curvatures = problem()
    solution = (curvatures * targets).sum(0) / (curvatures + DECAY).sum(0)

    def error(kind):
        return np.median(np.abs(run(kind, 500, sigma=0, tau=0.3, topology="ring")[-1] - solution))

    assert error(gm.optim.EDSGRMS) < 1e-4 < 3e-3 < error(gm.optim.DSGRMS)


@pytest.mark.ranks(4)
def test_graphs_and_masks_that_diverge(caplog):
    caplog.set_level(logging.WARNING)

    def make(kind, topology, tau=0.3, **options):
        caplog.clear()
        model = mlp()
        opt = kind(model.parameters(), 0.1, topology=topology, sigma=0.5, tau=tau, **options)
        train(model, opt, range(1))
        return opt.mixing_rate, gm.allreduce(int(bool(caplog.text)), op="sum")

    # The ring of four has the eigenvalue −1/3.
    assert make(gm.optim.DSGRMS, "ring") == (1, 0)
    assert make(gm.optim.EDSGRMS, "complete") == (1, 0)
    assert make(gm.optim.EDSGRMS, "ring") == (0.5, 1)
    assert gm.rank() or "(I + W)/2" in caplog.text
    assert make(gm.optim.DSGRMS, "ring", tau=-0.6) == (1, 1)
    assert gm.rank() or "below 0.5 in size, or mixing_rate=0.5" in caplog.text
    for kind, topology, options, message in [
        (gm.optim.EDSGRMS, "ring", {"mixing_rate": 1}, "diverges with mixing_rate 1"),
        (gm.optim.EDSGRMS, "random-match", {}, "same symmetric W at every step.*use 'symm"),
        (gm.optim.DSGRMS, "one-peer-exponential", {}, "needs a symmetric W.*random-match"),
        (gm.optim.DSGRMS, "ring", {"tau": np.nan}, "tau is nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(kind, topology, **options)
    with pytest.raises(TypeError, match="no option 'mix_every'"):
        make(gm.optim.EDSGRMS, "complete", mix_every=2)
    with pytest.raises(gm.GossipError, match=r"tau is 0.0 on rank 0 but 0.1 on rank 1"):
        make(gm.optim.DSGRMS, "ring", tau=gm.rank() / 10)

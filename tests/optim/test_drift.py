"""`correct_drift`, for ranks whose data differs."""

import copy
import time

import numpy as np
import pytest
import torch
from torch import nn

import gossip_mpi as gm
from tests.optim.table import ours
from tests.optim.test_fewer_bytes import rounded

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(3)]


def noise(step, rank):
    return np.random.default_rng([step, rank]).normal(size=64)


def test_it_follows_the_dense_recursion():
    """The running means begin after a step, leave every 16 steps and count two steps later."""
    gradients = np.array([[noise(step, r) + r for r in range(3)] for step in range(36)])
    x, usual, correction, coming = np.zeros((3, 64)), 0, 0, {}
    for step, g in enumerate(gradients):
        usual = usual + (g - usual) / min(step, 16) if step else 0
        x = x - 0.1 * (g - correction)
        correction = coming.pop(step + 1, correction)
        if (step + 1) % 16 == 0:
            sent = rounded(usual, 4)
            coming[step + 3] = sent - rounded(sent.mean(0), 4)

    found = nn.Parameter(torch.zeros(64, dtype=torch.float64))
    opt = ours(
        "AdaptThenCombine",
        [found],
        "complete",
        lambda p: torch.optim.SGD(p, 0.1),
        correct_drift=True,
    )
    moved = 0
    for g in gradients[:, gm.rank()]:
        found.grad = torch.from_numpy(g.copy())
        opt.step()
        moved = moved - 0.1 * found.grad.numpy()
    np.testing.assert_allclose(moved, x[gm.rank()], atol=1e-5, rtol=0)


def step_to(opt, x, step, rate, skewed=True):
    """Rank 0 pulls hard toward 1, and the others weakly toward 0. The optimum is 10/12."""
    pull, target = ((10, 1) if gm.rank() == 0 else (1, 0)) if skewed else (4, 10 / 12)
    opt.param_groups[0]["lr"] = rate
    x.grad = pull * (x.detach() - target) + 0.3 * torch.from_numpy(noise(step, gm.rank())).view(
        8, 8
    )
    opt.step()


def learn(opt, x, steps, skewed=True):
    for step in steps:
        step_to(opt, x, step, 0.03 * (1 - step / 160), skewed)
    return gm.allreduce(x.mean().item(), op="mean")


def build(name, **options):
    x = nn.Parameter(torch.zeros(8, 8, dtype=torch.float64))
    inner = torch.optim.Adam([x], betas=(0.5, 0.9))
    return getattr(gm.optim, name)(inner, **options), x


WAYS = {
    "AdaptWithCombine": {"topology": "one-peer-exponential", "compression": "int8"},
    "DiLoCo": {"sync_every": 2, "fragments": 2, "delay": 1, "outer_lr": 1, "outer_momentum": 0},
}


@pytest.mark.parametrize("name", WAYS)
def test_by_default_adam_finds_the_optimum_of_all_ranks_data_and_resumes_exactly(name):
    opt, x = build(name, **WAYS[name])
    learn(opt, x, range(65))
    (again, resumed), state = build(name, **WAYS[name]), copy.deepcopy(opt.state_dict())
    assert {kind for kind, *_ in state["gossip"]["pooled"]} >= {"survey", "correction"}
    resumed.data.copy_(x), again.load_state_dict(state)
    learn(opt, x, range(65, 100)), learn(again, resumed, range(65, 100))
    assert torch.equal(resumed, x) and opt.metrics()["corrects_drift"]
    assert learn(opt, x, range(100, 160)) == pytest.approx(10 / 12, abs=0.08)
    assert learn(*build(name, **WAYS[name], correct_drift=False), range(60)) < 0.5


def run_freely(pauses, *, skewed=True, **options):
    """All ranks go through the schedule in about the same time, each at its own pace."""
    (opt, x), pause = build("AsyncPushSum", topology="ring", **options), pauses[gm.rank()]
    steps, was_on = round(2 / pause), False
    with opt.join():
        for step in range(steps):
            step_to(opt, x, step, 0.02 * (1 - step / steps), skewed)
            was_on |= bool(opt.metrics()["corrects_drift"])
            time.sleep(pause)
    return gm.allreduce(x.mean().item(), op="mean"), gm.allreduce(was_on, op="max")


@pytest.mark.parametrize("pauses", [(0.005,) * 3, (0.015, 0.005, 0.005)])
def test_ranks_that_run_freely_find_that_optimum_too(pauses):
    assert run_freely(pauses) == (pytest.approx(10 / 12, abs=0.1), True)


def test_ranks_that_run_freely_are_corrected_only_if_that_is_needed_and_wanted():
    assert run_freely([0.01] * 3, skewed=False) == (pytest.approx(10 / 12, abs=0.1), False)
    assert run_freely([0.01] * 3, correct_drift=False)[0] < 0.6


def test_a_free_rank_waits_for_no_mean_and_gives_up_a_stale_correction():
    opt, x = build("AsyncPushSum", topology="ring", correct_drift=True)
    for step in range(40):
        step_to(opt, x, step, 0.0), gm.barrier()
    assert opt.state_dict()["gossip"]["tables"]["correction"][0].abs().mean() > 1
    for step in range(200 * (gm.rank() == 0)):
        step_to(opt, x, step, 0.0)
    assert ("correction" in opt.state_dict()["gossip"]["tables"]) == (gm.rank() > 0)
    gm.barrier()


def test_it_stays_off_on_shuffled_data():
    opt, x = build("DiLoCo", **WAYS["DiLoCo"])
    for step in range(70):
        learn(opt, x, [step], skewed=False)
        assert not opt.metrics()["corrects_drift"]
    assert abs(opt.metrics()["skew"]) < 0.15


@pytest.mark.parametrize("name", WAYS)
def test_the_simulator_agrees(name):
    def loss(model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

    def make(model):
        options = WAYS[name] | {"compression": "int4", "match_rate": True}
        return getattr(gm.optim, name)(torch.optim.Adam(model.parameters(), 0.01), **options)

    torch.manual_seed(0)
    model = nn.Linear(16, 12).double()
    run, opt = gm.simulate(model, make, size=3), make(model)
    for _ in range(70):
        batches = [(torch.randn(4, 16).double() + rank, rank**2) for rank in range(3)]
        run.step(loss, batches)
        opt.zero_grad()
        loss(model, batches[gm.rank()]).backward()
        opt.step()
    assert opt.metrics()["corrects_drift"]
    torch.testing.assert_close(model.weight, run.agent(gm.rank()).weight, atol=1e-6, rtol=0)

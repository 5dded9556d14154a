"""Each optimizer against its dense recursion, on real ranks."""

import numpy as np
import pytest
import torch

import gossip_mpi as gm
from tests.optim.dense import recursion
from tests.optim.table import (
    EARLY,
    NATIVE,
    ONE_OF_EACH,
    RATES,
    TABLE,
    assert_close,
    mlp,
    ours,
    reference,
    train,
)

pytestmark = pytest.mark.mpi

LENGTH = 450


def graph(name):
    n = gm.size()
    if name == "directed":
        return gm.topology.from_matrix(0.7 * np.eye(n) + 0.3 * np.roll(np.eye(n), 1, axis=1))
    if name == "hierarchical":
        return gm.topology.hierarchical("one-peer-exponential", n, 2 if n % 2 == 0 else n)
    return gm.topology.get(name, n, seed=3)


def quadratic(name, topology, rates, **options):
    """Returns this rank's x, and the targets and curvatures that make up all ranks' gradients."""
    random = np.random.default_rng(0)
    targets, curvatures = (
        random.normal(size=(gm.size(), LENGTH)),
        random.uniform(size=(gm.size(), LENGTH)),
    )
    params = [torch.nn.Parameter(torch.ones(n, dtype=torch.float64)) for n in (410, 10, 20, 10)]
    opt = ours(name, params, topology, **options)
    target, curvature = (torch.from_numpy(a[gm.rank()]) for a in (targets, curvatures))
    for lr in rates:
        opt.param_groups[0]["lr"] = lr
        opt.zero_grad()
        (curvature * (torch.cat(params) - target).square() / 2).sum().backward()
        opt.step()
    return torch.cat(params).detach().numpy(), targets, curvatures


def dense_run(name, topology, rates, targets, curvatures, mix_every=1, average_every=None):
    rule, arguments = TABLE[name]
    x, m = np.ones_like(targets), np.zeros_like(targets)
    snapshot = x
    for step, lr in enumerate(rates):
        mixes = (step + 1) % mix_every == 0
        w = topology.matrix(step // mix_every) if mixes else np.eye(len(x))
        g = curvatures * (x - targets)
        if rule == "AdaptThenCombine":
            x = w @ (x - lr * g)
        elif rule == "AdaptWithCombine":
            x = x - lr * g + w @ snapshot - snapshot
        else:
            g = (g.mean(axis=0) if rule == "PmSGD" else g) + arguments["weight_decay"] * x
            options = arguments.get("momentum", 0), arguments.get("nesterov"), RATES.get(rule, 1)
            x, m = recursion(rule, w, x, g, m, lr, *options, floor=1e-3 * 0.05)
        if average_every and (step + 1) % average_every == 0:
            x = np.broadcast_to(x.mean(axis=0), x.shape)
        snapshot = x if mixes else snapshot
    return x[gm.rank()]


SCHEDULE = [0.0, 0.01, 0.05, 0.05, 0.04, 1e-6, 0.03, 0.02]
PLAIN = {"inner": lambda params: torch.optim.SGD(params, lr=0.05)}


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        (name, topology)
        for name in TABLE
        for topology in ("mesh", "random-match", "directed", "hierarchical")
        if topology == "mesh" or not name.startswith("PmSGD")
    ],
)
def test_follows_the_dense_recursion_with_the_same_bits_on_every_path(name, topology):
    topology = graph(topology)
    x, *problem = quadratic(name, topology, SCHEDULE, **PLAIN, **EARLY)
    np.testing.assert_allclose(x, dense_run(name, topology, SCHEDULE, *problem), atol=1e-10, rtol=0)
    without, *_ = quadratic(name, topology, SCHEDULE, **PLAIN, overlap=False)
    np.testing.assert_array_equal(x, without)


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize(
    "every", [{"mix_every": 3}, {"average_every": 3}, {"mix_every": 2, "average_every": 5}]
)
@pytest.mark.parametrize(
    "name", ["DmSGD", "DecentLaM-stabilized", "AdaptThenCombine", "AdaptWithCombine"]
)
def test_local_steps_and_exact_averages(name, every):
    topology, rates = graph("one-peer-exponential"), SCHEDULE * 2
    x, *problem = quadratic(name, topology, rates, **PLAIN, **EARLY, **every)
    expected = dense_run(name, topology, rates, *problem, **every)
    np.testing.assert_allclose(x, expected, atol=1e-10, rtol=0)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", TABLE)
def test_one_rank_is_the_torch_optimizer(name):
    arguments = TABLE[name][1]
    model, expected = mlp(torch.float32), mlp(torch.float32)
    plain = arguments.get("inner") or (lambda params: torch.optim.SGD(params, **arguments))
    train(model, ours(name, model.parameters()), range(10))
    assert_close(model, train(expected, plain(expected.parameters()), range(10)), 0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", NATIVE)
def test_parameter_groups(name):
    def run(make):
        model = mlp()
        biases = [layer.bias for layer in model[::2]]
        groups = [
            {"params": [layer.weight for layer in model[::2]], "name": "weights"},
            {"params": biases, "lr": 0.1, "weight_decay": 0}
            | ({"momentum": 0.3} if name != "DSGD" else {}),
        ]
        return train(model, make(name, groups), range(6))

    assert_close(run(lambda *a: ours(*a, **EARLY)), run(reference))


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("topology", ["ring", "hierarchical"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_staging_changes_no_bit(name, topology, monkeypatch):
    direct, *_ = quadratic(name, graph(topology), SCHEDULE, **EARLY)
    monkeypatch.setenv("GOSSIP_MPI_STAGING", "1")
    staged, *_ = quadratic(name, graph(topology), SCHEDULE, **EARLY)
    np.testing.assert_array_equal(staged, direct)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["DecentLaM-stabilized", "AdaptWithCombine"])
def test_shared_memory_and_messages_in_one_step(name, monkeypatch):
    expected, *_ = quadratic(name, graph("ring"), SCHEDULE, shared_memory=False)
    pair = gm.rank() // 2 * 2
    monkeypatch.setattr(gm._job.runtime.world(), "local_ranks", [pair, pair + 1])
    np.testing.assert_array_equal(quadratic(name, graph("ring"), SCHEDULE)[0], expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wire", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("topology", ["random-match", "hierarchical"])
@pytest.mark.parametrize("name", ["DSGD", "AdaptThenCombine", "AdaptWithCombine"])
def test_a_narrow_wire_keeps_the_average_and_updates_below_its_precision(name, topology, wire):
    x = torch.nn.Parameter(1 + torch.arange(300, dtype=torch.float64) * gm.rank() / 1000)
    before = gm.allreduce(x, op="mean")
    options = PLAIN if name != "DSGD" else {"weight_decay": 0}
    opt = ours(name, [x], graph(topology), wire_dtype=wire, broadcast_parameters=False, **options)
    for _ in range(30):
        x.grad = torch.full_like(x, 1e-5)
        opt.step()
    mean = gm.allreduce(x, op="mean")
    torch.testing.assert_close(mean, before - 30 * 0.05 * 1e-5, atol=1e-12, rtol=0)
    assert (x - mean).abs().max() < 2 * torch.finfo(wire).eps


@pytest.mark.ranks(8)
def test_reference_experiment():
    random = np.random.default_rng(0)
    a = random.normal(size=(8, 50, 30))
    b = a @ random.normal(size=30) + 0.01 * random.normal(size=(8, 50))
    solution = np.linalg.lstsq(a.reshape(-1, 30), b.reshape(-1), rcond=None)[0]
    a, b = torch.from_numpy(a[gm.rank()]), torch.from_numpy(b[gm.rank()])

    def error(kind, **options):
        x = torch.nn.Parameter(torch.zeros(30, dtype=torch.float64))
        opt = kind([x], 0.001, topology="mesh", **options)
        # It has settled by then, to the figures that 3,000 steps give.
        for _ in range(600):
            x.grad = a.T @ (a @ x.detach() - b)
            opt.step()
        return gm.allreduce(np.sum((x.detach().numpy() - solution) ** 2), op="mean") / np.sum(
            solution**2
        )

    dsgd = error(gm.optim.DSGD)
    assert 1.1e-8 < dsgd < 2.5e-8
    assert error(gm.optim.DecentLaM, momentum=0.8) == pytest.approx(dsgd, rel=1e-3)
    assert 7 < error(gm.optim.DmSGD, momentum=0.8) / dsgd < 9

"""Real training loops give the dense reference's result, and overlap changes no bit of it."""

import contextlib
import itertools
import random
from functools import partial

import pytest
import torch
from torch import nn

import gossip_mpi as gm
from tests.optim.dense import gather
from tests.optim.loops import LOOPS
from tests.optim.table import (
    EARLY,
    ONE_OF_EACH,
    SYNCHRONOUS,
    TABLE,
    assert_close,
    batch,
    mlp,
    ours,
    reference,
    takes,
    train,
)

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.ranks(3),
    pytest.mark.usefixtures("odd_ranks_write_aside"),
]


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("habit", LOOPS)
def test_loop(habit, name):
    loop, tolerance = LOOPS[habit]

    early = loop(lambda params, **options: ours(name, params, **options, **EARLY))
    assert_close(early, loop(partial(reference, name)), tolerance)
    assert_close(early, loop(lambda params, **o: ours(name, params, **o, overlap=False)), 0)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"size": 0.01})

    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data -= self.param_groups[0]["size"] * param.grad.tanh()


INNER = {
    "fused Adam": lambda params: torch.optim.Adam(params, eps=1e-3, fused=True),
    "foreach AdamW": lambda params: torch.optim.AdamW(params, eps=1e-3, foreach=True),
    "Muon": lambda params: torch.optim.Muon(params, lr=0.02),
    "a user's own": SignDescent,
}


@pytest.mark.parametrize("name", ["AdaptThenCombine", "AdaptWithCombine"])
@pytest.mark.parametrize("inner", INNER)
def test_any_inner_optimizer(inner, name):
    def run(make):
        model = mlp()
        model.load_state_dict(gather(model.state_dict())[0])
        weights = [layer.weight for layer in model[::2]]
        return train(model, make(name, weights, "ring", inner=INNER[inner]), range(5))

    assert_close(run(ours), run(reference))


@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_an_inner_optimizer_that_evaluates_its_closure_many_times(nonfinite):
    def run(wrap):
        x = nn.Parameter(torch.zeros(3, dtype=torch.float64))
        opt = wrap(torch.optim.LBFGS([x]))

        def closure():
            opt.zero_grad()
            (loss := (x - gm.rank()).square().sum()).backward()
            return loss

        opt.step(closure)
        return x.detach()

    mixed = run(
        lambda inner: gm.optim.AdaptThenCombine(inner, topology="complete", nonfinite=nonfinite)
    )
    expected = gm.allreduce(run(lambda inner: inner), op="mean")
    torch.testing.assert_close(mixed, expected, atol=1e-12, rtol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("before", [True, False])
def test_a_scheduler_attached_before_or_after_wrapping(before):
    x = nn.Parameter(torch.zeros(1))
    inner = torch.optim.SGD([x], lr=1.0)
    attach = lambda opt: torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)  # noqa: E731
    scheduler = attach(inner) if before else None
    opt = gm.optim.AdaptWithCombine(inner, topology="ring")
    scheduler = scheduler or attach(opt)
    for _ in range(3):
        x.grad = torch.ones(1)
        opt.step()
        opt.load_state_dict(opt.state_dict())
        scheduler.step()
    assert x.item() == -1.75


def random_run(seed, name=None, **options):
    """A model, a graph and habits that all ranks draw alike, and mishaps that each draws alone."""
    shared, own = random.Random(seed), random.Random(f"{seed} {gm.rank()}")
    torch.manual_seed(seed)
    widths = [6] + [shared.choice([1, 3, 17, 40]) for _ in range(shared.randint(1, 4))]
    dtypes = [torch.float64, torch.float32, torch.bfloat16]
    layers = nn.ModuleList(
        nn.Linear(a, b, bias=shared.random() < 0.7).to(shared.choice(dtypes))
        for a, b in itertools.pairwise(widths)
    )
    name = name or shared.choice(SYNCHRONOUS)
    topology = shared.choice(["ring", "star", "random-match", "one-peer-exponential", "base-2"])
    if "directed" not in TABLE[name].graphs:
        topology = "star"
    if shared.random() < 0.3 and takes(name, "wire_dtype"):
        options["wire_dtype"] = torch.bfloat16
    if shared.random() < 0.3 and takes(name, "mix_every"):
        options |= {"mix_every": shared.randint(1, 3), "average_every": shared.randint(2, 6)}
    opt = ours(name, layers.parameters(), topology, nonfinite="skip", **options)
    with opt.join():
        for step in range(own.randint(6, 8)):
            opt.zero_grad(set_to_none=own.random() < 0.8)
            for _ in range(own.choice([1, 1, 1, 2, 3])):
                hidden = batch(step)
                for layer in layers[: own.choice([len(layers), own.randint(1, len(layers))])]:
                    hidden = layer(hidden.to(layer.weight.dtype)).tanh()
                with opt.no_sync() if own.random() < 0.2 else contextlib.nullcontext():
                    (hidden.square().mean() * own.choice([1] * 15 + [torch.nan])).backward()
            if own.random() < 0.3:
                nn.utils.clip_grad_value_(layers.parameters(), 0.05)
            if own.random() < 0.2:
                opt.param_groups[0]["lr"] *= 0.9
            opt.step()
    return layers


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("seed", range(25))
def test_overlap_changes_no_bit_of_a_random_loop(seed):
    seed += 100 * gm.size()
    without = random_run(seed, overlap=False)
    assert all(param.isfinite().all() for param in without.parameters())
    assert_close(random_run(seed, overlap="force", shared_memory=seed % 3 == 0), without, 0)
    assert_close(random_run(seed, shared_memory=False), without, 0)

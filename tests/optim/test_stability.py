"""The self-check against growth factors from a separate dense simulation, and the rate's floor."""

import math

import pytest
import torch

import gossip_mpi as gm
from gossip_mpi.optim._decentlam import choose, growth
from gossip_mpi.topology import get

PUBLISHED, STABILIZED = ("published", 1.0), ("stabilized", 0.5)


@pytest.mark.parametrize(
    ("name", "size", "choice", "momentum", "expected"),
    [
        ("random-match", 8, PUBLISHED, 0.7, 0.96),
        ("random-match", 8, PUBLISHED, 0.9, 1.065),
        ("random-match", 32, PUBLISHED, 0.9, 1.094),
        ("random-match", 32, STABILIZED, 0.9, 0.922),
        ("one-peer-exponential", 8, PUBLISHED, 0.9, 1.114),
        ("one-peer-exponential", 8, STABILIZED, 0.9, 0.897),
        ("one-peer-hypercube", 32, STABILIZED, 0.9, 1.002),
    ],
)
def test_growth(name, size, choice, momentum, expected):
    assert growth(get(name, size), choice, momentum) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("name", "size", "mix_every", "expected"),
    [
        ("ring", 10_000, 1, PUBLISHED),
        ("complete", 8, 1, PUBLISHED),
        ("random-match", 1, 1, PUBLISHED),
        ("random-match", 10_000, 1, STABILIZED),
        ("one-peer-hypercube", 32, 1, ("stabilized", 0.3)),
        ("complete", 2, 16, ("stabilized", 0.2)),
    ],
)
def test_choice(name, size, mix_every, expected):
    assert choose(get(name, size), 0.9, mix_every, "auto", None)[0] == expected


def rise_at_a_warm_restart(kind, dtype, **options):
    torch.manual_seed(0)
    inputs = torch.randn(8, 64, 16) + torch.randn(8, 1, 16) / 2
    labels = (inputs @ torch.randn(16, 4) + 2 * torch.randn(8, 64, 4)).argmax(-1)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
    run = gm.simulate(
        model.to(dtype),
        lambda m: kind(m.parameters(), 0.1, momentum=0.9, topology="ring", **options),
        size=8,
    )
    batches, losses = list(zip(inputs.to(dtype), labels, strict=True)), []

    def loss(model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]).float(), batch[1])

    for step in range(120):
        run.optimizer.param_groups[0]["lr"] = 0.05 * (1 + math.cos(math.pi * (step % 100) / 100))
        losses.append(run.step(loss, batches, vectorize=True).mean().item())
    return max(losses[100:]) - losses[100]


@pytest.mark.parametrize("kind", [gm.optim.DecentLaM, gm.optim.QuasiGlobalMomentum])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_a_warm_restart_in_16_bits_is_as_smooth_as_in_float32(kind, narrow):
    allowed = rise_at_a_warm_restart(kind, torch.float32) + 0.01
    assert rise_at_a_warm_restart(kind, narrow) < allowed
    assert rise_at_a_warm_restart(kind, torch.float32, wire_dtype=narrow) < allowed


def test_with_the_floor_of_float32_it_is_not():
    assert rise_at_a_warm_restart(gm.optim.DecentLaM, torch.bfloat16, lr_floor=1e-4) > 0.3

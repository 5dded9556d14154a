"""Resuming gives the same bits as never stopping."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import gossip_mpi as gm
from tests.checkpoint.helpers import plain, seed_all, trained
from tests.optim.table import SYNCHRONOUS, ours
from tests.optim.test_more_rules import lopsided

pytestmark = pytest.mark.mpi

# The key follows the run's seed, so a resumed run has the right one only if it was saved.
OPTIMIZERS = {name: partial(ours, name) for name in SYNCHRONOUS} | {
    "AsyncPushSum": partial(ours, "AsyncPushSum", mix_every=99, correct_drift=False),
    "auto": partial(ours, "DecentLaM-stabilized", variant="auto", mixing_rate=None, momentum=0.9),
    "DSGRMS": lambda p: ours("DSGRMS", p, sigma=1, key=torch.initial_seed()),
    "EDSGRMS": lambda p: ours("EDSGRMS", p, sigma=1, key=torch.initial_seed()),
    "lopsided": lambda p: ours("StochasticGradientPush", p, lopsided(gm.size())),
    "16 bits": partial(ours, "AdaptWithCombine", wire_dtype=torch.bfloat16, mix_every=2),
    "4 bits": partial(ours, "AdaptWithCombine-streamed", compression="int4", match_rate=True),
    "8 bits": partial(ours, "DiLoCo-streamed", topology="ring", compression="int8"),
    "2 bits": partial(
        ours, "DiLoCo-isotropic-streamed", compression="int2", fragments=2, match_rate=True
    ),
    "accumulated": partial(ours, "AverageGradients", fragments=3, delay=2, compression="int4"),
    "low rank": partial(ours, "AverageGradients", directions=1, delay=1),
    "low rank in turns": partial(
        ours, "AverageGradients", directions=1, fragments=2, delay=2, compression="int4"
    ),
    "1 bit": partial(ours, "DiLoCo-isotropic-streamed", compression="int1"),
    "rounded twice": partial(ours, "DiLoCo-streamed", compression="int4"),
    "top-k": partial(ours, "DiLoCo-streamed", compression="top-k", fraction=0.5),
}


class Run:
    """Two epochs of three steps, with every source of state and of chance."""

    def __init__(self, optimizer, seed):
        inputs = torch.arange(12.0 * gm.size() * 3).reshape(-1, 3).sin()
        data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
        seed_all(10 * seed + gm.rank())
        layers = nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 1)
        self.model = nn.Sequential(*layers).to(gm.device())
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        phases = [
            # NumPy's number ends up in the optimizer's state, and in the scheduler's.
            lr_scheduler.LambdaLR(self.optimizer, lambda step: np.sqrt((step + 1) / 4)),
            lr_scheduler.MultiStepLR(self.optimizer, [1]),
        ]
        self.scheduler = lr_scheduler.SequentialLR(self.optimizer, phases, [4])
        self.scaler = torch.amp.GradScaler(gm.device().type, growth_interval=3)
        self.sampler = gm.data.ShardSampler(data)
        self.state = dict(vars(self))
        self.loader = DataLoader(data, 4, sampler=self.sampler)

    def train(self, first_epoch=0, save=lambda epoch: None):
        for epoch in range(first_epoch, 2):
            for inputs, targets in self.loader:
                inputs = inputs + random.random() + np.random.normal()
                self.optimizer.zero_grad()
                loss = (self.model(inputs.to(gm.device())) - targets.to(gm.device())).square()
                self.scaler.scale(loss.mean()).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.scheduler.step()
                save(epoch)
            save(epoch + 1)
        result = plain(self.state)
        for group in result["optimizer"]["param_groups"]:
            group.pop("differentiable", None)  # A default that torch adds when it loads.
        return result


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_same_bits_as_never_stopping(optimizer, shared_path):
    expected = Run(optimizer, 0).train()

    run, saved = Run(optimizer, 0), []

    def save(epoch):
        saved.append(gm.checkpoint.save(shared_path, {**run.state, "epoch": epoch}, keep=None))

    assert run.train(save=save) == expected

    # In the warm-up, after an epoch's last batch, between epochs, and after the warm-up.
    for checkpoint in saved[1:5]:
        fresh = Run(optimizer, 1)
        assert fresh.train(gm.checkpoint.load(checkpoint, fresh.state)["epoch"]) == expected
    # Going back in a run that is under way.
    assert run.train(gm.checkpoint.load(saved[0], run.state)["epoch"]) == expected


@pytest.mark.ranks(3)
@pytest.mark.parametrize("optimizer", ["auto", "AdaptWithCombine"])
def test_training_goes_on_unchanged_after_a_load_that_failed_on_one_rank(optimizer, shared_path):
    gm.checkpoint.save(shared_path, {**Run(optimizer, 1).state, "other": trained(0)["model"]})
    other = trained(0, width=4 if gm.rank() == 1 else 3)["model"]
    expected = Run(optimizer, 0).train()
    run = Run(optimizer, 0)

    def load(epoch):
        with pytest.raises(gm.GossipError, match=r"rank 1: state\['other'\] does not fit"):
            gm.checkpoint.load(shared_path, {**run.state, "other": other})

    assert run.train(save=load) == expected


def test_each_rank_gets_its_own_state_and_values(shared_path):
    state = trained(0)
    values = {"epoch": 3, "history": [(gm.rank(), None, "a")], "best": torch.ones(2)}
    gm.checkpoint.save(str(shared_path / "new" / "run"), {**state, **values})
    expected = plain(state), random.random(), np.random.rand(), torch.rand(2, device=gm.device())

    fresh = trained(1)
    loaded = gm.checkpoint.load(shared_path / "new" / "run", {**fresh, "epoch": 0})
    found = plain(fresh), random.random(), np.random.rand(), torch.rand(2, device=gm.device())
    assert plain(found) == plain(expected)
    assert plain(loaded) == plain(values)


@pytest.mark.ranks(2)
def test_bare_parameters_generators_and_lazy_modules(shared_path):
    weight, generator = nn.Parameter(torch.randn(3)), torch.Generator().manual_seed(gm.rank())
    layer = nn.Linear(2, 3)
    gm.checkpoint.save(shared_path, {"weight": weight, "generator": generator, "layer": layer})

    fresh = {"weight": nn.Parameter(torch.zeros(3)), "generator": torch.Generator()}
    fresh["layer"] = nn.LazyLinear(3)
    assert gm.checkpoint.load(shared_path, fresh) == {}
    assert plain([fresh["weight"], fresh["layer"]]) == plain([weight, layer])
    assert torch.equal(fresh["generator"].get_state(), generator.get_state())


@pytest.mark.ranks(2)
def test_hosts_without_a_shared_file_system(shared_path):
    own, others = (shared_path / f"host-{host}" for host in (gm.rank(), 1 - gm.rank()))
    for seed in range(3):
        newest = gm.checkpoint.save(own, trained(seed))
    assert len(list(own.glob("*/*.pt"))) == 2
    if gm.rank() == 0:  # As after a kill between the two hosts' manifests.
        (newest / "manifest.json").unlink()
        (newest / "unfinished").touch()

    fresh = trained(9)
    gm.checkpoint.load(own, fresh)
    assert plain(fresh) == plain(trained(2))
    swapped = trained(9)
    gm.checkpoint.load(others, swapped)
    assert plain(swapped) == plain(fresh)
    with pytest.raises(gm.GossipError, match=r"rank-00001\.pt is missing"):
        gm.checkpoint.load(shared_path / "host-1/new" if gm.rank() else own, fresh, missing_ok=True)

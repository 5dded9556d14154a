"""A small regression, and what two ranks must make of it."""

import contextlib
import copy
import functools
import os

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import gossip_mpi as gm

ON_TWO_RANKS = [pytest.mark.mpi, pytest.mark.ranks(2)]
COUNT = 24
X = torch.randn(COUNT, 3, generator=torch.Generator().manual_seed(1))
Y = X.sum(1).sin()
DATA = [{"index": i} for i in range(COUNT)]
MIX = functools.partial(gm.optim.AdaptWithCombine, topology="complete")
RARELY = functools.partial(gm.optim.AdaptThenCombine, topology="complete", mix_every=1000)
close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)


class Stream(IterableDataset):
    def __init__(self, count=COUNT, shuffle=False):
        self.count, self.shuffle = count, shuffle

    def __iter__(self):
        order = torch.randperm(self.count) if self.shuffle else range(self.count)
        return (DATA[i] for i in order)


class Net(nn.Module):
    """Notes the batches that it trains on, and its weights then."""

    def __init__(self, noisy=False, width=8, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        noise = [nn.BatchNorm1d(width), nn.Dropout(0.3)] if noisy else []
        self.layers = nn.Sequential(nn.Linear(3, width), *noise, nn.Tanh(), nn.Linear(width, 1))
        self.batches, self.trail = [], []

    def forward(self, index, return_loss=True):
        if self.training:
            self.batches.append(index.tolist())
            self.trail.append(flat(self))
        predicted = self.layers(X[index]).squeeze(1)
        return {"loss": (predicted - Y[index]).square().mean(), "predicted": predicted}


def flat(model):
    values = model if isinstance(model, dict) else model.state_dict()
    return torch.cat([values[name].detach().flatten().float() for name in sorted(values)])


def loss_of(model, count=COUNT):
    return copy.deepcopy(model).eval()(torch.arange(count))["loss"].item()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def reference(batches, *, accumulate=1, clip=torch.inf, halve_every=2, idle=()):
    """The mean model after each step of x⁺ = mean(x) + Δ, from both ranks' batches in one process.

    `idle` has the (rank, step) pairs without a gradient.
    """
    everyones, nets, means = gm.allgather_object(batches), [Net(), Net()], []
    optimizers = [*map(sgd, nets)]
    for step in range(len(batches) // accumulate):
        before = [nn.utils.parameters_to_vector(net.parameters()).detach() for net in nets]
        after = []
        for rank, (net, optimizer) in enumerate(zip(nets, optimizers, strict=True)):
            optimizer.param_groups[0]["lr"] = 0.1 * 0.5 ** (step // halve_every)
            optimizer.zero_grad()
            if (rank, step) not in idle:
                for batch in everyones[rank][step * accumulate :][:accumulate]:
                    (net(torch.tensor(batch))["loss"] / accumulate).backward()
                nn.utils.clip_grad_norm_(net.parameters(), clip)
                optimizer.step()
            stepped = nn.utils.parameters_to_vector(net.parameters()).detach()
            after.append(stepped + sum(before) / 2 - before[rank])
            nn.utils.vector_to_parameters(after[-1].clone(), net.parameters())
        means.append(copy.deepcopy(nets[0]))
        nn.utils.vector_to_parameters(sum(after) / 2, means[-1].parameters())
    return means


def epochs_seen(net, epochs):
    """Each epoch's samples over both ranks, sorted."""
    everyones, steps = gm.allgather_object(net.batches), len(net.batches) // epochs
    return [
        sorted(i for own in everyones for batch in own[at : at + steps] for i in batch)
        for at in range(0, len(net.batches), steps)
    ]


def assert_resumed(resumed, whole, batches):
    """Each rank's batches and own weights are the same from there on, bit for bit."""
    assert resumed.batches == whole.batches[batches:]
    assert torch.equal(torch.stack(resumed.trail), torch.stack(whole.trail[batches:]))
    assert torch.equal(flat(resumed), flat(whole))


@contextlib.contextmanager
def sending_less_than(limit):
    if "BENCHMARK_SHAPED" not in os.environ:
        pytest.skip("needs links of its own, which test_frameworks.py makes when root runs it")
    before = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
    yield
    assert 0 < psutil.net_io_counters(pernic=True)["eth0"].bytes_sent - before < limit


# Its model has 1 MB. The start sends it once, and the final mean at most twice.
WIDE, FOUR_MODELS = 50_000, 4e6

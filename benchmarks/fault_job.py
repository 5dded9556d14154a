"""One job of faults.py: an ordinary training loop, in which some ranks kill themselves."""

# ruff: noqa: E402
import gc
import json
import os
import random
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

# Most of a short job would go on importing torch's compiler, which is not used, and collecting.
gc.disable()
sys.modules["torch._dynamo"] = compiler = SimpleNamespace(
    disable=lambda function, *_, **__: function, graph_break=lambda: None
)

import numpy as np
import torch

torch._dynamo = compiler
gc.freeze()
gc.enable()

from torch.nn.functional import cross_entropy

import gossip_mpi as gm
from gossip_mpi._job.recovery import Recovery
from gossip_mpi._transport.progress import Progress

STEPS, EVERY = 90, 15
MOMENTUM = {"lr": 0.02, "momentum": 0.8}


def wrapped(kind, params, **options):
    return kind(torch.optim.SGD(params, **MOMENTUM), topology="one-peer-exponential", **options)


OPTIMIZERS = {
    "DecentLaM": partial(gm.optim.DecentLaM, topology="random-match", **MOMENTUM),
    "PmSGD": partial(gm.optim.PmSGD, **MOMENTUM),
    "AdaptWithCombine": partial(wrapped, gm.optim.AdaptWithCombine),
    "AsyncPushSum": partial(wrapped, gm.optim.AsyncPushSum),
    "GradientTracking": partial(gm.optim.GradientTracking, lr=0.1, topology="hypercube"),
    "ExactDiffusion": partial(gm.optim.ExactDiffusion, lr=0.1, topology="mesh"),
}


def die():
    (directory / f"killed-{first_rank}").write_text(str(time.time()))
    os.kill(os.getpid(), signal.SIGKILL)


def die_after_a_send(count):
    """Dies just after the start of the `count`-th message from now."""
    start = Progress._start

    def counting(self, transfer):
        nonlocal count
        start(self, transfer)
        count -= transfer.route.sending
        if count <= 0:
            die()

    Progress._start = counting


def die_in_a_recovery():
    agree, left = Recovery._all, draws.randrange(3)

    def agreeing(self, comm, flag):
        nonlocal left
        if left == 0:
            die()
        left -= 1
        answer = agree(self, comm, flag)
        return die() if left == 0 and draws.random() < 0.5 else answer

    Recovery._all = agreeing
    regroup = Recovery._regroup
    Recovery._regroup = lambda *arguments: (
        regroup(*arguments),
        die_after_a_send(draws.randint(1, 9)),
    )


def reach(place, step):
    if (place, step) != (moment, fatal_step):
        return
    if place == "backward":
        model[0].bias.register_hook(lambda _: die())
    elif place == "any time":
        threading.Timer(draws.random() / 10, die).start()
    else:
        die_after_a_send(draws.randint(1, {"message": 5, "average": 60, "checkpoint": 250}[place]))


def samples(count, generator):
    """Ten overlapping clouds, with so many test points that accuracy has little noise."""
    centers = torch.randn(10, 32, generator=torch.Generator().manual_seed(0)) / 2
    labels = torch.randint(10, [count], generator=generator)
    return centers[labels] + torch.randn(count, 32, generator=generator), labels


def train(steps):
    for step in steps:
        for place in ("backward", "message", "any time"):
            reach(place, step)
        inputs, labels = samples(64, generator)
        optimizer.zero_grad()
        (cross_entropy(model(inputs), labels) + (model.marker - first_rank) ** 2 / 2).backward()
        optimizer.step()
        ends.append((time.time(), gm.size()))
        if step % EVERY == EVERY - 1 and step < STEPS:
            reach("average", step)
            with gm.averaged(model):
                pass
            reach("checkpoint", step)
            gm.checkpoint.save(directory / "checkpoints", state)


plan, directory = json.loads(sys.argv[1]), Path(sys.argv[2])
gm.init()
first_rank, lost, ends = gm.rank(), [], []
gm.on_loss(lost.extend)
draws, generator = (
    random.Random(plan["seed"] + first_rank),
    torch.Generator().manual_seed(first_rank),
)
moment, fatal_step = plan["kills"].get(str(first_rank), (None, None))
if moment == "recovery":
    die_in_a_recovery()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 10))
# All ranks' data is alike, so accuracy does not show mixing. Each pulls this toward its own number.
model.marker = torch.nn.Parameter(torch.zeros(()))
messages = plan["messages"] and plan["optimizer"] not in ("PmSGD", "AsyncPushSum")
optimizer = OPTIMIZERS[plan["optimizer"]](
    model.parameters(), **{"shared_memory": False} if messages else {}
)
state = {"model": model, "optimizer": optimizer}
train(range(STEPS))
for group in optimizer.param_groups:
    group["lr"] /= 4
with optimizer.join():
    train(range(STEPS, STEPS + 20 + first_rank))

markers, pulls = np.transpose(gm.allgather(np.array([model.marker.item(), first_rank])))
assert np.ptp(markers) < np.ptp(pulls) / 3, f"the survivors have not mixed: {markers}"
gm.checkpoint.save(directory / "checkpoints", state)
gm.checkpoint.load(directory / "checkpoints", state)
with gm.averaged(model), torch.no_grad():
    inputs, labels = samples(5000, torch.Generator().manual_seed(99))
    accuracy = 100 * (model(inputs).argmax(1) == labels).double().mean().item()
result = {"accuracy": accuracy, "lost": sorted(lost), "ends": ends}
(directory / f"result-{first_rank}").write_text(json.dumps(result))

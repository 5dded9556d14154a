"""One job of host_faults.py: an ordinary loop that resumes, and notes what it does."""

import itertools
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import gossip_mpi as gm
from gossip_mpi._transport.progress import Progress

STEPS, EVERY = 240, 10


def note(what, **facts):
    facts |= {"what": what, "time": time.time(), "rank": gm.rank(), "size": gm.size()}
    with (directory / "events").open("a") as file:
        file.write(json.dumps(facts) + "\n")


def await_the_fault():
    if socket.gethostname() == plan["victim"] and not (directory / "struck").exists():
        (directory / "ready").touch()
        while not (directory / "struck").exists():
            time.sleep(0.01)


def counting_start(self, transfer, start=Progress._start):
    global sends
    start(self, transfer)
    sends += transfer.route.sending
    if sends >= fatal_send:
        await_the_fault()


def samples(count, seed):
    """Ten overlapping clouds."""
    centers = torch.randn(10, 32, generator=torch.Generator().manual_seed(0)) / 2
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(10, [count], generator=generator)
    return centers[labels] + torch.randn(count, 32, generator=generator), labels


plan, directory, disk = json.loads(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])
gm.init()
Progress._start = counting_start
sends, sends_in_a_save, fatal_send = 0, 0, float("inf")
inputs, labels = samples(6000, 1)
torch.manual_seed(0)
model = torch.nn.Linear(32, 10)
optimizer = gm.optim.DecentLaM(model.parameters(), 0.05, momentum=0.8, topology="ring")
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
# Each rank has its own classes, so accuracy needs both mixing and the lost host's data.
sampler = gm.data.ShardSampler(labels, split="label", labels=labels)
loader = DataLoader(range(len(labels)), 100, sampler=sampler, drop_last=True)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "sampler": sampler}

if plan["moment"] == "load" and (directory / "crashed").exists():
    fatal_send = sends + 60 * plan["fraction"]
first = (gm.checkpoint.load(disk / "run", state, missing_ok=True) or {"step": 0})["step"]
note("loaded", step=first, weight=model.weight[0, 0].item())

batches = itertools.chain.from_iterable(itertools.repeat(loader))
for step, batch in zip(range(first + 1, STEPS + 1), batches, strict=False):
    if step == plan["step"] and plan["moment"] == "training":
        await_the_fault()
    if step == plan["step"] and plan["moment"] in ("launch", "load") and not first:
        (directory / "crashed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    cross_entropy(model(inputs[batch]), labels[batch]).backward()
    optimizer.step()
    scheduler.step()
    note("stepped", step=step, weight=model.weight[0, 0].item())
    if plan["returns"] and gm.size() < len(plan["hosts"]):
        time.sleep(0.3)  # Or the job would be over before the host is back.
    if step % EVERY == 0:
        if plan["moment"] == "save" and step >= plan["step"]:
            fatal_send = sends + plan["fraction"] * sends_in_a_save
        before = sends
        gm.checkpoint.save(disk / "run", {**state, "step": step}, copies=2)
        sends_in_a_save = sends - before
        note("saved", step=step)

with gm.averaged(model), torch.no_grad():
    inputs, labels = samples(20_000, 2)
    note("ended", accuracy=100 * (model(inputs).argmax(1) == labels).double().mean().item())

"""Measures how long each contender trains until it is as good as DistributedDataParallel ends.

All get the same model, batches and schedule. Evaluation, of the averaged model, is not timed.
"""

import argparse
import math
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import contenders
import report
import testbed
import torch
from torch import nn
from torch.nn import functional as F
from workloads import CONTEXT, Transformer, Workload

import gossip_mpi as gm

sys.path.append(str(Path(__file__).parent.parent / "examples"))

HALF = contenders.HALF
DDP = {"bucket_cap_mb": 1, "gradient_as_bucket_view": True}
BUILDERS = {
    "ddp": partial(contenders.ddp, **DDP),
    "ddp-16": partial(contenders.ddp, half=True, **DDP),
    "decentlam": contenders.decentlam,
    "decentlam-16": partial(contenders.decentlam, **HALF),
    "with-combine": contenders.with_combine,
    "with-combine-16": partial(contenders.with_combine, **HALF),
    "with-combine-16-every-4": partial(contenders.with_combine, **HALF, mix_every=4),
}


class Images:
    metric, sign = "accuracy", 1

    def __init__(self, directory):
        import image_data

        train, test = image_data.load(directory)
        self.train, self.test = (next(iter(whole(part))) for part in (train, test))
        pixels = self.train[0][0].numel()

        def model():
            hidden = nn.Linear(pixels, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()
            return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(512, 10))

        self.workload = Workload(model, None, {"lr": 0.1, "momentum": 0.9})
        self.train = [tensor[gm.rank() :: gm.size()].clone() for tensor in self.train]

    def loss(self, model, batch, generator):
        chosen = torch.randint(len(self.train[1]), (batch,), generator=generator)
        images, labels = (tensor[chosen].to(gm.device()) for tensor in self.train)
        return F.cross_entropy(model(images), labels)

    def evaluate(self, model):
        images, labels = (tensor[gm.rank() :: gm.size()].to(gm.device()) for tensor in self.test)
        right = (model(images).argmax(1) == labels).sum().item()
        return 100 * gm.allreduce(right, op="sum") / len(self.test[1])


def whole(dataset):
    return torch.utils.data.DataLoader(dataset, len(dataset))


class Text:
    """The language reference that comes with Python; every tenth stretch is for validation."""

    metric, sign = "loss", -1
    workload = Workload(partial(Transformer, 128, 2), None, None)

    def __init__(self):
        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
        data = torch.tensor(list("\n\n".join(paragraphs).encode()))
        stretches = data[: len(data) // 2048 * 2048].view(-1, 2048)
        held_out = torch.arange(len(stretches)) % 10 == 0
        self.train = (
            stretches[~held_out][gm.rank() :: gm.size()].flatten().unfold(0, CONTEXT + 1, 1)
        )
        self.test = stretches[held_out].flatten().unfold(0, CONTEXT + 1, CONTEXT)

    def loss(self, model, batch, generator):
        chosen = torch.randint(len(self.train), (batch,), generator=generator)
        return self._loss(model, self.train[chosen])

    def evaluate(self, model):
        return gm.allreduce(self._loss(model, self.test[gm.rank() :: gm.size()]).item(), op="mean")

    def _loss(self, model, windows):
        windows = windows.to(gm.device())
        return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(name, task, steps, arguments):
    torch.manual_seed(arguments.seed)
    model = task.workload.model().to(gm.device())
    forward, optimizer, _ = BUILDERS[name](model, task.workload)
    # Warm-up and then a constant rate, so that a run's quality at a step needs no planned end.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 20))
    generator = torch.Generator().manual_seed(1000 * arguments.seed + gm.rank())
    seconds = 0.0
    for done in range(arguments.every, steps + 1, arguments.every):
        gm.barrier()
        began = testbed.now()
        for _ in range(arguments.every):
            optimizer.zero_grad()
            task.loss(forward, arguments.batch, generator).backward()
            optimizer.step()
            scheduler.step()
        testbed.drain()
        seconds += gm.allreduce(testbed.now() - began, op="max")
        testbed.shape(arguments.mbit and 10_000)
        with gm.averaged(model), torch.no_grad():
            quality = task.evaluate(model)
        testbed.shape(arguments.mbit and arguments.mbit[0])
        yield done, seconds, quality


def main():
    arguments = parse_arguments()
    testbed.enter(arguments)
    task = Images(arguments.data) if arguments.data else Text()
    rows, cells, target, baseline = [], [], math.nan, math.nan
    for name in ["ddp", *arguments.contenders]:
        points = []
        for point in train(name, task, arguments.steps * (1 if name == "ddp" else 3), arguments):
            points.append(point)
            if task.sign * point[2] >= task.sign * target:
                break
        if name == "ddp":
            # Its best, at the first time it had it: the reading that favors the baseline.
            _, baseline, target = max(points, key=lambda point: task.sign * point[2])
        steps, seconds, quality = max(points, key=lambda point: task.sign * point[2])
        sooner = f"{baseline / seconds:.2f}" if task.sign * quality >= task.sign * target else "no"
        cells.append([name, f"{quality:.3f}", steps, f"{seconds:.1f}", sooner])
        keys = "steps", "seconds", task.metric
        rows.append({"contender": name} | dict(zip(keys, zip(*points, strict=True), strict=True)))
    if gm.rank() == 0:
        lines = report.table(["contender", task.metric, "steps", "seconds", "sooner"], cells)
        report.curves(lines, rows, task.metric, testbed.describe(), arguments.out)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    testbed.add_arguments(parser, "time_to_target")
    parser.add_argument("--data", help="a folder of images, as for train.py; without it, text")
    parser.add_argument("--batch", type=int, default=64, help="for each rank")
    parser.add_argument("--steps", type=int, default=200, help="that DistributedDataParallel takes")
    parser.add_argument("--every", type=int, default=20, help="steps between evaluations")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--contenders", nargs="+", choices=BUILDERS, default=["with-combine"])
    return parser.parse_args()


if __name__ == "__main__":
    main()

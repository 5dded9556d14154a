"""Trains an image classifier on MPI ranks that average only with their neighbors.

    mpiexec -n 4 python examples/train.py
    mpiexec -n 4 python examples/train.py --data fashion-mnist/ --epochs 3 --checkpoint run/

With --checkpoint it resumes unasked, and saves and stops when any rank gets SIGTERM or SIGUSR1.
"""

import argparse
import functools
import hashlib
import math
import os
import signal
import sys
import time
from contextlib import redirect_stderr, redirect_stdout

import image_data
import torch
from image_models import MODELS
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from tqdm import tqdm

import gossip_mpi as gm

ALGORITHMS = {name.lower(): name for name in ("DecentLaM", "DmSGD", "DSGD", "PmSGD")}


def main():
    gm.init()
    args = parse_arguments()
    stop = StopRequest(signal.SIGTERM, signal.SIGUSR1) if args.checkpoint else None
    train_set, test_set = load_data(args.data)

    torch.manual_seed(args.seed + gm.rank())  # The optimizer copies rank 0's weights to all.
    model = MODELS[args.model](train_set[0][0].shape, image_data.CLASSES).to(gm.device())
    optimizer = build_optimizer(model, args)
    sampler = gm.data.ShardSampler(train_set, seed=args.seed)
    loader = DataLoader(train_set, args.batch_size, sampler=sampler)

    state = {"model": model, "optimizer": optimizer, "sampler": sampler, "recipe": recipe(args)}
    first_epoch, step = resume(args.checkpoint, state) if args.checkpoint else (0, 0)
    # Built from the epoch instead of saved, so that a finished run can go on with more --epochs.
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda epoch: (1 + math.cos(math.pi * epoch / args.epochs)) / 2, first_epoch - 1
    )

    save = functools.partial(gm.checkpoint.save, args.checkpoint, copies=args.copies)
    log = gm.RunLog(args.log, optimizer) if args.log else None
    start = time.perf_counter()
    bar, steps = tqdm(disable=True), args.epochs * len(loader)
    for epoch in range(first_epoch, args.epochs):
        for images, labels in loader:
            if bar.disable and gm.rank() == 0:  # With --survive, another rank can become rank 0.
                bar = tqdm(total=steps, initial=step, unit="step")
            optimizer.zero_grad()
            loss = cross_entropy(model(images.to(gm.device())), labels.to(gm.device()))
            loss.backward()
            optimizer.step()
            step += 1
            bar.update()
            if log:
                log.record(loss=loss)
            if stop and stop.agreed():
                bar.close()
                path = save({**state, "epoch": epoch, "step": step})
                report(f"\nStopped after step {step}, and saved {path}. Run again to resume.")
                return
        scheduler.step()
        if args.checkpoint:
            save({**state, "epoch": epoch + 1, "step": step})
    bar.close()
    seconds = time.perf_counter() - start

    report(f"\nTrained with {args.algorithm} on {gm.size()} ranks in {seconds:.1f} s")
    with gm.averaged(model):
        report(f"Test accuracy: {accuracy(model, test_set):.2%}")
    report(f"Consensus distance: {gm.consensus_distance(model):.3g}")
    report(f"Weights digest: {digest(model)}")


def build_optimizer(model, args):
    options = {"lr": args.lr, "weight_decay": args.weight_decay}
    if args.algorithm != "DSGD":
        options["momentum"] = args.momentum
    if args.algorithm != "PmSGD":
        options["topology"] = args.topology
    return getattr(gm.optim, args.algorithm)(model.parameters(), **options)


@torch.no_grad()
def accuracy(model, test_set):
    """Each rank classifies its share of the test set."""
    model.eval()
    sampler = gm.data.ShardSampler(test_set, shuffle=False, remainder="keep")
    correct = 0
    for images, labels in DataLoader(test_set, batch_size=256, sampler=sampler):
        correct += (model(images.to(gm.device())).argmax(1).cpu() == labels).sum().item()
    correct, seen = gm.allreduce(torch.tensor([correct, len(sampler)]), op="sum").tolist()
    return correct / seen


def digest(model):
    """A checksum of every rank's weights and buffers: equal digests mean equal bits."""
    own = hashlib.sha256()
    for tensor in model.state_dict().values():
        own.update(tensor.cpu().numpy().tobytes())
    digests = gm.allgather(torch.tensor(list(own.digest())))
    return hashlib.sha256(bytes(torch.cat(digests).tolist())).hexdigest()


class StopRequest:
    """Lets a signal to any one rank stop all of them at the same step.

    The ranks vote in the background, and read the result some steps later, so none waits for it.
    """

    STEPS_PER_VOTE = 4

    def __init__(self, *signals):
        self.signaled, self.steps, self.vote = False, 0, None
        for number in signals:
            signal.signal(number, lambda *_: setattr(self, "signaled", True))

    def agreed(self):
        """Every rank calls this once a step."""
        self.steps += 1
        if self.steps % self.STEPS_PER_VOTE != 0:
            return False
        if self.vote is not None and self.vote.wait():
            return True
        self.vote = gm.allreduce(int(self.signaled), op="max", async_op=True)
        return False


def resume(directory, state):
    """The epoch and the step to go on from."""
    try:
        saved = gm.checkpoint.load(directory, state, missing_ok=True)
    except gm.GossipError as error:  # Every rank gets it.
        fail_if_any(error)
    if saved is None:
        return 0, 0
    for flag, before in saved["recipe"].items():
        if state["recipe"][flag] != before:
            fail_if_any(f"{directory} was begun with {flag} {before}: pass that, or begin another")
    report(f"Resumed from {directory} after step {saved['step']}")
    return saved["epoch"], saved["step"]


def recipe(args):
    """The flags that would be ignored, or would change the run, if they changed at a resume."""
    names = ("batch_size", "lr", "momentum", "weight_decay")
    return {"--" + name.replace("_", "-"): getattr(args, name) for name in names}


def load_data(directory):
    problem = None
    try:
        datasets = image_data.load(directory)
    except image_data.DataError as error:
        problem = f"on rank {gm.rank()}, {error}"
    fail_if_any(problem)
    return datasets


def report(line):
    if gm.rank() == 0:
        print(line, flush=True)


def fail_if_any(problem):
    """Every rank calls this. If any has a problem, the first prints it, and all exit."""
    first = gm.allreduce(gm.rank() if problem else gm.size(), op="min")
    if first == gm.rank():
        print(f"train.py: error: {problem}", file=sys.stderr, flush=True)
    if first < gm.size():
        sys.exit(2)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def flag(name, default, meaning, **options):
        parser.add_argument(name, default=default, help=f"{meaning} (default {default})", **options)

    def number(kind, least, below=math.inf):
        def parse(text):
            if not least <= kind(text) < below:
                raise argparse.ArgumentTypeError(f"{text} is not in [{least}, {below})")
            return kind(text)

        parse.__name__ = kind.__name__
        return parse

    def algorithm(text):
        return ALGORITHMS.get(text.lower(), text)

    flag("--algorithm", "DecentLaM", "optimizer", type=algorithm, choices=ALGORITHMS.values())
    flag("--topology", "random-match", "graph of neighbors; PmSGD has none")
    flag("--model", "cnn", "network", choices=MODELS)
    flag("--epochs", 20, "passes over the data", type=number(int, 1))
    flag("--batch-size", 16, "samples a step, on each rank", type=number(int, 1))
    flag("--lr", 0.05, "first learning rate, which decays by a cosine", type=number(float, 0))
    flag("--momentum", 0.9, "β; DSGD has none", type=number(float, 0, 1))
    flag("--weight-decay", 5e-4, "L2 penalty", type=number(float, 0))
    flag("--seed", 0, "of the weights, the order and the graph", type=number(int, 0, 2**32))
    parser.add_argument(
        "--data", metavar="DIR", help="MNIST, Fashion-MNIST or CIFAR-10 files (default: the digits)"
    )
    parser.add_argument("--checkpoint", metavar="DIR", help="save here each epoch, and resume")
    flag("--copies", 1, "hosts that keep each part of a checkpoint", type=number(int, 1))
    parser.add_argument("--log", metavar="DIR", help="write logs here, for gossip-mpi report")

    # All ranks find the same mistakes, so only rank 0 tells.
    with open(os.devnull, "w") as nowhere:
        out, err = (sys.stdout, sys.stderr) if gm.rank() == 0 else (nowhere, nowhere)
        with redirect_stdout(out), redirect_stderr(err):
            args = parser.parse_args()
            try:
                args.topology = gm.topology.get(args.topology, gm.size(), seed=args.seed)
            except ValueError as error:
                parser.error(str(error))
    return args


if __name__ == "__main__":
    main()

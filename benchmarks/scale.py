"""Counts what a step sends, and the memory that mixing adds, in model sizes on the worst rank.

Start-up for 10,000 ranks is timed as the work that one of them does alone, since its messages
grow only with the logarithm of the size.
"""

import argparse
import gc
import time

import contenders
import report
import testbed
import torch
from workloads import WORKLOADS

import gossip_mpi as gm
from gossip_mpi._job.runtime import world
from gossip_mpi.optim import _decentlam

STEPS = 5
LARGE = 10_000


def tensor_bytes():
    """Live tensor memory: on the training device, pinned, and this rank's share of shared."""
    gc.collect()
    tensors = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
    totals = torch.zeros(3, dtype=torch.float64)
    for storage in storages.values():
        if storage.device.type == "cpu" and storage.filename:
            totals[2] += storage.nbytes() / gm.local_size()
        else:
            totals[int(storage.device != gm.device())] += storage.nbytes()
    return totals


def costs(build, workload, **options):
    model = workload.model().to(gm.device())
    nbytes = sum(param.nbytes for param in model.parameters())
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    held = [param.grad for param in model.parameters()]
    before = tensor_bytes()
    optimizer = build(model, workload, **options).optimizer
    inputs = workload.inputs(1).to(gm.device())
    for step in range(2 + STEPS):
        if step == 2:
            sent = world().progress.bytes_sent, world().progress.messages_sent
        optimizer.zero_grad(set_to_none=False)
        model(inputs).sum().backward()
        optimizer.step()
        # A send that has not started yet is not counted.
        testbed.finish_sends()
    traffic = world().progress.bytes_sent - sent[0], world().progress.messages_sent - sent[1]
    memory = tensor_bytes() - before
    memory[0] -= sum(v.nbytes for state in optimizer.state.values() for v in state.values())
    del held
    figures = [traffic[0] / STEPS / nbytes, traffic[1] / STEPS, *(memory / nbytes).tolist()]
    return [f"{figure:.3f}" for figure in gm.allreduce(torch.tensor(figures), op="max").tolist()]


def start_up(name):
    began = time.perf_counter()
    topology = gm.topology.get(name, LARGE)
    topology.neighbors(0)
    choice, _ = _decentlam.choose(topology, 0.9, 1, "auto", None)
    return [name, *choice, f"{time.perf_counter() - began:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    testbed.add_arguments(parser, "scale")
    parser.add_argument("--model", choices=WORKLOADS, default="mlp")
    parser.add_argument("--start-up", action="store_true", help=f"also time it for {LARGE} ranks")
    arguments = parser.parse_args()
    testbed.enter(arguments)
    rows = [
        [name, shared, *costs(build, WORKLOADS[arguments.model], shared_memory=shared)]
        for name, build in [
            ("decentlam", contenders.decentlam),
            ("with-combine", contenders.with_combine),
        ]
        for shared in (False, True)
    ]
    if gm.rank() == 0:
        head = [
            "contender",
            "shared memory",
            "models sent",
            "messages",
            "device",
            "pinned",
            "shared",
        ]
        lines = report.table(head, rows)
        names = [name for name in gm.topology.names() if "hypercube" not in name]
        large = [start_up(name) for name in names if arguments.start_up]
        if large:
            lines += ["", *report.table(["topology", "variant", "mixing_rate", "seconds"], large)]
        report.write(
            arguments.out, lines, {"run": testbed.describe(), "rows": rows, "start_up": large}
        )


if __name__ == "__main__":
    main()

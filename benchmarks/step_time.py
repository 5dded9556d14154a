"""Times a training step of each contender, interleaved in one run.

It writes a table, JSON and a plot. Run it as it is, or under mpiexec or srun on a cluster.
"""

import argparse
import itertools
import random
import statistics
import time

import report
import testbed
import torch
from contenders import CONTENDERS
from workloads import WORKLOADS

import gossip_mpi as gm

USUAL = [
    "compute",
    "exchange",
    "ddp",
    "decent-dp",
    "decentlam",
    "decentlam-no-overlap",
    "with-combine",
]
# A pipelined contender's first steps after a pause find their exchange done already.
WARM_STEPS = 2


def main():
    arguments = parse_arguments()
    testbed.enter(arguments)
    rows = []
    for setting in itertools.product(arguments.model, arguments.mbit or [None], arguments.batch):
        rows += compare(*setting, arguments)
        if gm.rank() == 0:
            # A sweep takes minutes, and one that is stopped keeps what it has.
            report.save(arguments.out, {"run": testbed.describe(), "rows": rows})
    if gm.rank() == 0:
        report.step_times(rows, testbed.describe(), arguments.out)


def compare(model, mbit, batch, arguments):
    testbed.shape(mbit)
    workload = WORKLOADS[model]
    inputs = workload.inputs(batch).to(gm.device())
    names = [
        name for name in arguments.contenders if workload.sgd or not CONTENDERS[name].needs_sgd
    ]
    chosen = {name: fastest(CONTENDERS[name], workload, inputs, arguments.steps) for name in names}
    times = {name: [] for name in names}
    for turn in range(arguments.rounds):
        for name, (trainer, _) in chosen.items():
            # The same ranks are slow in the same steps for each contender.
            random.seed(turn)
            times[name].append(measure(trainer, inputs, arguments.steps))
    for trainer, _ in chosen.values():
        trainer.close()
    nbytes = sum(param.nbytes for param in workload.model().parameters())
    setting = {"model": model, "model_bytes": nbytes, "mbit": mbit, "batch": batch}
    return [
        setting
        | {"contender": name, "settings": chosen[name][1]}
        | dict(zip(("step_ms", "update_ms"), zip(*times[name], strict=True), strict=True))
        for name in names
    ]


def fastest(contender, workload, inputs, steps):
    best = None
    for settings in contender.settings:
        torch.manual_seed(0)
        random.seed(0)
        trainer = contender.build(workload.model().to(gm.device()), workload, **settings)
        # Some rebuild their buckets after the first steps, so a trial comes after a warm-up.
        trial = max(2, steps // 2) if len(contender.settings) > 1 else 1
        ms, _ = measure(trainer, inputs, trial)
        tried = ms, trainer, settings
        best, slower = (tried, best) if not best or ms < best[0] else (best, tried)
        if slower:
            slower[1].close()
    return best[1:]


def measure(trainer, inputs, steps):
    """Milliseconds a step for the job as a whole, and of those the ones inside `step()`."""
    gm.barrier()
    began = testbed.now()
    ends, updates = [], []
    for step in range(WARM_STEPS + steps):
        if step == WARM_STEPS and not trainer.waits:
            # Where ranks share cores, those that ran ahead would leave the rest an easy time.
            gm.barrier()
            ends[-1] = testbed.now() - began
        if trainer.forward:
            if trainer.optimizer:
                trainer.optimizer.zero_grad()
            trainer.forward(inputs).square().mean().backward()
        before = testbed.now()
        if trainer.optimizer:
            trainer.optimizer.step()
        ends.append(testbed.now() - began)
        updates.append(ends[-1] + began - before)
    warm, end = gm.allreduce(torch.tensor([ends[WARM_STEPS - 1], ends[-1]]), op="max").tolist()
    update = gm.allreduce(statistics.median(updates[WARM_STEPS:]), op="mean")
    # An exchange that is still in flight must not slow the next contender.
    time.sleep((end - warm) / steps)
    return 1000 * (end - warm) / steps, 1000 * update


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    testbed.add_arguments(parser, "step_time")
    parser.add_argument("--model", nargs="+", choices=WORKLOADS, default=["mlp"])
    parser.add_argument("--batch", nargs="+", type=int, default=[512], help="for each rank")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=USUAL)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender gets")
    parser.add_argument("--steps", type=int, default=10, help="timed steps in a turn")
    return parser.parse_args()


if __name__ == "__main__":
    main()

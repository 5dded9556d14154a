"""Times a step with and without `--survive`, when nothing fails. It needs Open MPI 5.

The mode belongs to a whole job, so two jobs take short turns, and each sleeps during the other's.
"""

import argparse
import contextlib
import itertools
import random
import socket
import statistics
import subprocess
import sys
import tempfile
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path

import links
import report
import torch
from contenders import CONTENDERS
from step_time import measure
from workloads import WORKLOADS

import gossip_mpi as gm

MODES = {"survive": ["--survive"], "plain": []}
OURS = [name for name in CONTENDERS if "decentlam" in name or "combine" in name]


def main():
    arguments = parse_arguments()
    if arguments.turns_from:
        return take_turns(arguments)
    times = {name: {mode: [] for mode in MODES} for name in arguments.contenders}
    # A process can be fast or slow for life, by where its memory lies, so the jobs start anew.
    for _ in range(arguments.jobs):
        with contextlib.ExitStack() as stack:
            jobs = [(mode, stack.enter_context(started(mode, arguments))) for mode in MODES]
            for number, name in itertools.product(range(arguments.rounds), times):
                for mode, ranks in reversed(jobs) if number % 2 else jobs:
                    for rank in ranks:
                        rank.send(name)
                    times[name][mode].append(max(rank.recv() for rank in ranks))
    rows = [[name, *summary(**ms)] for name, ms in times.items()]
    lines = report.table(["contender", "ms a step", "with --survive", "cost, %"], rows)
    report.write(arguments.out, lines, {"run": {"command": " ".join(sys.argv)}, "step_ms": times})


def summary(plain, survive):
    """The cost is the mean over pairs of turns, give or take twice its standard error."""
    costs = [200 * (b - a) / (a + b) for a, b in zip(plain, survive, strict=True)]
    error = 2 * statistics.stdev(costs) / len(costs) ** 0.5
    medians = [f"{statistics.median(ms):.1f}" for ms in (plain, survive)]
    return [*medians, f"{statistics.mean(costs):+.1f} ± {error:.1f}"]


@contextlib.contextmanager
def started(mode, arguments):
    """Yields a connection to each rank of a new job."""
    with (
        tempfile.TemporaryDirectory() as directory,
        socket.create_server(f"{directory}/turns", family=socket.AF_UNIX) as server,
    ):
        script = [*sys.argv, "--turns-from", server.getsockname()]
        with links.job(script, arguments.ranks, arguments.mbit, MODES[mode]) as command:
            job = subprocess.Popen(command)
            try:
                ranks = [accept(server, job) for _ in range(arguments.ranks)]
                yield ranks
                for rank in ranks:
                    rank.send(None)
                job.wait()
            finally:
                job.terminate()


def accept(server, job):
    while job.poll() is None:
        if wait([server], timeout=0.5):
            return Connection(server.accept()[0].detach())
    sys.exit(f"a job ended with status {job.returncode} before its first turn")


def take_turns(arguments):
    gm.init()
    random.seed(0)
    torch.set_flush_denormal(True)
    workload = WORKLOADS[arguments.model]
    inputs = workload.inputs(arguments.batch).to(gm.device())
    trainers = {}
    for name in arguments.contenders:
        torch.manual_seed(0)
        trainers[name] = CONTENDERS[name].build(workload.model().to(gm.device()), workload)
        measure(trainers[name], inputs, 1)
    with Client(arguments.turns_from) as turns:
        while name := turns.recv():
            turns.send(measure(trainers[name], inputs, arguments.steps)[0])


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=2, help="how many in each job")
    parser.add_argument("--mbit", type=float, help="give each rank a host and such a link; as root")
    parser.add_argument("--model", choices=WORKLOADS, default="mlp")
    parser.add_argument("--batch", type=int, default=512, help="for each rank")
    parser.add_argument(
        "--contenders", nargs="+", choices=OURS, default=["decentlam", "with-combine"]
    )
    parser.add_argument("--jobs", type=int, default=3, help="how often both jobs are started")
    parser.add_argument("--rounds", type=int, default=8, help="turns for each contender in a job")
    parser.add_argument("--steps", type=int, default=6, help="timed steps in a turn")
    parser.add_argument("--out", type=Path, default=Path("results/survival_cost"))
    parser.add_argument("--turns-from", help=argparse.SUPPRESS)
    return parser.parse_args()


if __name__ == "__main__":
    main()

"""Measures each method's final held-out loss at equal tokens, and its steps on slow links.

A loss does not depend on the link, so it is measured on the one that is there. With --links, steps
are timed in place of that, on links that it shapes, which needs root. Results are added to a file
for each setup, and what is there already is skipped. Without a task, it prints all tables.
"""

import argparse
import math
import os
import re
import sys
from pathlib import Path

import psutil
import testbed
import torch
from measurements import EXACT, Measurements
from methods import METHODS, Training
from recipes import TASKS

import gossip_mpi as gm

USUAL = ["ddp()", *(f"auto(link={link})" for link in (6, 25, 100, 400))]
FAST_MBIT = 10_000
# Auto has chosen after so many steps, and the peers have built their buckets after two.
AUTO_STEPS, FIRST_STEPS = 10, 2
LEAST_TIMED_STEPS = 12


class Benchmark:
    def __init__(self, arguments, recipe, results):
        self.arguments, self.recipe, self.results = arguments, recipe, results

    def save(self, **entry):
        machine = {key: value for key, value in testbed.describe().items() if key != "command"}
        self.results.add(entry | {"machine": machine}, write=gm.rank() == 0)
        if gm.rank() == 0:
            print(entry, flush=True)

    def losses(self, call):
        """A method starts at all-reduce's best rate, and further seeds get its own best one."""
        call, _, given = call.partition("@")
        results = self.results
        first = results.best_rate(call) or results.best_rate(*EXACT) or self.recipe.rate
        self.train(call, float(given or first), seed=0)
        if self.arguments.tune and not given and not call.startswith("auto("):
            # Until both neighbors of the best rate are worse.
            for factor in 2, 0.5:
                best = None
                while best != (best := results.best_rate(call)):
                    self.train(call, best * factor, seed=0)
        for seed in range(1, self.arguments.seeds):
            self.train(call, results.best_rate(call), seed)

    def train(self, call, rate, seed):
        run = {"call": call, "rate": rate, "seed": seed}
        if self.results.find("loss", **run):
            return
        with Training(self.recipe, **run) as training:
            training.advance(self.recipe.steps)
            self.save(kind="loss", **run, **training.evaluate(), **choice_of(training))

    def steps(self, calls):
        jobs = [(link, call.partition("@")[0]) for link in self.arguments.links for call in calls]
        jobs = [
            (ln, call) for ln, call in jobs if not self.results.find("step", link=ln, call=call)
        ]
        if not jobs:
            return
        with self.paused("alone()") as training:
            training.advance(FIRST_STEPS)
            compute, _ = clock(training, 0, LEAST_TIMED_STEPS)
            nbytes = sum(p.nbytes for p in training.model.parameters() if p.requires_grad)
        for link, call in jobs:
            mbit = round(nbytes * 8e-6 / (link * compute), 3)
            timed = self.time(call, mbit)
            self.save(kind="step", call=call, link=link, mbit=mbit, compute_ms=ms(compute), **timed)

    def time(self, call, mbit):
        """Times whole periods of the call's exchanges, once its link is as busy as it will get."""
        # Auto must begin on the slow link, or its first steps would be all-reduces. The peers'
        # first steps are that anyway, and are not timed.
        measures = call.startswith(("auto(", "gm.optim.Auto("))
        testbed.shape(mbit if measures else FAST_MBIT, strict=measures)
        with self.paused(call) as training:
            training.advance(AUTO_STEPS if measures else FIRST_STEPS)
            testbed.shape(None if measures else mbit, strict=True)
            choice = choice_of(training)
            period, lead = rhythm(choice.get("choice", call))
            seconds, nbytes = clock(training, lead, period * math.ceil(LEAST_TIMED_STEPS / period))
            testbed.shape(FAST_MBIT)
        return {"ms": ms(seconds), "bytes": round(nbytes)} | choice

    def paused(self, call):
        return Training(self.recipe, call, self.recipe.rate, 0, self.arguments.pause_ms / 1000)


def choice_of(training):
    is_auto = isinstance(training.optimizer, gm.optim.Auto)
    return {"choice": training.optimizer.choice} if is_auto else {}


def ms(seconds):
    return round(1000 * seconds, 1)


def clock(training, lead, steps):
    """Seconds a step for the job, and bytes a step for a rank, after `lead` steps."""
    gm.barrier()
    began, marks = testbed.now(), []
    for count in lead, steps:
        training.advance(count)
        sent = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
        marks.append((testbed.now() - began, sent))
    seconds, nbytes = torch.tensor(marks, dtype=torch.float64).T
    spans = gm.allreduce(seconds, op="max").diff(), gm.allreduce(nbytes, op="mean").diff()
    return [span.item() / steps for span in spans]


def rhythm(call):
    """After how many steps a call's exchanges repeat, and how many it needs to fill its link."""
    numbers = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", call)}
    every = numbers.get("mix_every", 1) * numbers.get("fragments", 1)
    period = numbers.get("sync_every") or numbers.get("period") or every
    return period, 1 + period // numbers.get("fragments", 1) + numbers.get("delay", 0)


def main():
    arguments = parse_arguments()
    if not arguments.task:
        for path in sorted(arguments.out.glob("*.jsonl")):
            print(f"## {path.stem}\n\n{Measurements(path).tables()}\n")
        return
    steps = {"steps": arguments.steps} if arguments.steps else {}
    recipe = TASKS[arguments.task](arguments.data, **steps)
    if testbed.launched():
        if arguments.links and "BENCHMARK_SHAPED" not in os.environ:
            sys.exit("--links shapes the links of ranks that it starts; use no launcher with it")
        testbed.start()
        arguments.ranks = gm.size()
    try:
        if recipe.batch % arguments.ranks:
            raise ValueError(f"the ranks must divide this task's batch of {recipe.batch}")
        recipe.check()
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    if not testbed.launched():
        sys.exit(launch(arguments, recipe))
    data = f"-{arguments.data.stem}" if arguments.data else ""
    name = f"{arguments.task}{data}-{arguments.ranks}-ranks-{recipe.steps}-steps.jsonl"
    # All ranks must skip the same runs, and only rank 0 may have the file.
    results = gm.broadcast_object(Measurements(arguments.out / name))
    benchmark = Benchmark(arguments, recipe, results)
    if arguments.links:
        benchmark.steps(arguments.calls or ["auto()"])
    else:
        for call in arguments.calls or USUAL:
            benchmark.losses(call)
    if gm.rank() == 0:
        print(results.tables())


def launch(arguments, recipe):
    if not (arguments.links or arguments.isolated):
        return testbed.launch(sys.argv, arguments.ranks, None)
    # Downloads what it needs, since the hosts of the test bed reach only each other.
    recipe.model()
    os.environ["HF_HUB_OFFLINE"] = "1"
    return testbed.launch(sys.argv, arguments.ranks, FAST_MBIT)


def method(text):
    if not re.fullmatch(rf"(gm\.optim\.\w+|{'|'.join(METHODS)})\(.*\)(@[\d.]+(e-\d+)?)?", text):
        raise argparse.ArgumentTypeError(f"{text} is no call of gm.optim, {', '.join(METHODS)}")
    return text


def positive(kind):
    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("task", nargs="?", choices=TASKS)
    add("calls", nargs="*", type=method, help="such as 'post_local_sgd(period=32)@0.002'")
    add("--ranks", type=positive(int), default=8, help="how many to start on this machine")
    add("--data", type=Path, help="a text file of your own, or the folder of Fashion-MNIST")
    add("--steps", type=positive(int), help="in place of the task's own number")
    add("--seeds", type=positive(int), default=1)
    add("--tune", action="store_true", help="search each rate but Auto's, which is all-reduce's")
    add("--isolated", action="store_true", help="in network namespaces, as torchft needs")
    add("--links", nargs="+", type=positive(float), help="time steps where T is so many C")
    add("--pause-ms", type=positive(float), default=0, help="that a timed step also sleeps")
    add("--out", type=Path, default=Path(__file__).with_name("measured"), help="a folder")
    return parser.parse_intermixed_args()


if __name__ == "__main__":
    main()

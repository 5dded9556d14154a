"""Measures the time to one validation loss, for each method and on links from fast to very slow.

A method's steps to the loss do not depend on the link. So `count` finds them on a fast one, `time`
times steady steps on each link, and `report` multiplies the two. Each phase adds to one file,
and skips what is there already. The first two need root, for the network namespaces.
"""

import argparse
import contextlib
import itertools
import math
import re
import sys
import time
from pathlib import Path
from statistics import median

import loss_report
import psutil
import testbed
import torch
from loss_results import AUTO, COMPUTE, Results, family
from loss_training import PEERS, Training
from loss_workload import Text

import gossip_mpi as gm

SETUP = {"ranks": 4, "width": 64, "depth": 1, "batch": 4, "skewed": 0, "target": 1.68}
CALLS = ["ddp16()"]
LINKS = ["host", "1", "5", "25", "100", "25+50ms"]
FAST_MBIT = 10_000
FIRST_RATE = 0.008
EVALUATE_EVERY = 64
# Auto has chosen after this many steps, and the peers have built their buckets after two.
AUTO_STEPS, FIRST_STEPS = 8, 2


class Phase:
    def __init__(self, arguments, results):
        self.arguments, self.results = arguments, results
        self.text = Text(skewed=results.setup["skewed"])

    def training(self, call, rate, seed=0, pause=0):
        return Training(call, self.text, self.results.setup, rate, seed, pause)

    def save(self, news, **entry):
        self.results.add(**entry)
        if gm.rank() == 0:
            self.results.write(**entry)
            print(news, flush=True)


class Counting(Phase):
    def run(self):
        arguments, results = self.arguments, self.results
        self.deadline = time.monotonic() + 60 * arguments.minutes
        for call, _, rate in (each.partition("@") for each in arguments.calls):
            if rate:
                jobs = [(call, float(rate))]
            elif call == AUTO:
                timed = (link["calls"].get(AUTO) for link in results.links.values())
                jobs = [(timing["choice"], results.ddp_rate()) for timing in timed if timing]
            else:
                self.tune(call)
                jobs = [(call, results.best_rate([call]))]
            for job, seed in itertools.product(jobs, range(arguments.seeds)):
                self.count(*job, seed)

    def tune(self, call):
        """Doubles and halves the rate until both neighbors of the best one are worse."""
        results = self.results
        relatives = [other for other in results.calls() if family(other) == family(call)]
        first = results.best_rate([call]) or results.best_rate(relatives) or FIRST_RATE
        self.count(call, first, 0)
        for factor in 2, 0.5:
            best = None
            while best != (best := results.best_rate([call])):
                self.count(call, best * factor, 0)

    def count(self, call, rate, seed):
        results = self.results
        if results.runs(call=call, rate=rate, seed=seed):
            return
        if gm.broadcast(time.monotonic() > self.deadline):
            print("Out of time. The same command goes on from here.", flush=True)
            sys.exit()
        with self.training(call, rate, seed) as training:
            curve, nbytes = [(0, self.evaluate(training))], 0
            # A loss that is not a number ends the run too.
            while curve[-1][1] > results.setup["target"] and curve[-1][0] < self.arguments.steps:
                before = sent()
                training.advance(EVALUATE_EVERY)
                nbytes += sent() - before
                curve.append((curve[-1][0] + EVALUATE_EVERY, self.evaluate(training)))
        nbytes = gm.allreduce(nbytes / max(1, curve[-1][0]), op="mean")
        run = {"call": call, "rate": rate, "seed": seed, "bytes": round(nbytes), "curve": curve}
        news = f"{call} at {rate}, seed {seed}: {results.steps_of(run):.0f} steps, {curve[-1]}"
        self.save(news, count=run)

    def evaluate(self, training):
        with gm.averaged(training.model), torch.no_grad():
            return round(self.text.evaluate(training.model), 4)


class Timing(Phase):
    def run(self):
        for link in self.arguments.links:
            with contextlib.ExitStack() as self.stack:
                self.time_link(link)

    def time_link(self, link):
        results, arguments = self.results, self.arguments
        self.mbit, self.trainings, self.timings, self.expected = None, {}, {}, {}
        ratio, latency = parse_link(link)
        self.pause = arguments.pause_ms / 1000 if ratio else 0
        compute_ms = median(self.turn(COMPUTE) for _ in range(arguments.rounds))
        nbytes = sum(param.nbytes for param in self.trainings[COMPUTE].model.parameters())
        if ratio:
            self.mbit = round(nbytes * 8 / (ratio * compute_ms) / 1000, 3)
        entry = {"name": link, "mbit": self.mbit, "latency_ms": latency, "pause": self.pause}
        machine = {key: value for key, value in testbed.describe().items() if key != "command"}
        entry |= {"machine": machine, "calls": self.timings}
        results.add(link=entry)

        def at_best(call):
            ms = max(compute_ms, results.wire_ms(call, self.mbit))
            return results.steps(call, results.best_rate([call])) * ms / 1000

        # A setting is timed only if it could beat the best of its family so far, or is uncounted.
        for call in sorted(filter(AUTO.__ne__, arguments.calls), key=at_best):
            rival = results.winners(link).get(family(call))
            to_beat = results.seconds(link, rival) if rival else math.inf
            if at_best(call) < to_beat or not results.runs(call=call):
                self.turn(call)
        if AUTO in arguments.calls:
            self.turn(AUTO)
        # The machine's speed drifts, so those that depend on it take turns.
        winners = results.winners(link).values()
        close = [call for call in winners if self.timings[call]["ms"][0] < 3 * compute_ms]
        for call in close * (arguments.rounds - 1):
            self.turn(call)
        testbed.shape(FAST_MBIT)
        self.save(f"Timed {len(self.timings)} calls on link {link}", link=entry)

    def turn(self, call):
        """Times whole periods of the call's exchanges, and returns the milliseconds a step."""
        if call not in self.trainings:
            self.start(call)
        training, timing = self.trainings[call], self.timings[call]
        period, lead = rhythm(timing.get("choice", call))
        testbed.shape(self.mbit, strict=True)
        expected = max(self.expected[call], self.results.wire_ms(call, self.mbit) / 1000)
        steps = period * math.ceil(max(3, self.arguments.seconds / expected) / period)
        # Ranks that never wait drift apart on shared cores, so their time starts at a barrier.
        self.expected[call], nbytes = clock(training, 0 if call == COMPUTE else lead, steps)
        timing["ms"].append(round(1000 * self.expected[call], 2))
        timing["bytes"] = round(nbytes)
        # What is still in flight must not slow the next turn.
        testbed.shape(FAST_MBIT)
        return timing["ms"][-1]

    def start(self, call):
        """Takes the first steps, on the fast link for all but Auto, which measures it."""
        if call == AUTO:
            testbed.shape(self.mbit, strict=True)
        training = self.training(call, self.results.ddp_rate(), pause=self.pause)
        self.stack.enter_context(training)
        self.trainings[call], self.timings[call] = training, {"ms": []}
        if call == AUTO:
            seconds = AUTO_STEPS * clock(training, 0, AUTO_STEPS)[0]
            self.timings[call] |= {
                "choice": training.optimizer.choice,
                "start": [AUTO_STEPS, seconds],
            }
        self.expected[call] = clock(training, FIRST_STEPS, FIRST_STEPS)[0]


def clock(training, lead, steps):
    """Seconds a step for the job, and bytes a step for a host, after `lead` steps."""
    gm.barrier()
    began, marks = testbed.now(), []
    for count in lead, steps:
        training.advance(count)
        marks.append((testbed.now() - began, sent()))
    seconds, nbytes = torch.tensor(marks, dtype=torch.float64).T
    spans = gm.allreduce(seconds, op="max").diff(), gm.allreduce(nbytes, op="mean").diff()
    return [span.item() / steps for span in spans]


def rhythm(call):
    """After how many steps a call's exchanges repeat, and how many it needs to fill its link."""
    numbers = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", call)}
    every = numbers.get("mix_every", 1) * numbers.get("fragments", 1)
    period = numbers.get("sync_every") or numbers.get("period") or every
    return period, 1 + max(period // numbers.get("fragments", 1), numbers.get("delay", period))


def sent():
    """All bytes that have left this host, with their headers."""
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent


def parse_link(link):
    """T/C, which is 0 for one host, and the latency in milliseconds."""
    match = re.fullmatch(r"host|(\d+(?:\.\d+)?)(?:\+(\d+)ms)?", link)
    if not match:
        sys.exit(f"{link} is no link: give host, T/C such as 25, or with latency 25+50ms")
    return float(match[1] or 0), int(match[2] or 0)


def launch(arguments, ranks):
    """Starts one job, or for `time` one for each kind of network."""

    def network(link):
        ratio, latency = parse_link(link)
        return {"per_host": 1 if ratio else ranks, "latency_ms": latency}

    if arguments.phase == "count":
        return testbed.launch(sys.argv, ranks, FAST_MBIT)
    jobs = [(options, [*group]) for options, group in itertools.groupby(arguments.links, network)]
    for options, group in jobs:
        if status := testbed.launch([*sys.argv, "--links", *group], ranks, FAST_MBIT, **options):
            return status
    return 0


def main():
    arguments = parse_arguments()
    results = Results(arguments.out)
    given = {name: value for name in SETUP if (value := getattr(arguments, name)) is not None}
    if not results.setup:
        results.add(setup=SETUP | given)
        results.write(setup=results.setup)
    if not given.items() <= results.setup.items():
        sys.exit(f"{results.path} holds runs with {results.setup}: give another --out")
    for call in arguments.calls:
        if family(call) not in ("Auto", "by hand", *PEERS):
            sys.exit(f"{call} is no call of gm.optim, or of {', '.join(PEERS)}")
    if arguments.phase == "report":
        return loss_report.write(results, arguments.out)
    if arguments.phase == "time":
        if not results.ddp_rate():
            sys.exit(f"{results.path} has no run of ddp16(): run the phase `count` first")
        arguments.calls = arguments.calls or [*results.calls(), AUTO]
    arguments.calls = arguments.calls or CALLS
    if not testbed.launched():
        sys.exit(launch(arguments, results.setup["ranks"]))
    testbed.start()
    (Counting if arguments.phase == "count" else Timing)(arguments, results).run()


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, fromfile_prefix_chars="+"
    )
    add = parser.add_argument
    add("phase", choices=["count", "time", "report"])
    add("calls", nargs="*", help="such as 'powersgd(rank=4)'; add @0.008 to skip tuning the rate")
    add("--out", type=Path, default=Path("results/time_to_loss"), help="stem of the files")
    for name, value in SETUP.items():
        add(f"--{name}", type=type(value), help=f"{value}, or as in the results so far")
    add = parser.add_argument_group("count").add_argument
    add("--seeds", type=int, default=1, help="the rate is tuned on the first")
    add("--steps", type=int, default=2048, help="after which a run gives up")
    add("--minutes", type=float, default=math.inf, help="after which no further run starts")
    add = parser.add_argument_group("time").add_argument
    add("--links", nargs="+", default=LINKS, help="host, T/C, or T/C and latency as in 25+50ms")
    add("--pause-ms", type=float, default=20, help="that a step sleeps, except on one host")
    add("--rounds", type=int, default=3, help="turns for the calls that compute bounds")
    add("--seconds", type=float, default=1, help="the least that a turn is timed for")
    return parser.parse_args()


if __name__ == "__main__":
    main()

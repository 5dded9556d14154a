"""What time_to_loss.py has measured so far, kept as JSON lines, and what follows from it."""

import itertools
import json
import math
from statistics import mean, median

COMPUTE, AUTO = "compute()", "gm.optim.Auto(optimizer)"


def family(call):
    if call == AUTO:
        return "Auto"
    return "by hand" if call.startswith("gm.") else call.partition("(")[0]


def steps_to(target, curve):
    """Where the line through a curve's (step, loss) points first reaches the target."""
    for (start, above), (end, below) in itertools.pairwise(curve):
        if below <= target:
            return start + (end - start) * (above - target) / (above - below)
    return math.inf


class Results:
    """`counts` has a run for each call, rate and seed. `links` has the timings on each link."""

    def __init__(self, stem):
        self.path = stem.with_name(f"{stem.name}.jsonl")
        self.setup, self.counts, self.links = None, [], {}
        for line in self.path.read_text().splitlines() if self.path.exists() else ():
            self.add(**json.loads(line))

    def add(self, setup=None, count=None, link=None):
        self.setup = setup or self.setup
        self.counts += [count] if count else []
        self.links |= {link["name"]: link} if link else {}

    def write(self, **entry):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            print(json.dumps(entry, separators=(",", ":")), file=file)

    def calls(self):
        return list(dict.fromkeys(run["call"] for run in self.counts))

    def runs(self, **wanted):
        return [run for run in self.counts if wanted.items() <= run.items()]

    def steps_of(self, run):
        return steps_to(self.setup["target"], run["curve"])

    def best_rate(self, calls):
        """The rate that did best with any of these calls on the first seed, or None."""
        runs = [run for call in calls for run in self.runs(call=call, seed=0)]
        best = min(runs, key=lambda run: (self.steps_of(run), run["curve"][-1][1]), default=None)
        return best and best["rate"]

    def ddp_call(self):
        return next((call for call in self.calls() if family(call) == "ddp16"), None)

    def ddp_rate(self):
        return self.best_rate([self.ddp_call()])

    def steps(self, call, rate):
        """The mean over seeds; infinite if one never reached the target, or none was run."""
        return mean([*map(self.steps_of, self.runs(call=call, rate=rate))] or [math.inf])

    def limit_steps(self):
        return self.steps(self.ddp_call(), self.ddp_rate())

    def bytes(self, call):
        """What a rank sends in a step, as counted over a whole run."""
        return min((run["bytes"] for run in self.runs(call=call)), default=0)

    def wire_ms(self, call, mbit):
        return self.bytes(call) * 8 / mbit / 1000 if mbit else 0

    def outcome(self, link, call):
        """A timed call's steps to the target, and its milliseconds a step."""
        timing = self.links[link]["calls"][call]
        if call == COMPUTE:
            return self.limit_steps(), median(timing["ms"])
        counted = timing.get("choice", call)
        # Auto gets no tuning.
        rate = self.ddp_rate() if call == AUTO else self.best_rate([call])
        # A short timing can miss that a method which waits late is falling behind its link.
        ms = max(median(timing["ms"]), self.wire_ms(counted, self.links[link]["mbit"]))
        return self.steps(counted, rate), ms

    def seconds(self, link, call):
        """Auto's include the steps in which it measures."""
        steps, ms = self.outcome(link, call)
        first_steps, first_seconds = self.links[link]["calls"][call].get("start", (0, 0))
        return first_seconds + (steps - first_steps) * ms / 1000

    def winners(self, link):
        """Each family's timed call that reaches the target soonest."""
        calls = sorted(self.links[link]["calls"], key=lambda call: -self.seconds(link, call))
        return {family(call): call for call in calls}

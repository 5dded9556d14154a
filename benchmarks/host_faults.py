"""Takes one of three hosts away at a seeded moment, job after job. It needs root, ip and sshd.

    python -m benchmarks.host_faults

Each job must end by itself with status 0, lose no finished checkpoint, and come within one point
of the accuracy without a fault.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median

from tests.launch.hosts import ADDRESSES, three_hosts
from tests.launch.testbed import wait_until
from tests.launching import started

RUN = [sys.executable, "-m", "gossip_mpi", "run", "--max-restarts", "3", "--min-hosts", "2"]
NO_FAULT = {"hosts": [*ADDRESSES], "victim": None, "moment": None, "step": 0, "returns": False}
SECONDS = 200


def draw(seed):
    """Each 24 seeds have all combinations. The command runs on alpha, and rank 0 anywhere."""
    draws, kind = random.Random(seed), (seed + seed // 6) % 4
    in_a_restart = ["launch", "load"][(seed // 3 + seed // 6) % 2]  # after all ranks have crashed
    return {
        "fault": ["cut", "kill"][kind % 2],
        "moment": ["training", "save", in_a_restart][seed % 3],
        "wiped": kind < 2,
        "returns": seed % 2 == 0,
        "victim": draws.choice(["beta", "gamma"]),
        "hosts": draws.sample([*ADDRESSES], 3),
        "step": draws.randrange(15, 60),
        "fraction": round(draws.random(), 2),
    }


def run(plan, options=()):
    """Returns the accuracy, and the seconds from the fault to the restart and to a new step."""
    with tempfile.TemporaryDirectory() as name, three_hosts(directory := Path(name)) as hosts:
        log, events = directory / "log", directory / "events"
        log.touch()
        events.touch()
        script = [Path(__file__).with_name("host_fault_job.py"), json.dumps(plan), name, hosts.disk]
        command = [*hosts.on_alpha, *RUN, *options, "--hosts", ",".join(plan["hosts"]), *script]
        struck = restarted = 0

        def noted():
            return [*map(json.loads, events.read_text().split("\n")[:-1])]

        def wait_for(condition):
            wait_until(lambda: job.poll() is not None or condition(), SECONDS, log.read_text)

        with started(["sh", "-c", 'exec "$@" >"$0" 2>&1', log, *command]) as job:
            if plan["moment"] == "launch":
                wait_for(lambda: "restart 1 of" in log.read_text())
                time.sleep(2 * plan["fraction"])
            elif plan["moment"]:
                wait_for((directory / "ready").exists)
            if victim := plan["victim"]:
                struck = time.time()
                getattr(hosts, plan["fault"])(victim)
                (directory / "struck").touch()
                if plan["wiped"]:
                    hosts.wipe(victim)
                wait_for(lambda: "starting 2 ranks" in log.read_text())
                restarted = time.time()
            if plan["returns"]:
                wait_for(lambda: resumed_at(noted()))
                hosts.bring_back(victim)
            wait_for(lambda: False)
        try:
            assert job.returncode == 0, f"status {job.returncode}"
            check(plan, noted())
        except AssertionError as error:
            raise AssertionError(f"{error}\n{log.read_text()}") from None
        return noted()[-1]["accuracy"], restarted - struck, resumed_at(noted()) - struck


def resumed_at(events):
    steps = [event for event in events if event["what"] == "stepped" and event["size"] == 2]
    firsts = {event["rank"]: event["time"] for event in reversed(steps)}
    return len(firsts) == 2 and max(firsts.values())


def check(plan, events):
    saved, weights, last = 0, {}, {"step": 0, "size": 3}
    for event in events:
        step, rank, size = event.get("step"), event["rank"], event["size"]
        if event["what"] == "saved":
            saved = max(saved, step)
        elif event["what"] == "stepped":
            weights.setdefault(step, {})[rank], last = (event["weight"], size), event
        elif event["what"] == "loaded" and (step or saved):
            assert step >= saved, f"resumed from step {step}, though {saved} was saved"
            assert size <= last["size"] or step == last["step"], "taking a host back lost steps"
            then = weights[step][0][1]
            each = [weights[step][other][0] for other in range(then)]
            expected = each[rank] if then == size else fmean(each)
            assert abs(event["weight"] - expected) < 1e-6, f"{event} is not what was saved"
    ranks = 2 if plan["victim"] and not plan["returns"] else 3
    ends = [event["size"] for event in events if event["what"] == "ended"]
    assert ends == [ranks] * ranks, f"it ended on {ends} ranks"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(30), help="one for each job")
    parser.add_argument("--at-once", type=int, default=1, help="jobs to run side by side")
    parser.add_argument("--host-timeout", help="for gossip-mpi run")
    arguments = parser.parse_args()
    options = ["--host-timeout", arguments.host_timeout] if arguments.host_timeout else []
    failures, changes, pauses = 0, [], []
    with ThreadPoolExecutor(arguments.at_once) as pool:
        reference = pool.submit(run, NO_FAULT)
        jobs = {seed: pool.submit(run, draw(seed), options) for seed in arguments.seeds}
        print(
            "seed | fault | moment | wiped | returns | accuracy | change | s to restart | to resume"
        )
        for seed, job in jobs.items():
            try:
                accuracy, restart, seconds = job.result()
                changes.append(accuracy - reference.result()[0])
                pauses.append(seconds)
                failures += abs(changes[-1]) > 1
                outcome = f"{accuracy:.2f} | {changes[-1]:+.2f} | {restart:.1f} | {seconds:.1f}"
            except AssertionError as error:
                failures, outcome = failures + 1, f"FAILED: {error}"
            print(seed, *[*draw(seed).values()][:4], outcome, sep=" | ", flush=True)
    if changes:
        print(
            f"{len(changes)} jobs ended, {min(changes):+.2f} to {max(changes):+.2f} points from "
            f"the accuracy without a fault. They resumed in a median of {median(pauses):.1f} s, "
            f"and at most {max(pauses):.1f} s."
        )
    sys.exit(f"{failures} runs failed" if failures else 0)


if __name__ == "__main__":
    main()

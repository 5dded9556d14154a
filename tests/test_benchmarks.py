"""The benchmarks run, and write what they promise. Nothing here judges a time."""

import json
import sys

import pytest

from tests.launch.testbed import require
from tests.launching import CAN_SURVIVE, WHOLE_TORCH, mpiexec, run

pytest.importorskip("decent_dp", reason="needs the benchmark extra")


def results(command, stem):
    job = run([*command, "--out", str(stem)], timeout=170, **WHOLE_TORCH)
    assert job.returncode == 0, job.stdout
    assert stem.with_suffix(".md").read_text().strip() in job.stdout
    return json.loads(stem.with_suffix(".json").read_text())["rows"]


def test_step_time_under_a_launcher(tmp_path):
    names = ["compute", "exchange", "ddp-16", "decent-dp", "decentlam", "with-combine-16"]
    options = ["--batch", 2, "--rounds", 2, "--steps", 1, "--contenders", *names]
    rows = results(mpiexec(2, "benchmarks/step_time.py", *options), tmp_path / "out")
    assert [(row["contender"], len(row["step_ms"])) for row in rows] == [(n, 2) for n in names]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_time_to_target_starts_its_own_ranks_and_learns(tmp_path):
    options = ["--steps", "6", "--every", "2", "--batch", "2"]
    rows = results([sys.executable, "benchmarks/time_to_target.py", *options], tmp_path / "out")
    assert [row["contender"] for row in rows] == ["ddp", "with-combine"]
    assert all(row["loss"][-1] < row["loss"][0] for row in rows)


@pytest.mark.slow
def test_a_step_sends_one_model_and_mixing_holds_two(tmp_path):
    for _, shared, sent, _, *memory in results(mpiexec(2, "benchmarks/scale.py"), tmp_path / "out"):
        assert float(sent) == pytest.approx(not shared, abs=0.01)
        assert float(memory[0]) <= 2.1


@pytest.mark.slow
def test_a_slow_rank(tmp_path):
    command = mpiexec(2, "benchmarks/slow_rank.py", "--ms", 2, "--seconds", 0.4)
    rows = results(command, tmp_path / "out")
    assert rows[-1][0] == "async-push-sum" and float(rows[-1][-1]) > 80


@pytest.mark.slow
def test_the_cost_of_survival_is_timed_or_refused(tmp_path):
    options = ["--batch", "2", "--jobs", "1", "--rounds", "2", "--steps", "1"]
    command = [sys.executable, "benchmarks/survival_cost.py", *options, "--out", tmp_path / "out"]
    job = run(command, timeout=170, **WHOLE_TORCH)
    if CAN_SURVIVE:
        assert job.returncode == 0, job.stdout
        times = json.loads((tmp_path / "out.json").read_text())["step_ms"]
        assert [len(ms) for modes in times.values() for ms in modes.values()] == [2] * 4
    else:
        assert job.returncode != 0 and "Open MPI 5 can" in job.stdout, job.stdout


def time_to_loss(stem, *arguments):
    command = [sys.executable, "benchmarks/time_to_loss.py", *arguments, "--out", stem]
    job = run(command, timeout=170, **WHOLE_TORCH)
    assert job.returncode == 0, job.stdout
    return job.stdout


def test_the_time_to_a_loss_is_steps_by_the_time_of_one(tmp_path):
    auto, choice = "gm.optim.Auto(optimizer)", "gm.optim.AdaptWithCombine(optimizer)"
    # Each loss falls in a straight line, and is at the target after half of the steps.
    runs = [("ddp16()", 0.1, 200, 8000), ("ddp16()", 0.2, 400, 8000)]
    runs += [(choice, 0.1, 300, 1500), (choice, 0.2, 240, 1500)]
    entries = [{"setup": {"ranks": 4, "target": 2}}]
    for call, rate, steps, nbytes in runs:
        count = {"call": call, "rate": rate, "seed": 0, "bytes": nbytes}
        entries.append({"count": count | {"curve": [[0, 3], [steps, 1]]}})
    calls = {"compute()": {"ms": [10]}, "ddp16()": {"ms": [70, 80, 500]}, choice: {"ms": [10]}}
    calls[auto] = {"ms": [20], "choice": choice, "start": [10, 1.2]}
    entries.append({"link": {"name": "5", "mbit": 1, "latency_ms": 0, "calls": calls}})
    (tmp_path / "out.jsonl").write_text("\n".join(map(json.dumps, entries)))
    output = time_to_loss(tmp_path / "out", "report")
    # Auto keeps DDP's rate and pays for its start. No step is faster than its bytes allow.
    assert f"| Auto: `{choice}` | 150 | 20.0 | 4.0 | 2.00 | 4.00 |" in output
    assert f"| `{choice}` | 120 | 12.0 | 1.4 | 5.56 | 1.44 |" in output
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_time_to_loss_counts_and_times_across_a_link_with_latency(tmp_path):
    require("ip", "tc")
    stem = tmp_path / "out"
    time_to_loss(stem, "count", "ddp16()@0.008", "--ranks", "2", "--target", "3")
    time_to_loss(stem, "time", "ddp16()", "--links", "1+50ms", "--rounds", "1")
    _, count, link = map(json.loads, stem.with_suffix(".jsonl").read_text().splitlines())
    # On two ranks an all-reduce sends one model, here of 84,608 numbers in 16 bits.
    assert count["count"]["bytes"] == pytest.approx(2 * 84_608, rel=0.1, abs=0)
    assert count["count"]["curve"][-1][1] < 3 and link["link"]["calls"]["ddp16()"]["ms"][0] > 50

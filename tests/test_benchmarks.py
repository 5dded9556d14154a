"""The benchmarks run, and write what they promise. Nothing here judges a time."""

import json
import math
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


def test_fast_links_times_each_rate_in_one_job(tmp_path):
    require("ip", "tc")
    names = ["exchange", "decentlam"]
    options = ["--batch", "3", "--rounds", "1", "--steps", "1", "--contenders", *names]
    command = [sys.executable, "benchmarks/fast_links.py", *options]
    rows = results(command, tmp_path / "out")
    expected = [(link, name) for link in (10_000, 25_000, "unshaped") for name in names]
    assert [(row["mbit"], row["contender"]) for row in rows] == expected
    assert all(row["model_bytes"] == pytest.approx(1e8, rel=0.01) for row in rows)
    # Bytes that had gone around the link, through shared memory, would take less than its 80 ms.
    assert rows[0]["step_ms"][0] > 40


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


@pytest.mark.slow
def test_auto_follows_a_link_that_really_falls(tmp_path):
    require("ip", "tc")
    options = "--ranks", "2", "--width", "96", "--slow", "5", "--steps", "20"
    rows = results([sys.executable, "benchmarks/changing_link.py", *options], tmp_path / "out")
    # On a busy machine, a fast link need not seem fast.
    assert all("DiLoCo" in rows[slow]["choice"] for slow in (1, 3, 4))


def test_a_very_slow_link_is_measured_right_despite_its_limiters_burst(tmp_path):
    require("ip", "tc")
    source = """
import sys
sys.path.insert(0, "benchmarks")
import testbed
import gossip_mpi as gm
from gossip_mpi._ops import ring

if not testbed.launched():
    sys.exit(testbed.launch(sys.argv, 3, 1000))
gm.init()
testbed.shape(0.3, strict=True)
rates = [hop.bandwidth * 8e-6 for hop in ring.measuring_the_links()]
assert all(0.23 < rate < 0.4 for rate in rates), rates
"""
    (tmp_path / "probe.py").write_text(source)
    job = run([sys.executable, tmp_path / "probe.py"], timeout=120)
    assert job.returncode == 0, job.stdout


def final_loss(folder, *arguments, status=0):
    command = [sys.executable, "benchmarks/final_loss.py", *map(str, arguments), "--out", folder]
    job = run(command, timeout=170, **WHOLE_TORCH)
    assert job.returncode == status, job.stdout
    return job.stdout


def measured(folder):
    (path,) = folder.glob("*.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_final_loss_is_at_the_best_rate_and_over_all_reduces_of_the_same_seeds(tmp_path):
    runs = [("ddp()", 0.1, 0, 2.0), ("ddp()", 0.2, 0, 2.5), ("ddp()", 0.1, 1, 1.0)]
    runs += [("decent_dp()", 0.1, 0, math.nan), ("decent_dp()", 0.05, 0, 2.2)]
    fields = "call", "rate", "seed", "loss"
    entries = [dict(zip(fields, each, strict=True), kind="loss", accuracy=0.5) for each in runs]
    step = {"call": "ddp()", "link": 25, "ms": 300, "compute_ms": 20, "bytes": 1500}
    entries.append({"kind": "step"} | step)
    (tmp_path / "gpt.jsonl").write_text("\n".join(map(json.dumps, entries)))
    output = final_loss(tmp_path)
    assert "| `ddp()` | **0.1**, 0.2 | 2 | 1.500 (1.000 to 2.000) | 1.000 | 50.0% |" in output
    assert "| `decent_dp()` | **0.05**, 0.1 | 1 | 2.200 | 1.100 | 50.0% |" in output
    assert "| 25 | `ddp()` | 300 | 15.00 | 1.5 |" in output


def test_final_loss_trains_each_method_and_skips_what_it_has(tmp_path):
    calls = ["ddp()", "all_reduce()", "auto(link=25)", "sparse_loco(period=2)"]
    final_loss(tmp_path, "gpt", *calls, "ddp()", "--ranks", 2, "--steps", 12)
    ddp, exact, auto, *_ = runs = measured(tmp_path)
    assert [each["call"] for each in runs] == calls
    assert exact["loss"] == pytest.approx(ddp["loss"], rel=0.01)
    assert all(each["loss"] < 0.8 * math.log(256) for each in runs)
    assert "compression" in auto["choice"]


@pytest.mark.slow
def test_final_loss_refuses_a_text_that_is_too_short(tmp_path):
    (tmp_path / "text.txt").write_text("To be, or not to be")
    output = final_loss(tmp_path, "gpt", "--data", tmp_path / "text.txt", status=1)
    assert "the text has 19 tokens" in output


@pytest.mark.slow
def test_final_loss_times_steps_on_a_shaped_link(tmp_path):
    require("ip", "tc")
    calls = "ddp()", "torchft_diloco(sync_every=4)"
    final_loss(tmp_path, "gpt", *calls, "--ranks", 2, "--links", 3)
    ddp, diloco = measured(tmp_path)
    # On two ranks an all-reduce sends one model, here of 544,464 numbers.
    assert ddp["bytes"] == pytest.approx(4 * 544_464, rel=0.1)
    assert diloco["bytes"] == pytest.approx(544_464, rel=0.15)
    assert ddp["ms"] > 2.5 * ddp["compute_ms"]

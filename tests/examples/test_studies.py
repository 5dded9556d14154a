"""The examples that make a claim, cut short."""

import re

import pytest
import torch

import gossip_mpi as gm
from tests.launching import ROOT, mpiexec, run


def table(size, script, *options, out):
    job = run(mpiexec(size, f"examples/{script}", *options, "--out", out), timeout=170)
    assert job.returncode == 0, job.stdout
    assert out.read_bytes().startswith(b"\x89PNG")
    return [line.split(" | ") for line in job.stdout.splitlines() if " | " in line][1:]


def test_a_new_algorithm_runs_both_ways_as_the_docs_show_it():
    job = run(mpiexec(3, "examples/new_algorithm.py"))
    losses = re.findall(r"loss (\S+), simulated (\S+)", job.stdout)
    assert len(losses) == 3, job.stdout
    assert all(float(a) == pytest.approx(float(b), abs=2e-5) and float(a) < 0.3 for a, b in losses)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/new-algorithms.md").read_text(), re.S)
    source = (ROOT / "examples/new_algorithm.py").read_text()
    others = [block for block in blocks if block not in source]
    assert (len(blocks), len(others)) == (5, 2)
    names = {"gm": gm, "torch": torch}
    exec("".join(others), names)
    rule = names["Tracking"]()
    rule.wire_codec = names["Bytes"]()
    simulation = gm.simulate(
        torch.nn.Linear(1, 1, bias=False),
        lambda model: gm.optim.FromRule(model.parameters(), 0.1, rule=rule, topology="star"),
        size=3,
    )
    for _ in range(150):
        simulation.step(lambda model, target: (model.weight - target).square().sum(), [0, 1, 5])
    assert simulation.agent(2).weight.item() == pytest.approx(2, abs=1e-3)


def test_the_listener_gets_the_parameters_and_a_gradient_as_noisy_as_sigma(tmp_path):
    rows = table(3, "eavesdrop.py", "--sigmas", 2, "--steps", 120, out=tmp_path / "out.png")
    assert [row[0] for row in rows] == ["DSGD", "DSGRMS", "EDSGRMS"]
    assert all(float(row[2]) < 1e-5 for row in rows)
    assert [float(row[3]) for row in rows] == pytest.approx([1, 5**-0.5, 5**-0.5], abs=0.04)


@pytest.mark.slow
def test_only_dmsgd_gains_bias_with_momentum(tmp_path):
    rows = table(4, "reproduce/bias.py", "--steps", 800, out=tmp_path / "out.png")
    ratios = {name: float(ratio) for name, momentum, _, ratio in rows if momentum == "0.8"}
    assert ratios["DecentLaM"] == pytest.approx(1, abs=0.01) and ratios["DmSGD"] > 3


@pytest.mark.parametrize(
    ("script", "options", "count"),
    [("large_batch.py", ["--batches", 128, "--lr", 0.4], 6), ("graphs.py", ["--batch", 128], 8)],
)
@pytest.mark.slow
def test_the_image_studies_learn(script, options, count, tmp_path):
    short = ["--epochs", 5, "--seeds", 1]
    rows = table(3, f"reproduce/{script}", *short, *options, out=tmp_path / "out.png")
    assert len(rows) == count and all(float(row[-1].split()[0]) > 60 for row in rows)


@pytest.mark.slow
def test_only_the_exact_form_loses_the_bias(tmp_path):
    rows = table(3, "reproduce/rms.py", "--steps", 600, "--epochs", 1, out=tmp_path / "out.png")
    errors = {row[1]: float(row[4]) for row in rows if (row[0], row[3]) == ("exact", "0")}
    assert errors["EDSGRMS"] < errors["DSGRMS"] / 3


@pytest.mark.slow
def test_the_comparison_of_algorithms_runs_each(tmp_path):
    options = ["--epochs", 4, "--seeds", 1, "--batch", 128]
    rows = table(3, "reproduce/algorithms.py", *options, out=tmp_path / "out.png")
    assert len({row[0] for row in rows}) == 10 and all(float(r[2].split()[0]) > 30 for r in rows)

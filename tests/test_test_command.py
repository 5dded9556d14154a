"""scripts/test, on small projects that have this one's harness and tests of their own."""

import shlex
import shutil
import sys

import pytest

from tests.launching import ROOT, run

HARNESS = ["__init__.py", "conftest.py", "launching.py", "suites.py", "test_on_ranks.py"]
SAMPLE = """
import os, pytest, gossip_mpi as gm

def test_alone():
    assert "FAILING_RANK" in os.environ

@pytest.mark.mpi
def test_together():
    assert str(gm.rank()) != os.environ["FAILING_RANK"], "only this rank fails"
    from mpi4py import MPI
    MPI.COMM_WORLD.Barrier()  # no timeout of ours can end this wait
"""


@pytest.fixture
def run_tests(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "tests").mkdir()
    for name in ["pyproject.toml", "setup.cfg", *(f"tests/{name}" for name in HARNESS)]:
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "tests" / "test_sample.py").write_text(SAMPLE)

    # An environment that counts as set up, and is really the one we are running in.
    python = tmp_path / "venv" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    shutil.copy(ROOT / "setup.cfg", tmp_path / "venv" / "setup-test.cfg")

    def run_tests(selection, failing_rank=""):
        command = [tmp_path / "scripts" / "test", "--full", "-k", selection]
        venv = str(tmp_path / "venv")
        return run(command, timeout=60, GOSSIP_MPI_VENV=venv, FAILING_RANK=failing_rank)

    return run_tests


def test_it_passes_when_every_rank_passes(run_tests):
    result = run_tests("[2]")
    assert result.returncode == 0, result.stdout


def test_a_failure_on_one_rank_fails_it_while_the_other_waits(run_tests):
    result = run_tests("[2]", failing_rank="1")
    assert result.returncode == 1
    assert "only this rank fails" in result.stdout


def test_it_fails_when_no_multi_rank_test_ran(run_tests):
    result = run_tests("test_alone or [1]")
    assert result.returncode == 1
    assert "2 passed" in result.stdout
    assert "no multi-rank test ran" in result.stdout

"""Runs the tests marked `mpi`. They share one job per size, since starting a job is slow."""

import re

import pytest

from tests.launching import SIZES, run_pytest


@pytest.mark.timeout(1260)
@pytest.mark.parametrize("size", SIZES)
def test_mpi_tests_pass(size, record_property):
    job = run_pytest(size, "tests", timeout=1200)
    assert job.returncode == 0, job.stdout
    counts = re.findall(r"(\d+) passed", job.stdout)
    assert len(counts) == size, job.stdout
    record_property("ranks", size)

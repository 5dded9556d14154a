"""Runs the tests marked `mpi`. They share one job per size, since starting a job is slow."""

import re

import pytest

from tests import suites
from tests.launching import SIZES, run_pytest


@pytest.mark.timeout(1560)
@pytest.mark.parametrize("size", SIZES)
def test_mpi_tests_pass(size, record_property, pytestconfig):
    job = run_pytest(size, f"--suite={suites.name_of(pytestconfig)}", timeout=1500)
    assert job.returncode == 0, job.stdout
    counts = re.findall(r"(\d+) passed", job.stdout)
    assert len(counts) == size, job.stdout
    record_property("ranks", size)

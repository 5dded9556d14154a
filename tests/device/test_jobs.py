"""Runs this folder's `mpi` tests on the stand-in, which needs processes of its own."""

import re

import pytest

from tests.launching import run_pytest


@pytest.mark.timeout(660)
@pytest.mark.parametrize("size", [2, 4])
def test_on_the_stand_in(size):
    job = run_pytest(size, "-p", "tests.device.stand_in", "tests/device", timeout=600)
    assert job.returncode == 0, job.stdout
    assert len(re.findall(r"\d+ passed", job.stdout)) == size, job.stdout
    assert "skipped" not in job.stdout

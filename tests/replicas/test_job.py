"""`gm.replica_mesh` changes a whole job, so its tests have one of their own."""

import pytest

from tests.launching import run_pytest


@pytest.mark.timeout(420)
def test_two_replicas_of_two_ranks():
    job = run_pytest(4, "tests/replicas/on_ranks.py", timeout=400)
    assert job.returncode == 0, job.stdout
    assert job.stdout.count(" passed") == 4, job.stdout

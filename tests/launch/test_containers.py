"""The image that docker/Dockerfile builds, under Docker or Podman. $BASE is as for docker/test."""

import os
import re
import shutil

import pytest

from tests.launch.testbed import accuracy, unavailable
from tests.launching import ROOT, run

pytestmark = pytest.mark.timeout(1500)
IMAGE = f"localhost/gossip-mpi-test-{os.getpid()}"

LARGE_MODEL = """
import torch, gossip_mpi as gm
gm.init()
weights = torch.nn.Parameter(torch.zeros(20_000_000))  # 80 MB
optimizer = gm.optim.DSGD([weights], lr=1.0, topology="ring")
for _ in range(2):
    weights.grad = torch.full_like(weights, float(gm.rank()))
    optimizer.step()
mean = gm.allreduce(weights.detach(), op="mean")
if gm.rank() == 0:
    print(f"mean from {mean.min():.3f} to {mean.max():.3f}")
"""


@pytest.fixture(scope="module")
def engine():
    working = (
        e for e in ("docker", "podman") if shutil.which(e) and not run([e, "info"]).returncode
    )
    name = os.environ.get("ENGINE") or next(working, None)
    if not name:
        unavailable("needs a running Docker engine, or Podman")
    default = re.search(r"ARG BASE=(.*)", (ROOT / "docker" / "Dockerfile").read_text())[1]
    base = os.environ.get("BASE", default)
    if run([name, "image", "inspect", base]).returncode != 0:
        unavailable(f"needs the base image: {name} pull {base}")
    yield name
    run([name, "rmi", "--no-prune", IMAGE])


@pytest.fixture(scope="module")
def in_container(engine):
    built = run(["docker/test", "--version"], timeout=1400, ENGINE=engine, IMAGE=IMAGE)
    assert built.returncode == 0, built.stdout
    return [engine, "run", "--rm", "--init", "--network=none"]


def test_the_tests_for_two_ranks_pass_in_the_image(in_container):
    # The others take minutes, and show nothing more about the image.
    tests = ["-m", "pytest", "-x", "-q", "--only-mpi", "--suite=ci"]
    command = ["gossip-mpi", "run", "-n", "2", "python", "-m", "mpi4py", *tests]
    job = run([*in_container, "--shm-size=2g", IMAGE, *command], timeout=900)
    assert job.returncode == 0 and job.stdout.count(" passed") == 2, job.stdout


@pytest.mark.slow
def test_the_shipped_script_runs_the_multi_rank_tests(engine, in_container):
    job = run(["docker/test", "--full", "-k", "[2]"], timeout=1400, ENGINE=engine, IMAGE=IMAGE)
    assert job.returncode == 0 and "1 passed" in job.stdout, job.stdout


def test_the_image_runs_as_an_ordinary_user(in_container):
    assert int(run([*in_container, IMAGE, "id", "-u"]).stdout.split()[-1]) >= 1000


def test_the_image_holds_no_private_key(in_container):
    places = ["/etc/ssh", "/etc/ssl/private", "/root", "/home", "/app"]
    search = ["grep", "-rlE", "BEGIN [A-Z ]*PRIVATE KEY", *places]
    found = run([*in_container, "--user=root", IMAGE, *search])
    assert found.returncode == 1, found.stdout


def test_a_small_dev_shm_gives_a_slower_path_and_a_hint(in_container):
    command = ["gossip-mpi", "run", "-n", "4", "python", "-c", LARGE_MODEL]
    job = run([*in_container, "--shm-size=64m", IMAGE, *command], timeout=170)
    assert job.returncode == 0, job.stdout
    assert job.stdout.count("--shm-size") == 1
    # Mixing keeps the mean, which each step moves by the mean of the ranks 0 to 3.
    assert "mean from -3.000 to -3.000" in job.stdout


@pytest.mark.slow
def test_one_job_runs_across_the_containers_of_the_compose_file(engine, in_container):
    compose = ["docker", "compose"] if engine == "docker" else ["podman-compose"]
    if not shutil.which(compose[0]) or run([*compose, "version"]).returncode != 0:
        unavailable(f"needs {' '.join(compose)}")
    compose += ["-f", "docker/compose.yaml", "-p", f"gossip-test-{os.getpid()}"]
    try:
        job = run([*compose, "up", "--exit-code-from", "head"], timeout=300, IMAGE=IMAGE)
    finally:
        run([*compose, "down", "--volumes"], IMAGE=IMAGE)
    assert job.returncode == 0, job.stdout
    assert "on 4 ranks" in job.stdout
    assert accuracy(job.stdout) > 90

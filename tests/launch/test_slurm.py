"""The shipped sbatch scripts, and gm.init()'s view of srun, on a real Slurm of two nodes."""

import re
import sys
import time

import pytest

from gossip_mpi.cli.run import _launcher
from tests.launch.cluster import two_nodes
from tests.launch.testbed import accuracy, digest, unavailable, wait_until
from tests.launching import ROOT

UNFINISHED = ("PENDING", "RUNNING", "STOPPED", "COMPLETING")
REPORT = """
import os, gossip_mpi as gm
gm.init()
os.write(1, f"<{gm.size()} {gm.local_size()} {os.getenv('CUDA_VISIBLE_DEVICES')}>\\n".encode())
"""


def plugin():
    return "pmix" if _launcher.find().open_mpi else "pmi2"


@pytest.fixture(scope="module")
def slurm():
    with two_nodes() as cluster:
        probe = cluster.run("srun", f"--mpi={plugin()}", "true")
        if probe.returncode != 0:
            unavailable(f"needs Slurm's {plugin()} plugin: {probe.stdout}")
        yield cluster


class Job:
    def __init__(self, slurm, log, *arguments):
        self.slurm, self.log = slurm, log
        log.touch()
        self.number = slurm.ask("sbatch", "--parsable", f"--output={log}", *arguments)

    def wait_for(self, state, restarts):
        def reached():
            now = self.slurm.job(self.number, "State,RestartCnt").split()
            assert now[0] == state or now[0] in UNFINISHED, self.log.read_text()
            return now == [state, str(restarts)]

        wait_until(reached, 150, self.log.read_text)
        return self.log.read_text()

    def wait_for_text(self, text):
        wait_until(lambda: text in self.log.read_text(), 120, self.describe)

    def describe(self):
        return self.slurm.ask("scontrol", "show", "job", self.number) + self.log.read_text()

    def release(self):
        """Slurm holds a requeued job for two minutes, and may renew the hold while it cleans up."""

        def has_started():
            self.slurm.run("scontrol", "update", f"job={self.number}", "StartTime=now")
            time.sleep(0.5)
            return self.slurm.job(self.number, "State").strip() != "PENDING"

        # A job that is released the moment that it has ended does not start.
        time.sleep(2)
        wait_until(has_started, 150, self.log.read_text)


def preempt(slurm):
    slurm.ask("sbatch", "-p", "urgent", "-N2", "--exclusive", "-o", "/dev/null", "--wrap=true")


@pytest.mark.timeout(600)
def test_a_signaled_and_then_preempted_job_ends_with_the_same_bits(slurm, tmp_path):
    def train(name):
        options = ["--partition=graceful", "--cpus-per-task=1", "launch/cpu.sbatch"]
        script = ["examples/train.py", "--epochs", "12", "--checkpoint", tmp_path / name]
        return Job(slurm, tmp_path / f"{name}.log", *options, *script)

    expected = train("left alone").wait_for("COMPLETED", restarts=0)
    assert "on 4 ranks" in expected
    assert accuracy(expected) > 90

    job = train("interrupted")
    wait_until((tmp_path / "interrupted").exists, 120, job.log.read_text)
    slurm.ask("scancel", "--signal=USR1", job.number)  # what Slurm sends near the time limit
    job.wait_for("PENDING", restarts=1)
    job.release()
    job.wait_for_text("Resumed")
    # Or it might finish before the scheduler gets to it. Preemption sends SIGCONT.
    slurm.ask("scancel", "--signal=STOP", job.number)
    preempt(slurm)
    job.wait_for("PENDING", restarts=2)
    job.release()
    output = job.wait_for("COMPLETED", restarts=2)

    stops = re.findall(r"^Stopped after step (\d+)", output, re.M)
    assert len(stops) == 2, output
    assert re.findall(r"Resumed .* after step (\d+)", output) == stops
    assert digest(output) == digest(expected)


def test_a_job_that_is_preempted_before_it_handles_signals_is_requeued(slurm, tmp_path):
    starting = "import time; print('importing', flush=True); time.sleep(60)"
    job = Job(slurm, tmp_path / "log", "-p", "graceful", "launch/cpu.sbatch", "-c", starting)
    job.wait_for_text("importing")
    preempt(slurm)
    job.wait_for("PENDING", restarts=1)
    slurm.ask("scancel", job.number)


def test_a_job_that_fails_is_not_requeued(slurm, tmp_path):
    job = Job(slurm, tmp_path / "log", "launch/cpu.sbatch", "-c", "raise SystemExit(3)")
    job.wait_for("FAILED", restarts=0)


def test_the_gpu_script_starts_a_rank_for_each_gpu(slurm, tmp_path):
    job = Job(slurm, tmp_path / "log", "launch/gpu.sbatch", "-c", REPORT)
    output = job.wait_for("COMPLETED", restarts=0)
    assert re.findall(r"<(.*)>", output) == ["8 4 0,1,2,3"] * 8


def test_the_two_scripts_differ_only_in_what_they_ask_for():
    cpu, gpu = [(ROOT / "launch" / f"{kind}.sbatch").read_text() for kind in ("cpu", "gpu")]
    assert cpu.partition("\nset -")[2] == gpu.partition("\nset -")[2] != ""


def test_what_mpich_publishes_is_far_below_the_line_limit_of_pmi2(slurm):
    if plugin() != "pmi2":
        pytest.skip("needs MPICH")
    srun = ["env", "PMI_DEBUG=1", "srun", "-N2", "-n2", "--mpi=pmi2"]
    published = re.findall(r"cmd=put .*", slurm.ask(*srun, sys.executable, "-c", REPORT))
    assert 0 < max(map(len, published)) < 256  # of 1024


def test_srun_without_a_plugin_is_refused(slurm):
    job = slurm.run("srun", "-N2", "-n2", "--mpi=none", sys.executable, "-c", REPORT)
    assert job.returncode != 0
    assert not re.search(r"<\d", job.stdout)
    # Open MPI 4 gives up by itself, with advice of its own.
    assert re.search("Give srun the option --mpi=|SLURM's PMI support", job.stdout), job.stdout


@pytest.mark.parametrize(
    ("launcher", "size"),
    [([], 1), (["srun", "-N1", "-n1"], 1), ([sys.executable, "-m", "gossip_mpi", "run", "-n4"], 4)],
    ids=["no launcher", "a step of one", "gossip-mpi run"],
)
def test_honest_launches_inside_an_allocation_work(slurm, launcher, size):
    allocate = ["env", f"SLURM_MPI_TYPE={plugin()}", "salloc", "-N2", "-n4"]
    output = slurm.ask(*allocate, *launcher, sys.executable, "-c", REPORT)
    assert re.findall(r"<(\d+) ", output) == [str(size)] * size

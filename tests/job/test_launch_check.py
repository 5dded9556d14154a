"""The launches that gm.init() refuses. tests/launch/test_slurm.py has those under srun."""

import os
import pty
import subprocess
import sys

import pytest

from gossip_mpi import GossipError
from gossip_mpi._job.launch_check import check_world
from gossip_mpi.cli.run import _launcher
from tests.launching import run

SCRIPT = "import gossip_mpi as gm\ngm.init()\nprint('training as one of', gm.size())\n"


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "job.py"
    path.write_text(SCRIPT)
    return str(path)


def test_another_mpis_launcher_is_refused(script):
    other = "HYDRA" if _launcher.find().open_mpi else "open-mpi.org"
    candidates = [path for path, banner in _launcher._installed() if other in banner]
    if not candidates:
        pytest.skip("needs the mpiexec of a second MPI on PATH")
    job = run([candidates[0], "-n", "2", sys.executable, script])
    assert job.returncode != 0
    assert "training as" not in job.stdout
    assert f"gossip-mpi run -n 2 {script}" in job.stdout


def test_torchrun_is_refused_with_what_to_use(script):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = run([*torchrun, *meeting, script, "--epochs", "3"])
    assert job.returncode != 0
    assert "training as" not in job.stdout
    assert f"`gossip-mpi run -n 2 {script} --epochs 3`" in job.stdout


@pytest.mark.parametrize(
    ("variables", "library", "cure"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4"}, "MPICH Version:\t4.2\nmore", "MPICH 4.2 .*--mpi=pmi2"),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMI_SIZE": "4"}, "Open MPI v5.0, more", "--mpi=pmix"),
        ({"SLURM_STEP_NUM_TASKS": "2", "PMI_SIZE": "4"}, "Open MPI v5.0", "MPICH's mpiexec"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "Intel(R) MPI Library", "Open MPI's mpiexec"),
        ({"SLURM_NTASKS": "4"}, "MPICH", None),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"}, "MPICH", None),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMI_SIZE": "1"}, "MPICH", None),
    ],
)
def test_a_world_of_one_is_judged_by_the_innermost_launcher(variables, library, cure, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    check_world(4, library)
    if cure:
        with pytest.raises(GossipError, match=cure):
            check_world(1, library)
    else:
        check_world(1, library)


@pytest.mark.parametrize("typed", [True, False])
def test_the_shell_of_srun_pty_may_run_one_process_but_not_pass_that_on(typed):
    check = "from gossip_mpi._job.launch_check import check_world; check_world(1, 'MPICH')"
    terminal, keyboard = pty.openpty()
    with open(terminal), open(keyboard):
        result = subprocess.run(
            [sys.executable, "-c", check],
            env={**os.environ, "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"},
            stdin=keyboard if typed else subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
        )
    assert (b"train alone" not in result.stderr) == (result.returncode == 0) == typed

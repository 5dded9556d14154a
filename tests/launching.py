"""Starts real MPI jobs for tests, each with a timeout."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from gossip_mpi._transport import library

ROOT = Path(__file__).parent.parent
SIZES = (1, 2, 3, 4, 8)
CAN_SURVIVE = library.vendor()[0] == "Open MPI" and library.vendor()[1] >= (5,)
WHOLE_TORCH = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}


def environment(**extra):
    return {
        **os.environ,
        # The environment's own launcher matches the library that mpi4py prefers.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(
            [str(ROOT / "tests/quick_start"), *WHOLE_TORCH.values()]
        ).rstrip(os.pathsep),
        "OMP_NUM_THREADS": "1",
        # Many images set this. Then `print` writes a line in pieces, and other ranks' cut into it.
        "PYTHONUNBUFFERED": "",
        # Open MPI 4 and 5 refuse root, and more ranks than cores, unless told otherwise.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        **extra,
    }


def mpiexec(size, *arguments):
    """The command that runs Python with these arguments on `size` ranks."""
    launcher = shutil.which("mpiexec", path=environment()["PATH"])
    assert launcher, "no mpiexec found: run scripts/test, which installs one"
    return [launcher, "-n", str(size), sys.executable, *map(str, arguments)]


@contextlib.contextmanager
def started(command, *, cwd=ROOT, **env):
    """A running command, with stderr in its stdout, that is ended on leaving the block."""
    process = subprocess.Popen(
        command,
        cwd=cwd,
        env=environment(**env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        # A launcher ends its ranks on SIGTERM; on SIGKILL it could not.
        for ending in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                os.killpg(process.pid, ending)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)


def run(command, *, timeout=120, cwd=ROOT, **env):
    with started(command, cwd=cwd, **env) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as hang:
            so_far = (hang.output or b"").decode(errors="replace")
            raise AssertionError(f"still running after {timeout} s:\n{so_far}") from None
    return subprocess.CompletedProcess(command, process.returncode, output)


def run_script(size, source, directory, **options):
    """Runs `source` as a job of its own, for behavior that ends or changes a whole job."""
    script = Path(directory) / "job.py"
    script.write_text(textwrap.dedent(source))
    return run(mpiexec(size, script), **options)


def run_pytest(size, *arguments, **options):
    """Runs `mpi` tests on real ranks. `-m mpi4py` ends the job when one rank's pytest fails."""
    flags = ["-x", "-q", "--only-mpi", "-p", "no:cacheprovider"]
    return run(
        mpiexec(size, "-m", "mpi4py", "-m", "pytest", *flags, *arguments), **WHOLE_TORCH, **options
    )

"""Finds the mpiexec that belongs to mpi4py's MPI library, and builds its command line."""

import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gossip_mpi.errors import GossipError

# Debian installs several MPIs side by side under the longer names.
_NAMES = ("mpiexec", "mpiexec.openmpi", "mpiexec.mpich", "mpiexec.hydra", "mpirun")

# MPICH hands other hosts the whole environment, and Open MPI only what it is told to.
_EXPORTED = re.compile(
    r"(PATH|LD_LIBRARY_PATH)$|PYTHON|(OMP|MKL|(PY)?TORCH|UCX|FI|HF|GOSSIP_MPI|BLUEFOG|CUDA|NCCL)_"
)
_OPEN_MPI_5 = re.compile(r"\(Open MPI\) [5-9]\.")


@dataclass(frozen=True)
class Launcher:
    path: str
    open_mpi: bool  # if not, it is Hydra, the launcher of MPICH and its descendants
    holds_lines: bool  # Open MPI 5 would show a progress bar only once that has ended

    def command(
        self, size: int, placement: Mapping[str, int], variables: Mapping[str, str], tag: bool
    ) -> list[str]:
        """The command line up to the program, for ranks that have `variables` set."""
        hosts = ",".join(f"{name}:{count}" for name, count in placement.items())
        words = [self.path, "-n", str(size)]
        if self.open_mpi:
            # Its default binding would put all of a rank's threads on one core.
            words += ["--oversubscribe", "--bind-to", "none"]
            words += ["--allow-run-as-root"] if os.geteuid() == 0 else []
            words += ["--host", hosts] if hosts else []
            words += ["--tag-output"] if tag else []
            words += ["--output", ":raw"] if self.holds_lines and not tag else []
            if hosts or "SLURM_JOB_ID" in os.environ:
                # Slurm gives each node a value of its own.
                own = ["CUDA_VISIBLE_DEVICES"] if "SLURM_JOB_ID" in os.environ else []
                for name in sorted(filter(_EXPORTED.match, os.environ.keys() - {*variables, *own})):
                    words += ["-x", name]
            for name, value in variables.items():
                words += ["-x", f"{name}={value}"]
        else:
            words += ["-hosts", hosts] if hosts else []
            words += ["-prepend-rank"] if tag else []
            for name, value in variables.items():
                words += ["-genv", name, value]
        return words

    def remote_shell(self) -> list[str]:
        """The command, such as `ssh` and its options, with which mpiexec logs in to a host."""
        if self.open_mpi:
            settings = [("PRTE_MCA_plm_ssh_agent", "PRTE_MCA_plm_ssh_args")]
            settings += [("OMPI_MCA_plm_rsh_agent", "OMPI_MCA_plm_rsh_args")]
        else:
            settings = [("HYDRA_LAUNCHER_EXEC", "HYDRA_LAUNCHER_EXTRA_ARGS")]
        agents, options = ([*filter(None, map(os.getenv, s))] for s in zip(*settings, strict=True))
        # Open MPI takes a list of agents to choose from.
        agent = agents[0].partition(":")[0] if agents else "ssh"
        return [*agent.split(), *(options[0].split() if options else [])]


def search_path() -> str:
    """PATH with this Python environment first, whether or not it has been activated."""
    return os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])


def loaded_library() -> tuple[str, tuple[int, ...]]:
    """The name and version of the MPI library that mpi4py loads. This does not start MPI."""
    from gossip_mpi._transport import library

    try:
        return library.vendor()
    except ImportError as error:
        raise GossipError(str(error)) from error


def find() -> Launcher:
    """The launcher of the library's own release, or else the first one of its family."""
    vendor, version = loaded_library()
    release = ".".join(map(str, version[:2]))
    open_mpi = vendor == "Open MPI"
    family = re.compile("Open MPI|OpenRTE" if open_mpi else r"HYDRA|Intel\(R\) MPI")
    relatives, strangers = [], []
    for path, banner in _installed():
        launcher = Launcher(path, open_mpi, holds_lines=bool(_OPEN_MPI_5.search(banner)))
        if not family.search(banner):
            strangers.append(path)
        elif re.search(rf"\s{re.escape(release)}\b", banner):
            return launcher
        else:
            relatives.append(launcher)
    if relatives:
        return relatives[0]
    found = f" ({strangers[0]} belongs to another MPI)" if strangers else ""
    raise GossipError(
        f"mpi4py loads {vendor} {release}, but its mpiexec is not on PATH{found}. Load that MPI's "
        "module or install its programs; under Slurm, srun can start the job instead."
    )


def _installed() -> Iterator[tuple[str, str]]:
    """Each launcher on the search path, with what it says of its version."""
    for directory in dict.fromkeys(search_path().split(os.pathsep)):
        for name in _NAMES:
            if path := shutil.which(name, path=directory):
                try:
                    answer = subprocess.run(
                        [path, "--version"],
                        stdin=subprocess.DEVNULL,
                        capture_output=True,
                        text=True,
                        timeout=30,
                    )
                except (OSError, subprocess.TimeoutExpired):
                    continue
                yield path, answer.stdout + answer.stderr

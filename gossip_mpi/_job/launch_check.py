"""Refuses the launches in which every process would silently train alone."""

import os
import shlex
import sys

from gossip_mpi.errors import GossipError

# What each launcher calls the number of processes it started, innermost launcher first:
# mpiexec inside an allocation starts its own daemons as a Slurm step. SLURM_NTASKS is no
# evidence, since a single process in a batch script has it too.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpiexec",
    "PMI_SIZE": "MPICH's mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
}


def launcher_variable() -> str | None:
    return next((name for name in _LAUNCHERS if name in os.environ), None)


def check_before_mpi() -> None:
    """Raises under torchrun, and under a launcher that would make MPI abort as it starts."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise GossipError(
            "torchrun does not start MPI ranks, so each process would train alone. Use "
            f"`{_our_command(os.environ.get('WORLD_SIZE', 'N'))}`, mpiexec or srun instead."
        )
    if "OMPI_COMM_WORLD_SIZE" in os.environ and "PMI_SIZE" not in os.environ:
        from gossip_mpi._transport import library

        # MPICH can be built to speak that launcher's protocol, and then lists it in its options.
        if library.vendor()[0] == "MPICH" and "pmix" not in library.version().lower():
            raise _mismatch("OMPI_COMM_WORLD_SIZE", library.version())


def check_world(size: int, library: str) -> None:
    """Raises if a launcher started several processes and MPI's world holds only this one."""
    variable = launcher_variable()
    # What is typed into the shell of `srun -n 4 --pty bash` runs once, whatever the step's size.
    typed_by_hand = "SLURM_PTY_PORT" in os.environ and os.isatty(0)
    if size == 1 and variable and os.environ[variable] != "1" and not typed_by_hand:
        raise _mismatch(variable, library)


def _mismatch(variable: str, library: str) -> GossipError:
    count = os.environ[variable]
    name = " ".join(library.splitlines()[0].partition(",")[0].replace("Version:", "").split())
    if os.environ.get("SLURM_STEP_NUM_TASKS") == count and variable != "OMPI_COMM_WORLD_SIZE":
        launcher = "srun"
        cure = f"Give srun the option --mpi={'pmix' if 'Open MPI' in name else 'pmi2'}, or use"
    else:
        launcher = _LAUNCHERS[variable]
        cure = "Use that library's own mpiexec, or"
    return GossipError(
        f"{launcher} started {count} processes that {name} cannot connect, so each would be rank "
        f"0 of 1 and train alone. {cure} `{_our_command(count)}`."
    )


def _our_command(count: str) -> str:
    return shlex.join(["gossip-mpi", "run", "-n", count, *sys.argv])

"""Start a script on several ranks.

Uses the mpiexec of the MPI library that mpi4py loads, and shares the cores out among the ranks
unless OMP_NUM_THREADS is set. Everything after the script goes to the script.
"""

import argparse
import itertools
import math
import os
import shlex
import shutil
import sys
from pathlib import Path

from gossip_mpi._job import fate, runtime
from gossip_mpi.cli.run import _hosts, _keeper, _launcher
from gossip_mpi.cli.run._cores import usable_cores
from gossip_mpi.cli.run._supervisor import supervise
from gossip_mpi.errors import GossipError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-n RANKS] [options] script [argument ...]"
    parser.add_argument(
        "-n",
        "-np",
        type=_count,
        metavar="RANKS",
        help="the number of ranks (default: the hosts' slots)",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--hosts", help="hosts to run on, as a,b or with slots as a:4,b:4")
    where.add_argument("--hostfile", type=Path, help="a file with one host on each line")
    parser.add_argument("--tag-output", action="store_true", help="start each line with its rank")
    parser.add_argument("--survive", action="store_true", help="go on when ranks die (Open MPI 5)")
    parser.add_argument(
        "--max-restarts", type=int, default=0, metavar="N", help="start a failed job again"
    )
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="replaces the timeout of gm.init()"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the mpiexec line and stop")
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="a Python file or a program, and its arguments"
    )


def main(arguments: argparse.Namespace) -> int:
    program = _program(arguments.script)
    placement = _placement(arguments)
    size = sum(placement.values()) or arguments.n
    if not size:
        raise GossipError("give -n with the number of ranks, or the hosts, before the script.")

    if arguments.max_restarts < 0 or not (arguments.timeout is None or arguments.timeout > 0):
        raise GossipError("--max-restarts must be 0 or more, and --timeout more than 0.")

    variables = {runtime.SURVIVE: "1"} if arguments.survive else {}
    if arguments.timeout:
        variables[runtime.TIMEOUT] = str(arguments.timeout)
    if "OMP_NUM_THREADS" not in os.environ:
        # Without hosts, mpiexec spreads the ranks over a Slurm allocation if there is one.
        nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        ranks_on_a_host = max(placement.values(), default=math.ceil(size / nodes))
        variables["OMP_NUM_THREADS"] = str(max(1, usable_cores() // ranks_on_a_host))

    launcher = _launcher.find()
    command = launcher.command(size, placement, variables, arguments.tag_output)
    if arguments.survive:
        from gossip_mpi._transport import library

        library.check_survival(launched_for_it=True)
        command += library.SURVIVAL_FLAGS
    if not launcher.open_mpi and size > 1:
        program = [sys.executable, "-I", "-S", _keeper.__file__, *program]
    if arguments.dry_run:
        print(shlex.join(command + program))
        return 0
    # By name only, since anyone on the host can read a command line.
    command += ["-x", fate.VARIABLE, *program] if launcher.open_mpi else program
    environment = {**os.environ, "PATH": _launcher.search_path()}
    survives = arguments.survive and size > 1
    for restart in itertools.count(1):
        status, signaled = supervise(command, environment, launcher.open_mpi, survives)
        if not status or signaled or restart > arguments.max_restarts:
            break
        print(
            f"gossip-mpi run: the job failed with status {status}; restart {restart} of "
            f"{arguments.max_restarts}",
            file=sys.stderr,
        )
    return status


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"the number of ranks must be 1 or more, not {text!r}")
    return int(text)


def _placement(arguments: argparse.Namespace) -> dict[str, int]:
    if arguments.hosts is not None:
        return _hosts.from_option(arguments.hosts).place(arguments.n)
    if arguments.hostfile is not None:
        return _hosts.from_file(arguments.hostfile).place(arguments.n)
    return {}


def _program(words: list[str]) -> list[str]:
    """What each rank runs: a script under this very Python, or a program as it is."""
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise GossipError("give the script to run, as in `gossip-mpi run -n 4 train.py`.")
    if ":" in words:
        raise GossipError(
            "mpiexec takes an argument that is only ':' for the start of a second program. "
            "Join it to its option, as in --separator=:"
        )
    name, *rest = words
    if not name.endswith(".py") and (path := shutil.which(name, path=_launcher.search_path())):
        return [os.path.abspath(path), *rest]
    if not os.path.isfile(name):
        raise GossipError(f"{name!r} is neither a file in {os.getcwd()} nor a program on PATH.")
    return [sys.executable, *words]

"""Runs one rank under MPICH's mpiexec, and ends the job if the rank fails before it starts MPI.

That mpiexec ignores such an exit, and the other ranks would wait for it. This file is run by its
path and does not import the package, to stay small.
"""

import contextlib
import os
import resource
import runpy
import select
import signal
import subprocess
import sys
import time
from pathlib import Path


def main(program: list[str]) -> int:
    # mpiexec signals the whole process group, so the rank gets these by itself.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    status = subprocess.call(program, close_fds=False)
    if status and "PMI_FD" in os.environ:
        time.sleep(0.5)  # For the rank's last words to be passed on.
        if _has_crashed(int(os.environ["PMI_FD"])):
            # A rank that died in mid-conversation can leave mpiexec waiting all the same.
            fate = runpy.run_path(str(Path(__file__).parents[2] / "_job" / "fate.py"))
            fate["tell"](fate["ABORTING"], 1)
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


def _has_crashed(pmi: int) -> bool:
    """To mpiexec, a process that has used this socket and ends without a farewell has crashed.

    After MPI_Finalize the socket is closed, and the other ranks go on.
    """
    with contextlib.suppress(OSError):
        os.write(pmi, b"cmd=init pmi_version=1 pmi_subversion=1\n")
        return not select.select([pmi], [], [], 1)[0] or bool(os.read(pmi, 1024))
    return False


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Runs mpiexec so that signals and the exit status mean the same under every MPI."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from types import FrameType

import psutil

from gossip_mpi._job import fate

_GRACE_SECONDS = 5
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def supervise(
    command: Sequence[str], environment: Mapping[str, str], open_mpi: bool, survives: bool
) -> tuple[int, bool]:
    """Runs the job, and returns its exit status and whether it was told to stop.

    SIGTERM and SIGUSR1 go to the ranks, which may take their time to save. Ctrl-C and a closed
    terminal end the job: by force after a few seconds, or at the second Ctrl-C.
    A job that `survives` has failed unless a rank reports that it has finished.
    """
    # Whatever the job orphans becomes our child, so it can be found again.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    listener = fate.Listener(_addresses())
    job = subprocess.Popen(
        command,
        env={**environment, fate.VARIABLE: listener.directions},
        # In our session it would get each Ctrl-C twice, which means "abort without cleaning up".
        start_new_session=True,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    interrupts: list[int] = []
    forwarded: list[int] = []

    def forward(number: int, _frame: FrameType | None) -> None:
        forwarded.append(number)
        # Open MPI answers SIGTERM by killing its ranks a second later, too soon for a checkpoint.
        ranks = _local_ranks(job.pid) if open_mpi and number == signal.SIGTERM else []
        for pid in ranks or [job.pid]:
            _send(pid, number)

    def interrupt(number: int, _frame: FrameType | None) -> None:
        job.send_signal(signal.SIGKILL if interrupts else signal.SIGINT)
        interrupts.append(number)
        signal.alarm(_GRACE_SECONDS)

    handlers = {
        signal.SIGTERM: forward,
        signal.SIGUSR1: forward,
        signal.SIGINT: interrupt,
        signal.SIGQUIT: interrupt,
        signal.SIGALRM: interrupt,
    }
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        handlers[signal.SIGHUP] = interrupt
    for number, handler in handlers.items():
        signal.signal(number, handler)

    with listener:
        listener.start()
        status = _wait(job, listener)
        listener.shutdown()
    signal.alarm(0)
    if interrupts:
        status = -interrupts[0]
    if survives and not status and fate.FINISHED not in listener.heard:
        print("gossip-mpi run: no rank reported the end of the program", file=sys.stderr)
        status = 1
    if status != 0:
        _end_orphans()
    return 128 - status if status < 0 else status, bool(interrupts or forwarded)


def _wait(job: subprocess.Popen[bytes], listener: fate.Listener) -> int:
    while job.poll() is None and fate.ABORTING not in listener.heard:
        time.sleep(0.05)
    try:
        return job.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        # It would wait for a host that is cut off until TCP gives up.
        job.kill()
        job.wait()
        return 1


def _addresses() -> list[str]:
    """This host's, as other hosts might reach it."""
    return [
        each.address
        for interface in psutil.net_if_addrs().values()
        for each in interface
        if each.family == socket.AF_INET and not each.address.startswith("127.")
    ]


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _local_ranks(launcher: int) -> list[int]:
    """The ranks among Open MPI's children; the others are its connections to other hosts."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):  # It has just ended.
            if child.ppid() == launcher and "OMPI_COMM_WORLD_RANK" in child.environ():
                found.append(child.pid)
    return found


def _end_orphans() -> None:
    while orphans := [child.pid for child in psutil.Process().children()]:
        for pid in orphans:
            _send(pid, signal.SIGKILL)
        for pid in orphans:
            os.waitpid(pid, 0)

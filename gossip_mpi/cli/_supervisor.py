"""Runs mpiexec so that signals and the exit status mean the same under every MPI."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import IO

from gossip_mpi.errors import ABORTING

_GRACE_SECONDS = 5
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def supervise(
    command: Sequence[str], environment: Mapping[str, str], open_mpi: bool, proof: str = ""
) -> tuple[int, bool]:
    """Runs the job, and returns its exit status and whether it was told to stop.

    SIGTERM and SIGUSR1 go to the ranks, which may take their time to save. Ctrl-C and a closed
    terminal end the job: by force after a few seconds, or at the second Ctrl-C.
    With `proof`, a job that has not written those words to stderr has failed.
    """
    # Whatever the job orphans becomes our child, so it can be found again.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    job = subprocess.Popen(
        command,
        env=environment,
        stderr=subprocess.PIPE,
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

    proven, aborted = threading.Event(), threading.Event()
    cues = {proof.encode(): proven, ABORTING.encode(): aborted}
    relay = threading.Thread(target=_relay, args=(job.stderr, cues), daemon=True)
    relay.start()
    status = _wait(job, aborted)
    signal.alarm(0)
    if interrupts:
        status = -interrupts[0]
    if status != 0:
        _end_orphans()
    relay.join(_GRACE_SECONDS)
    if proof and not (status or proven.is_set()):
        print("gossip-mpi run: no rank reached the end of the program", file=sys.stderr)
        status = 1
        _end_orphans()
    return 128 - status if status < 0 else status, bool(interrupts or forwarded)


def _wait(job: subprocess.Popen[bytes], aborted: threading.Event) -> int:
    while job.poll() is None and not aborted.is_set():
        time.sleep(0.05)
    try:
        return job.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        # It would wait for a host that is cut off until TCP gives up.
        job.kill()
        job.wait()
        return 1


def _relay(pipe: IO[bytes], cues: Mapping[bytes, threading.Event]) -> None:
    """Copies the pipe to stderr, and sets the event of each cue that passes."""
    recent, longest = b"", max(map(len, cues))
    # If nobody reads our stderr, closing the pipe tells mpiexec so.
    with pipe, contextlib.suppress(OSError):
        while chunk := os.read(pipe.fileno(), 1 << 16):
            sys.stderr.buffer.write(chunk)
            sys.stderr.flush()
            recent = recent[-longest:] + chunk
            for cue, event in cues.items():
                if cue in recent:
                    event.set()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _children(parent: int) -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            if b"\nPPid:\t%d\n" % parent in (process / "status").read_bytes():
                found.append(int(process.name))
    return found


def _local_ranks(launcher: int) -> list[int]:
    """The ranks among Open MPI's children; the others are its connections to other hosts."""
    found = []
    for pid in _children(launcher):
        with contextlib.suppress(OSError):
            if b"OMPI_COMM_WORLD_RANK=" in Path(f"/proc/{pid}/environ").read_bytes():
                found.append(pid)
    return found


def _end_orphans() -> None:
    while orphans := _children(os.getpid()):
        for pid in orphans:
            _send(pid, signal.SIGKILL)
        for pid in orphans:
            os.waitpid(pid, 0)

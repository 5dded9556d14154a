"""Ends a job that has lost too many ranks."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from gossip_mpi._job import runtime
from gossip_mpi.checkpoint import _state
from gossip_mpi.checkpoint._save import save
from gossip_mpi.topology._base import whole_number

_log = logging.getLogger(__name__)

State = Mapping[str, Any]


def stop_below(
    ranks: int, directory: str | os.PathLike[str], state: State | Callable[[], State]
) -> None:
    """Once fewer than `ranks` survive, the next step that mixes saves and ends the job.

    Every rank calls it, with the same number. The job ends as by `sys.exit(0)`.

    Args:
        state: As for `save`, or a function that returns it then, with the epoch of that moment.
    """
    job = runtime.world()
    began_with = job.recovery.first_size
    if whole_number(ranks, "ranks", 1) > began_with:
        raise ValueError(f"the floor is {ranks} ranks, but the job has only {began_with}")
    _state.check_arguments(directory, {} if callable(state) else state)

    def stop() -> None:
        path = save(directory, state() if callable(state) else state)
        if job.rank == 0:
            _log.warning("only %d of the %d ranks needed are left: saved %s", job.size, ranks, path)
        sys.exit(0)

    job.recovery.set_floor(ranks, stop)

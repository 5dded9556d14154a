"""Saving: every rank writes its part, and only then does the checkpoint count."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gossip_mpi._job import runtime
from gossip_mpi._ops.averaging import check_same_steps
from gossip_mpi._ops.everyone import allgather_objects
from gossip_mpi._ops.survival import atomic
from gossip_mpi.checkpoint import _files, _layout, _state
from gossip_mpi.checkpoint._together import gathered, together
from gossip_mpi.errors import GossipError

_WHAT = "checkpoint.save"
_log = logging.getLogger(__name__)


@atomic
def save(
    directory: str | os.PathLike[str], state: Mapping[str, Any], *, keep: int | None = 2
) -> Path:
    """Writes a new checkpoint of all ranks inside `directory`, and returns its path.

    Every rank must call it, after the same number of optimizer steps. If it fails on one rank it
    raises on all, and neither that nor a kill harms the checkpoints before it.

    Args:
        directory: Is made if need be. Hosts need not share it.
        state: By name, objects with a `state_dict` (model, optimizer, scheduler, scaler, sampler)
            and plain values such as the epoch. The global random states are saved with them.
        keep: How many of the newest checkpoints to keep, or None for all.
    """

    def check() -> Path:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep must be 1 or more, or None to keep all, not {keep!r}")
        return _state.check_arguments(directory, state)

    root = together(_WHAT, check, ValueError)
    if len(set(keeps := allgather_objects(keep, _WHAT))) > 1:
        raise ValueError(f"keep must be the same on every rank, but they gave {keeps}")
    check_same_steps(_WHAT)
    rank = runtime.rank()

    finished, unfinished = _layout.survey(root, _WHAT)
    checkpoint = _layout.folder(root, max([0, *finished, *unfinished]) + 1)

    def write() -> dict[str, Any]:
        _remove(_layout.folder(root, number) for number in unfinished)
        _layout.begin(checkpoint)
        _files.write(_layout.part(checkpoint, rank), _state.capture(state))
        _files.sync_directory(checkpoint)
        return _files.fingerprint(_layout.part(checkpoint, rank))

    try:
        parts = gathered(_WHAT, write)
    except GossipError:
        _remove([checkpoint])
        raise
    together(_WHAT, lambda: _layout.finish(checkpoint, parts, rank))

    outdated = [] if keep is None else finished[::-1][keep - 1 :]
    together(_WHAT, lambda: _remove(_layout.folder(root, number) for number in outdated))
    return checkpoint


def _remove(checkpoints: Iterable[Path]) -> None:
    for checkpoint in checkpoints:
        try:
            _layout.remove(checkpoint)
        except OSError as failure:  # Wasted space is no reason to end the training.
            _log.warning("rank %d could not remove %s: %s", runtime.rank(), checkpoint, failure)

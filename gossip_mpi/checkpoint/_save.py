"""Saving: every rank writes its part, and only then does the checkpoint count."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gossip_mpi._job import runtime
from gossip_mpi._ops.averaging import check_same_steps
from gossip_mpi.checkpoint import _files, _layout, _state
from gossip_mpi.checkpoint._together import decided, in_stages, together
from gossip_mpi.errors import GossipError

_WHAT = "checkpoint.save"
_log = logging.getLogger(__name__)


@in_stages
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
        keep: How many of the newest checkpoints to keep, or None for all. If they hold NaN, the
            last finite one is kept too.
    """

    def check() -> Path:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep must be 1 or more, or None to keep all, not {keep!r}")
        return _state.check_arguments(directory, state)

    root = together(_WHAT, check, ValueError)
    if len(keeps := decided(_WHAT, lambda: keep, lambda all_: [[*set(all_)]] * len(all_))) > 1:
        raise ValueError(f"keep must be the same on every rank, but they gave {keeps}")
    together(_WHAT, lambda: check_same_steps(_WHAT))
    rank = runtime.rank()

    found = _layout.survey(root, _WHAT)
    number = max([0, *found.finished, *found.unfinished, *found.damaged]) + 1
    checkpoint = _layout.folder(root, number)
    # One of the ranks that share a directory, its keeper, writes the manifest and removes files.
    keeper = together(_WHAT, lambda: _layout.begin(checkpoint)) or rank == 0

    def remove(numbers: list[int]) -> None:
        _remove(_layout.folder(root, old) for old in numbers if keeper)

    def write() -> dict[str, Any]:
        content, path = _state.capture(state), _layout.part(checkpoint, rank)
        _files.write(path, content)
        if not_finite := _state.not_finite(state, content):
            (checkpoint / _layout.NOT_FINITE).touch()
        _files.sync_directory(checkpoint)
        where = not_finite and f"{not_finite} on rank {rank}"
        return {"part": _files.fingerprint(path), "keeper": keeper, "not finite": where}

    try:
        together(_WHAT, lambda: remove(found.unfinished))
        parts, not_finite = decided(_WHAT, write, _tell_keepers)
    except GossipError:
        remove([number])
        raise
    together(_WHAT, lambda: _layout.finish(checkpoint, parts, rank) if keeper else None)

    finite = found.last_finite() if not_finite else number
    if not_finite and rank == 0:
        advice = _layout.advice(root, finite)
        _log.warning(
            "%s is not finite: it has NaN or inf in %s. %s", checkpoint, not_finite, advice
        )
    finished = [*found.finished, number]
    oldest = finished[-keep] if keep and keep <= len(finished) else 0
    outdated = [old for old in finished + found.damaged if old < oldest and old != finite]
    together(_WHAT, lambda: remove(outdated))
    return checkpoint


def _tell_keepers(reports: list[dict[str, Any]]) -> list[Any]:
    parts = [report["part"] for report in reports]
    not_finite = next(filter(None, (report["not finite"] for report in reports)), None)
    return [(parts if report["keeper"] else [], not_finite) for report in reports]


def _remove(checkpoints: Iterable[Path]) -> None:
    for checkpoint in checkpoints:
        try:
            _layout.remove(checkpoint)
        except OSError as failure:  # Wasted space is no reason to end the training.
            _log.warning("rank %d could not remove %s: %s", runtime.rank(), checkpoint, failure)

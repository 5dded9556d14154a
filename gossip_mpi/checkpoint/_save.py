"""Saving: every rank writes its part, and only then does the checkpoint count."""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gossip_mpi._job import runtime
from gossip_mpi._ops.averaging import check_same_steps
from gossip_mpi.checkpoint import _copies, _files, _layout, _restart, _state
from gossip_mpi.checkpoint._together import decided, in_stages, together
from gossip_mpi.errors import GossipError

_WHAT = "checkpoint.save"
_log = logging.getLogger(__name__)


def save(
    directory: str | os.PathLike[str],
    state: Mapping[str, Any],
    *,
    keep: int | None = 2,
    copies: int = 1,
) -> Path:
    """Writes a new checkpoint of all ranks inside `directory`, and returns its path.

    Every rank must call it, after the same number of optimizer steps. If it fails on one rank it
    raises on all, and neither that nor a kill harms the checkpoints before it. Under
    `gossip-mpi run --min-hosts`, it then raises `SystemExit` if the job restarts on more hosts.

    Args:
        directory: Is made if need be. Hosts need not share it.
        state: By name, objects with a `state_dict` (model, optimizer, scheduler, scaler, sampler)
            and plain values such as the epoch. The global random states are saved with them.
        keep: How many of the newest checkpoints to keep, or None for all. If they hold NaN, the
            last finite one is kept too.
        copies: On how many hosts each rank's part is written, so that with 2 any one disk may be
            lost. A copy shows that rank's weights and private keys to the other host.
    """
    checkpoint, restart = _save(directory, state, keep, copies)
    if restart:
        sys.exit(0)
    return checkpoint


@in_stages
def _save(
    directory: str | os.PathLike[str], state: Mapping[str, Any], keep: int | None, copies: int
) -> tuple[Path, bool]:
    def check() -> Path:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep must be 1 or more, or None to keep all, not {keep!r}")
        if type(copies) is not int or copies < 1:
            raise ValueError(f"copies must be 1 or more, not {copies!r}")
        return _state.check_arguments(directory, state)

    root = together(_WHAT, check, ValueError)
    given = decided(_WHAT, lambda: (keep, copies), _distinct)
    for name, values in zip(("keep", "copies"), given, strict=True):
        if len(values) > 1:
            raise ValueError(f"{name} must be the same on every rank, but they gave {values}")
    together(_WHAT, lambda: check_same_steps(_WHAT))
    rank = runtime.rank()

    found = _layout.survey(root, _WHAT)
    number = max([0, *found.finished, *found.unfinished, *found.damaged]) + 1
    checkpoint = _layout.folder(root, number)
    # One of the ranks that share a directory, its clerk, writes the manifest and removes files.
    clerk = together(_WHAT, lambda: _layout.begin(checkpoint)) or rank == 0

    def remove(numbers: list[int]) -> None:
        _remove(_layout.folder(root, old) for old in numbers if clerk)

    def write() -> dict[str, Any]:
        content, path = _state.capture(state), _layout.part(checkpoint, rank)
        _files.write(path, content)
        if not_finite := _state.not_finite(state, content):
            (checkpoint / _layout.NOT_FINITE).touch()
        _files.sync_directory(checkpoint)
        where = not_finite and f"{not_finite} on rank {rank}"
        listens = clerk or copies > 1
        return {"part": _layout.describe(checkpoint, rank), "listens": listens, "not finite": where}

    def finish() -> None:
        if not_finite:  # The host on which it was found may be lost.
            (checkpoint / _layout.NOT_FINITE).touch()
        _layout.finish(checkpoint, parts, rank, copies)

    try:
        # With copies, unfinished checkpoints stay until this one is done: an absent host may have
        # the manifest of one, and need its parts from these hosts.
        together(_WHAT, lambda: remove(found.unfinished if copies == 1 else []))
        entries, not_finite = decided(_WHAT, write, _tell_parts)
        parts = [_layout.Part(*entry) for entry in entries]
        if copies > 1:
            store = functools.partial(_layout.add_copy, checkpoint, rank)
            _copies.spread(_WHAT, checkpoint, parts, copies, store)
    except GossipError:
        remove([number])
        raise
    together(_WHAT, lambda: finish() if clerk else None)

    finite = found.last_finite() if not_finite else number
    if not_finite and rank == 0:
        advice = _layout.advice(root, finite)
        _log.warning(
            "%s is not finite: it has NaN or inf in %s. %s", checkpoint, not_finite, advice
        )
    finished = [*found.finished, number]
    oldest = finished[-keep] if keep and keep <= len(finished) else 0
    outdated = [old for old in finished + found.damaged if old < oldest and old != finite]
    together(_WHAT, lambda: remove(outdated + found.unfinished if copies > 1 else outdated))
    return checkpoint, _restart.is_due(_WHAT, root, number)


def _distinct(options: list[Any]) -> list[Any]:
    return [[[*set(values)] for values in zip(*options, strict=True)]] * len(options)


def _tell_parts(reports: list[dict[str, Any]]) -> list[Any]:
    parts = [report["part"] for report in reports]
    not_finite = next(filter(None, (report["not finite"] for report in reports)), None)
    return [(parts if report["listens"] else [], not_finite) for report in reports]


def _remove(checkpoints: Iterable[Path]) -> None:
    for checkpoint in checkpoints:
        try:
            _layout.remove(checkpoint)
        except OSError as failure:  # Wasted space is no reason to end the training.
            _log.warning("rank %d could not remove %s: %s", runtime.rank(), checkpoint, failure)

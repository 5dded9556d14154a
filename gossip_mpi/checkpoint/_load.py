"""Loading: find the newest checkpoint, verify it on every rank, and only then change anything."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from gossip_mpi._job import runtime
from gossip_mpi._ops.survival import atomic
from gossip_mpi.checkpoint import _layout, _state
from gossip_mpi.checkpoint._mean import Mean
from gossip_mpi.checkpoint._together import gathered, together

_WHAT = "checkpoint.load"
_log = logging.getLogger(__name__)


@atomic
def load(
    directory: str | os.PathLike[str], state: Mapping[str, Any], *, missing_ok: bool = False
) -> dict[str, Any] | None:
    """Restores the objects in `state` and the random states, and returns the saved plain values.

    Every rank must call it. If it fails on one rank it raises on all, and has changed nothing. On
    another number of ranks than saved it, each rank gets the average of the saved ones.

    Args:
        directory: The one given to `save`, for its newest checkpoint, or one checkpoint in it.
        state: The objects to restore, under the names they were saved with.
        missing_ok: Return None, instead of raising FileNotFoundError, if there is no checkpoint.
    """
    root = together(_WHAT, lambda: _state.check_arguments(directory, state), ValueError)
    checkpoint = _newest(root)
    if checkpoint is None:
        if missing_ok:
            return None
        raise FileNotFoundError(
            f"there is no checkpoint in {root}; pass missing_ok=True if this may be the first run"
        )

    parts = _manifest(checkpoint)
    resized = len(parts) != runtime.size()
    if resized:
        part = together(_WHAT, lambda: _average(checkpoint, parts, state))
    else:
        part = together(_WHAT, lambda: _own_part(checkpoint, parts))
    _state.restore(state, part, _WHAT)

    if runtime.rank() == 0:
        if resized:
            _log.warning("%s was saved by %d ranks: loaded their average", checkpoint, len(parts))
        if unused := sorted(part["kinds"].keys() - state.keys()):
            _log.warning("%s also holds %s, which state does not ask for", checkpoint, unused)
    return part["values"]


def _newest(root: Path) -> Path | None:
    finished, _ = _layout.survey(root, _WHAT)
    if finished:
        return _layout.folder(root, finished[-1])
    return root if any(gathered(_WHAT, lambda: _layout.holds_parts(root))) else None


def _manifest(checkpoint: Path) -> list[dict[str, Any]]:
    """Read by one rank, since a kill may have left some hosts without their copy."""
    path = checkpoint / _layout.MANIFEST
    visible = gathered(_WHAT, path.exists)
    if not any(visible):
        raise _layout.damaged(path, "is missing")
    reader = visible.index(True)
    reads = runtime.rank() == reader
    return gathered(_WHAT, lambda: _layout.read_manifest(checkpoint) if reads else [])[reader]


def _own_part(checkpoint: Path, parts: list[dict[str, Any]]) -> dict[str, Any]:
    rank = runtime.rank()
    _require(checkpoint, rank, "each rank must run on the host where it saved")
    return _layout.read_part(checkpoint, rank, parts[rank])


def _average(
    checkpoint: Path, parts: list[dict[str, Any]], state: Mapping[str, Any]
) -> dict[str, Any]:
    """A part made of the mean of all objects, rank 0's plain values, and no random states."""
    for rank in range(len(parts)):
        _require(checkpoint, rank, f"all {len(parts)} parts must be copied to every host first")
    # Ranks that shared one random state would draw the same numbers, so each keeps its own.
    generators = {name: item for name, item in state.items() if isinstance(item, torch.Generator)}
    mean = Mean("state")
    for rank, expected in reversed(list(enumerate(parts))):
        part = _layout.read_part(checkpoint, rank, expected)
        saved = part.pop("objects")
        mean.add({name: saved[name] for name in state if name in saved})
    own = {name: generator.get_state() for name, generator in generators.items()}
    return {**part, "objects": {**mean.result(), **own}, "random": None}


def _require(checkpoint: Path, rank: int, rule: str) -> None:
    path = _layout.part(checkpoint, rank)
    if not path.exists():
        raise _layout.damaged(path, f"is missing (if hosts share no file system, {rule})")

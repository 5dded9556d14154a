"""Loading: find the newest checkpoint, verify it on every rank, and only then change anything."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from gossip_mpi._job import runtime
from gossip_mpi.checkpoint import _layout, _state
from gossip_mpi.checkpoint._mean import Mean, ModelMean
from gossip_mpi.checkpoint._together import decided, in_stages, together

_WHAT = "checkpoint.load"
_log = logging.getLogger(__name__)


@in_stages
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
    found = _layout.survey(root, _WHAT)
    newest = max(found.finished + found.damaged, default=None)
    checkpoint = _choose(root, newest)
    if checkpoint is None:
        if missing_ok:
            return None
        raise FileNotFoundError(
            f"there is no checkpoint in {root}; pass missing_ok=True if this may be the first run"
        )

    size, parts = _manifest(checkpoint)
    means: dict[str, ModelMean] = {}
    if size == runtime.size():
        part = together(_WHAT, lambda: _own_part(checkpoint, parts[0]))
    else:
        part, means = together(_WHAT, lambda: _average(checkpoint, parts, state))
    _state.restore(state, part, _WHAT, then=[mean.settle for mean in means.values()])

    if runtime.rank() == 0:
        if size != runtime.size():
            _log.warning("%s was saved by %d ranks: loaded their average", checkpoint, size)
        if newest in found.not_finite:
            _log.warning(
                "%s is not finite. %s", checkpoint, _layout.advice(root, found.last_finite())
            )
        if unused := sorted(part["kinds"].keys() - state.keys()):
            _log.warning("%s also holds %s, which state does not ask for", checkpoint, unused)
    return part["values"]


def _choose(root: Path, newest: int | None) -> Path | None:
    if newest is None:
        return (
            root
            if _first_to_see(lambda: _layout.is_checkpoint(root, runtime.rank())) >= 0
            else None
        )
    checkpoint = _layout.folder(root, newest)
    together(_WHAT, lambda: _layout.check_none_inside(checkpoint) if runtime.rank() == 0 else None)
    return checkpoint


def _first_to_see(sees: Callable[[], bool]) -> int:
    """The lowest rank on which it is true, or -1."""
    return decided(_WHAT, sees, lambda seen: [seen.index(True) if any(seen) else -1] * len(seen))


def _manifest(checkpoint: Path) -> tuple[int, list[dict[str, Any]]]:
    """How many ranks saved it, and the entries of the parts that this rank reads."""
    path = checkpoint / _layout.MANIFEST
    # A kill may have left some hosts without their copy.
    if (reader := _first_to_see(path.exists)) < 0:
        raise _layout.damaged(path, "is missing")

    def deal(results: list[Any]) -> list[Any]:
        parts = results[reader]
        if len(parts) == len(results):
            return [(len(parts), [part]) for part in parts]
        return [(len(parts), parts)] * len(results)

    reads = runtime.rank() == reader
    return decided(_WHAT, lambda: reads and _layout.read_manifest(checkpoint), deal)


def _own_part(checkpoint: Path, expected: dict[str, Any]) -> dict[str, Any]:
    _require(checkpoint, runtime.rank(), "each rank must run on the host where it saved")
    return _layout.read_part(checkpoint, runtime.rank(), expected)


def _average(
    checkpoint: Path, parts: list[dict[str, Any]], state: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, ModelMean]]:
    """A part made of the mean of all objects, rank 0's plain values, and no random states."""
    for rank in range(len(parts)):
        _require(checkpoint, rank, f"all {len(parts)} parts must be copied to every host first")
    # Ranks that shared one random state would draw the same numbers, so each keeps its own.
    generators = {name: item for name, item in state.items() if isinstance(item, torch.Generator)}
    models = {n: ModelMean(f"state[{n!r}]", model) for n, model in _state.modules_in(state).items()}
    means = {name: models.get(name) or Mean(f"state[{name!r}]") for name in state}
    for rank, expected in reversed(list(enumerate(parts))):
        part = _layout.read_part(checkpoint, rank, expected)
        for name in means.keys() & part["objects"].keys():
            means[name].add(part["objects"][name])
    objects = {name: means[name].result() for name in means.keys() & part["objects"].keys()}
    objects |= {name: generator.get_state() for name, generator in generators.items()}
    return {**part, "objects": objects, "random": None}, models


def _require(checkpoint: Path, rank: int, rule: str) -> None:
    path = _layout.part(checkpoint, rank)
    if not path.exists():
        raise _layout.damaged(path, f"is missing (if hosts share no file system, {rule})")

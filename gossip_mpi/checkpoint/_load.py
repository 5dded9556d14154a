"""Loading: find the newest checkpoint, verify it on every rank, and only then change anything."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from gossip_mpi._job import runtime
from gossip_mpi.checkpoint import _copies, _layout, _restart, _state
from gossip_mpi.checkpoint._layout import Part
from gossip_mpi.checkpoint._mean import Mean, ModelMean
from gossip_mpi.checkpoint._together import decided, from_rank_0, in_stages, together
from gossip_mpi.errors import GossipError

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
    _restart.before_load(_WHAT, root, newest)
    checkpoint = _choose(root, newest)
    if checkpoint is None:
        if missing_ok:
            return None
        raise FileNotFoundError(
            f"there is no checkpoint in {root}; pass missing_ok=True if this may be the first run"
        )

    size, copies, parts = _manifest(checkpoint)
    if copies > 1 and newest is not None:
        mend = functools.partial(_mend, checkpoint, list(parts.values()), copies)
        _copies.spread(_WHAT, checkpoint, list(parts.values()), copies, mend)
    means: dict[str, ModelMean] = {}
    if size == runtime.size():
        read = functools.partial(_layout.read_part, checkpoint)
        part = _copies.fetch(_WHAT, checkpoint, parts[runtime.rank()], read)
    else:
        # The ranks of a replica hold different shards, so each shard is averaged separately.
        places = runtime.replica_size()
        for place in range(places):
            ranks = range(place % size, size, places)
            found_there = _average(checkpoint, ranks, parts, state)
            if place == runtime.rank() % places:
                part, means = found_there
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


def _manifest(checkpoint: Path) -> tuple[int, int, dict[int, Part]]:
    """How many ranks saved it, on how many hosts each, and the parts that this rank may read."""
    path = checkpoint / _layout.MANIFEST
    # A job that was killed during a save may have left some hosts without the manifest.
    if (reader := _first_to_see(path.exists)) < 0:
        raise _layout.damaged(path, "is missing")

    def deal(results: list[Any]) -> list[Any]:
        (parts, copies), ranks = results[reader], range(len(results))
        if copies > 1:
            shares = [parts for _ in ranks]
        elif len(parts) == len(ranks):
            shares = [[part] for part in parts]
        else:
            shares = [[] if rank else parts for rank in ranks]
        return [(len(parts), copies, share) for share in shares]

    reads = runtime.rank() == reader
    size, copies, share = decided(_WHAT, lambda: reads and _layout.read_manifest(checkpoint), deal)
    return size, copies, {entry[0]: Part(*entry) for entry in share}


def _mend(checkpoint: Path, parts: list[Part], copies: int, lost: Part, file: BinaryIO) -> None:
    """Replaces a copy that was lost with its host, so that losing another host does no harm."""
    try:
        _layout.begin(checkpoint)
        _layout.add_copy(checkpoint, runtime.rank(), lost, file)
        _layout.finish(checkpoint, parts, runtime.rank(), copies)
    except OSError as failure:
        _log.warning("rank %d could not add a copy to %s: %s", runtime.rank(), checkpoint, failure)


def _average(
    checkpoint: Path, ranks: range, parts: dict[int, Part], state: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, ModelMean]]:
    """One part with the mean of these ranks' objects, the first one's values and no random state.

    Rank 0 reads each saved part once, and sends the result to all.
    """
    modules = _state.modules_in(state)
    models = together(_WHAT, lambda: {n: ModelMean(f"state[{n!r}]", m) for n, m in modules.items()})
    means = {name: models.get(name) or Mean(f"state[{name!r}]") for name in state}
    last: dict[str, Any] = {}

    def add(entry: Part, file: BinaryIO) -> None:
        last.update(_layout.read_part(checkpoint, entry, file))
        for name in means.keys() & last["objects"].keys():
            means[name].add(last["objects"][name], last.get("weight", 1.0))

    def result() -> Any:
        objects = {name: means[name].result() for name in means.keys() & last["objects"].keys()}
        findings = {name: model.findings for name, model in models.items()}
        return {**last, "objects": objects, "random": None}, findings

    def adopt() -> None:
        if names := sorted((part["kinds"].keys() - part["objects"].keys()) & state.keys()):
            raise GossipError(f"rank 0 takes the average, so its state must hold {names} too")
        for name in models.keys() & findings.keys():
            models[name].findings = findings[name]
        # Ranks that shared one random state would draw the same numbers, so each keeps its own.
        for name, item in state.items():
            if isinstance(item, torch.Generator):
                part["objects"][name] = item.get_state()

    for rank in reversed(ranks):
        _copies.fetch(_WHAT, checkpoint, None if runtime.rank() else parts[rank], add)
    part, findings = from_rank_0(_WHAT, result)
    together(_WHAT, adopt)
    return part, models

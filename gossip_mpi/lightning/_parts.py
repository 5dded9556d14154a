"""Each rank's own checkpoint, in a folder beside the one that holds the mean model."""

from __future__ import annotations

import logging
import os
import uuid
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from gossip_mpi._job import runtime
from gossip_mpi._ops import everyone
from gossip_mpi._ops.objects import allgather_object, broadcast_object

_log = logging.getLogger(__name__)


def folder(path: Any) -> str:
    # A "last.ckpt" may be a link.
    return f"{os.path.realpath(path) if os.path.islink(path) else path}.ranks"


def save(io: Any, path: Any, own: dict[str, Any], options: Any) -> dict[str, Any]:
    """Writes this rank's part, and returns what the main checkpoint must hold to find the parts.

    Each save uses new file names, so the checkpoint that it replaces stays whole meanwhile.
    """
    entry = {"name": broadcast_object(uuid.uuid4().hex), "size": runtime.size()}
    io.save_checkpoint(own, _part(path, entry["name"]), storage_options=options)
    everyone.barrier()
    return entry


def remove_others(path: Any, entry: dict[str, Any]) -> None:
    """Removes this rank's parts of the checkpoints that had this path before."""
    everyone.barrier()
    files, ending = get_filesystem(path), _part(path, "").rpartition("/")[2]
    for file in files.ls(folder(path), detail=False) if files.exists(folder(path)) else ():
        if file.endswith(ending) and entry["name"] not in file:
            files.rm(file)


def load(io: Any, path: Any, entry: dict[str, Any], **options: Any) -> dict[str, Any] | None:
    part = _part(path, entry["name"])
    found = allgather_object(get_filesystem(part).exists(part))
    if entry["size"] == runtime.size() and all(found):
        return io.load_checkpoint(part, **options)
    if runtime.rank() == 0:
        _log.warning(
            "%s, so every rank resumes from the mean model and rank 0's optimizer",
            f"{path} was saved by {entry['size']} ranks"
            if entry["size"] != runtime.size()
            else f"{folder(path)} lacks the part of rank {found.index(False)}",
        )
    return None


def _part(path: Any, name: Any) -> str:
    return f"{folder(path)}/{name}-rank-{runtime.rank():05}.pt"

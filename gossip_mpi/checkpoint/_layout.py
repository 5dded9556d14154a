"""The files of a checkpoint, as docs/checkpoints.md describes them.

No rank relies on seeing what another wrote, so hosts need not share a file system: a checkpoint is
finished if any rank sees its manifest, which is written only after every part is on disk.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
from pathlib import Path
from typing import Any

from gossip_mpi.checkpoint import _files
from gossip_mpi.checkpoint._together import gathered
from gossip_mpi.errors import GossipError

FORMAT = "gossip_mpi checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
MARKER = "unfinished"
_FOLDER = re.compile(r"gossip-([0-9]{6}|[1-9][0-9]{6,})")
_PART = re.compile(r"rank-[0-9]{5,}\.pt")
_DRAFT = re.compile(r"manifest-[0-9]+\.tmp")


def folder(directory: Path, number: int) -> Path:
    return directory / f"gossip-{number:06d}"


def part(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"rank-{rank:05d}.pt"


def holds_parts(directory: Path) -> bool:
    return any(map(_PART.fullmatch, _names(directory)))


def survey(directory: Path, what: str) -> tuple[list[int], list[int]]:
    """The numbers of the finished and of the unfinished checkpoints that any rank sees."""
    views = gathered(what, lambda: _look(directory))
    seen = {(number, sign) for view in views for number, sign in view}
    numbers = sorted({number for number, _ in seen})
    # Parts with neither manifest nor marker were finished once: loading must name the loss.
    finished = [
        number
        for number in numbers
        if (number, MANIFEST) in seen
        or ((number, "parts") in seen and (number, MARKER) not in seen)
    ]
    return finished, [number for number in numbers if number not in finished]


def begin(checkpoint: Path) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / MARKER).touch()
    _files.sync_directory(checkpoint)


def finish(checkpoint: Path, parts: list[dict[str, Any]], rank: int) -> None:
    """Ranks that share a file system may race here, since they all write the same bytes."""
    if not (checkpoint / MANIFEST).exists():
        manifest = {"format": FORMAT, "version": VERSION, "size": len(parts), "parts": parts}
        draft = checkpoint / f"manifest-{rank}.tmp"
        with _files.durable(draft) as file:
            file.write(json.dumps(manifest, indent=2).encode() + b"\n")
        draft.replace(checkpoint / MANIFEST)
    _files.sync_directory(checkpoint)
    _files.sync_directory(checkpoint.parent)
    (checkpoint / MARKER).unlink(missing_ok=True)


def remove(checkpoint: Path) -> None:
    """Removes only files that we wrote. Other ranks may be removing them at the same time."""
    if checkpoint.is_symlink():
        return
    ours = [name for name in _names(checkpoint) if _PART.fullmatch(name) or _DRAFT.fullmatch(name)]
    for name in (MANIFEST, *ours, MARKER):
        (checkpoint / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Gone already, or the user keeps something in it.
        checkpoint.rmdir()


def read_manifest(checkpoint: Path) -> list[dict[str, Any]]:
    """The length and checksum of each rank's part."""
    path = checkpoint / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError(f"its format is {manifest['format']!r}")
        if manifest["version"] != VERSION:
            raise GossipError(
                f"{path} has format version {manifest['version']!r}, but this gossip_mpi reads "
                f"only version {VERSION}: upgrade gossip_mpi"
            )
        parts = [{"bytes": one["bytes"], "sha256": one["sha256"]} for one in manifest["parts"]]
        if not parts or len(parts) != manifest["size"]:
            raise ValueError(f"it lists {len(parts)} parts for {manifest['size']} ranks")
    except (ValueError, KeyError, TypeError) as failure:
        raise damaged(path, f"is damaged ({type(failure).__name__}: {failure})") from failure
    return parts


def read_part(checkpoint: Path, rank: int, expected: dict[str, Any]) -> dict[str, Any]:
    path = part(checkpoint, rank)
    found = _files.fingerprint(path)
    if found["bytes"] != expected["bytes"]:
        raise damaged(path, f"is damaged ({found['bytes']} bytes instead of {expected['bytes']})")
    if found != expected:
        raise damaged(path, f"is damaged (its checksum is not the one in {MANIFEST})")
    try:
        return _files.read(path)
    except Exception as failure:
        # Torch's own message would advise loading it unsafely.
        raise damaged(path, "cannot be read as tensors and plain values") from failure


def damaged(path: Path, problem: str) -> GossipError:
    return GossipError(
        f"{path} {problem}. Restore that file, or move {path.parent} away to resume from the "
        "checkpoint before it."
    )


def _look(directory: Path) -> list[tuple[int, str]]:
    signs = []
    for name in _names(directory):
        if match := _FOLDER.fullmatch(name):
            files = _names(directory / name)
            signs.append((int(match[1]), "folder"))
            signs += [(int(match[1]), sign) for sign in (MANIFEST, MARKER) if sign in files]
            if any(map(_PART.fullmatch, files)):
                signs.append((int(match[1]), "parts"))
    return signs


def _names(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError as failure:
        # NFS says ESTALE of a directory that another host has just removed.
        if failure.errno in (errno.ENOENT, errno.ESTALE):
            return []
        raise

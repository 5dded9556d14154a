"""The files of a checkpoint, as docs/checkpoints.md describes them.

Each rank writes one file, its *part*. No rank relies on seeing what another wrote, so hosts need
not share a file system: a checkpoint is finished if any rank sees its manifest, which is written
only after every part is on disk.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gossip_mpi.checkpoint import _files
from gossip_mpi.checkpoint._together import decided
from gossip_mpi.errors import GossipError

FORMAT = "gossip_mpi checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
UNFINISHED = "unfinished"
NOT_FINITE = "not-finite"
_FOLDER = re.compile(r"gossip-([0-9]{6}|[1-9][0-9]{6,})")
_PART = re.compile(r"rank-([0-9]{5,})\.pt")
_DRAFT = re.compile(r"(manifest|copy)-[0-9]+\.tmp")


def folder(directory: Path, number: int) -> Path:
    return directory / f"gossip-{number:06d}"


def part(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"rank-{rank:05d}.pt"


class Part(NamedTuple):
    """An entry of the manifest."""

    rank: int
    length: int
    sha256: str


def describe(checkpoint: Path, rank: int) -> Part:
    with part(checkpoint, rank).open("rb") as file:
        return Part(rank, *_files.fingerprint(file))


def parts_in(checkpoint: Path) -> list[int]:
    return [int(match[1]) for match in map(_PART.fullmatch, _names(checkpoint)) if match]


class Survey(NamedTuple):
    """The numbers of the checkpoints that any rank sees, by state, in ascending order."""

    finished: list[int]
    unfinished: list[int]
    # Neither a manifest nor an "unfinished" marker: files are lost, which loading must report.
    damaged: list[int]
    not_finite: list[int]

    def last_finite(self) -> int | None:
        return max(set(self.finished) - set(self.not_finite), default=None)


def survey(directory: Path, what: str) -> Survey:
    def join(views: list[Any]) -> list[Any]:
        there, finished, marked, not_finite = (set().union(*s) for s in zip(*views, strict=True))
        found = finished, marked - finished, there - marked - finished, not_finite
        return [[sorted(numbers) for numbers in found]] * len(views)

    return Survey(*decided(what, lambda: _look(directory), join))


def is_checkpoint(path: Path, rank: int) -> bool:
    """Whether `path` is a single checkpoint, the remains of one, or a dangling link."""
    if not path.exists():
        return path.is_symlink()
    return bool(_FOLDER.fullmatch(path.resolve().name)) or any(
        part(path, r).exists() for r in (0, rank)
    )


def check_none_inside(newest: Path) -> None:
    """Raises if the latest save may lie inside another checkpoint, where `survey` misses it."""
    manifest = newest / MANIFEST
    for name in filter(_FOLDER.fullmatch, _names(newest.parent)):
        for inner in (newest.parent / name).glob(f"gossip-[0-9]*/{MANIFEST}"):
            later = manifest.exists() and inner.stat().st_mtime > manifest.stat().st_mtime
            if name == newest.name or later:
                raise GossipError(
                    f"{inner.parent} was saved inside another checkpoint, and may be the newest. "
                    f"Load it by its path, or move it away to resume from {newest}."
                )


def begin(checkpoint: Path) -> bool:
    """Makes the checkpoint's folder. Of the ranks that share it, only its maker gets True."""
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    # The marker comes first, outside the folder, since an unmarked empty folder counts as damaged.
    _marker(checkpoint).touch()
    try:
        checkpoint.mkdir()
    except FileExistsError:
        return False
    _files.sync_directory(checkpoint.parent)
    return True


def add_copy(checkpoint: Path, rank: int, entry: Part, source: BinaryIO) -> None:
    draft = checkpoint / f"copy-{rank}.tmp"
    with _files.durable(draft) as file:
        shutil.copyfileobj(source, file)
    draft.replace(part(checkpoint, entry.rank))
    _files.sync_directory(checkpoint)


def finish(checkpoint: Path, parts: list[Part], rank: int, copies: int = 1) -> None:
    entries = [{"bytes": one.length, "sha256": one.sha256} for one in parts]
    manifest = {"format": FORMAT, "version": VERSION, "size": len(parts), "parts": entries}
    if copies > 1:
        manifest["copies"] = copies
    draft = checkpoint / f"manifest-{rank}.tmp"
    with _files.durable(draft) as file:
        file.write(json.dumps(manifest, indent=2).encode() + b"\n")
    draft.replace(checkpoint / MANIFEST)
    _files.sync_directory(checkpoint)
    _marker(checkpoint).unlink(missing_ok=True)


def remove(checkpoint: Path) -> None:
    """Removes only files that we wrote."""
    if checkpoint.is_symlink():
        return
    ours = [name for name in _names(checkpoint) if _PART.fullmatch(name) or _DRAFT.fullmatch(name)]
    for name in (MANIFEST, *ours, NOT_FINITE, UNFINISHED):
        (checkpoint / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Gone already, or the user keeps something in it.
        checkpoint.rmdir()
    if not checkpoint.exists():
        _marker(checkpoint).unlink(missing_ok=True)


def read_manifest(checkpoint: Path) -> tuple[list[Part], int]:
    """The parts, and on how many hosts each is to be."""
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
        parts = [Part(r, one["bytes"], one["sha256"]) for r, one in enumerate(manifest["parts"])]
        copies = int(manifest.get("copies", 1))
        if not parts or len(parts) != manifest["size"]:
            raise ValueError(f"it lists {len(parts)} parts for {manifest['size']} ranks")
    except (ValueError, KeyError, TypeError) as failure:
        raise damaged(path, f"is damaged ({type(failure).__name__}: {failure})") from failure
    return parts, copies


@contextlib.contextmanager
def verified(checkpoint: Path, expected: Part, received: BinaryIO | None) -> Iterator[BinaryIO]:
    """The part as it was `received`, or else its file."""
    path = part(checkpoint, expected.rank)
    if not (received or path.exists()):
        raise damaged(path, "is missing, and no other rank has a copy of it")
    with contextlib.nullcontext(received) if received else path.open("rb") as file:
        length, checksum = _files.fingerprint(file)
        if length != expected.length:
            raise damaged(path, f"is damaged ({length} bytes instead of {expected.length})")
        if checksum != expected.sha256:
            raise damaged(path, f"is damaged (its checksum is not the one in {MANIFEST})")
        yield file


def read_part(checkpoint: Path, entry: Part, file: BinaryIO) -> dict[str, Any]:
    path = part(checkpoint, entry.rank)
    try:
        return _files.read(file)
    except Exception as failure:
        # Torch's own message would advise loading it unsafely.
        raise damaged(path, "cannot be read as tensors and plain values") from failure


def damaged(path: Path, problem: str) -> GossipError:
    return GossipError(
        f"{path} {problem}. Restore that file, or move {path.parent} away to resume from the "
        "checkpoint before it."
    )


def advice(directory: Path, last_finite: int | None) -> str:
    if last_finite is None:
        return "There is no finite checkpoint to go back to."
    return f"The last finite one is kept: load {folder(directory, last_finite)} to go back."


def _marker(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(f".{UNFINISHED}")


def _look(directory: Path) -> list[list[int]]:
    """Asks for files by name, since a listing of a checkpoint grows with the number of ranks."""
    names = {name.removesuffix(f".{UNFINISHED}") for name in _names(directory)}
    there = [int(match[1]) for match in map(_FOLDER.fullmatch, names) if match]
    finished, marked, not_finite = (
        [number for number in there if os.path.exists(folder(directory, number) / name)]
        for name in (MANIFEST, UNFINISHED, NOT_FINITE)
    )
    marked += [number for number in there if _marker(folder(directory, number)).exists()]
    return [there, finished, marked, not_finite]


def _names(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError as failure:
        # NFS says ESTALE of a directory that another host has just removed.
        if failure.errno in (errno.ENOENT, errno.ESTALE):
            return []
        raise

"""Reads run logs, of this and every earlier version. It needs neither torch nor MPI."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gossip_mpi.errors import GossipError

NAME = "gossip_mpi run log"
VERSION = 1
MOST_BYTES = 500_000_000

_NUMBER = int, float
_HEADER = {"rank": int, "size": int, "time": _NUMBER} | dict.fromkeys(
    ("host", "algorithm", "topology"), str
)
_RECORD = (
    dict.fromkeys(("step", "steps"), int)
    | dict.fromkeys(("seconds", "computing", "waiting", "in_flight"), _NUMBER)
    | dict.fromkeys(("values", "waiting_for", "sent", "received"), dict)
)


@dataclass
class RankLog:
    # That of the last start that recorded something, and the first step that it recorded.
    header: dict[str, Any] = field(default_factory=dict)
    first_step: int = 0
    records: list[dict[str, Any]] = field(default_factory=list)
    damaged_lines: int = 0

    def forget_from(self, step: int) -> None:
        self.records = [record for record in self.records if record["step"] < step]


def path(directory: Path, rank: int) -> Path:
    return directory / f"rank-{rank:05}.jsonl"


def read(directory: Path) -> dict[int, RankLog]:
    """Each rank's records. Steps that were taken again, after a resume, count as last taken."""
    if not directory.is_dir():
        raise GossipError(f"{directory} is not a directory; give the one that gm.RunLog wrote to")
    paths = sorted(directory.glob("rank-*.jsonl"))
    if sum(file.stat().st_size for file in paths) > MOST_BYTES:
        raise GossipError(
            f"the logs in {directory} hold more than {MOST_BYTES // 10**6} MB; copy the first "
            "lines of each file to another directory, and call record() less often next time"
        )
    logs = {log.header["rank"]: log for log in map(_read_file, paths) if log.records}
    if not logs:
        raise GossipError(
            f"{directory} has no rank-*.jsonl with a step in it; give the directory that "
            "gm.RunLog wrote to, and call its record() after step()"
        )
    latest = max(logs.values(), key=lambda log: log.header["time"])
    for rank, log in logs.items():
        if rank >= latest.header["size"]:
            log.forget_from(latest.first_step)
    return {rank: log for rank, log in sorted(logs.items()) if log.records}


def _read_file(file: Path) -> RankLog:
    log, started = RankLog(), None
    with file.open("rb") as lines:
        for line in filter(bytes.strip, lines):
            try:
                entry = json.loads(line)
            except ValueError:
                entry = None
            is_header = isinstance(entry, dict) and entry.get("format") == NAME
            if is_header and entry.get("version") not in range(1, VERSION + 1):
                raise GossipError(
                    f"{file} has version {entry.get('version')}, and this release reads up to "
                    f"{VERSION}; upgrade gossip_mpi"
                )
            if _has(entry, _HEADER):
                started = entry
            elif _has(entry, _RECORD) and (started or log.header):
                if started:
                    log.header, log.first_step, started = started, entry["step"], None
                    log.forget_from(log.first_step)
                log.records.append(entry | {"size": log.header["size"]})
            else:
                log.damaged_lines += 1
    return log


def _has(entry: Any, fields: dict[str, Any]) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(entry.get(name), kind) for name, kind in fields.items()
    )

"""One rank's timeline, in the JSON array form of the Trace Event Format."""

from __future__ import annotations

import json
import time
from collections import deque
from pathlib import Path
from typing import Any

from gossip_mpi._engine.trace import TRACK


class Timeline:
    def __init__(self, path: Path, rank: int) -> None:
        self._file = path.open("wb", buffering=0)
        self._rank = rank
        # With the time of day, the timelines of several ranks line up.
        self._offset = time.time() - time.monotonic()
        self._pending: deque[tuple[str, str, float, float]] = deque()
        self._tracks: dict[str, int] = {}
        name = self._event("M", "process_name", args={"name": f"rank {rank}"})
        self._file.write(f"[{name},\n{self._new_track(TRACK)}".encode())

    def add(self, track: str, name: str, began: float, ended: float) -> None:
        """Any thread may call this."""
        self._pending.append((track, name, began, ended))

    def flush(self) -> None:
        events = []
        while self._pending:
            track, name, *times = self._pending.popleft()
            if track not in self._tracks:
                events.append(self._new_track(track))
            began, ended = (round((at + self._offset) * 1e6) for at in times)
            tid = self._tracks[track]
            events.append(self._event("X", name, tid=tid, ts=began, dur=ended - began))
        self._file.write("".join(f",\n{event}" for event in events).encode())

    def close(self) -> None:
        """Viewers also open a file that a crash has left without its last bracket."""
        with self._file:
            self.flush()
            self._file.write(b"]\n")

    def _new_track(self, track: str) -> str:
        self._tracks[track] = tid = 1 + len(self._tracks)
        return self._event("M", "thread_name", tid=tid, args={"name": track})

    def _event(self, phase: str, name: str, **fields: Any) -> str:
        # Process 0 means the idle task to a viewer.
        return json.dumps({"ph": phase, "name": name, "pid": 1 + self._rank, **fields})

"""Names stretches of a step, for torch.profiler and for timelines."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from gossip_mpi._transport.meter import Listener

TRACK = "training"
listeners: list[Listener] = []
UNOBSERVED = contextlib.nullcontext()


def span(name: str) -> contextlib.AbstractContextManager[object]:
    # A marker that nobody records would still cost more than a small bucket's arithmetic.
    if listeners or torch.autograd._profiler_enabled():
        return _observed(name)
    return UNOBSERVED


@contextlib.contextmanager
def _observed(name: str) -> Iterator[None]:
    began = time.monotonic()
    with torch.profiler.record_function(f"gossip_mpi.{name}"):
        yield
    ended = time.monotonic()
    for listener in listeners:
        listener(TRACK, name, began, ended)

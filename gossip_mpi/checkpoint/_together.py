"""Turns a failure on one rank into the same error on all, so that none is left waiting."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from gossip_mpi._ops.everyone import allgather_objects
from gossip_mpi.errors import GossipError

T = TypeVar("T")


def together(what: str, action: Callable[[], T], error: type[Exception] = GossipError) -> T:
    """Runs `action` on every rank, and returns this rank's result once all have succeeded."""
    cause = problem = None
    try:
        result = action()
    except Exception as failure:
        cause = failure
        explained = isinstance(failure, (GossipError, OSError, error))
        problem = str(failure) if explained else f"{type(failure).__name__}: {failure}"
    problems = allgather_objects(problem, what)
    failed = [rank for rank, text in enumerate(problems) if text is not None]
    if failed:
        others = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
        raise error(f"{what} failed on rank {failed[0]}{others}: {problems[failed[0]]}") from cause
    return result


def gathered(what: str, action: Callable[[], T]) -> list[T]:
    """Every rank's result of `action`, which JSON must be able to hold."""
    return allgather_objects(together(what, action), what)

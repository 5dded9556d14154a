"""What lets the library and its user go on after a rank has died. See docs/reliability.md."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from gossip_mpi._job import runtime
from gossip_mpi._ops.calls import begin_sequence, end_sequence
from gossip_mpi.errors import Interrupted
from gossip_mpi.topology import Topology
from gossip_mpi.topology._builtin import resolve
from gossip_mpi.topology._derived import shrunk

P = ParamSpec("P")
T = TypeVar("T")

# The fewest ranks that go on, and what saves and ends the job below that.
floor: tuple[int, Callable[[], object]] | None = None


def on_loss(callback: Callable[[list[int]], object]) -> None:
    """Calls `callback(lost)` on this rank after each loss, if the job survives it.

    `lost` has the numbers that the dead ranks began with, and `gm.rank()` and `gm.size()` are
    already the new ones. It runs inside one of the library's calls, and must not communicate.
    """
    if not callable(callback):
        raise TypeError(f"on_loss got {callback!r}; give a function of the list of lost ranks")
    if recovery := runtime.world().recovery:
        recovery.callbacks.append(callback)


def current(topology: Topology | str) -> Topology:
    """The topology for the ranks that are left, from one for the job at any earlier size."""
    job = runtime.world()
    if not job.recovery or not job.recovery.era:
        return resolve(topology, job.size)
    eras = job.recovery.eras
    size = getattr(topology, "size", len(eras[0]))
    then = next((members for members in eras if len(members) == size), eras[-1])
    return shrunk(resolve(topology, len(then)), tuple(map(then.index, eras[-1])))


def atomic(action: Callable[P, T]) -> Callable[P, T]:
    """Makes a function of several collective calls start again, on all ranks, after a loss.

    Each call succeeds on all survivors or on none. So the first that the loss undoes is the same
    on all, and every rank makes exactly one such call before it starts again.
    """

    @functools.wraps(action)
    def again_if_need_be(*arguments: P.args, **options: P.kwargs) -> T:
        recovery = runtime.world().recovery
        if not recovery or recovery.required_era is not None:
            return action(*arguments, **options)
        what = action.__name__.strip("_")
        while True:
            recovery.required_era = begin_sequence(what)
            try:
                return _attempt(functools.partial(action, *arguments, **options), what)
            except Interrupted:
                continue
            finally:
                recovery.required_era = None

    return again_if_need_be


def _attempt(action: Callable[[], T], what: str) -> T:
    try:
        result = action()
    except Interrupted as interruption:
        if not interruption.in_a_call:
            end_sequence(what)
        raise
    except Exception:
        # It may only be the work of rank numbers that have changed under it.
        end_sequence(what)
        raise
    end_sequence(what)
    return result


def stop_if_too_few() -> None:
    """Every rank calls this, at one point."""
    if floor and atomic(runtime.size)() < floor[0]:
        floor[1]()

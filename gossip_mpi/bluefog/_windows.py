"""BlueFog's windows: native ones, by name, on the global topology."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial

from torch import Tensor

import gossip_mpi as gm
from gossip_mpi._ops import averaging
from gossip_mpi._ops.windows.server import Kind
from gossip_mpi.bluefog import _job
from gossip_mpi.bluefog._handles import blocking, start

Weights = dict[int, float]


class _Window(gm.Window):
    # In BlueFog an inbox's associated p starts at 0, even where its tensor starts as a copy.
    _weight_of_a_copy = 0.0

    def _sum(self, terms: list[tuple[float, Tensor]]) -> Tensor:
        # For a plain mean BlueFog adds and then divides, which rounds less. 16 bits could overflow.
        if terms[1:] and {w for w, _ in terms} == {1 / len(terms)} and terms[0][1].itemsize > 2:
            return super()._sum([(1, tensor) for _, tensor in terms]).div_(len(terms))
        return super()._sum(terms)


def win_create(tensor: Tensor, name: str, zero_init: bool = False) -> bool:
    """Every rank calls it. Inboxes start as copies of this rank's tensor, or as zero."""
    job = _job.job()
    averaging.check_same([("the name", repr(name))], "win_create")
    if name in job.windows:
        raise ValueError(f"a window named {name!r} exists already; free it first")
    job.windows[name] = _Window(tensor, job.neighbors, zero=zero_init)
    return True


def win_free(name: str | None = None) -> bool:
    """Frees one window, or all. Every rank calls it."""
    for each in get_current_created_window_names() if name is None else [name]:
        _window(each).free()
        del _job.job().windows[each]
    return True


def get_current_created_window_names() -> list[str]:
    return sorted(_job.job().windows)


def win_put_nonblocking(
    tensor: Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights | None = None,
    require_mutex: bool = False,
) -> int:
    """Overwrites this rank's inbox at each destination, then scales `tensor` by `self_weight`."""
    return _write(Kind.PUT, tensor, name, self_weight, dst_weights, require_mutex)


def win_accumulate_nonblocking(
    tensor: Tensor,
    name: str,
    self_weight: float | None = None,
    dst_weights: Weights | None = None,
    require_mutex: bool = False,
) -> int:
    """As `win_put`, but adds to the inboxes."""
    return _write(Kind.ACCUMULATE, tensor, name, self_weight, dst_weights, require_mutex)


def win_get_nonblocking(
    name: str, src_weights: Weights | None = None, require_mutex: bool = False
) -> int:
    """Fills this rank's inboxes with weight × the sources' tensors."""
    begin = partial(_window(name).get, src_weights, exclusive=require_mutex, async_op=True)
    return start("WIN_GET", name, begin, lambda _: True)


win_put = blocking(win_put_nonblocking)
win_accumulate = blocking(win_accumulate_nonblocking)
win_get = blocking(win_get_nonblocking)


def win_update(
    name: str,
    self_weight: float | None = None,
    neighbor_weights: Weights | None = None,
    reset: bool = False,
    clone: bool = False,
    require_mutex: bool = False,
) -> Tensor:
    """The weighted sum of the tensor and its inboxes, in place unless `clone`."""
    window = _window(name)
    with window.lock([gm.rank()] if require_mutex else []):
        return window.update(self_weight, neighbor_weights, reset=reset, in_place=not clone)


def win_update_then_collect(name: str, require_mutex: bool = True) -> Tensor:
    """Moves all that the inboxes hold into the tensor."""
    ones = dict.fromkeys(_job.in_neighbor_ranks(), 1.0)
    return win_update(name, 1.0, ones, reset=True, require_mutex=require_mutex)


def get_win_version(name: str) -> dict[int, int]:
    """For each in-neighbor, 0 if its inbox has been read since it was last written."""
    return _window(name).unread()


@contextlib.contextmanager
def win_mutex(name: str, for_self: bool = False, ranks: list[int] | None = None) -> Iterator[None]:
    """Holds the locks of `ranks`, by default the out-neighbors, or this rank's own."""
    others = _job.out_neighbor_ranks() if ranks is None else ranks
    with _window(name).lock([gm.rank()] if for_self else others):
        yield


def win_associated_p(name: str) -> float:
    return _window(name).weight


def turn_on_win_ops_with_associated_p() -> None:
    _job.job().windows_weigh = True


def turn_off_win_ops_with_associated_p() -> None:
    _job.job().windows_weigh = False


def _window(name: str) -> gm.Window:
    job = _job.job()
    if name not in job.windows:
        raise ValueError(f"there is no window {name!r} among {sorted(job.windows)}; create it")
    job.windows[name]._weighs = job.windows_weigh
    return job.windows[name]


def _write(
    kind: Kind, tensor: Tensor, name: str, keep: float | None, weights: Weights | None, mutex: bool
) -> int:
    begin = partial(_window(name)._send, kind, tensor, weights, 1 if keep is None else keep, mutex)
    return start(f"WIN_{kind.name}", name, begin, lambda _: True)

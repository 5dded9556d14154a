"""Averaging in which no rank waits for another."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from gossip_mpi._job import runtime
from gossip_mpi._ops import collectives, everyone
from gossip_mpi._ops.windows.server import Kind
from gossip_mpi._ops.windows.window import Window
from gossip_mpi._transport.channel import Task
from gossip_mpi.topology import Topology

# A rank stops sending at this weight, which would underflow if it received nothing.
_LEAST_WEIGHT = 1e-4
_PAUSE_SECONDS = 0.002


class PushSum:
    """Each rank holds a `mass` and a `weight`, and passes shares of both on at its own speed.

    The sums of both over all ranks, with what is on its way, never change, so every rank's
    `value` tends to the mean of the first tensors. Every rank builds, drains and frees it.

    Example:
        ```python
        average = gm.PushSum(x, "one-peer-exponential")
        for _ in range(100):
            average.step()
        average.drain()
        ```
    """

    def __init__(self, tensor: Tensor, topology: Topology | str) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"PushSum got a {type(tensor).__name__}; give a torch tensor")
        inexact = tensor.is_floating_point() or tensor.is_complex()
        dtype = collectives.wide(tensor.dtype) if inexact else torch.float64
        self._topology = runtime.world().recovery.topology(topology)
        self._window = Window(tensor.detach().to(dtype, copy=True), self._topology, zero=True)
        self._sent: dict[int, Task] = {}
        self._steps = 0
        reason = f"rank {runtime.rank()} has dropped its PushSum"
        weakref.finalize(self, self._window._server.channel.close_soon, reason).atexit = False
        runtime.world().recovery.watch(self._restart)

    def _restart(self) -> None:
        """Starts anew from each survivor's value, since the dead took mass and weight along."""
        self.mass.data.div_(self.weight)
        self._window._server.weight, self._sent = 1.0, {}

    @property
    def mass(self) -> Tensor:
        """This rank's share of the sum. What you add to it is added to the sum."""
        return self._window.tensor

    @property
    def weight(self) -> float:
        return self._window.weight

    @property
    def value(self) -> Tensor:
        return self.mass / self.weight

    def step(self) -> None:
        """Takes in what has come, and splits all evenly between this rank and its destinations.

        Each rank calls it at its own speed. A destination that has not yet taken in its last
        share is left out, so a slow rank neither piles up messages nor drains the others.
        """
        self._window.collect()
        graph = runtime.world().recovery.topology(self._topology)
        destinations = graph.neighbors(runtime.rank(), self._steps).destinations
        self._steps += 1
        ready = [peer for peer in destinations if peer not in self._sent or self._sent[peer].done]
        if ready and self.weight > _LEAST_WEIGHT:
            share = 1 / (1 + len(ready))
            self._window._send(Kind.HAND_OVER, self.mass, dict.fromkeys(ready, share), share, False)
            self._sent |= {peer: self._window._last[peer] for peer in ready}

    def drain(self) -> None:
        """Waits until nothing is on its way. Every rank calls it."""
        # Wait first: taking shares and sending none would use up the weight of ranks still at work.
        everyone.reduce_for("PushSum.drain()", 0, "max")
        collect = self._window.collect
        runtime.world().wait(list(self._sent.values()), "PushSum.drain()", _paced(collect))
        work_until_all("PushSum.drain()", collect)

    def free(self) -> None:
        """Drains, and ends the averaging. Every rank calls it."""
        self.drain()
        self._window.free()


def work_until_all(what: str, work: Callable[[], object]) -> None:
    """Does `work` over and over, until every rank has come here."""
    arrived = everyone.reduce_for(what, 0, "max", async_op=True)
    runtime.world().wait(arrived._tasks, arrived._activity, _paced(work))


def _paced(work: Callable[[], object]) -> Callable[[], None]:
    """Leaves most of the core to ranks that still compute."""

    def paced() -> None:
        began = time.monotonic()
        work()
        time.sleep(_PAUSE_SECONDS + 3 * (time.monotonic() - began))

    return paced

"""Training in which no rank waits for another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from gossip_mpi._job import runtime
from gossip_mpi._step.asynchronous import Asynchronous
from gossip_mpi._step.local import Closure
from gossip_mpi._step.team import Ranks, simulated
from gossip_mpi.optim._optimizer import GossipOptimizer
from gossip_mpi.optim._options import CorrectDrift, Nonfinite, Options
from gossip_mpi.optim._wrappers import Combine
from gossip_mpi.rule import Agent
from gossip_mpi.topology import Topology


class _AnyGraph(Combine):
    def on_graph(self, agent: Agent) -> None:
        """Checks nothing, since push-sum weighs the ranks evenly on any graph."""


class AsyncPushSum(GossipOptimizer):
    """Steps the wrapped optimizer, takes in whatever has come, and passes a share on.

        u = w(x + Δ) + Σuⱼ
        w⁺ = w + Σwⱼ
        x⁺ = u/w⁺

    Δ is the wrapped optimizer's update, and the sums are over the shares that have arrived. A rank
    then sends equal shares of u and w⁺ on, and keeps the rest. Choose it where some rank is slower
    throughout: ranks may run at any speeds, and take different numbers of steps. Every rank builds
    it, with the same arguments. See docs/asynchronous.md.

    Paper: [Assran and Rabbat, 2018](https://arxiv.org/abs/1803.08950).

    Examples:
        >>> opt = gm.optim.AsyncPushSum(torch.optim.SGD(model.parameters(), 0.1), topology="ring")
        >>> with opt.join():
        ...     model(inputs).sum().backward()
        ...     opt.step()
    """

    _asynchronous = True

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        topology: Topology | str,
        broadcast_parameters: bool = True,
        mix_every: int = 1,
        correct_drift: CorrectDrift = "auto",
        max_grad_norm: float | None = None,
        nonfinite: Nonfinite = "raise",
    ) -> None:
        if simulated.get():
            raise TypeError("AsyncPushSum depends on ranks' speeds, which a simulation lacks")
        if runtime.replica_size() > 1:
            raise TypeError("AsyncPushSum cannot keep a replica's ranks in step; use Auto")
        all_options = Options(
            broadcast_parameters=broadcast_parameters,
            mix_every=mix_every,
            correct_drift=correct_drift,
            max_grad_norm=max_grad_norm,
            nonfinite=nonfinite,
        )
        super().__init__(_AnyGraph(), optimizer, topology, all_options)

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Wraps the loop on every rank. One that reaches its end keeps mixing until all have."""
        self._stepper.way.begin()
        yield
        self._settle()

    def _advance(self, ranks: Ranks, closure: Closure, *, idle: bool, grad_mode: bool) -> Any:
        loss = super()._advance(ranks, closure, idle=idle, grad_mode=grad_mode)
        if ranks.world.recovery.too_few:
            self._settle()
        return loss

    @torch.no_grad()
    def _settle(self) -> None:
        assert isinstance(self._stepper.way, Asynchronous)
        self._stepper.way.settle()

"""Keeps the ranks agreed on which parameters they mix, and builds the engine for those."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from gossip_mpi._ops import averaging, survival
from gossip_mpi.optim import _early
from gossip_mpi.optim._engine import Engine
from gossip_mpi.optim._exchange import Exchange
from gossip_mpi.optim._group_exchange import HierarchicalExchange
from gossip_mpi.optim._layout import BLOCK_NUMBERS, Entry, Layout
from gossip_mpi.optim._neighbor_exchange import NeighborExchange
from gossip_mpi.optim._options import Options
from gossip_mpi.topology import Topology
from gossip_mpi.topology._derived import Hierarchical

if TYPE_CHECKING:
    from gossip_mpi._job.recovery import Recovery


class PlanningOptimizer(torch.optim.Optimizer):
    # The name in checkpoints, which a user's subclass keeps.
    _algorithm: str
    _options: Options
    _topology: Topology
    _size: int
    _simulated: bool
    _recovery: Recovery | None
    _admitted: set[Tensor]
    _runs_ahead: ClassVar[bool] = False
    _connected = False
    # Whether the survivors of a loss have all met in this step.
    _regrouped = False
    _steps = 0
    _engine: Engine | None = None
    _planned: list[Any] | None = None

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _live(self) -> list[Entry]:
        """The parameters that are mixed: all but the frozen ones."""
        return [
            Entry(param, index)
            for index, group in enumerate(self.param_groups)
            for param in group["params"]
            if param.requires_grad or param.grad is not None
        ]

    def _admit(self, what: str) -> None:
        if not (self._simulated or (self._connected and self._admitted.issuperset(self._params()))):
            self._taking_in_parameters(what)

    @survival.atomic
    def _taking_in_parameters(self, what: str) -> None:
        params = self._params()
        for param in params:
            if param.device.type not in BLOCK_NUMBERS or param.layout != torch.strided:
                raise TypeError(
                    f"a parameter is {param.layout} on {param.device}; {self._algorithm} needs "
                    "dense parameters on the CPU or CUDA"
                )
        facts = [
            (f"parameter {i} of group {g}", averaging.describe(param))
            for g, group in enumerate(self.param_groups)
            for i, param in enumerate(group["params"])
        ]
        averaging.check_same(facts, what)
        new = [param for param in params if param not in self._admitted]
        if self._options.broadcast_parameters and self._size > 1:
            averaging.broadcast_in_place(new, 0, what)
        _early.disown(new)
        self._admitted.update(new)

    def _plan(self, entries: list[Entry] | None = None) -> Engine:
        """The engine for the parameters as they are now. Making a new one takes every rank."""
        entries = self._live() if entries is None else entries
        if self._engine and signature(entries) == self._planned:
            return self._engine
        engine = self._regrouping(entries)
        self._regrouped = bool(self._recovery)
        return engine

    @survival.atomic
    def _regrouping(self, entries: list[Entry]) -> Engine:
        planned = signature(entries)
        entries = list({entry.param: entry for entry in entries}.values())
        devices = list(dict.fromkeys(param.device for param, _ in entries))
        states = {
            p: f"trained ({averaging.describe(p)}, {p.device.type} {devices.index(p.device)})"
            for p, _ in entries
        }
        facts = [("the optimizer's step", str(self._steps))] + [
            (f"parameter {i}", states.get(p, "frozen")) for i, p in enumerate(self._params())
        ]
        what = "step() after freezing, unfreezing, adding or loading parameters"
        averaging.check_same(facts, what if self._engine else "the first step")
        if self._engine:
            self._engine.exchange.channel.close("the optimizer's parameters have changed")
        # The old buffers go first, so that memory never holds both.
        self._engine = None
        self._release()
        layout = Layout(entries, self._options.wire_dtype)
        engine = Engine(self._exchange(layout), self._algorithm)
        self._engine, self._planned = engine, planned
        self._adopt(engine)
        return engine

    def _is_planned(self) -> bool:
        return signature(self._live()) == self._planned

    def _adopt(self, engine: Engine) -> None:
        """Sets up whatever goes with a new engine."""

    def _release(self) -> None:
        """Drops whatever refers to the engine."""

    def _exchange(self, layout: Layout) -> Exchange:
        if isinstance(self._topology, Hierarchical) and self._topology._local_size > 1:
            return HierarchicalExchange(layout, self._topology)
        share = self._options.shared_memory
        return NeighborExchange(layout, self._topology, share, self._runs_ahead)


def signature(entries: list[Entry]) -> list[Any]:
    return [(id(p), group, p.dtype, p.device, p.shape) for p, group in entries]

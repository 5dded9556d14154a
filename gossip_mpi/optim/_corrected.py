"""Optimizers that correct for data that differs by rank, or for a lopsided graph."""

from __future__ import annotations

from functools import partial
from typing import Any

import networkx as nx
import numpy as np
from torch.optim.optimizer import ParamsT

from gossip_mpi._job import runtime
from gossip_mpi.errors import Interrupted
from gossip_mpi.optim import _options, _rms_limits, _rules
from gossip_mpi.optim._base import simulated_size
from gossip_mpi.optim._engine import Engine
from gossip_mpi.optim._from_rule import RuleOptimizer
from gossip_mpi.optim._gradients import Gradients
from gossip_mpi.topology import Topology, _push, from_graph
from gossip_mpi.topology._weights import Floats


class ExactDiffusion(RuleOptimizer):
    """ψ = x − γg and x⁺ = W(ψ + x − ψ_previous), which has no bias from differing data.

    It needs a static, symmetric W. Every rank builds it, with the same arguments.

    Args:
        mixing_rate: the α of the lazy weights (1 − α)I + αW. By default 1, or ½ on a graph where
            that would diverge.
    """

    _algorithm = "ExactDiffusion"
    _rule = _rules.ExactDiffusion()
    # Its correction belongs to one W, so every step must use that one.
    _refused_options = ("mix_every", "average_every")

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        topology: Topology | str,
        weight_decay: float = 0,
        mixing_rate: float | None = None,
        **options: Any,
    ) -> None:
        _options.check_mixing_rate(mixing_rate)
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay}, topology, options)
        self._rate = _rms_limits.checked_rate(
            self._algorithm, self._topology, True, mixing_rate, self._rank
        )
        self._connect(("mixing_rate", str(mixing_rate and float(mixing_rate))))

    def _after_loss(self) -> None:
        super()._after_loss()
        self._rate = min(self._rate, _rms_limits.mixing_rate(self._topology, exact=True))

    @property
    def mixing_rate(self) -> float:
        """The α in use."""
        return self._rate


class GradientTracking(RuleOptimizer):
    """u = y + g − g_previous, x⁺ = W(x − γu) and y⁺ = Wu, so y tracks the mean gradient.

    It sends two models' bytes a step, the second inside `step()`. Every rank builds it, with the
    same arguments.
    """

    _algorithm = "GradientTracking"
    _rule = _rules.TrackedDescent()
    _second_rule: _rules.Rule = _rules.Tracker()
    _needs_balance = True
    _second: Engine | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        topology: Topology | str,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay}, topology, options)
        self._connect()

    def _release(self) -> None:
        super()._release()
        self._second = None

    def _adopt(self, engine: Engine) -> None:
        super()._adopt(engine)
        self._second = Engine(self._exchange(engine.layout), self._algorithm)

    def _mix(self, engine: Engine, gradients: Gradients) -> None:
        if not (second := self._second):
            raise Interrupted
        self._flatten_state(engine.layout.slabs)
        gradients, settings = self._publish(engine, gradients), self._all_settings()
        self._open(second)
        second.publish(partial(self._write, self._second_rule, gradients, settings))
        first, then = engine.arrivals(), second.arrivals()
        engine.collect(partial(self._finish, self._rule, gradients, settings), first)
        second.collect(partial(self._finish, self._second_rule, gradients, settings), then)


class StochasticGradientPush(RuleOptimizer):
    """u⁺ = C(u − γg), w⁺ = Cw and x = u/w, which weighs all ranks evenly on any directed graph.

    Every rank builds it, with the same arguments.

    Args:
        topology: C itself, if its columns sum to 1; that may also be a plain matrix. On any other
            topology each rank splits evenly between itself and its destinations.
    """

    _algorithm = "StochasticGradientPush"
    _rule = _rules.GradientPush()
    _balances = True

    def __init__(
        self, params: ParamsT, lr: float, *, topology: Any, weight_decay: float = 0, **options: Any
    ) -> None:
        named = isinstance(topology, Topology | str)
        edges = (
            runtime.world().recovery.topology(topology)
            if named and not simulated_size.get()
            else topology
        )
        pushed = _push.pushed(edges, simulated_size.get() or runtime.size())
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay}, pushed, options)
        self._given = edges if named else from_graph(nx.DiGraph(np.asarray(edges).T), weight=None)
        self._connect()

    def _after_loss(self) -> None:
        super()._after_loss()
        self._topology = _push.pushed(self._topology, self._size)

    def _push_weights(self) -> Floats:
        return _push.push_weights(self._topology, self._steps // self._options.mix_every)

    def _all_settings(self) -> list[dict[str, Any]]:
        gain = 1 / float(self._push_weights()[self._rank])
        return [settings | {"gain": gain} for settings in super()._all_settings()]

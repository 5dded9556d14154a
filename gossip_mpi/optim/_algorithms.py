"""The optimizers that have a rule of their own."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gossip_mpi._ops import averaging, everyone, survival
from gossip_mpi.optim import _options, _rules, _stability
from gossip_mpi.optim._engine import Engine, Write
from gossip_mpi.optim._floor import FlooredOptimizer
from gossip_mpi.optim._gradients import Gradients
from gossip_mpi.optim._group_exchange import MeanExchange
from gossip_mpi.optim._layout import Block, Layout
from gossip_mpi.optim._sgd import MOMENTUM, SGDOptimizer
from gossip_mpi.topology import Topology

log = logging.getLogger("gossip_mpi")


class DSGD(SGDOptimizer):
    """Decentralized SGD: x⁺ = W(x − γg). Every rank builds it, with the same arguments.

    Example:
        opt = gm.optim.DSGD(model.parameters(), lr=0.1, topology="ring")
    """

    _algorithm = "DSGD"
    _rule = _rules.DmSGD()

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


class DmSGD(SGDOptimizer):
    """Decentralized momentum SGD: m⁺ = βm + g and x⁺ = W(x − γm⁺).

    With `nesterov` it steps along g + βm⁺. Every rank builds it, with the same arguments.
    """

    _algorithm = "DmSGD"
    _rule = _rules.DmSGD()

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        topology: Topology | str,
        momentum: float = 0,
        nesterov: bool = False,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(params, _defaults(lr, momentum, nesterov, weight_decay), topology, options)
        self._connect()


class DecentLaM(FlooredOptimizer):
    """Momentum SGD without DmSGD's extra bias (Yuan et al., ICCV 2021).

    Published:   z = x − γg,         x⁺ = Wz − γβm,  m⁺ = βm + g + (z − Wz)/γ.
    Stabilized:  z = x − γ(βm + g),  x⁺ = Wz,        m⁺ the same.

    Every rank builds it, with the same arguments.

    Args:
        variant: "published", "stabilized", or "auto" for the published rule wherever a short
            simulation finds it stable on this topology.
        mixing_rate: the α of the lazy weights (1 − α)I + αW. By default 1 for the published
            rule, and for the stabilized one the largest that is found stable.
        lr_floor: the least γ to divide by; by default 0.1% of the largest rate so far.

    Example:
        opt = gm.optim.DecentLaM(model.parameters(), 0.1, momentum=0.9, topology="random-match")
    """

    _algorithm = "DecentLaM"

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        topology: Topology | str,
        momentum: float = 0,
        weight_decay: float = 0,
        variant: str = "auto",
        mixing_rate: float | None = None,
        lr_floor: float | None = None,
        **options: Any,
    ) -> None:
        if options.pop("nesterov", False):
            raise ValueError("DecentLaM diverges with Nesterov momentum; use DmSGD for that")
        _options.one_of("variant", variant, ("auto", *_rules.DECENTLAM))
        _options.check_mixing_rate(mixing_rate)
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"lr_floor": lr_floor}, topology, options)
        self._asked = variant, mixing_rate
        self._choice = _stability.Choice("published", 1.0)
        self._checked_momentum = -1.0
        self._choose(self._choice)
        self._connect(("variant", variant), ("mixing_rate", str(mixing_rate)))
        self._check_stability()
        if self._connected:
            self._agreeing_on_a_variant()

    @survival.atomic
    def _agreeing_on_a_variant(self) -> None:
        # Rounding on unlike processors could tip a close decision either way.
        stabilized, rate = everyone.broadcast_for(
            "building an optimizer",
            torch.tensor([self.variant == "stabilized", self.mixing_rate], dtype=torch.float64),
            0,
        ).tolist()
        self._choose(_stability.Choice("stabilized" if stabilized else "published", rate))

    @property
    def variant(self) -> str:
        """The rule in use: "published" or "stabilized"."""
        return self._choice.variant

    @property
    def mixing_rate(self) -> float:
        """The α in use."""
        return self._choice.mixing_rate

    def _choose(self, choice: _stability.Choice) -> None:
        self._choice = choice
        self._rule, self._rate = _rules.DECENTLAM[choice.variant], choice.mixing_rate

    def _check_stability(self) -> None:
        momentum = max(_options.number(group, "momentum", 1) for group in self.param_groups)
        # Half of the margin may be used up, so a rising schedule is not simulated every step.
        checked = self._checked_momentum
        if checked > 0 and momentum <= (checked + _stability.with_margin(checked)) / 2:
            return
        if momentum == checked:
            return
        self._checked_momentum = momentum
        choice, growth = _stability.choose(
            self._topology, momentum, self._options.mix_every, *self._asked
        )
        where = f"on {self._topology.name!r} with momentum {momentum:.3g}"
        if growth >= 1 and self._rank == 0:
            log.warning(
                "%s DecentLaM with mixing_rate %g will diverge %s: disagreement grows %.3f times "
                "a round. Leave variant and mixing_rate unset, or lower the momentum.",
                *(*choice, where, growth),
            )
        elif choice != self._choice and self._asked[0] == "auto" and self._rank == 0:
            log.warning("DecentLaM runs its %s rule with mixing_rate %g %s", *choice, where)
        self._choose(choice)

    def _begin_step(self) -> None:
        self._check_stability()
        super()._begin_step()

    def _after_loss(self) -> None:
        super()._after_loss()
        self._checked_momentum = -1.0
        self._check_stability()

    def _own_state(self) -> dict[str, Any]:
        return {"rule": self._choice._asdict() | {"checked_momentum": self._checked_momentum}}

    def _load_own_state(self, gossip: dict[str, Any]) -> None:
        if rule := gossip.get("rule"):
            self._choose(_stability.Choice(rule["variant"], rule["mixing_rate"]))
            self._checked_momentum = rule["checked_momentum"]


class QuasiGlobalMomentum(FlooredOptimizer):
    """x⁺ = W(x − γ(βm + g)) and m⁺ = βm + (1 − β)(x − x⁺)/γ: momentum of the mixed model.

    `lr_floor` is as for `DecentLaM`. Every rank builds it, with the same arguments.
    """

    _algorithm = "QuasiGlobalMomentum"
    _rule = _rules.QuasiGlobalMomentum()

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        topology: Topology | str,
        momentum: float = 0,
        weight_decay: float = 0,
        lr_floor: float | None = None,
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"lr_floor": lr_floor}, topology, options)
        self._connect()

    def _step_alone(self, gradients: Gradients) -> None:
        self._finish_alone(gradients)


class PmSGD(SGDOptimizer):
    """The all-reduce baseline: `torch.optim.SGD` on the mean of all ranks' gradients.

    A rank without a gradient counts as zero, and a parameter that no rank used is left alone.
    Every rank builds it, with the same arguments.
    """

    _algorithm = "PmSGD"
    _rule = _rules.DmSGD()
    # Its ranks never differ, so there is nothing to average and no step can be local.
    _refused_options = ("mix_every", "average_every", "shared_memory")

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        momentum: float = 0,
        nesterov: bool = False,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(
            params, _defaults(lr, momentum, nesterov, weight_decay), "complete", options
        )
        self._connect()

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        with super().join():
            yield
            steps = self._steps
        self._ending_a_join(steps)

    @survival.atomic
    def _ending_a_join(self, steps: int) -> None:
        place = steps * self._size + self._rank
        # A joined rank's scheduler stood still, so all take the values of one that ran to the end.
        root = everyone.reduce_for("opt.join()", place, "max") % self._size
        buffers = [self.state.get(param, {}).get(MOMENTUM) for param in self._params()]
        tensors = self._params() + [buffer for buffer in buffers if buffer is not None]
        averaging.broadcast_in_place(tensors, root, "opt.join()")

    def _adopt(self, engine: Engine) -> None:
        super()._adopt(engine)
        if self._recovery and self._recovery.era:
            # Ranks that were behind at the loss have taken a step of their own.
            tensors = list(engine.layout.params)
            for param, group in self._live():
                if self.param_groups[group]["momentum"]:
                    if self.state[param].get(MOMENTUM) is None:
                        self.state[param][MOMENTUM] = torch.zeros_like(param)
                    tensors.append(self.state[param][MOMENTUM])
            averaging.average_in_place(tensors, "regrouping")

    def _exchange(self, layout: Layout) -> MeanExchange:
        return MeanExchange(layout)

    def _flatten_state(self, slabs: Any) -> None:
        """Its momentum is never sent, and stays as torch keeps it."""

    def _writer(self, gradients: Gradients) -> Write:
        return partial(_write_gradient, gradients)

    def _mix(self, engine: Engine, gradients: Gradients) -> None:
        exchange = engine.exchange
        assert isinstance(exchange, MeanExchange)
        if self._skips_gradients():
            gradients = Gradients(idle=True)
        exchange.used = [not gradients.is_idle(param) for param in engine.layout.params]
        engine.publish(self._writer(gradients))
        means = exchange.means()
        engine.is_open = False
        self._descend(means.get)


def _write_gradient(gradients: Gradients, block: Block, z: Tensor) -> None:
    for run, place, idle in block.runs(gradients.is_idle):
        if idle:
            z[place].zero_()
        else:
            z[place].copy_(gradients.load(run))


def _defaults(lr: float, momentum: float, nesterov: bool, weight_decay: float) -> dict[str, Any]:
    if nesterov and not momentum:
        raise ValueError("nesterov needs a momentum above 0")
    return {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}

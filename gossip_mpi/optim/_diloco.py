"""DiLoCo: many steps of an inner optimizer, and then a Nesterov step along their total change.

φ holds the weights after the last outer step, and Δ = φ − x. An outer step takes out of x only the
part of Δ that was sent. The rest, which is the progress made while the message traveled and
whatever compression dropped, stays in x and is sent later. So error feedback needs no buffer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Unpack

from gossip_mpi._engine.codecs import BlockTopK
from gossip_mpi.optim import _isotropic, _options
from gossip_mpi.optim._optimizer import GossipOptimizer
from gossip_mpi.optim._options import CorrectDrift, Options, WeightedOptions
from gossip_mpi.rule import Agent, Rule
from gossip_mpi.topology import Topology


class _Outer(Rule):
    # φ and m.
    state = "outer", "outer_momentum"
    model_state = ("outer",)
    runs_when_idle = True
    fraction = 1.0

    def __init__(self, outer_lr: float, outer_momentum: float) -> None:
        self.outer_lr, self.outer_momentum = float(outer_lr), float(outer_momentum)

    def after_loss(self, agent: Agent) -> None:
        """Keeps φ and m when a rank dies, where the default would zero them."""


class OnAll(_Outer):
    """φ is the same on all ranks, so only Δ travels."""

    message_parts: tuple[str, ...] = ("change",)
    compressions: tuple[str, ...] = "int8", "int4", "int2"
    keeps_ranks_equal = True
    reads_pull = False

    def message(self, v: Any, z: Tensor) -> None:
        torch.sub(v.outer, v.x, out=z)

    def finish(self, v: Any, pull: Tensor) -> None:
        rest = v.outer - v.x - v.sent
        m = v.outer_momentum.mul_(self.outer_momentum).add_(v.mixed)
        v.outer.sub_(v.mixed.add(m, alpha=self.outer_momentum), alpha=self.outer_lr)
        v.x.copy_(v.outer - rest)


class OnGraph(_Outer):
    def message(self, v: Any, z: Tensor) -> None:
        lr, mu = self.outer_lr, self.outer_momentum
        z.copy_(v.outer - lr * ((1 + mu) * (v.outer - v.x) + mu**2 * v.outer_momentum))

    def finish(self, v: Any, pull: Tensor) -> None:
        lr, mu = self.outer_lr, self.outer_momentum
        # The Δ that the message stands for, as it was sent and rounded.
        change = ((v.outer - v.sent) / lr - mu**2 * v.outer_momentum) / (1 + mu)
        rest = v.outer - v.x - change
        v.outer_momentum.mul_(mu).add_(change)
        v.x.copy_(v.outer.copy_(v.mixed) - rest)


class IsotropicOnAll(OnAll):
    """The mean change is taken as it is. A momentum of its isotropic form pushes further."""

    compressions: tuple[str, ...] = *OnAll.compressions, "int1"
    # The share of a message's rounding error that is taken out of x, and so is never sent.
    _dropped = 0.0

    def rate_limits(self, agent: Agent) -> tuple[float, float]:
        lowest = _isotropic.lowest_factor(period := agent.mix_every)
        # In the first long rounds ranks would stray before a survey could tell, which does lasting
        # harm. A few first steps do none, such as those that Auto times.
        if period > _isotropic.LONG and 16 <= agent.step < 3 * period:
            return lowest, lowest
        # The push makes up for a rank's short steps, so the rate is never raised.
        return lowest, 1.0

    def step_values(self, agent: Agent) -> Mapping[str, Any]:
        # As the schedule lowers the inner rate, the momentum of longer steps must fade with it.
        now, before = agent.total_rate, agent.memory.get("recent rate", 0.0)
        push = self.outer_lr * self.outer_momentum
        fading = now / before if now < before else 1.0
        return {"push": push, "fading": fading, "lowest": _isotropic.lowest_factor(agent.mix_every)}

    def after_step(self, agent: Agent, values: Mapping[str, Any]) -> None:
        # It lags a period behind a rate that falls steadily.
        before = agent.memory.get("recent rate", 0.0)
        share = 1 / min(agent.mix_every, agent.step + 1)
        agent.memory["recent rate"] = before + (agent.total_rate - before) * share

    def after_send(self, v: Any) -> None:
        if self._dropped:
            v.x.add_(v.outer - v.x - v.sent, alpha=self._dropped)
        # This part needs no message, so the steps that are taken meanwhile start from it.
        ahead = v.outer_momentum.mul_(self.outer_momentum * v.fading) * v.push
        v.outer.sub_(ahead)
        v.x.sub_(ahead)

    def whole_mixed(self, agent: Agent, mixed: Any, group: dict[str, Any]) -> Any:
        return _isotropic.isotropic(mixed)

    def finish(self, v: Any, pull: Any) -> None:
        self.take_step(v, v.sent, v.raw_mixed, v.mixed)

    def take_step(self, v: Any, sent: Tensor, step: Tensor, isotropic: Tensor) -> None:
        rest = v.outer - v.x - sent
        # A rate that was lowered to keep the ranks close must not slow the model down. But a rate
        # below the lowest is that of skewed data, on which a stronger push diverges.
        gain = 1 / min(1.0, max(v.lowest, v.rate_factor))
        v.outer_momentum.add_(isotropic, alpha=gain)
        v.outer.sub_(step.add(isotropic, alpha=gain * v.push))
        v.x.copy_(v.outer - rest)


class IsotropicOnGraph(IsotropicOnAll):
    """φ differs by rank, so it travels and is mixed beside Δ."""

    message_parts = "change", "model"
    compressions = "int8", "int4"
    keeps_ranks_equal, reads_pull = False, True

    def message(self, v: Any, z: Any) -> None:
        torch.sub(v.outer, v.x, out=z[0])
        # As `after_send` will leave it.
        z[1].copy_(v.outer - v.outer_momentum * (self.outer_momentum * v.fading) * v.push)

    def whole_mixed(self, agent: Agent, mixed: Any, group: dict[str, Any]) -> Any:
        return _isotropic.isotropic(mixed[0]), mixed[1]

    def finish(self, v: Any, pull: Any) -> None:
        self.take_step(v, v.sent[0], v.raw_mixed[0] - pull[1], v.mixed[0])


@dataclasses.dataclass(frozen=True)
class Outer:
    """The arguments of `DiLoCo` that make its rule and its schedule."""

    sync_every: int
    fragments: int = 1
    delay: int = 0
    isotropic: bool = False
    outer_lr: float | None = None
    outer_momentum: float | None = None
    fraction: float = 0.05

    def __post_init__(self) -> None:
        _options.whole("sync_every", self.sync_every)
        _options.whole("fragments", self.fragments)
        if self.sync_every % self.fragments:
            raise ValueError(
                f"sync_every is {self.sync_every}; the {self.fragments} fragments take turns, so "
                f"give a multiple of {self.fragments}"
            )
        _options.one_of("isotropic", self.isotropic, (True, False))
        _options.number(vars(self), "outer_momentum", below=1)
        if not _options.number(vars(self), "outer_lr") and self.outer_lr is not None:
            raise ValueError("outer_lr is 0; give a rate above 0, such as 0.7")

    def rule(self, topology: Topology | str, compression: str | None) -> Rule:
        lr, momentum = _isotropic.rates(self.sync_every) if self.isotropic else (0.7, 0.9)
        lr = lr if self.outer_lr is None else self.outer_lr
        momentum = momentum if self.outer_momentum is None else self.outer_momentum
        complete = getattr(topology, "name", topology) == "complete"
        on_all, on_graph = (
            (IsotropicOnAll, IsotropicOnGraph) if self.isotropic else (OnAll, OnGraph)
        )
        rule: _Outer = (on_all if complete else on_graph)(lr, momentum)
        if compression in ("top-k", "int2", "int1") and not complete:
            raise ValueError(
                f"{compression} needs topology='complete': on other graphs the weights themselves "
                "travel, and no part of those can be left out. Use compression='int4'."
            )
        if compression == "int1" and isinstance(rule, IsotropicOnAll):
            rule._dropped = _isotropic.DROPPED_OF_SIGNS
        if compression == "top-k":
            rule.wire_codec = BlockTopK(_options.fraction(self.fraction))
            rule.compressions, rule.fraction = ("top-k",), float(self.fraction)
        return rule

    def applied_to(self, options: Options) -> Options:
        mix_every = self.sync_every // self.fragments
        return dataclasses.replace(
            options, mix_every=mix_every, fragments=self.fragments, delay=self.delay
        )


class DiLoCo(GossipOptimizer):
    """Many steps of the wrapped optimizer, and then an outer step along their total change.

        Δ = φ − x
        m⁺ = μm + Δ
        φ⁺ = W(φ − η(Δ + μm⁺))
        x⁺ = φ⁺

    With `isotropic`, where iso(d) evens out the singular values of each matrix:

        d = WΔ
        m⁺ = μm + iso(d)
        φ⁺ = Wφ − d − ημm⁺

    φ are the weights after the last outer step. Between outer steps, and on a single rank, only the
    wrapped optimizer steps. Choose the isotropic step for Adam and its kin on slow links, as `Auto`
    does, and the other to carry over a recipe. Every rank builds it, with the same arguments.

    Paper: [Douillard et al., 2023](https://arxiv.org/abs/2311.08105), for the complete graph.
    Fragments and the delay follow [Streaming DiLoCo](https://arxiv.org/abs/2501.18512). The
    isotropic step is our variant of IsoLoCo's (Horoi et al., 2026).

    Args:
        sync_every: the steps between two outer steps of a parameter; a multiple of `fragments`.
        outer_lr, outer_momentum: η and μ. By default 0.7 and 0.9, which suit runs of hundreds of
            outer steps, and with `isotropic` 0.6 and 0.8, or 0.9 and 0.7 for long periods.
        delay: the steps that a message may take. The progress made meanwhile is kept.
        compression: "int8" or "int4", or on the complete graph "int2" or "top-k". What a rank's
            message drops goes later.
        fraction: the share of the numbers that "top-k" sends, in two bytes each.

    Examples:
        >>> adamw = torch.optim.AdamW(model.parameters(), lr=3e-4)
        >>> opt = gm.optim.DiLoCo(adamw, sync_every=32, fragments=8, delay=2, compression="int4")
        >>> model(inputs).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        sync_every: int,
        isotropic: bool = False,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        topology: Topology | str = "complete",
        fragments: int = 1,
        delay: int = 0,
        compression: str | None = None,
        fraction: float = 0.05,
        match_rate: bool = False,
        correct_drift: CorrectDrift = "auto",
        max_grad_norm: float | None = None,
        **options: Unpack[WeightedOptions],
    ) -> None:
        given = Options(
            compression=compression,
            match_rate=match_rate,
            correct_drift=correct_drift,
            max_grad_norm=max_grad_norm,
            **options,
        )
        outer = Outer(sync_every, fragments, delay, isotropic, outer_lr, outer_momentum, fraction)
        super().__init__(
            outer.rule(topology, compression), optimizer, topology, outer.applied_to(given)
        )

"""Make any torch optimizer decentralized, by mixing its parameters or its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Unpack

from gossip_mpi.optim._optimizer import GossipOptimizer
from gossip_mpi.optim._options import CorrectDrift, GossipOptions, Options, WeightedOptions
from gossip_mpi.rule import Agent, Rule
from gossip_mpi.topology import Topology


class Combine(Rule):
    # It reads no gradient.
    runs_when_idle = True
    reads_numbers = False

    def message(self, v: Any, z: Tensor) -> None:
        z.copy_(v.x)

    def finish(self, v: Any, pull: Tensor) -> None:
        v.x.add_(pull)


class AdaptThenCombine(GossipOptimizer):
    """Any torch optimizer's update Δ, and then the average with the neighbors.

        x⁺ = W(x + Δ)

    Choose it where the exchange is cheap: the newest update is mixed too, but the exchange runs
    inside `step()`, where nothing hides it. Every rank builds it, with the same arguments.

    Paper: [Ying et al., 2021](https://arxiv.org/abs/2111.04287), on BlueFog.

    Examples:
        >>> adamw = torch.optim.AdamW(model.parameters(), lr=3e-4)
        >>> opt = gm.optim.AdaptThenCombine(adamw, topology="ring", match_rate=True)
        >>> model(inputs).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        topology: Topology | str,
        match_rate: bool = False,
        correct_drift: CorrectDrift = "auto",
        max_grad_norm: float | None = None,
        **options: Unpack[GossipOptions],
    ) -> None:
        all_options = Options(
            match_rate=match_rate,
            correct_drift=correct_drift,
            max_grad_norm=max_grad_norm,
            **options,
        )
        super().__init__(Combine(), optimizer, topology, all_options)


class AdaptWithCombine(GossipOptimizer):
    """Any torch optimizer's update Δ, with the average of the weights from before that update.

        x⁺ = Wx + Δ

    It sends a snapshot of x as a step ends, so the exchange is hidden behind the next forward and
    backward pass, in any loop. Choose it where the link carries the model about once a step, and a
    rank should wait only for its neighbors. Every rank builds it, with the same arguments.

    Paper: [Lian et al., 2017](https://arxiv.org/abs/1705.09056), for SGD.

    Args:
        delay: the steps from a snapshot to mixing it in; by default `mix_every`.

    Examples:
        >>> adamw = torch.optim.AdamW(model.parameters(), lr=3e-4)
        >>> opt = gm.optim.AdaptWithCombine(adamw, topology="one-peer-exponential", match_rate=True)
        >>> model(inputs).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        topology: Topology | str,
        match_rate: bool = False,
        correct_drift: CorrectDrift = "auto",
        max_grad_norm: float | None = None,
        delay: int | None = None,
        **options: Unpack[GossipOptions],
    ) -> None:
        delay = options.get("mix_every", 1) if delay is None else delay
        all_options = Options(
            match_rate=match_rate,
            correct_drift=correct_drift,
            max_grad_norm=max_grad_norm,
            delay=delay,
            **options,
        )
        super().__init__(Combine(), optimizer, topology, all_options)


class KeepMean(Rule):
    message_parts = ("gradient",)
    keeps_ranks_equal = inner_steps_last = mixes_in_backward = True
    reads_pull = reads_numbers = False

    def message(self, v: Any, z: Tensor) -> None:
        z.copy_(v.raw_g)

    def finish(self, v: Any, pull: Tensor) -> None:
        v.new_g.copy_(v.mixed if v.mixes else v.raw_g)


class Accumulate(Rule):
    """A fragment's gradients add up until its turn. The wrapped optimizer gets that sum's mean in
    one step and zeros in the others, so no gradient is lost, and its momentum smooths them out."""

    # It also keeps what compression has dropped.
    state = ("unsent",)
    message_parts = ("gradient",)
    keeps_ranks_equal = inner_steps_last = runs_when_idle = True
    reads_pull = reads_numbers = False

    def __init__(self, options: Options) -> None:
        # The mean age of the gradients in a sum. A new direction takes two rounds to be found.
        self.lookahead = (options.fragments - 1) / 2 + options.delay + 2 * bool(options.directions)
        self.delayed = bool(options.delay)

    def message(self, v: Any, z: Tensor) -> None:
        # A delayed message leaves as the step ends, when this step's gradient has been added.
        z.copy_(v.unsent if self.delayed else v.unsent + v.raw_g)

    def after_send(self, v: Any) -> None:
        v.unsent.sub_(v.sent)

    def finish(self, v: Any, pull: Tensor) -> None:
        v.unsent.add_(v.raw_g)
        if v.mixes:
            v.new_g.copy_(v.mixed)
        else:
            v.new_g.zero_()

    def after_loss(self, agent: Agent) -> None:
        """Keeps what is unsent, where the default would zero it."""


def mean_rule(options: Options) -> Rule:
    plain = options.fragments == 1 and not (
        options.delay or options.compression or options.directions
    )
    return KeepMean() if plain else Accumulate(options)


class AverageGradients(GossipOptimizer):
    """The wrapped optimizer on the mean of all ranks' gradients, as in DistributedDataParallel.

        ḡ = (g₁ + … + gₙ)/n
        x⁺ = x + Δ(ḡ)

    Choose it on one host or on fast links, where it needs the fewest steps and keeps all ranks
    equal. Each `.grad` is the mean when `backward()` returns, outside `no_sync()`. A rank without a
    gradient counts as zero. Every rank builds it, with the same arguments.

    Paper: [Li et al., 2020](https://arxiv.org/abs/2006.15704), on DistributedDataParallel.

    Args:
        max_grad_norm: clips the mean gradient.
        directions, fragments, delay, compression: for slow links and data that differs much by
            rank. Gradients add up, and each step sends so many main directions of each matrix in
            one fragment. The wrapped optimizer gets their mean `delay` steps later. With any of
            these, backward leaves `.grad` this rank's own.

    Examples:
        >>> adamw = torch.optim.AdamW(model.parameters(), lr=3e-4)
        >>> opt = gm.optim.AverageGradients(adamw, max_grad_norm=1.0)
        >>> model(inputs).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        max_grad_norm: float | None = None,
        directions: int | None = None,
        fragments: int = 1,
        delay: int = 0,
        compression: str | None = None,
        **options: Unpack[WeightedOptions],
    ) -> None:
        if needs_closure(optimizer):
            raise TypeError(
                f"{type(optimizer).__name__} computes gradients inside its step, where they cannot "
                "be averaged; wrap it in AdaptWithCombine"
            )
        all_options = Options(
            max_grad_norm=max_grad_norm,
            directions=directions,
            fragments=fragments,
            delay=delay,
            compression=compression,
            **options,
        )
        super().__init__(mean_rule(all_options), optimizer, "complete", all_options)


def needs_closure(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, torch.optim.LBFGS) or hasattr(optimizer, "second_step")

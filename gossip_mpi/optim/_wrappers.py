"""Make any torch optimizer decentralized, by mixing its parameters or its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gossip_mpi.optim import _options
from gossip_mpi.optim._inner import MEAN
from gossip_mpi.optim._optimizer import GossipOptimizer
from gossip_mpi.optim._options import Nonfinite, Overlap
from gossip_mpi.optim._rule import Rule
from gossip_mpi.topology import Topology


class Combine(Rule):
    # It reads no gradient.
    runs_when_idle = True

    def message(self, v: Any, z: Tensor) -> None:
        z.copy_(v.x)

    def finish(self, v: Any, pull: Tensor) -> None:
        v.x.add_(pull)


class AdaptThenCombine(GossipOptimizer):
    """x⁺ = W(x + Δ), where Δ is the wrapped optimizer's update.

    It sends inside `step()`. Every rank builds it, with the same arguments.

    Example:
        opt = gm.optim.AdaptThenCombine(torch.optim.Adam(model.parameters()), topology="ring")
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        topology: Topology | str,
        match_rate: bool = False,
        overlap: Overlap = True,
        broadcast_parameters: bool = True,
        wire_dtype: torch.dtype | None = None,
        compression: str | None = None,
        mix_every: int = 1,
        fragments: int = 1,
        average_every: int | None = None,
        shared_memory: bool = True,
        nonfinite: Nonfinite = "raise",
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        super().__init__(Combine(), locals())


class AdaptWithCombine(GossipOptimizer):
    """x⁺ = Wx + Δ, where Δ is the wrapped optimizer's update.

    It sends a snapshot of x as a step ends, so the exchange is hidden behind the next forward and
    backward pass, in any loop. Every rank builds it, with the same arguments.

    Args:
        delay: the steps from a snapshot to mixing it in; by default `mix_every`.

    Example:
        adamw = torch.optim.AdamW(model.parameters())
        opt = gm.optim.AdaptWithCombine(adamw, topology="one-peer-exponential")
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        topology: Topology | str,
        match_rate: bool = False,
        overlap: Overlap = True,
        broadcast_parameters: bool = True,
        wire_dtype: torch.dtype | None = None,
        compression: str | None = None,
        mix_every: int = 1,
        fragments: int = 1,
        delay: int | None = None,
        average_every: int | None = None,
        shared_memory: bool = True,
        nonfinite: Nonfinite = "raise",
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        delay = mix_every if delay is None else delay
        super().__init__(Combine(), locals())


class KeepMean(Rule):
    state = (MEAN,)
    message_parts = ("gradient",)
    keeps_ranks_equal = True

    def message(self, v: Any, z: Tensor) -> None:
        z.copy_(v.raw_g)

    def finish(self, v: Any, pull: Tensor) -> None:
        getattr(v, MEAN).copy_(v.mixed)


class AverageGradients(GossipOptimizer):
    """The wrapped optimizer on the mean of all ranks' gradients, as in DistributedDataParallel.

    Buckets leave during backward, and after `step()` each `.grad` is the mean. A rank without a
    gradient counts as zero. Every rank builds it, with the same arguments.

    Args:
        max_grad_norm: clips the mean gradient. Clipping in your loop sees only this rank's.

    Example:
        opt = gm.optim.AverageGradients(torch.optim.AdamW(model.parameters()), max_grad_norm=1.0)
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        max_grad_norm: float | None = None,
        overlap: Overlap = True,
        broadcast_parameters: bool = True,
        wire_dtype: torch.dtype | None = None,
        shared_memory: bool = True,
        nonfinite: Nonfinite = "raise",
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        if needs_closure(optimizer):
            raise TypeError(
                f"{type(optimizer).__name__} computes gradients inside its step, where they cannot "
                "be averaged; wrap it in AdaptWithCombine"
            )
        _options.number(locals(), "max_grad_norm")
        super().__init__(KeepMean(), locals())


def needs_closure(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, torch.optim.LBFGS) or hasattr(optimizer, "second_step")

"""Make any torch optimizer decentralized, by mixing the parameters that it updates."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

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
        overlap: Overlap = True,
        broadcast_parameters: bool = True,
        wire_dtype: torch.dtype | None = None,
        mix_every: int = 1,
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

    Example:
        adamw = torch.optim.AdamW(model.parameters())
        opt = gm.optim.AdaptWithCombine(adamw, topology="one-peer-exponential")
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        topology: Topology | str,
        overlap: Overlap = True,
        broadcast_parameters: bool = True,
        wire_dtype: torch.dtype | None = None,
        mix_every: int = 1,
        average_every: int | None = None,
        shared_memory: bool = True,
        nonfinite: Nonfinite = "raise",
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        super().__init__(Combine(), locals(), delayed=True)

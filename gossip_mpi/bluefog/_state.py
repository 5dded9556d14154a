"""Making the ranks' parameters and optimizers alike. Every rank calls each."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gossip_mpi as gm
from gossip_mpi._ops import averaging


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """`params` is a `state_dict`, or tensors with or without their names."""
    averaging.broadcast_in_place(_tensors(params), root_rank, "broadcast_parameters")


def allreduce_parameters(params: Any) -> None:
    """Replaces each tensor by its mean over all ranks."""
    tensors = _tensors(params)
    averaging._assign(tensors, averaging.mean_over_ranks(tensors, "allreduce_parameters"))


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int) -> None:
    """Gives all ranks the root's state and settings, such as the rate."""
    file = io.BytesIO()
    if gm.rank() == root_rank:
        torch.save(optimizer.state_dict(), file)
    length = gm.broadcast(file.tell(), root_rank)
    data = gm.broadcast(np.frombuffer(file.getvalue().ljust(length), np.uint8), root_rank)
    state = torch.load(io.BytesIO(data.data), map_location="cpu", weights_only=True)
    if gm.rank() != root_rank:
        optimizer.load_state_dict(state)


def _tensors(params: Any) -> list[Tensor]:
    items = sorted(params.items()) if isinstance(params, Mapping) else params
    tensors = [item[1] if isinstance(item, tuple) else item for item in items]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"params holds a {type(tensor).__name__}; give only tensors")
    return tensors

"""Which device a rank computes on."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def choose_device(local_rank: int) -> torch.device:
    """This rank's GPU, made the current CUDA device, or the CPU where there is no GPU."""
    import torch

    if not torch.cuda.is_available():
        return torch.device("cpu")
    # A rank sees either all of its host's GPUs or, under Slurm, only its own as number 0.
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device

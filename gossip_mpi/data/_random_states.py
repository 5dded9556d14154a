"""The global random generators of Python, NumPy and torch, as plain values."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


def capture(gpu: torch.device | None = None) -> dict[str, Any]:
    """`gpu` is by default the current one."""
    states = {
        "python": random.getstate(),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state().tolist(),
    }
    # Only this rank's GPU: the others belong to other ranks.
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state(gpu or "cuda").tolist()
    return states


def restore(states: dict[str, Any], gpu: torch.device | None = None) -> None:
    version, words, gaussian = states["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(states["numpy"])
    torch.set_rng_state(_as_bytes(states["torch"]))
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(_as_bytes(states["cuda"]), gpu or "cuda")


def seed(key: tuple[int, ...]) -> None:
    """Seeds the CPU generators, each differently, since all three are Mersenne Twisters."""
    seeds = np.random.SeedSequence(key).generate_state(3, np.uint64).tolist()
    random.seed(seeds[0])
    np.random.seed(divmod(seeds[1], 2**32))
    torch.default_generator.manual_seed(seeds[2])


def _as_bytes(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.uint8, device="cpu")


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value

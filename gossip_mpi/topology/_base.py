"""The class that every topology derives from."""

import operator
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ._weights import Floats, Neighbors, Weights

# How many steps stand in for all of them, where a topology has no period.
SAMPLED_STEPS = 32


def whole_number(value: Any, what: str, minimum: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if number < minimum:
        raise ValueError(f"{what} must be at least {minimum}, not {number}")
    return number


class Topology(ABC):
    """A mixing matrix W for every step. Get one from `get`, `from_matrix` and the like.

    Attributes:
        name: The built-in name, or where a graph of your own came from.
        size: The number of ranks.
        period: The number of steps after which W repeats: 1 if it is static, None if never.
    """

    def __init__(
        self,
        name: str,
        size: int,
        period: int | None,
        *,
        fingerprint: str | None = None,
        doubly_stochastic: bool = True,
    ) -> None:
        self._name, self._size, self._period = name, size, period
        # Checkpoints store this, so its form must not change between releases.
        self._fingerprint = fingerprint or f"{name}(size={size})"
        self._doubly_stochastic = doubly_stochastic
        self._built: dict[int, Weights] = {}

    @property
    def name(self) -> str:
        return self._name

    @property
    def size(self) -> int:
        return self._size

    @property
    def period(self) -> int | None:
        return self._period

    def matrix(self, step: int = 0) -> Floats:
        """W at this step as a new dense array, for analysis."""
        return self._weights(step).dense()

    def neighbors(self, rank: int, step: int = 0) -> Neighbors:
        """Whom `rank` receives from, with what weights, and whom it sends to at this step."""
        rank = whole_number(rank, "rank", 0)
        if rank >= self._size:
            raise ValueError(f"there is no rank {rank}: {self!r} has ranks 0 to {self._size - 1}")
        return self._weights(step).neighbors(rank)

    def __repr__(self) -> str:
        return f"<Topology {self._fingerprint}>"

    @abstractmethod
    def _build(self, step: int) -> Weights:
        """W at a step that is already reduced modulo the period."""

    def _weights(self, step: int) -> Weights:
        step = whole_number(step, "step", 0)
        if self._period is not None:
            step %= self._period
        weights = self._built.get(step)
        if weights is None:
            weights = self._build(step)
            if self._period is None:
                self._built = {step: weights}
            else:
                self._built[step] = weights
        return weights

    def _apply(self, values: Floats, step: int = 0) -> Floats:
        """W(step) @ values in a new array, for values of shape (n,) or (n, k)."""
        values = np.asarray(values, dtype=np.float64)
        if values.ndim not in (1, 2) or len(values) != self._size:
            raise ValueError(f"{self!r} needs one row for each rank, not shape {values.shape}")
        return self._weights(step).apply(values)


class Static(Topology):
    """A built-in topology with the same W at every step."""

    def __init__(self, name: str, size: int, weights: Weights) -> None:
        super().__init__(name, size, 1)
        self._only = weights

    def _build(self, step: int) -> Weights:
        return self._only

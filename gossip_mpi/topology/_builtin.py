"""The built-in graphs, and finding one by name."""

import difflib
import functools
import math
import os
import re
from collections.abc import Callable

import numpy as np

from ._base import Static, Topology, whole_number
from ._checks import is_graph
from ._weights import (
    OnePeerWeights,
    Ranks,
    ShiftWeights,
    UniformWeights,
    Weights,
    metropolis_weights,
)


def ring(size: int) -> Weights:
    ranks = np.arange(size)
    return metropolis_weights(size, ranks, (ranks + 1) % size)


def mesh(size: int) -> Weights:
    grid = _grid(size)
    return metropolis_weights(
        size, np.append(grid[:-1], grid[:, :-1]), np.append(grid[1:], grid[:, 1:])
    )


def torus(size: int) -> Weights:
    grid = _grid(size)
    above, left = np.roll(grid, 1, axis=0), np.roll(grid, 1, axis=1)
    return metropolis_weights(size, np.append(grid, grid), np.append(above, left))


def star(size: int) -> Weights:
    leaves = np.arange(1, size)
    return metropolis_weights(size, np.zeros_like(leaves), leaves)


def hypercube(size: int) -> Weights:
    ranks, bits = _each_with_each(np.arange(size), _powers_of_two_below(size))
    return metropolis_weights(size, ranks, ranks ^ bits)


def exponential(size: int) -> Weights:
    return ShiftWeights(size, _powers_of_two_below(size).tolist())


def symmetric_exponential(size: int) -> Weights:
    hops = _powers_of_two_below(size) - 1
    # A first hop of 0 would leave odd sizes disconnected.
    hops[:1] = -1
    odd, hops = _each_with_each(np.arange(1, size, 2), hops)
    return metropolis_weights(size, odd, (odd + hops) % size)


def _grid(size: int) -> Ranks:
    """The ranks in the most nearly square grid, with no more rows than columns."""
    rows = max(rows for rows in range(1, math.isqrt(size) + 1) if size % rows == 0)
    return np.arange(size).reshape(rows, -1)


def _powers_of_two_below(size: int) -> Ranks:
    return 1 << np.arange((size - 1).bit_length())


def _each_with_each(ranks: Ranks, hops: Ranks) -> tuple[Ranks, Ranks]:
    return np.repeat(ranks, len(hops)), np.tile(hops, len(ranks))


class RandomMatch(Topology):
    def __init__(self, name: str, size: int, seed: int) -> None:
        super().__init__(name, size, None, fingerprint=f"{name}(size={size}, seed={seed})")
        self._seed = seed

    def _build(self, step: int) -> Weights:
        # NumPy keeps a bit generator's raw output the same across versions, but not `shuffle`.
        generator = np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=(step,)))
        # The rank in the low bits rules out ties, so every sorting algorithm gives one order.
        low_bits = np.uint64((1 << self.size.bit_length()) - 1)
        keys = generator.random_raw(self.size) & ~low_bits | np.arange(self.size, dtype=np.uint64)
        order = (np.sort(keys) & low_bits).astype(np.int64)

        half = self.size // 2
        first, second = order[:half], order[half : 2 * half]
        peer = np.arange(self.size)
        peer[first], peer[second] = second, first
        return OnePeerWeights(peer, peer, 0.5)


class OnePeerExponential(Topology):
    def __init__(self, name: str, size: int) -> None:
        super().__init__(name, size, max(1, (size - 1).bit_length()))

    def _build(self, step: int) -> Weights:
        ranks, hop = np.arange(self.size), 1 << step
        return OnePeerWeights((ranks - hop) % self.size, (ranks + hop) % self.size, 0.5)


class Base2(Topology):
    """Pairs that reach the exact average in one period, for any number of ranks.

    The ranks split into blocks by the binary digits of their number, largest first. Every block
    averages inside itself along a hypercube. Then each block but the last, one a step, trades
    with the ranks after it so that both sides have the global mean, and averages again.
    A power of two is a single block, which makes this the one-peer hypercube.
    """

    def __init__(self, name: str, size: int) -> None:
        self._dimensions = [bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
        largest = self._dimensions[0]
        super().__init__(name, size, 2 * largest + 1 if size & (size - 1) else max(1, largest))

    def _build(self, step: int) -> Weights:
        peer, weight = np.arange(self.size), np.full(self.size, 0.5)
        start = 0
        for trade_step, dimension in enumerate(self._dimensions, start=self._dimensions[0]):
            end = start + (1 << dimension)
            later = np.arange(end, self.size)
            if step == trade_step:
                # The later blocks together are smaller than this one, so each rank finds a peer.
                own = later - end + start
                peer[own], peer[later] = later, own
                weight[own] = weight[later] = (end - start) / (self.size - start)
            else:
                bit = step - trade_step - 1 if step > trade_step and len(later) else step
                if bit < dimension:
                    peer[start:end] ^= 1 << bit
            start = end
        return OnePeerWeights(peer, peer, weight)


_STATIC: dict[str, Callable[[int], Weights]] = {
    "complete": UniformWeights,
    "exponential": exponential,
    "hypercube": hypercube,
    "mesh": mesh,
    "ring": ring,
    "star": star,
    "symmetric-exponential": symmetric_exponential,
    "torus": torus,
}
_PERIODIC: dict[str, Callable[[str, int], Topology]] = {
    "base-2": Base2,
    "one-peer-exponential": OnePeerExponential,
    "one-peer-hypercube": Base2,
}
_RANDOM: dict[str, Callable[[str, int, int], Topology]] = {"random-match": RandomMatch}

# The graphs that need a power of two, each with its nearest relative that takes any size.
POWER_OF_TWO = {"hypercube": "symmetric-exponential", "one-peer-hypercube": "base-2"}


def names() -> list[str]:
    """The names that `get` accepts, in alphabetical order."""
    return sorted([*_STATIC, *_PERIODIC, *_RANDOM])


def get(name: str, size: int, seed: int = 0) -> Topology:
    """The built-in topology `name` over `size` ranks.

    Only random topologies use `seed`, and every rank must give the same one.

    >>> get("one-peer-exponential", 8).neighbors(rank=0, step=1)
    Neighbors(self_weight=0.5, sources={6: 0.5}, destinations=(2,))
    """
    if not isinstance(name, str):
        raise TypeError(f"a topology's name is a string such as 'ring', not {name!r}")
    if name not in names():
        raise ValueError(_unknown(name))
    size, seed = whole_number(size, "size", 1), whole_number(seed, "seed", 0)
    if name in POWER_OF_TWO and size & (size - 1):
        above = 1 << size.bit_length()
        raise ValueError(
            f"topology {name!r} needs a power of two ranks, such as {above // 2} or {above}, "
            f"not {size}; {POWER_OF_TWO[name]!r} works for every size"
        )
    if name in _RANDOM:
        return _RANDOM[name](name, size, seed)
    if name in _PERIODIC:
        return _PERIODIC[name](name, size)
    return Static(name, size, _STATIC[name](size))


def _unknown(name: str) -> str:
    if re.search(r"[/\\]|\.\w+$", name):
        hint = "to read a file, use topology.from_file(path). "
    elif nearest := difflib.get_close_matches(name.lower(), names(), n=1):
        hint = f"did you mean {nearest[0]!r}? "
    else:
        return f"topology {name!r} is unknown; the names are {', '.join(names())}"
    return f"topology {name!r} is unknown; {hint}The names are {', '.join(names())}"


_named = functools.lru_cache(maxsize=64)(get)


def resolve(topology: Topology | str, size: int) -> Topology:
    """The topology itself, or the built-in one of that name with seed 0."""
    if isinstance(topology, str):
        return _named(topology, size)
    if not isinstance(topology, Topology):
        raise TypeError(
            f"a topology is a name or a Topology, not {type(topology).__name__}; {_cure(topology)}"
        )
    if topology.size != size:
        raise ValueError(
            f"topology {topology.name!r} has {topology.size} ranks, but the job has {size}; "
            f"build it for {size} ranks, or run on {topology.size}"
        )
    return topology


def _cure(value: object) -> str:
    if is_graph(value):
        return "use topology.from_graph(graph)"
    if isinstance(value, os.PathLike):
        return "use topology.from_file(path)"
    if callable(value):
        return "use topology.from_function(function, size)"
    if isinstance(value, list | tuple) or hasattr(value, "shape"):
        return "use topology.from_matrix(W)"
    return "give a name from topology.names(), such as 'ring'"

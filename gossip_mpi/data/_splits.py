"""Which samples belong to which rank. Pure functions, so ranks agree without a message.

There may be hundreds of millions of samples, so arrays have the smallest type that fits, and all
work on them goes chunk by chunk.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

_CHUNK = 1 << 16


def stream(*key: int) -> np.random.RandomState:
    """Random numbers that follow from `key`. RandomState, unlike Generator, is frozen by NumPy."""
    return np.random.RandomState(np.random.SeedSequence(key).generate_state(4))


def spans(stop: int, start: int = 0) -> Iterator[np.ndarray]:
    """`range(start, stop)` in chunks."""
    return (np.arange(at, min(at + _CHUNK, stop)) for at in range(start, stop, _CHUNK))


def chunks(values: Any) -> Iterator[np.ndarray]:
    return (np.asarray(values[at : at + _CHUNK]) for at in range(0, len(values), _CHUNK))


def joined(parts: Iterable[np.ndarray], limit: int) -> np.ndarray:
    """Numbers up to `limit` in one array, which grows in place where concatenating would copy."""
    buffer, dtype = bytearray(), np.min_scalar_type(limit)
    for part in parts:
        buffer += part.astype(dtype).tobytes()
    return np.frombuffer(buffer, dtype)


def counted(values: np.ndarray, length: int) -> np.ndarray:
    counts = np.zeros(length, np.int64)
    for part in chunks(values):
        np.add.at(counts, part, 1)
    return counts


def classes_of(labels: Any, count: int) -> tuple[np.ndarray, str]:
    """The labels renumbered from 0 in their sorted order, and a digest of those numbers."""
    if isinstance(labels, torch.Tensor):
        labels = (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(force=True)
    if not isinstance(labels, list | tuple | range):
        labels = np.asarray(labels)
    shape = getattr(labels, "shape", None)
    if (shape := (len(labels), *np.shape(labels[:1])[1:]) if shape is None else shape) != (count,):
        raise ValueError(
            f"labels must hold one label for each of the {count} samples, not the shape {shape}"
        )
    found: list[np.ndarray] = []
    for part in chunks(labels):
        found.append(np.unique(part))
        if sum(map(len, found)) > 2 * len(found[0]):
            found = [np.unique(np.concatenate(found))]
    names, digest = np.unique(np.concatenate(found)), hashlib.sha256()
    classes = joined((np.searchsorted(names, part) for part in chunks(labels)), len(names))
    for part in chunks(classes):
        digest.update(part.astype("<i8").tobytes())
    return classes, digest.hexdigest()


def by_label(classes: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Each sample's rank, when the data is sorted by class and cut into equal pieces."""
    count = len(classes)
    shuffled = joined(spans(count), count)
    stream(seed).shuffle(shuffled)
    owners = np.empty(count, np.min_scalar_type(size))
    for samples, places in _sorted_by_class(chunks(shuffled), classes):
        owners[samples] = places * size // count
    return owners


def by_dirichlet(classes: np.ndarray, size: int, seed: int, alpha: float) -> np.ndarray:
    """Each sample's rank, when each class is shared out in Dirichlet(alpha) proportions."""
    random, count = stream(seed), len(classes)
    in_order = np.empty(count, np.min_scalar_type(count))
    for samples, places in _sorted_by_class(spans(count), classes):
        in_order[places] = samples
    owners, start = np.empty(count, np.min_scalar_type(size)), 0
    for length in counted(classes, int(classes.max()) + 1):
        members, start = in_order[start : start + length], start + length
        cuts = np.round(np.cumsum(_dirichlet(random, alpha, size)) * length)
        random.shuffle(members)
        for places in spans(length):
            owners[members[places]] = np.searchsorted(cuts, places, side="right")
    del in_order, members
    # An empty share cannot be padded, so it takes one random sample from the largest share.
    counts = counted(owners, size)
    for empty in np.flatnonzero(counts == 0):
        richest = counts.argmax()
        place = random.randint(counts[richest])
        for part in chunks(owners):
            theirs = np.flatnonzero(part == richest)
            if place < len(theirs):
                part[theirs[place]] = empty
                break
            place -= len(theirs)
        counts[richest] -= 1
    return owners


def _sorted_by_class(
    order: Iterable[np.ndarray], classes: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A stable counting sort: each chunk of samples, with their places in the sorted whole."""
    counts = counted(classes, int(classes.max()) + 1)
    free = np.cumsum(counts) - counts
    for samples in order:
        samples = samples[np.argsort(classes[samples], kind="stable")]
        keys = classes[samples]
        yield samples, free[keys] + np.arange(len(keys)) - np.searchsorted(keys, keys)
        np.add.at(free, keys, 1)


def _dirichlet(random: np.random.RandomState, alpha: float, size: int) -> np.ndarray:
    # Gamma(α) is Gamma(α + 1)·U^(1/α). Outside of logarithms a small α underflows to 0/0.
    logs = np.log(random.gamma(alpha + 1, size=size)) + np.log1p(-random.uniform(size=size)) / alpha
    weights = np.exp(logs - logs.max())
    return weights / weights.sum()

"""The sampler: its options, the samples of each epoch, and its saved position."""

from __future__ import annotations

import hashlib
import math
import numbers
import weakref
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Sampler

from gossip_mpi._job import runtime
from gossip_mpi.data import _random_states, _splits
from gossip_mpi.data._epoch import Epoch

_resuming: weakref.WeakSet[ShardSampler] = weakref.WeakSet()


class ShardSampler(Sampler[int]):
    """This rank's share of `data`, in a new order each epoch.

    No method communicates. Give the same arguments on every rank, or the shares will overlap.

    Args:
        data: A dataset with a length.
        shuffle: Whether each pass has a new order. It needs no call of `set_epoch`.
        seed: Decides the split and the orders.
        split: "even" deals all samples out anew each epoch, as `DistributedSampler` does. "label"
            sorts them by label and gives each rank one piece for good. "dirichlet" shares out each
            label's samples for good, in proportions drawn from a Dirichlet law.
        remainder: What happens when the shares differ in size. "pad" repeats samples up to the
            largest share, and "drop" leaves some out down to the smallest. "keep" gives each sample
            exactly once, for evaluation or for a loop inside `optimizer.join()`.
        labels: One label for each sample, for the "label" and "dirichlet" splits.
        alpha: The concentration of the Dirichlet law: 0.1 is very uneven, 100 nearly even.
        take_over: In a job that survives, deal a lost rank's samples out among the others from the
            next epoch on. An epoch keeps its length, and so covers a part of the larger share.
    """

    def __init__(
        self,
        data: Sized,
        *,
        shuffle: bool = True,
        seed: int = 0,
        split: str = "even",
        remainder: str = "pad",
        labels: Any = None,
        alpha: float | None = None,
        take_over: bool = False,
    ) -> None:
        self._rank, self._size = runtime.rank(), runtime.size()
        self._count = _count(data)
        self._shuffle, self._seed = bool(shuffle), _natural("seed", seed)
        _check_options(split, remainder, labels, alpha)
        if self._count < self._size and (split != "even" or remainder == "drop"):
            raise ValueError(
                f"{self._count} samples are too few for {self._size} ranks: use fewer ranks, or "
                "split='even' with remainder='pad'"
            )

        classes = None if labels is None else _classes(labels, self._count)
        self._share: np.ndarray | None = None  # An even split has no lasting share.
        self._take_over = take_over and runtime.world().recovery.enabled
        self._members, self._owners = self._survivors(), np.arange(0)
        if classes is None:
            sizes = [len(range(rank, self._count, self._size)) for rank in range(self._size)]
        else:
            if alpha is None:
                owners = _splits.by_label(classes, self._size, self._seed)
            else:
                owners = _splits.by_dirichlet(classes, self._size, self._seed, alpha)
            self._share = np.flatnonzero(owners == self._rank)
            self._owners = owners if self._take_over else self._owners
            sizes = np.bincount(owners).tolist()
        self._length = {"pad": max(sizes), "drop": min(sizes), "keep": sizes[self._rank]}[remainder]
        self._options = {
            "samples": self._count,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "split": split,
            "remainder": remainder,
            "labels": None if classes is None else hashlib.sha256(classes.tobytes()).hexdigest(),
            "alpha": None if alpha is None else float(alpha),
        }

        self._current: Epoch | None = None
        # Where the next pass begins, and with which random states if it is a resumed one.
        self._epoch, self._start = 0, 0
        self._random: dict[str, Any] | None = None

    def _survivors(self) -> list[int]:
        return runtime.world().recovery.members if self._take_over else []

    def __len__(self) -> int:
        """This rank's samples in a whole epoch, even if the next pass resumes in the middle."""
        return self._length

    def __iter__(self) -> Iterator[int]:
        # A generator, since DataLoader makes iterators that it never reads.
        # One with workers reads ahead at once, which must not use up a loaded position.
        resuming = self._start > 0 or self._random is not None
        epoch = self._current = Epoch(self._epoch, self._start, self._advance if resuming else None)
        if not resuming:
            self._advance()
        key = (self._seed, epoch.number, self._rank)
        yield from epoch.run(self, self._indices(epoch.number), key)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that of `epoch`. A position loaded within that epoch is kept."""
        epoch = _natural("epoch", epoch)
        if epoch != self._epoch:
            self._epoch, self._start, self._random = epoch, 0, None
        self._current = None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the loop received, whatever workers read ahead."""
        epoch, consumed, random = self._epoch, self._start, self._random
        if self._current is not None and not self._current.ended:
            if self._current.obstacle:
                raise RuntimeError(
                    "a ShardSampler cannot tell its position within an epoch, because "
                    f"{self._current.obstacle}: save between epochs, or after set_epoch(next_epoch)"
                )
            epoch, consumed = self._current.number, self._current.consumed
            random = random or _random_states.capture()
        return {
            "options": dict(self._options),
            "rank": self._rank,
            "size": self._size,
            "epoch": epoch,
            "consumed": consumed,
            "random": random,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Makes the next pass go on from a saved position.

        Within an epoch, its first batch also sets the global random generators back to where they
        were, because starting a DataLoader draws from them.
        """
        for name, ours in self._options.items():
            saved = state_dict["options"][name]
            if saved != ours:
                raise ValueError(
                    f"the sampler was saved with {name}={saved!r} but now has {name}={ours!r}: "
                    "build it as before, or leave it out to start its epochs anew"
                )
        same_rank = (state_dict["rank"], state_dict["size"]) == (self._rank, self._size)
        start = min(state_dict["consumed"] * state_dict["size"] // self._size, self._length)
        self._epoch, self._start, self._current = state_dict["epoch"], start, None
        self._random = state_dict["random"] if same_rank else None
        _resuming.add(self)

    def _advance(self) -> None:
        states = self._random
        self._epoch, self._start, self._random = self._epoch + 1, 0, None
        if states is not None:
            _random_states.restore(states)
            # Of samplers saved together, only the first to resume may turn the generators back.
            for other in _resuming:
                if other._random == states:
                    other._random = None

    def _indices(self, epoch: int) -> list[int]:
        if self._survivors() != self._members and (self._share is not None or not self._shuffle):
            return self._taken_over(epoch)
        order = np.arange(self._count) if self._share is None else self._share
        if self._shuffle:
            owner = 0 if self._share is None else self._rank
            order = _splits.stream(self._seed, epoch, owner, 1).permutation(order)
        positions = np.arange(self._length)
        if self._share is None:
            positions = positions * self._size + self._rank
        return order[positions % len(order)].tolist()

    def _taken_over(self, epoch: int) -> list[int]:
        """A shuffled even split needs none of this, since it deals all samples anew each epoch."""
        owners = np.arange(self._count) % self._size if self._share is None else self._owners
        alive = [rank for rank, member in enumerate(self._members) if member in self._survivors()]
        orphans = np.flatnonzero(~np.isin(owners, alive))[alive.index(self._rank) :: len(alive)]
        share = np.append(np.flatnonzero(owners == self._rank), orphans)
        if self._shuffle:
            share = _splits.stream(self._seed, epoch, self._rank, 1).permutation(share)
        return share.take(epoch * self._length + np.arange(self._length), mode="wrap").tolist()


def _count(data: Sized) -> int:
    if isinstance(data, IterableDataset) or not isinstance(data, Sized):
        raise TypeError(
            f"ShardSampler needs a dataset with a length and indices, not {type(data).__name__}; "
            "split a stream by gm.rank() and gm.size() instead"
        )
    if len(data) == 0:
        raise ValueError("the dataset is empty, so there is nothing to share out")
    return len(data)


def _natural(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 0:
        raise ValueError(f"{name} must be an integer, 0 or more, not {value!r}")
    return int(value)


def _check_options(split: str, remainder: str, labels: Any, alpha: float | None) -> None:
    if split not in ("even", "label", "dirichlet"):
        raise ValueError(f"split must be 'even', 'label' or 'dirichlet', not {split!r}")
    if remainder not in ("pad", "drop", "keep"):
        raise ValueError(f"remainder must be 'pad', 'drop' or 'keep', not {remainder!r}")
    if split == "even" and labels is not None:
        raise ValueError("split='even' does not use labels: add split='label' or 'dirichlet'")
    if split != "even" and labels is None:
        raise ValueError(f"split={split!r} needs labels, one a sample, as in labels=data.targets")
    if split != "dirichlet" and alpha is not None:
        raise ValueError(f"split={split!r} does not use alpha: did you mean split='dirichlet'?")
    if split == "dirichlet" and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
        raise ValueError(f"split='dirichlet' needs a positive alpha, such as 0.5, not {alpha!r}")


def _classes(labels: Any, count: int) -> np.ndarray:
    """The labels renumbered from 0, in their sorted order."""
    values = np.asarray(labels.tolist() if isinstance(labels, torch.Tensor) else labels)
    if values.shape != (count,):
        raise ValueError(
            f"labels must hold one label for each of the {count} samples, "
            f"but their shape is {values.shape}"
        )
    return np.unique(values, return_inverse=True)[1].astype("<i8")

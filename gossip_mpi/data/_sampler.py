"""The sampler: its options, and the samples of each epoch."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Sampler

from gossip_mpi._job import runtime
from gossip_mpi.data import _splits, _weights
from gossip_mpi.data._epoch import Epoch, Position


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
        weights: One number, 0 or more, for each sample. An epoch keeps its length, and repeats or
            leaves out samples so that each comes in proportion to its weight: among all samples
            under the "even" split, and within each rank's share under the others.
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
        weights: Any = None,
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

        self._take_over = take_over and runtime.world().recovery.enabled
        self._members = self._survivors()
        self._owners: np.ndarray | None = None  # An even split has no lasting shares.
        if labels is None:
            digest = None
            sizes = [len(range(rank, self._count, self._size)) for rank in range(self._size)]
        else:
            classes, digest = _splits.classes_of(labels, self._count)
            if alpha is None:
                self._owners = _splits.by_label(classes, self._size, self._seed)
            else:
                self._owners = _splits.by_dirichlet(classes, self._size, self._seed, alpha)
            sizes = _splits.counted(self._owners, self._size).tolist()
        self._length = {"pad": max(sizes), "drop": min(sizes), "keep": sizes[self._rank]}[remainder]
        self._weights, weights_digest = None, None
        if weights is not None:
            self._weights, weights_digest = _weights.checked(weights, self._count)
            self._check_each_share_has_weight(self._weights)
        self._options = {
            "samples": self._count,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "split": split,
            "remainder": remainder,
            "labels": digest,
            "alpha": None if alpha is None else float(alpha),
            "weights": weights_digest,
        }
        self._position = Position(self._rank, self._size, self._length)

    def _check_each_share_has_weight(self, weights: np.ndarray) -> None:
        if self._owners is None and (self._shuffle or not self._take_over):
            return  # No rank ever draws from a share of its own.
        served = np.zeros(self._size, bool)
        for samples in _splits.spans(self._count):
            served[self._owners_of(samples)[weights[samples] > 0]] = True
        if not served.all():
            raise ValueError(
                f"all samples of rank {served.argmin()} have the weight 0, so it has nothing to "
                "draw: take those samples out of the dataset, or use a shuffled even split"
            )

    def _survivors(self) -> list[int]:
        return runtime.world().recovery.members if self._take_over else []

    def __len__(self) -> int:
        """This rank's samples in a whole epoch, even if the next pass resumes in the middle."""
        return self._length

    def __iter__(self) -> Iterator[int]:
        return Epoch(self, self._position, self._indices, self._seed)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that of `epoch`. A position loaded within that epoch is kept."""
        self._position.set_epoch(_natural("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the loop received, whatever workers read ahead."""
        # Without weights, the state is as in the first release.
        options = {k: v for k, v in self._options.items() if k != "weights" or v is not None}
        return {"options": options, **self._position.save()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Makes the next pass go on from a saved position.

        Within an epoch, its first batch also sets the global random generators back to where they
        were, because starting a DataLoader draws from them.
        """
        for name, ours in self._options.items():
            saved = state_dict["options"].get(name)
            if saved != ours:
                raise ValueError(
                    f"the sampler was saved with {name}={saved!r} but now has {name}={ours!r}: "
                    "build it as before, or leave it out to start its epochs anew"
                )
        self._position.load(state_dict)

    def __copy__(self) -> ShardSampler:
        """A copy has a position of its own."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _position=copy.copy(self._position))
        return other

    def _indices(self, epoch: int, start: int) -> Iterator[int]:
        """This rank's samples in `epoch` from `start` on: `order[first + stride * i]`, wrapping."""
        first, stride, order = 0, 1, None
        # A shuffled even split needs no taking over, since it deals all samples anew each epoch.
        if self._survivors() != self._members and (self._owners is not None or not self._shuffle):
            first, order = epoch * self._length, self._share_with_orphans()
        elif self._owners is not None:
            order = _splits.joined(self._samples_of([self._rank]), self._count)
        else:
            first, stride = self._rank, self._size
            if self._shuffle or self._weights is not None:
                order = _splits.joined(_splits.spans(self._count), self._count)
        owner = 0 if self._owners is None else self._rank
        if order is not None and self._weights is not None:
            random = _splits.stream(self._seed, epoch, owner, 2)
            order = _splits.joined(_weights.drawn(order, self._weights, random), self._count)
        if order is not None and self._shuffle:
            _splits.stream(self._seed, epoch, owner, 1).shuffle(order)
        for positions in _splits.spans(self._length, start):
            places = first + stride * positions
            found = places % self._count if order is None else order[places % len(order)]
            yield from found.tolist()

    def _samples_of(self, ranks: list[int]) -> Iterator[np.ndarray]:
        wanted = np.isin(np.arange(self._size), ranks)
        for samples in _splits.spans(self._count):
            yield samples[wanted[self._owners_of(samples)]]

    def _owners_of(self, samples: np.ndarray) -> np.ndarray:
        return samples % self._size if self._owners is None else self._owners[samples]

    def _share_with_orphans(self) -> np.ndarray:
        survivors = set(self._survivors())
        alive = [rank for rank, member in enumerate(self._members) if member in survivors]
        lost = [rank for rank, member in enumerate(self._members) if member not in survivors]

        def parts() -> Iterator[np.ndarray]:
            yield from self._samples_of([self._rank])
            turn = alive.index(self._rank)
            for orphans in self._samples_of(lost):
                yield orphans[turn :: len(alive)]
                turn = (turn - len(orphans)) % len(alive)

        return _splits.joined(parts(), self._count)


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

"""Passes over a rank's samples: where the next begins, and how much the loop has received."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gossip_mpi.data import _random_states
from gossip_mpi.data._loader import Reader

log = logging.getLogger("gossip_mpi")


class Position:
    """A sampler's place in its epochs.

    A position from `load` stays pending until the loop receives its first batch, since a loader
    with workers reads ahead as soon as anyone calls `iter` on it, even if nobody iterates.
    """

    def __init__(self, rank: int, size: int, length: int) -> None:
        self.rank, self.size, self.length = rank, size, length
        self.current: Epoch | None = None
        # Where the next pass begins, and with which random states if it is a loaded one.
        self.epoch, self.start = 0, 0
        self.random: dict[str, Any] | None = None
        self.replaced_random: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"current": None}

    def state(self, epoch: int, consumed: int, random: dict[str, Any] | None) -> dict[str, Any]:
        place = {"rank": self.rank, "size": self.size}
        return place | {"epoch": epoch, "consumed": consumed, "random": random}

    def save(self) -> dict[str, Any]:
        _catch_up()
        current = self.current
        if current is None or current.has_ended():
            return self.state(self.epoch, self.start, self.random)
        random = self.random or _random_states.capture()
        return self.state(current.number, current.consumed(), random)

    def load(self, state: dict[str, Any]) -> None:
        _catch_up()
        self.epoch, self.current, self.replaced_random = state["epoch"], None, self.random
        self.start = min(state["consumed"] * state["size"] // self.size, self.length)
        same_rank = (state["rank"], state["size"]) == (self.rank, self.size)
        self.random = state["random"] if same_rank else None
        _loaded.add(self)

    def set_epoch(self, epoch: int) -> None:
        _catch_up()
        if self in _loaded and (epoch + 1, 0) == (self.epoch, self.start) and self.rank == 0:
            log.warning("the loaded ShardSampler had finished epoch %d, and repeats it", epoch)
        if epoch != self.epoch:
            self.epoch, self.start, self.random = epoch, 0, None
            _loaded.discard(self)
        self.current = None

    def restore_random(self) -> None:
        # Two batches, since a loader that has delivered only one may be starting beside this one.
        _catch_up(batches=2)
        if self.random is not None:
            _random_states.restore(self.random)

    def advance(self) -> None:
        _loaded.discard(self)
        # Of samplers saved together, only the first to resume may restore the random states.
        for other in _loaded:
            if other.random == self.random:
                other.random = None
        self.epoch, self.start, self.random = self.epoch + 1, 0, None


_loaded: weakref.WeakSet[Position] = weakref.WeakSet()


def _catch_up(batches: int = 1) -> None:
    """Advances loaded positions whose batches have reached the loop with no call to the sampler."""
    for position in list(_loaded):
        if (epoch := position.current) and (epoch.delivered() >= batches or epoch.has_ended()):
            position.advance()


class Epoch(Iterator[int]):
    """One pass. It begins when first read, since a DataLoader makes iterators it never uses."""

    def __init__(
        self,
        sampler: object,
        position: Position,
        indices: Callable[[int, int], Iterator[int]],
        seed: int,
    ) -> None:
        self._sampler, self._position, self._seed = sampler, position, seed
        self._indices_of = indices
        self._indices: Iterator[int] | None = None
        self._reader: Reader | None = None
        self._workers: Reader | None = None  # The same, if it has workers.
        self._resuming = self._exhausted = False

    def __next__(self) -> int:
        if self._indices is None:
            self._indices = self._begin()
        if self._resuming and self.delivered():
            self._resuming = False
            if self._position.current is self:
                # Once more, as another loader may have started since this one did.
                self._position.restore_random()
                if self._position in _loaded:
                    self._position.advance()
        index = next(self._indices, None)
        if index is None:
            self._exhausted = True
            raise StopIteration
        if self._workers and (self._taken - self._start) % self._workers.batch_size == 0:
            index = _SeedingIndex(index, (*self._key, self._taken))
        self._taken += 1
        return index

    def _begin(self) -> Iterator[int]:
        position = self._position
        if position.current is not None:
            _catch_up()
        self.number, self._start, self._taken = position.epoch, position.start, position.start
        position.current, self._reader = self, Reader.find(self._sampler, self)
        if self._reader and self._reader.has_workers:
            self._workers, generator = self._reader, self._reader.start_workers()
            position.restore_random()
            self._key = generator.initial_seed(), self._seed, self.number, position.rank
            self._resuming = position in _loaded
            if self._start == position.length and self._workers.guesses_the_end():
                log.warning(
                    "the ShardSampler was saved after the last batch of epoch %d, and resumes with "
                    "an empty pass; if that loop was over, call set_epoch at each epoch's start",
                    self.number,
                )
        else:
            position.restore_random()
        if not self._resuming:
            position.advance()
        return self._indices_of(self.number, self._start)

    def delivered(self) -> int:
        """The batches that workers have handed to the loop."""
        return self._workers.progress()[0] if self._workers else 0

    def has_ended(self) -> bool:
        """Whether the loop has asked for a batch after the last one."""
        return self._exhausted and (self._reader is None or self._reader.progress()[1])

    def consumed(self) -> int:
        if self._reader and self._reader.obstacle:
            raise RuntimeError(
                "a ShardSampler cannot tell its position within an epoch, because "
                f"{self._reader.obstacle}: save between epochs, or after set_epoch(next_epoch)"
            )
        if self._workers is None:
            return self._taken
        return min(self._taken, self._start + self.delivered() * self._workers.batch_size)

    def state_dict(self) -> dict[str, Any]:
        """For a StatefulDataLoader, which asks as it reads ahead and keeps the answer for later."""
        position = self._position
        if self._indices is None:
            _catch_up()
            return position.state(position.epoch, position.start, position.random)
        return position.state(self.number, self._taken, None) if self._workers else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """For a StatefulDataLoader: overrides the sampler's state, which it has just loaded too."""
        if state:
            self._position.load(
                state | {"random": state["random"] or self._position.replaced_random}
            )


class _SeedingIndex(int):
    """The first index of a batch: it seeds the worker that unpickles it, and arrives as an int.

    Otherwise a worker's random numbers would depend on all the batches it loaded before, which a
    resumed run has skipped.
    """

    key: tuple[int, ...]

    def __new__(cls, index: int, key: tuple[int, ...]) -> _SeedingIndex:
        self = super().__new__(cls, index)
        self.key = key
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (int(self), self.key)


def _arrive(index: int, key: tuple[int, ...]) -> int:
    if torch.utils.data.get_worker_info() is not None:
        _random_states.seed(key)
    return index

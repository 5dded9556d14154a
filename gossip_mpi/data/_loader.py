"""How far a DataLoader has come with a pass over the sampler.

A DataLoader tells its sampler nothing. With workers it takes indices several batches ahead of the
loop, and hands over the last batches without any call to the sampler. Only its iterator's counters
tell what the loop has received, so this file looks the iterator up and reads them. It changes
nothing in the loader, and it is the only code that depends on the loader's private attributes.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import GeneratorType
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

# Loaders, and their iterators that serve many passes, which need not be looked for again.
_known: weakref.WeakSet[Any] = weakref.WeakSet()


class Reader:
    """The loader's iterator that asks `indices`, a pass over `sampler`, for its first index."""

    @classmethod
    def find(cls, sampler: object, indices: object) -> Reader | None:
        iterator = _find(_BaseDataLoaderIter, lambda found: _asks(vars(found), sampler, indices))
        return None if iterator is None else cls(iterator, sampler)

    def __init__(self, iterator: Any, sampler: object) -> None:
        # Holding the iterator itself would keep its workers alive after a `break`.
        self._fields = vars(iterator)
        self._iterator = weakref.ref(iterator, self._keep_last_reading)
        self._pass = id(self._fields.get("_sampler_iter"))
        self._last: tuple[int, bool] | None = None
        source = iterator._index_sampler
        self.batch_size = source.batch_size if _is_plain(source) else 1
        self.has_workers = iterator._num_workers > 0
        self.obstacle: str | None = None  # Why the position within the pass cannot be known.
        if (inner := _unbatched(source)) is not sampler:
            name = type(inner).__name__
            self.obstacle = f"the DataLoader reads it through another sampler ({name})"
        elif self.has_workers and not iterator._in_order:
            self.obstacle = "the DataLoader has in_order=False"

    def progress(self) -> tuple[int, bool]:
        """How many batches workers have delivered, and whether the loop has ended.

        The second value is valid only once the sampler has run out of indices.
        """
        fields = self._fields
        if self._last:
            return self._last
        batches, delivered = fields.get("_sampler_iter"), fields.get("_rcvd_idx", 0)
        if id(batches) != self._pass and not self.obstacle:  # Its workers have begun another pass.
            return 0, True
        if "_finished" in fields:  # Only a StatefulDataLoader says so.
            return delivered, fields["_finished"]
        if self.has_workers:
            # With persistent workers, nothing records that the loop has ended. But the loop then
            # drops the iterator, so that only the loader and this call still refer to it.
            let_go = self.guesses_the_end() and sys.getrefcount(self._iterator()) <= 2
            over = fields.get("_shutdown", False) or let_go
            return delivered, over and delivered == fields.get("_send_idx")
        if isinstance(batches, GeneratorType):
            return 0, batches.gi_frame is None
        return 0, not self.obstacle or self._iterator() is None

    def guesses_the_end(self) -> bool:
        return self._fields.get("_persistent_workers", False) and "_finished" not in self._fields

    def start_workers(self) -> torch.Generator:
        """Returns the generator whose seed the user meant for the workers."""
        source, iterator = self._fields["_index_sampler"], self._iterator()
        loader = _find(DataLoader, lambda found: getattr(found, "_index_sampler", None) is source)
        if loader.generator is None and iterator in _known:
            # A loader draws a number for each pass, but with persistent workers only for its first,
            # which in a resumed run is a later one. Drawing for every pass keeps both runs alike.
            torch.empty((), dtype=torch.int64).random_()
        _known.update([loader, iterator])
        return loader.generator or torch.default_generator

    def _keep_last_reading(self, _: object) -> None:
        self._last, self._fields = self.progress(), {}


def _is_plain(source: Any) -> bool:
    batches = getattr(type(source), "__iter__", None)
    return isinstance(source, BatchSampler) and batches.__module__.startswith(
        ("torch.", "torchdata.")
    )


def _unbatched(source: Any) -> Any:
    return source.sampler if _is_plain(source) else source


def _asks(fields: dict[str, Any], sampler: object, indices: object) -> bool:
    inner, batches = _unbatched(fields.get("_index_sampler")), fields.get("_sampler_iter")
    if isinstance(batches, GeneratorType):
        # The running generator is our caller, unless it reads only a torch sampler or another
        # ShardSampler: then it is running in another thread.
        alone = type(inner) is type(sampler) or type(inner).__module__.startswith("torch.")
        return batches.gi_running and (inner is sampler or not alone)
    if inner is sampler:
        return getattr(batches, "sampler_iter", batches) is indices
    return any(value is sampler for value in getattr(inner, "__dict__", {}).values())


def _find(kind: type, fits: Callable[[Any], bool]) -> Any:
    """Looks at the youngest objects first, since a loader's iterator has just been made."""
    places: list[Callable[[], Any]] = [partial(gc.get_objects, age) for age in range(3)]
    for objects in (_known.copy, *places, _frozen):
        for item in objects():
            if issubclass(type(item), kind) and fits(item):
                return item
    return None


def _frozen() -> list[Any]:
    """What `gc.freeze` hides. Python 3.12 starts with a few hundred frozen objects of its own."""
    if gc.get_freeze_count() < 1000:
        return []
    gc.collect()
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return objects

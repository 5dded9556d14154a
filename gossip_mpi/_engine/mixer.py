"""What the engine asks of a *mixer*: a way to get Wz from every rank's message z."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import struct
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.layout import Bucket, Layout
from gossip_mpi._engine.packing import Flat
from gossip_mpi._engine.schedule import Turn
from gossip_mpi._engine.trace import UNOBSERVED, span
from gossip_mpi._job import runtime
from gossip_mpi._job.ending import UNEVEN_STEPS_CURE
from gossip_mpi._transport import shared, staging
from gossip_mpi._transport.channel import Activity, Gate, Link, Steps, Task, Transfer

Pending = Sequence[Transfer | Task]

# The length of a note.
NOTE = 4
_HEAD = struct.Struct(f"{1 + NOTE}d")
_CACHE_LINE = 64
# A smaller bucket is written in under a millisecond, which leaves little to hide.
_ASIDE_BYTES = 1 << 22


class Closing(NamedTuple):
    """What a rank says as it makes its message final."""

    # The α of the lazy weights (1 − α)I + αW.
    mixing_rate: float
    # Numbers that the mixer only passes on.
    note: Sequence[float]
    # For an exact mean, a byte of flags for each parameter, such as whether it has a gradient. Each
    # rank hears of those that any has raised.
    used: bytes = b""
    # A byte for each bucket: whether it was written anew after it had been sent, and comes again.
    stale: bytes = b""

    def packed(self) -> bytes:
        return _HEAD.pack(self.mixing_rate, *self.note) + self.stale + self.used

    @classmethod
    def unpacked(cls, data: bytes | bytearray, buckets: int) -> Closing:
        (rate, *note), flags = _HEAD.unpack_from(data), bytes(data[_HEAD.size :])
        return cls(rate, note, flags[buckets:], flags[:buckets])

    @staticmethod
    def nbytes(buckets: int, params: int) -> int:
        return _HEAD.size + buckets + params


def any_of(flags: Sequence[bytes]) -> bytes:
    """Each bit that is set in any of these, which are equally long."""
    merged = functools.reduce(operator.or_, (int.from_bytes(each, "big") for each in flags))
    return merged.to_bytes(len(flags[0]), "big")


class Inputs(NamedTuple):
    """A bucket's messages as they were sent, from which Wz − z is Σ weight × (theirs − own)."""

    own: Flat
    sources: list[tuple[float, Flat]]


class Round(ABC):
    """One exchange: `send` for each bucket and `close` in either order, and then `arrivals`.

    What is sent before `close` is provisional, and no rank uses any of it until then.
    """

    # From the first arrival on: the notes of the ranks that this one heard from, and for each
    # parameter whether any rank has used it.
    notes: dict[int, Sequence[float]]
    used = b""
    # Whether a bucket that is sent before `close` starts to travel.
    gains_from_early = False

    def listen(self) -> None:  # noqa: B027
        """Lets messages come in ahead of `send`. The round before must be over."""

    def busy(self, bucket: Bucket) -> Pending:
        """What must be done before the bucket's outbox may be written."""
        return ()

    @abstractmethod
    def outbox(self, bucket: Bucket) -> Tensor: ...

    @abstractmethod
    def send(self, bucket: Bucket, written: Gate | None = None) -> None:
        """Where the mixer `writes_aside`, the outbox is complete only once `written` opens."""

    @abstractmethod
    def close(self, closing: Closing) -> None: ...

    @abstractmethod
    def arrivals(self) -> Iterator[tuple[Bucket, Inputs]]:
        """Each bucket once its inputs are there. A failure to close raises before the first."""

    def recycle(self, bucket: Bucket) -> None:  # noqa: B027
        """The bucket has arrived, and its inputs are read before the next round's is written."""

    def defer_sends(self) -> contextlib.AbstractContextManager[object]:
        """Inside, `send` may put its work off until this rank waits, or the block ends."""
        return contextlib.nullcontext()

    def in_flight(self) -> Pending:
        """What this rank still has to receive."""
        return ()

    def arrived_at(self) -> float:
        """After `arrivals`: when the last bucket came, by `time.monotonic`."""
        return 0.0


class Mixer(ABC):
    # Whether a wait may be cut short by a failure, so that none may follow the first change.
    interruptible = False
    # Whether any round may gain from early messages.
    gains_from_early = False
    activity = Activity("building an optimizer")
    # The seconds spent in `wait`, since the exchange last counted them.
    waited = 0.0

    def __init__(self, layout: Layout, wire: Wire) -> None:
        self.layout, self.wire = layout, wire

    def writes_aside(self, bucket: Bucket) -> bool:
        """Whether an early message should be written by another thread than the hook's."""
        return False

    @abstractmethod
    def begin(self, turn: Turn) -> Round:
        """The round before this one may still be open."""

    def wait(self, items: Pending) -> None:  # noqa: B027
        pass

    def are_done(self, items: Pending) -> bool:
        return all(item.done for item in items)

    def fail(self, reason: str) -> None:  # noqa: B027
        """Ends all rounds. Ranks that wait for this one raise with `reason`."""


class RankMixer(Mixer):
    """A mixer between real ranks. Each bucket has a tag, and two more follow."""

    def __init__(self, layout: Layout, wire: Wire) -> None:
        super().__init__(layout, wire)
        self.world = runtime.world()
        self.interruptible = self.world.recovery.enabled
        self.on_device = any(bucket.device.type != "cpu" for bucket in layout.buckets)
        count = len(layout.buckets)
        self.channel = self.world.open_channel(count + 2)
        self.channel.buckets = count
        self.closings, self.releases = Link(self.channel, count), Link(self.channel, count + 1)
        self.sizes = [wire.nbytes(bucket) for bucket in layout.buckets]
        reason = (
            f"rank {self.world.rank} has dropped its optimizer while another rank goes on "
            f"stepping. {UNEVEN_STEPS_CURE}"
        )
        weakref.finalize(self, self.channel.close_soon, reason).atexit = False

    def writes_aside(self, bucket: Bucket) -> bool:
        # On a slow link the time of a write is hidden anyway.
        fast = bool(self.world.thread) and self.world.progress.pace.is_fast
        large = bucket.length * bucket.dtype.itemsize >= _ASIDE_BYTES
        return fast and large and not (self.on_device or staging.forced())

    def wait(self, items: Pending) -> None:
        began, done = time.monotonic(), all(item.done for item in items)
        with UNOBSERVED if done else span("wait"):
            self.world.wait(items, self.activity)
        if not done:
            self.waited += time.monotonic() - began
        self.channel.check()

    def are_done(self, items: Pending) -> bool:
        return super().are_done(items) or (self.world.poll() and super().are_done(items))

    def fail(self, reason: str) -> None:
        self.channel.close(reason)

    def once_open(self, gate: Gate, action: Callable[[], object]) -> Task:
        """Runs a short action in the background."""

        def steps() -> Steps:
            yield ()
            return action()

        return self.channel.spawn(steps(), self.releases.tag, gate)

    def allocate(self, sizes: Sequence[int]) -> list[Tensor]:
        """So many bytes for each bucket, on its device."""
        devices = [bucket.device for bucket in self.layout.buckets]
        # NumPy asks Linux for huge pages, which makes passes over the model faster.
        room = [size * (device.type == "cpu") for size, device in zip(sizes, devices, strict=True)]
        raw = np.zeros(_padded(room)[-1] + _CACHE_LINE, np.uint8)
        on_cpu = _cut(torch.from_numpy(raw[-raw.ctypes.data % _CACHE_LINE :]), room)
        return [
            part if device.type == "cpu" else part.new_zeros(size, device=device)
            for part, size, device in zip(on_cpu, sizes, devices, strict=True)
        ]

    def share(self, sizes: Sequence[int]) -> dict[int, list[Tensor]]:
        """Bytes in these sizes of each rank on this host, or nothing. All of them call it."""
        if staging.forced() or self.on_device:
            return {}
        memories = shared.share(self.releases, _padded(sizes)[-1], self.activity)
        return {peer: _cut(memory, sizes) for peer, memory in memories.items()}


def _padded(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(size + -size % _CACHE_LINE for size in sizes)]


def _cut(memory: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [memory[at : at + size] for at, size in zip(_padded(sizes), sizes, strict=False)]

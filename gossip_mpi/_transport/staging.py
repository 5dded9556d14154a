"""Message buffers on any device, and the copies that bring them within MPI's reach."""

from __future__ import annotations

import functools
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gossip_mpi._transport import library
from gossip_mpi._transport.channel import Gate
from gossip_mpi._transport.progress import THREAD_NAME


def forced() -> bool:
    """Whether messages take the staged path even where MPI could read them in place."""
    return os.environ.get("GOSSIP_MPI_STAGING") == "1"


class _Event(NamedTuple):
    event: Any
    device: torch.device

    def query(self) -> bool:
        # A new thread is on GPU 0, where this call or MPI's next would make a needless context.
        if threading.current_thread().name == THREAD_NAME:
            torch.cuda.set_device(self.device)
        return self.event.query()


class _CudaCopier:
    """Copies on a side stream. Only events order it against compute, so neither host waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def mark(self) -> _Event:
        return _Event(torch.cuda.current_stream(self._device).record_event(), self._device)

    def copy(self, target: Tensor, source: Tensor, after: _Event) -> _Event:
        self._stream.wait_event(after.event)
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        # Keeps the allocator from reusing a dropped buffer while the copy runs.
        (target if target.is_cuda else source).record_stream(self._stream)
        return _Event(self._stream.record_event(), self._device)

    def compute_after(self, copy: _Event) -> None:
        torch.cuda.current_stream(self._device).wait_event(copy.event)


class _Copy(NamedTuple):
    future: Future[Any]

    def query(self) -> bool:
        return self.future.done()


class _ThreadCopier:
    """The same for CPU tensors, with a thread as the side stream."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "gossip-mpi-staging")

    def mark(self) -> None:
        return None

    def copy(self, target: Tensor, source: Tensor, after: None) -> _Copy:
        return _Copy(self._thread.submit(target.copy_, source))

    def compute_after(self, copy: _Copy) -> None:
        copy.future.result()


@functools.cache
def _copier(device: torch.device) -> Any:
    return _CudaCopier(device) if device.type == "cuda" else _ThreadCopier()


class Buffer:
    """`tensor` is what computation uses; `wire` is what MPI uses, a host mirror if need be."""

    def __init__(self, tensor: Tensor, *, on_host: bool = False) -> None:
        self.tensor = self.wire = tensor
        if forced() or (tensor.is_cuda and (on_host or not library.accepts_cuda())):
            self.wire = torch.zeros_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        self._copier = _copier(tensor.device)
        self._last_read: Any = None
        self._last_copy: Gate | None = None

    def export(self) -> Gate | None:
        """Hands what was written to MPI, which may read it once the gate opens."""
        written = self._copier.mark()
        if self.wire is self.tensor:
            return written
        return self._copier.copy(self.wire, self.tensor, written)

    def vacate(self) -> Gate | None:
        """Ends the use of what was received; MPI may write again once the gate opens."""
        self._last_read = self._copier.mark()
        return self._last_read if self.wire is self.tensor else self._last_copy

    def admit(self) -> Tensor:
        """Makes what was received visible to computation."""
        if self.wire is not self.tensor:
            self._last_copy = self._copier.copy(self.tensor, self.wire, self._last_read)
            self._copier.compute_after(self._last_copy)
        return self.tensor

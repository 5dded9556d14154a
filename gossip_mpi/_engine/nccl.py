"""The mixer for blocks whose members each have a GPU on one host: NCCL takes the block's mean.

NCCL cannot say whom it waits for, and needs one order of calls on all members. So the rank's own
thread makes each call, inside `step()`, once MPI has shown that all members are about to.
"""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi._engine.groups import GroupMixer, GroupRound, aside
from gossip_mpi._engine.layout import Bucket, Layout
from gossip_mpi._engine.mixer import Round
from gossip_mpi._engine.schedule import Turn
from gossip_mpi._job import runtime
from gossip_mpi._ops.collectives import wide
from gossip_mpi._ops.everyone import allgather_objects
from gossip_mpi._transport import streams, torch_versions
from gossip_mpi._transport.channel import Gate, Steps
from gossip_mpi.topology import Topology

# A communicator is slow to make and holds memory, so all optimizers share one for the same GPUs.
_groups: dict[object, Any] = {}


def connect(layout: Layout, count: int) -> Any:
    """Torch's process group for this rank's block of `count`, if all blocks can have one.

    Every rank calls it. It is apart from any group that the user has made.
    """
    world, devices = runtime.world(), {bucket.device for bucket in layout.buckets}
    if len(devices) != 1 or (device := devices.pop()).type == "cpu":
        return None
    # A dead member would leave the others' kernels spinning. Replicas have communicators of their
    # own, and two that are in use at once can deadlock.
    if world.recovery.enabled or runtime.replica_size() > 1:
        return None
    name = dist.Backend.default_device_backend_map.get(device.type, "")
    kind = getattr(dist, f"ProcessGroup{name.upper()}", None) if name else None
    place = world.rank % count
    block = slice(world.rank - place, world.rank - place + count)

    def on_all(holds: bool) -> bool:
        return all(allgather_objects(holds, "connecting"))

    gpu = streams.gpu_of(device)
    everyone = allgather_objects((world.local_ranks[0], gpu.uuid, gpu.number), "connecting")
    hosts, uuids, numbers = map(set, zip(*everyone[block], strict=True))
    # Ranks that each see only their own GPU have the same number, and no way to the others'.
    if not (
        on_all(bool(kind) and len(hosts) == 1 and len(uuids) == len(numbers) == count) and kind
    ):
        return None
    if (key := (count, *map(tuple, everyone))) not in _groups:
        path = None
        if not place:
            handle, path = tempfile.mkstemp(prefix="gossip-mpi-")
            os.close(handle)
        path = allgather_objects(path, "connecting")[block][0]
        # Containers on one host may each have their own files.
        if not on_all(os.path.exists(path)):
            Path(path).unlink(missing_ok=True)
            return None
        # The store removes its file once all members have dropped it.
        _groups[key] = kind(dist.FileStore(path, count), place, count, kind.Options())
        world.once_all_have_left.append(functools.partial(torch_versions.shut_down, _groups[key]))
    return _groups[key]


class NcclMixer(GroupMixer):
    def __init__(
        self, layout: Layout, wire: Wire, between: Topology, group: Any, *, delayed: bool
    ) -> None:
        super().__init__(layout, wire, between, share=False)
        self.group, self.delayed, self.gains_from_early = group, delayed, False
        for result in self.results:
            streams.keep(result)

    def begin(self, turn: Turn) -> Round:
        return _Round(self, turn)

    def meet(self) -> None:
        receives = [self.releases.receive(bytearray(), peer) for peer in self.others]
        self.wait(receives + [self.releases.send(b"", peer) for peer in self.others])


class _Round(GroupRound):
    _mixer: NcclMixer

    def send(self, bucket: Bucket, written: Gate | None = None) -> None:
        # A delayed message is sent once, in order, and from no hook.
        if self._mixer.delayed:
            self._reduce(bucket)

    def _make_final(self, bucket: Bucket, stale: bool, again: Collection[int]) -> None:
        if not self._mixer.delayed:
            self._reduce(bucket)

    def _take_result(self, bucket: Bucket) -> None:
        mixer = self._mixer
        if task := self._tasks.get(bucket):
            mixer.wait([task])
            streams.follow(task.result)
        if mixer.between.size > 1:
            mixer.meet()
            owner = mixer.members.index(mixer.owner(bucket))
            mixer.group.broadcast(_real(self._result(bucket)), owner).wait()

    def _reduce(self, bucket: Bucket) -> None:
        mixer, result = self._mixer, self._result(bucket)
        gossips = mixer.between.size > 1 and mixer.owner(bucket) == mixer.world.rank
        mean = mixer.spare(bucket, "mean", result) if gossips else result
        total = mean.to(wide(mean.dtype)).copy_(mixer.wire.numbers(bucket, self.outbox(bucket)))
        mixer.meet()
        # It is the current stream that waits here, and not the host.
        mixer.group.allreduce(_real(total)).wait()
        torch.div(total, len(mixer.members), out=mean)
        if gossips:
            self._spawn(bucket, self._with_other_blocks(bucket, mean), streams.mark(bucket.device))

    def _with_other_blocks(self, bucket: Bucket, mean: Tensor) -> Steps:
        yield from self._gossip(bucket, mean, True, self._sources)
        with aside(bucket):
            return streams.mark(bucket.device)


def _real(flat: Tensor) -> Tensor:
    return flat.view(flat.dtype.to_real())

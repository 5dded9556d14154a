"""Stands in for NCCL. Gloo gets the same calls, and the result is written on a late stream."""

from types import SimpleNamespace

import torch.distributed as dist

from tests.device.stand_in import operations, queues


class ProcessGroup:
    Options = object

    def __init__(self, store, rank, size, options):
        self._gloo, self._stream = dist.ProcessGroupGloo(store, rank, size), queues.Stream()
        self.shutdown = self._gloo.shutdown

    def allreduce(self, tensor):
        return self._collective(tensor, self._gloo.allreduce)

    def broadcast(self, tensor, root):
        return self._collective(tensor, lambda numbers: self._gloo.broadcast(numbers, root))

    def _collective(self, tensor, call):
        queues.counts.update(["kernels", "collectives"])
        if not operations.is_hollow(tensor):
            # A member that put this off would hold up the others for good.
            queues.current().run(queues.current().given)
            memory = operations.on_cpu(tensor)
            call(numbers := memory.clone()).wait()
            self._stream.put(lambda: memory.copy_(numbers))
        done = self._stream.record_event()
        return SimpleNamespace(wait=lambda: queues.current().wait_event(done))

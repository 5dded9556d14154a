"""Asynchronous gossip: windows, and push-sum on top of them."""

from gossip_mpi._ops.windows.push_sum import PushSum
from gossip_mpi._ops.windows.window import Window

__all__ = ["PushSum", "Window"]

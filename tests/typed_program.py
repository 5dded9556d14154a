"""A user's program as mypy sees it. It is checked with the package, and never run."""

from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import gossip_mpi as gm


def operations(x: Tensor, array: NDArray[np.float32], either: bool) -> None:
    assert_type(gm.allreduce(x, op="mean"), Tensor)
    assert_type(gm.allreduce(array, op="sum"), NDArray[Any])
    assert_type(gm.allreduce(1, op="max"), int)
    assert_type(gm.allreduce(1, op="mean"), float)
    assert_type(gm.allreduce(1, op="sum", async_op=True), gm.Handle[int])
    assert_type(gm.allreduce(x, op="sum", async_op=either), Tensor | gm.Handle[Tensor])
    assert_type(gm.broadcast(0.5, 1), float)
    assert_type(gm.broadcast(x, async_op=True).wait(), Tensor)
    assert_type(gm.allgather(1), list[int])
    assert_type(gm.barrier(async_op=True), gm.Handle[None])
    assert_type(gm.neighbor_allreduce(1, "ring"), float)
    assert_type(gm.neighbor_allreduce(x, "ring", 0, async_op=True), gm.Handle[Tensor])
    assert_type(gm.neighbor_allgather(x, "ring", async_op=True).wait(), list[Tensor])
    gm.broadcast("text")  # type: ignore[call-overload]

    window = gm.Window(torch.ones(1), "ring")
    assert_type(window.put(), None)
    assert_type(window.accumulate([1], keep=0.5, async_op=True), gm.Handle[None])
    assert_type(window.get(async_op=True), gm.Handle[None])

"""The network's mean model, and how far the agents are from it."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from gossip_mpi._job import runtime
from gossip_mpi._job.ending import uneven_steps
from gossip_mpi._ops import everyone
from gossip_mpi._ops.survival import atomic
from gossip_mpi.errors import GossipError

# Tensors travel packed, in batches of about this many bytes.
_BATCH_BYTES = 1 << 25


@contextlib.contextmanager
def averaged(model: nn.Module) -> Iterator[nn.Module]:
    """Inside the block `model` is the mean of all agents' models, buffers included.

    Every rank must enter the block; what they do inside may differ. Leaving it, by an exception
    too, puts this agent's own values back bit for bit.
    """
    tensors, means = _averaged(model)
    own = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    # A forward pass may replace a buffer instead of writing into it.
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    try:
        _assign(tensors, means)
        del means
        yield model
    finally:
        _assign(tensors, own)
        for module, before in buffers:
            module._buffers.update(before)


@atomic
def _averaged(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    what = "gm.averaged"
    check_same_steps(what)
    # A sparse buffer is this agent's data, such as its graph, and no statistic.
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.layout == torch.strided]
    means = mean_over_ranks(tensors, what)
    _pool_variances(model, dict(zip(tensors, means, strict=True)), what)
    return tensors, means


@atomic
def consensus_distance(model: nn.Module) -> float:
    """The root of the mean over agents of ‖x_i − x̄‖², over all parameters. Every rank calls it."""
    what = "gm.consensus_distance"
    check_same_steps(what)
    squares = 0.0
    for batch in _batches(list(model.parameters()), what):
        own = _packed(batch).to(torch.promote_types(batch[0].dtype, torch.float64))
        squares += (own - everyone.reduce_for(what, own, "mean")).abs().square().sum().item()
    return math.sqrt(everyone.reduce_for(what, squares, "mean"))


def check_same_steps(what: str) -> None:
    steps = runtime.world().steps_taken
    most, negated_fewest = everyone.reduce_for(what, torch.tensor([steps, -steps]), "max").tolist()
    if most != -negated_fewest:
        runtime.world().raised = True
        raise GossipError(f"in {what}, {uneven_steps(-negated_fewest, most)}")


def mean_over_ranks(tensors: Sequence[Tensor], what: str) -> list[Tensor]:
    """Host tensors with each one's mean. Integers are rounded; what all agree on stays exact."""
    means: dict[Tensor, Tensor] = {}
    for batch in _batches(tensors, what):
        own = _packed(batch)
        # Averaging the differences from rank 0 keeps equal values, infinite ones too, as they are.
        base = everyone.broadcast_for(what, own, 0)
        inexact = own.is_floating_point() or own.is_complex()
        wide = torch.promote_types(own.dtype, torch.float32) if inexact else torch.int64
        difference = (own.to(wide) - base.to(wide)).masked_fill_(own == base, 0)
        shift = everyone.reduce_for(what, difference, "mean")
        mean = base.to(wide) + (shift if inexact else shift.round().long())
        means.update(_unpacked(mean.to(own.dtype), batch))
    return [means[tensor] for tensor in tensors]


@atomic
def average_in_place(tensors: Sequence[Tensor], what: str) -> None:
    for batch in _batches(tensors, what):
        mean = _unpacked(everyone.reduce_for(what, _packed(batch), "mean"), batch)
        _assign(batch, list(mean.values()))


def broadcast_in_place(tensors: Sequence[Tensor], root: int, what: str) -> None:
    for batch in _batches(tensors, what):
        theirs = _unpacked(everyone.broadcast_for(what, _packed(batch), root), batch)
        _assign(batch, list(theirs.values()))


@atomic
def check_same(facts: Sequence[tuple[str, str]], what: str) -> None:
    """Raises on every rank, naming the first (subject, value) in which the ranks differ."""
    digest = int.from_bytes(hashlib.sha256(repr(list(facts)).encode()).digest()[:7], "big")
    highest, negated_lowest = everyone.reduce_for(
        what, torch.tensor([digest, -digest]), "max"
    ).tolist()
    if highest == -negated_lowest:
        return
    ours, *others = (dict(theirs) for theirs in everyone.allgather_objects(facts, what))
    for rank, theirs in enumerate(others, start=1):
        for subject in {**ours, **theirs}:
            if ours.get(subject) != theirs.get(subject):
                raise GossipError(
                    f"in {what}, {subject} is {ours.get(subject, 'missing')} on rank 0 but "
                    f"{theirs.get(subject, 'missing')} on rank {rank}. Make it the same on all."
                )


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"


def running_statistics(model: nn.Module) -> dict[Tensor, Tensor]:
    """Each running variance of the model, with its running mean."""
    return {
        module.running_var: module.running_mean
        for module in model.modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        and module.running_mean is not None
        and module.running_var is not None
    }


def _pool_variances(model: nn.Module, means: dict[Tensor, Tensor], what: str) -> None:
    # Each agent's running statistics are those of its own data. The variance of all data is
    # the mean of their variances plus the variance of their means.
    statistics = running_statistics(model)
    spreads = [(mean.cpu() - means[mean]).square() for mean in statistics.values()]
    for variance, spread in zip(statistics, mean_over_ranks(spreads, what), strict=True):
        means[variance] += spread


def _batches(tensors: Sequence[Tensor], what: str) -> Iterator[list[Tensor]]:
    check_same([(f"tensor {i}", describe(tensor)) for i, tensor in enumerate(tensors)], what)
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for tensor in dict.fromkeys(tensors):
        by_dtype.setdefault(tensor.dtype, []).append(tensor)
    for alike in by_dtype.values():
        batch, size = [], 0
        for tensor in alike:
            batch.append(tensor)
            size += tensor.nbytes
            if size >= _BATCH_BYTES or tensor is alike[-1]:
                yield batch
                batch, size = [], 0


def _packed(batch: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1).cpu() for tensor in batch])


def _unpacked(flat: Tensor, batch: list[Tensor]) -> dict[Tensor, Tensor]:
    parts = flat.split([tensor.numel() for tensor in batch])
    return {tensor: part.view(tensor.shape) for tensor, part in zip(batch, parts, strict=True)}


def _assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        # Through `data`, since a forward pass that awaits its backward must stay valid.
        if any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
            tensor.data = value.to(tensor.device, copy=True)  # An expanded view cannot be written.
        else:
            tensor.data.copy_(value)

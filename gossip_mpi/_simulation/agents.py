"""Every agent's copy of a model, as stacks of tensors, and their gradients."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from gossip_mpi._ops import mean_model

Loss = Callable[[nn.Module, Any], Tensor]


class Gradient(NamedTuple):
    """One parameter's gradient on all agents: zero on those where it is not `used`."""

    values: Tensor
    used: Tensor


Gradients = dict[Tensor, Gradient]


class Agents:
    def __init__(self, model: nn.Module, size: int) -> None:
        self.model, self.size = model, size
        self.stacks = {
            tensor: tensor.detach().expand(size, *tensor.shape).contiguous().clone()
            for tensor in (*model.parameters(), *model.buffers())
            if tensor.layout == torch.strided
        }
        self._buffers = [
            (module, name, buffer)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer in self.stacks
        ]

    def become(self, rank: int) -> nn.Module:
        """Points the tensors of `self.model`, which all agents share, at this agent's values."""
        for tensor, stack in self.stacks.items():
            tensor.data, tensor.grad = stack[rank], None
        return self.model

    def gradients_in_turn(self, loss: Loss, batches: Sequence[Any]) -> tuple[Tensor, Gradients]:
        losses = torch.full([self.size], math.nan, dtype=torch.float64, device="cpu")
        gradients: Gradients = {
            p: Gradient(torch.zeros_like(self.stacks[p]), self._flags(p, False))
            for p in self.model.parameters()
            if p.requires_grad
        }
        for rank, batch in enumerate(batches):
            if batch is None:
                continue
            value = loss(self.become(rank), batch)
            value.backward()
            losses[rank] = value.item()
            for param, (values, used) in gradients.items():
                if param.grad is not None:
                    values[rank], used[rank] = param.grad.to_dense(), True
            # A forward pass may replace a buffer instead of writing into it.
            for module, name, buffer in self._buffers:
                if (current := getattr(module, name)) is not buffer:
                    self.stacks[buffer][rank] = current.detach()
                    setattr(module, name, buffer)
        return losses, gradients

    def gradients_at_once(self, loss: Loss, batches: Sequence[Any]) -> tuple[Tensor, Gradients]:
        if any(batch is None for batch in batches):
            raise ValueError("an agent has no batch, which needs vectorize=False")
        caller = _Caller(self.model, loss)
        named = dict(caller.named_parameters()) | dict(caller.named_buffers())
        leaves = {
            t: stack.detach().requires_grad_(t.requires_grad) for t, stack in self.stacks.items()
        }

        def one(tensors: dict[str, Tensor], batch: Any) -> Tensor:
            given = dict(tensors)
            value = torch.func.functional_call(caller, given, (batch,))
            if any(given[name] is not tensor for name, tensor in tensors.items()):
                raise ValueError("the model replaces a buffer, which needs vectorize=False")
            return value

        tensors = {name: leaves[tensor] for name, tensor in named.items() if tensor in leaves}
        losses = torch.vmap(one, randomness="different")(tensors, default_collate(list(batches)))
        losses.sum().backward()
        return losses.detach().double().cpu(), {
            p: Gradient(leaf.grad, self._flags(p, True))
            if leaf.grad is not None
            else Gradient(torch.zeros_like(leaf), self._flags(p, False))
            for p, leaf in leaves.items()
            if p.requires_grad
        }

    def copy_of(self, rank: int) -> nn.Module:
        return self._copy_with({tensor: stack[rank] for tensor, stack in self.stacks.items()})

    def mean(self) -> nn.Module:
        rules = mean_model.rules(self.model)
        differing = {tensor for tensor, stack in self.stacks.items() if (stack != stack[0]).any()}
        for tensor, stack in self.stacks.items():
            mean = stack[0]
            if tensor in differing and tensor not in rules:
                mean = stack.to(torch.promote_types(stack.dtype, torch.float64)).mean(0)
                mean = mean if stack.is_floating_point() or stack.is_complex() else mean.round()
            tensor.data, tensor.grad = mean.to(stack.dtype, copy=True), None
        agents = [{b: self.stacks[b][i] for *_, b in self._buffers} for i in range(self.size)]
        mean_model.settle(self.model, differing, agents)
        return copy.deepcopy(self.model)

    def consensus_distance(self) -> float:
        stacks = (self.stacks[param] for param in self.model.parameters())
        wide = (stack.to(torch.promote_types(stack.dtype, torch.float64)) for stack in stacks)
        return math.sqrt(sum((x - x.mean(0)).abs().square().sum().item() for x in wide) / self.size)

    def _flags(self, param: Tensor, value: bool) -> Tensor:
        return torch.full([self.size], value, device=param.device)

    def _copy_with(self, values: dict[Tensor, Tensor]) -> nn.Module:
        # Clone first, since deepcopy of a view would copy the whole stack of all agents.
        for tensor, value in values.items():
            tensor.data, tensor.grad = value.clone(), None
        return copy.deepcopy(self.model)


class _Caller(nn.Module):
    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self._loss = model, [loss]

    def forward(self, batch: Any) -> Tensor:
        return self._loss[0](self.model, batch)

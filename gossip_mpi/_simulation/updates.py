"""One step of an optimizer for all agents: its own rule or inner optimizer, and then W."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gossip_mpi._ops.collectives import wide
from gossip_mpi._simulation.agents import Agents, Gradient, Gradients
from gossip_mpi.errors import GossipError
from gossip_mpi.optim import AdaptWithCombine, ChocoSGD, PmSGD, StochasticGradientPush
from gossip_mpi.optim._layout import wire_dtype_of
from gossip_mpi.optim._rms import RMSOptimizer
from gossip_mpi.optim._rules import Values
from gossip_mpi.topology import Topology


class _Update:
    def __init__(self, optimizer: Any, agents: Agents) -> None:
        self._optimizer, self._agents = optimizer, agents

    def step(self, gradients: Gradients) -> None:
        optimizer = self._optimizer
        groups = {param: group for param, group in optimizer._live() if param in gradients}
        self._screen([gradients[param] for param in groups])
        self._update(groups, gradients)
        for stack in map(self._agents.stacks.__getitem__, groups) if optimizer._averages else ():
            stack[:] = stack.mean(0)
        optimizer._steps += 1
        # Or else a scheduler would warn that no step was taken.
        optimizer._opt_called = True

    def _update(self, groups: dict[Tensor, int], gradients: Gradients) -> None:
        raise NotImplementedError

    def _screen(self, gradients: list[Gradient]) -> None:
        for values, _ in gradients:
            broken = ~values[..., None].flatten(1).sum(1, dtype=wide(values.dtype)).isfinite()
            if not broken.any():
                continue
            if self._optimizer._options.nonfinite == "raise":
                raise GossipError(
                    f"agent {int(broken.nonzero()[0])} has a gradient that is not finite in step "
                    f"{self._optimizer._steps}. Lower the rate, or pass nonfinite='skip'."
                )
            for gradient in gradients:
                gradient.values[broken], gradient.used[broken] = 0, False

    def _pull(self, z: Tensor, rate: float = 1.0) -> Tensor:
        """Wz − z, of z as the wire would round it."""
        options, topology = self._optimizer._options, self._optimizer.topology
        sent = z.to(wire_dtype_of(z, options.wire_dtype)).to(wide(z.dtype))[..., None].flatten(1)
        number = self._optimizer._steps // options.mix_every
        number = number % topology.period if topology.period else number
        difference = _without_identity(topology, number, sent.dtype, sent.device)
        # Relative to one agent, so that the pull is exactly zero where all agree.
        return (difference @ (sent - sent[0])).mul_(rate).view(z.shape)


@functools.lru_cache(maxsize=16)
def _without_identity(
    topology: Topology, step: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    matrix = topology.matrix(step)
    matrix[np.diag_indices_from(matrix)] -= 1
    dense = torch.from_numpy(matrix).to(device, dtype)
    return dense.to_sparse() if np.count_nonzero(matrix) < matrix.size / 20 else dense


class RuleUpdate(_Update):
    def __init__(self, optimizer: Any, agents: Agents) -> None:
        super().__init__(optimizer, agents)
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._previous_mask = torch.zeros(agents.size)

    def _update(self, groups: dict[Tensor, int], gradients: Gradients) -> None:
        optimizer, stacks = self._optimizer, self._agents.stacks
        optimizer._begin_step()
        by_agent = {}
        if isinstance(optimizer, RMSOptimizer):
            mask = optimizer._mask_of([stacks[param] for param in groups])
            by_agent["mask"] = self._previous_mask if optimizer._exact else mask
            self._previous_mask = mask
        if isinstance(optimizer, StochasticGradientPush):
            by_agent["gain"] = torch.from_numpy(1 / optimizer._push_weights())
        for param, index in groups.items():
            group, x = optimizer.param_groups[index], stacks[param]
            g, used = self._gradient(param, gradients[param], float(group["weight_decay"]))
            settings = optimizer._settings(group)
            for name, numbers in by_agent.items():
                settings[name] = numbers.to(x.device).view(-1, *[1] * param.ndim)
            if param not in self._state:
                self._state[param] = {name: torch.zeros_like(x) for name in optimizer._rule.state}
            self._follow_rule({"x": x, "g": g, **self._state[param]}, settings, used)

    def _gradient(self, param: Tensor, gradient: Gradient, decay: float) -> Gradient:
        g, used = gradient
        if isinstance(self._optimizer, PmSGD):
            g = g.to(wire_dtype_of(g, self._optimizer._options.wire_dtype)).to(g.dtype)
            g, used = g.mean(0).expand_as(g), used.any().expand_as(used)
        if decay:
            g = g.add(self._agents.stacks[param], alpha=decay)
            g[~used] = 0
        if isinstance(self._optimizer, RMSOptimizer):
            for rank in used.nonzero().flatten().tolist():
                g[rank] = self._optimizer._hide(param, g[rank], rank)
        return Gradient(g, used)

    def _follow_rule(self, tensors: dict[str, Tensor], settings: Any, used: Tensor) -> None:
        rule, x = self._optimizer._rule, tensors["x"]
        # The rule runs on all rows, and the idle ones are then put back.
        idle = torch.zeros_like(used) if rule.runs_when_idle else ~used
        kept = {name: tensor[idle] for name, tensor in tensors.items() if name != "g"}
        values, pull = Values(**tensors, **settings), torch.zeros_like(x)
        second = self._optimizer._second_rule if self._optimizer._mixes else None
        if second:
            second.message(values, second_z := torch.zeros_like(x))
        if self._optimizer._mixes and not isinstance(self._optimizer, PmSGD):
            rule.message(values, z := pull)
            z[idle] = kept["x"]
            if isinstance(self._optimizer, ChocoSGD):
                z = values.q = torch.stack([self._optimizer._as_sent(row) for row in z])
            pull = self._pull(z, self._optimizer._rate)
        rule.finish(values, pull)
        if second:
            second.finish(values, self._pull(second_z))
        kept["x"] += pull[idle]
        for name, rows in kept.items():
            tensors[name][idle] = rows


class WrapperUpdate(_Update):
    """A torch optimizer may treat a tensor as a whole, so each agent steps one of its own."""

    def __init__(self, optimizer: Any, agents: Agents, build: Callable[[], Any]) -> None:
        super().__init__(optimizer, agents)
        self._wrappers = [build() for _ in range(agents.size)]
        self._seen = [dict(group) for group in optimizer.param_groups]
        self._snapshots: dict[Tensor, Tensor] | None = None

    def _update(self, groups: dict[Tensor, int], gradients: Gradients) -> None:
        stacks = {param: self._agents.stacks[param] for param in groups}
        if self._snapshots is None and isinstance(self._optimizer, AdaptWithCombine):
            self._snapshots = {param: stack.clone() for param, stack in stacks.items()}
        self._pass_on_edits()
        for rank, wrapper in enumerate(self._wrappers):
            self._agents.become(rank)
            for param in groups:
                param.grad = gradients[param].values[rank] if gradients[param].used[rank] else None
            wrapper._grad_mode = True
            wrapper._adapt(None, idle=all(param.grad is None for param in groups))
        if self._optimizer._mixes:
            for param, sent in (self._snapshots or stacks).items():
                self._agents.stacks[param] += self._pull(sent)
            self._snapshots = None

    def _pass_on_edits(self) -> None:
        for index, group in enumerate(self._optimizer.param_groups):
            if index == len(self._seen):
                self._seen.append(dict(group))
                for wrapper in self._wrappers:
                    wrapper.add_param_group(dict(group))
            # Only edits, since some optimizers keep each agent's own state in the group.
            edits = {k: v for k, v in group.items() if self._seen[index].get(k) is not v}
            self._seen[index].update(edits)
            for wrapper in self._wrappers:
                wrapper.param_groups[index].update(edits)

"""The mean of nested states, added one at a time so that memory does not grow with their number."""

from __future__ import annotations

import copy
from typing import Any

import torch

from gossip_mpi._ops import mean_model
from gossip_mpi._ops.averaging import weighted
from gossip_mpi._ops.mean_model import Rule
from gossip_mpi._ops.replicas import is_sharded
from gossip_mpi.errors import GossipError


class Mean:
    """Averages tensors over the states that hold them. Anything else is the last state's.

    Not all need hold them: a parameter that a rank never used has no momentum there.
    """

    def __init__(self, where: str) -> None:
        self._where = where
        self._last: Any = None
        self._children: dict[Any, Mean] = {}
        self._sum: Any = None
        self._count, self._weight = 0, 0.0

    def add(self, value: Any, weight: float = 1.0) -> None:
        if value is None and self._last is not None:
            return
        if isinstance(value, dict) or type(value) in (list, tuple):
            self._last = copy.copy(value) if isinstance(value, dict) else value
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._children.setdefault(key, Mean(f"{self._where}[{key!r}]")).add(item, weight)
        elif isinstance(value, torch.Tensor) and _is_quantity(value):
            self._add_tensor(value, weight)
        else:
            self._last = value

    def result(self) -> Any:
        last = self._last
        if isinstance(last, dict):
            for key, child in self._children.items():
                last[key] = child.result()
        elif type(last) in (list, tuple):
            return type(last)(self._children[index].result() for index in range(len(last)))
        elif isinstance(last, torch.Tensor) and self._count:
            if last.is_floating_point() or last.is_complex():
                return (self._sum / self._weight).to(last.dtype)
            # Relative to one of the values, since float64 cannot hold every int64.
            shift = (self._sum - last.long() * self._count) / self._count
            return (last.long() + shift.round().long()).to(last)
        return last

    def _add_tensor(self, value: torch.Tensor, weight: float) -> None:
        if self._count and self._sum.shape != value.shape:
            raise GossipError(
                f"{self._where} has no average, since its shape differs by rank "
                f"({tuple(value.shape)} and {tuple(self._sum.shape)}): load it on the number of "
                "ranks that saved it, or leave it out"
            )
        exact = not (value.is_floating_point() or value.is_complex())
        wide = value.to(
            torch.int64 if exact else torch.cdouble if value.is_complex() else torch.double
        )
        wide = weighted(wide, weight)
        if self._count:
            # Torch adds a sparse tensor to a dense one, but not the other way around.
            wide = self._sum + wide if wide.is_sparse else wide + self._sum
        self._sum, self._last = wide, value
        self._count, self._weight = self._count + 1, self._weight + weight


class ModelMean:
    """As `Mean`, for a model. Load `result` and call `settle` to get what `gm.averaged` gives."""

    def __init__(self, where: str, model: torch.nn.Module) -> None:
        self._model, self._mean = model, Mean(where)
        rules, tensors = mean_model.rules(model), self._tensors()
        self._special = {k for k, t in tensors.items() if t in rules and not is_sharded(t)}
        self._needed = {key for key, t in tensors.items() if rules.get(t) is Rule.OBSERVED}
        self._needed |= {key for key in tensors if key.endswith("running_mean")}
        self._last: dict[str, Any] = {}
        # All that `settle` needs of the saved models, for ranks that did not `add` them.
        self.findings: dict[str, Any] = {"agents": [], "weights": [], "differing": set()}

    def add(self, saved: dict[str, Any], weight: float = 1.0) -> None:
        for key, value in self._last.items():
            dense = isinstance(value, torch.Tensor) and mean_model.is_dense(value)
            if dense and not value.equal(saved.get(key, value)):
                self.findings["differing"].add(key)
        self._last = saved
        needed = {key: saved[key].clone() for key in self._needed & saved.keys()}
        self.findings["agents"].append(needed)
        self.findings["weights"].append(weight)
        self._mean.add({k: v for k, v in saved.items() if k not in self._special}, weight)

    def result(self) -> dict[str, Any]:
        means = self._mean.result()
        self._last.update({key: means[key] for key in self.findings["differing"] & means.keys()})
        return self._last

    def settle(self) -> None:
        tensors = self._tensors()  # Loading may have replaced some.
        agents = [{tensors[key]: own[key] for key in own} for own in self.findings["agents"]]
        differing = {t for key, t in tensors.items() if key in self.findings["differing"]}
        mean_model.settle(self._model, differing, agents, weights=self.findings["weights"])

    def _tensors(self) -> dict[str, torch.Tensor]:
        state = self._model.state_dict(keep_vars=True)
        return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


def _is_quantity(tensor: torch.Tensor) -> bool:
    """Masks and raw bytes, such as a generator's state, have no mean."""
    return tensor.dtype not in (torch.bool, torch.uint8) and not tensor.is_quantized

"""Copies of the model that are the same on all ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from gossip_mpi._engine.codecs import Wire
from gossip_mpi.optim._rule import Agent, Rule
from gossip_mpi.optim._team import Team


class Origins:
    """Makes a rule's `model_state`, and the references that a narrow wire subtracts.

    Ranks that differ by less than a rounding step of their weights would hardly mix. Their
    distance from a common reference is small, and so is its rounding step.
    """

    def __init__(self, rule: Rule, agent: Agent, wire: Wire, team: Team) -> None:
        self._rule, self._agent, self._wire, self._team = rule, agent, wire, team
        # None after loading a checkpoint of a run that rounded the weights without a reference.
        self.references: dict[Tensor, Tensor] | None = {}
        # Values that all ranks are known to have had. They spare taking a mean, once.
        self.known: dict[Tensor, Tensor] = {}
        self._subtracts = "model" in rule.message_parts and wire.rounds(torch.float32)

    def take(self) -> None:
        """Every rank calls this. It communicates only for parameters that are new to it."""
        agent, wire, references = self._agent, self._wire, self.references
        if agent.size > 1 and self._subtracts and references is not None:
            new = (p for p in agent.trained() if p not in references and wire.rounds(p.dtype))
            references |= self._means(new, wire.dtype)
        for name in self._rule.model_state if agent.size > 1 else ():
            new = (p for p in agent.trained() if name not in agent.state.get(p, ()))
            for param, mean in self._means(new, lambda dtype: dtype).items():
                agent.state.setdefault(param, {})[name] = mean
        self.known = {}

    def renew(self) -> None:
        """The ranks' parameters are equal now, so distances can start from zero again."""
        for param in self._agent.trained().keys() & (self.references or {}).keys():
            self.references[param].copy_(param)  # type: ignore[index]

    def _means(
        self, params: Iterable[Tensor], dtype: Callable[[torch.dtype], torch.dtype]
    ) -> dict[Tensor, Tensor]:
        means = {p: self.known.get(p, p).detach().to(dtype(p.dtype), copy=True) for p in params}
        if unknown := [param for param in means if param not in self.known]:
            self._team.unify(unknown, [means[param] for param in unknown], "the first step")
        return means

"""A rank's own models and their mean, as a framework's hooks switch between them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gossip_mpi._ops import averaging, mean_model
from gossip_mpi._ops.models import averaged_for
from gossip_mpi.optim._optimizer import GossipOptimizer

Gossip = Callable[[Optimizer], Optimizer]


class Replica:
    """One rank's models, and the optimizers that train them."""

    def __init__(self, gossip: Gossip, what: str) -> None:
        """`what` names the adapter in errors."""
        if not callable(gossip):
            raise TypeError(
                f"gossip is {gossip!r}; give a function that wraps a torch optimizer, such as "
                "gm.optim.Auto or functools.partial(gm.optim.DiLoCo, sync_every=50)"
            )
        self._gossip, self._what = gossip, what
        self.models = nn.ModuleList()
        self.optimizers: list[Any] = []
        # Whether ranks may hold different values. It is the same on all of them.
        self.apart = False
        self._block: contextlib.ExitStack | None = None
        self._own: list[dict[str, Any]] = []
        self._versions: dict[Tensor, int] = {}

    def add(self, model: nn.Module) -> None:
        """Gives the model rank 0's values. Of tensors that are equal, only a digest is sent."""
        if model not in self.models:
            self.models.append(model)
            self.equalize(model)

    def equalize(self, model: nn.Module) -> None:
        rules = mean_model.rules(model)
        skipped = mean_model.Rule.OWN, mean_model.Rule.OBSERVED
        named = [*model.named_parameters(), *model.named_buffers()]
        named = [(name, tensor) for name, tensor in named if rules.get(tensor) not in skipped]
        averaging.check_alike(named, self._what)
        differing = averaging.differing([tensor for _, tensor in named], self._what)
        averaging.broadcast_in_place(differing, 0, self._what)

    def wrap(self, optimizer: Optimizer) -> Optimizer:
        self.leave_mean()
        if not isinstance(optimizer, GossipOptimizer):
            optimizer = self._gossip(optimizer)
        if not isinstance(optimizer, GossipOptimizer):
            raise TypeError(
                f"gossip= returned a {type(optimizer).__name__}, with which ranks would never mix; "
                "return an optimizer of gm.optim"
            )
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        return optimizer

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(optimizer.no_sync())
            yield

    def enter_mean(self) -> bool:
        """Makes the models the mean, and says whether this call did it. Every rank calls it."""
        if self._block or not self.apart:
            return False
        own, block = self.own_states(), contextlib.ExitStack()
        with self._without_frozen():
            block.enter_context(averaged_for(f"the mean model of {self._what}", self.models))
        self._block, self._own = block, own
        self._versions = {param: param._version for param in self.models.parameters()}
        return True

    def leave_mean(self, *, keep: bool = False) -> None:
        """Puts this rank's own values back, unless it should keep the mean or has written to it."""
        if not (block := self._block):
            return
        keep |= any(param._version != version for param, version in self._versions.items())
        values = [self._state(model) for model in self.models] if keep else []
        self._block, self._own, self._versions = None, [], {}
        block.close()
        for model, state in zip(self.models, values, strict=False):
            model.load_state_dict(state, strict=False)

    @contextlib.contextmanager
    def mean(self) -> Iterator[None]:
        entered = self.enter_mean()
        try:
            yield
        finally:
            if entered:
                self.leave_mean()

    def settle(self) -> None:
        """Makes the mean every rank's own model, so that one rank may use it alone."""
        self.enter_mean()
        self.leave_mean(keep=True)
        self.apart = False

    def own_states(self) -> list[dict[str, Any]]:
        """What this rank's models have of their own, also while they show the mean."""
        return self._own if self._block else [self._state(model) for model in self.models]

    def load_own_states(self, states: Sequence[dict[str, Any]]) -> None:
        self.leave_mean()
        for model, state in zip(self.models, states, strict=True):
            model.load_state_dict(state, strict=False)
        self.apart = True

    def _state(self, model: nn.Module) -> dict[str, Any]:
        frozen, named = self._frozen(), model.named_parameters(remove_duplicate=False)
        left_out = {name for name, param in named if param in frozen}
        return {name: value for name, value in model.state_dict().items() if name not in left_out}

    def _frozen(self) -> set[Tensor]:
        """Parameters that no step has changed, and that are therefore equal on all ranks."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        stepped = {param for group in groups for param in group["params"]}
        return {p for p in self.models.parameters() if not (p.requires_grad or p in stepped)}

    @contextlib.contextmanager
    def _without_frozen(self) -> Iterator[None]:
        """Or else the mean would copy and compare all of a frozen base model each time."""
        frozen = self._frozen()
        tables = [module._parameters for module in self.models.modules()]
        hidden = [(table, *item) for table in tables for item in table.items() if item[1] in frozen]
        for table, name, _ in hidden:
            table[name] = None
        try:
            yield
        finally:
            for table, name, param in hidden:
                table[name] = param

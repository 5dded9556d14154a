"""Steps a wrapped torch optimizer, which sees what it would see bare."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gossip_mpi._ops import replicas
from gossip_mpi.errors import GossipError
from gossip_mpi.optim import _gradients
from gossip_mpi.optim._rule import Agent
from gossip_mpi.optim._shards import whole

MEAN = "mean_gradient"
Closure = Callable[[], Any] | None

# The optimizers that a wrapper is stepping right now.
_stepping: set[int] = set()


class _NotFinite(BaseException):
    """Carries a closure's loss out of the wrapped optimizer, past its own handlers."""


class Inner:
    """It steps first, and the rule then mixes the parameters."""

    steps_first = True

    def __init__(self, optimizer: Optimizer, wrapper: str, *, skips: bool) -> None:
        """With `skips`, a step whose gradients are not finite is not taken."""
        self.optimizer, self._skips = optimizer, skips
        refuse = partial(_refuse_bare_step, wrapper, weakref.ref(self))
        # A sharpness-aware optimizer holds another, which its own methods step.
        for each in filter(_has_hooks, [optimizer, *vars(optimizer).values()]):
            guard = each.register_step_pre_hook(refuse)
            weakref.finalize(self, guard.remove).atexit = False
        # Or it updates the parameters there itself.
        if second := getattr(optimizer, "second_step", None):
            vars(optimizer)["second_step"] = lambda *a, **k: refuse() or second(*a, **k)

    def step(self, closure: Closure, *, idle: bool, grad_mode: bool) -> Any:
        # Or else a scheduler on it would warn, after an idle step, that none was taken.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]
        if idle or not self._skips:
            return None if idle else self._step(closure, grad_mode)
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        if not closure:
            return self._step(None, grad_mode) if _gradients.are_finite(params) else None

        def checked() -> Any:
            loss = closure()
            if not _gradients.are_finite(params):
                raise _NotFinite(loss)
            return loss

        # It may move the parameters before it calls the closure, or between calls.
        before = {param: param.clone() for param in params if param.requires_grad}
        try:
            # A sharpness-aware optimizer would take these gradients into its state.
            if not _gradients.are_finite(params):
                raise _NotFinite(torch.enable_grad()(closure)())
            return self._step(checked, grad_mode)
        except _NotFinite as skipped:
            self.optimizer.zero_grad()
            torch._foreach_copy_(list(before), list(before.values()))
            return skipped.args[0]

    def _step(self, closure: Closure, grad_mode: bool) -> Any:
        _stepping.add(id(self.optimizer))
        try:
            # As the user's loop has it, which an optimizer of their own may rely on.
            with torch.set_grad_enabled(grad_mode):
                return self.optimizer.step(closure) if closure else self.optimizer.step()
        finally:
            _stepping.discard(id(self.optimizer))


class AfterMixing(Inner):
    """It steps last, on the gradients that the rule has left in the state `MEAN`."""

    steps_first = False

    def __init__(
        self, optimizer: Optimizer, wrapper: str, *, skips: bool, clip: float | None
    ) -> None:
        super().__init__(optimizer, wrapper, skips=skips)
        self._clip = clip

    def lend_gradients(self, agent: Agent) -> None:
        """Lets the mean overwrite this rank's gradients, so that it needs no memory of its own."""
        lent = set()
        for param in agent.trained():
            agent.state.pop(param, None)
            grad = param.grad
            if grad is not None and not grad.is_sparse and grad.data_ptr() not in lent:
                lent.add(grad.data_ptr())
                agent.state[param] = {MEAN: grad}

    def step_on_mean(self, agent: Agent, *, mixed: bool, idle: bool) -> None:
        params, means = list(agent.trained()), {p: state[MEAN] for p, state in agent.state.items()}
        agent.state.clear()
        sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
        for param in filter(Tensor.numel, params) if mixed else ():
            mean = means.get(param)
            if mean is not None:
                mean = mean.to_sparse(1) if sparse else replicas.like(mean, whole(param))
            whole(param).grad = mean
        idle = not means if mixed else idle
        if self._clip and not idle:
            torch.nn.utils.clip_grad_norm_(map(whole, params), self._clip)
        self.step(None, idle=idle, grad_mode=False)

    def tensors(self, agent: Agent) -> list[Tensor]:
        """The parameters and the wrapped optimizer's state: all that must be equal on the ranks."""
        states = (self.optimizer.state.get(whole(param), {}) for param in agent.trained())
        values = (value for state in states for value in state.values())
        return [*agent.trained(), *map(replicas.local, filter(torch.is_tensor, values))]


def inner_attribute(name: str) -> Any:
    # Loading a state replaces the inner optimizer's lists, so they cannot be shared once.
    return property(
        lambda self: getattr(self._optimizer, name),
        lambda self, value: setattr(self._optimizer, name, value),
    )


def _has_hooks(value: object) -> bool:
    return isinstance(value, Optimizer) and hasattr(value, "_optimizer_step_pre_hooks")


def _refuse_bare_step(wrapper: str, owner: weakref.ref[Inner], *_: Any) -> Any:
    if (inner := owner()) and not _stepping:
        raise GossipError(
            f"this {type(inner.optimizer).__name__} is wrapped in {wrapper}, and stepping it "
            "directly would never mix; call step() on the wrapper, with a closure if it needs one"
        )

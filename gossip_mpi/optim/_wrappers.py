"""Make any torch optimizer decentralized, by mixing the parameters that it updates."""

from __future__ import annotations

import contextlib
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gossip_mpi.errors import GossipError, Interrupted
from gossip_mpi.optim._base import Closure, GossipOptimizer
from gossip_mpi.optim._engine import Engine, Write
from gossip_mpi.optim._layout import Block, Entry
from gossip_mpi.topology import Topology

# The optimizers that a wrapper is stepping right now.
_stepping: set[int] = set()


def inner_attribute(name: str) -> Any:
    # Loading a state replaces the inner optimizer's lists, so they cannot be shared once.
    return property(
        lambda self: getattr(self._optimizer, name),
        lambda self, value: setattr(self._optimizer, name, value),
    )


class Wrapper(GossipOptimizer):
    param_groups = inner_attribute("param_groups")
    state = inner_attribute("state")
    defaults = inner_attribute("defaults")

    def __init__(self, optimizer: Optimizer, *, topology: Topology | str, **options: Any) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, GossipOptimizer):
            raise TypeError(
                f"{self._algorithm} got a {type(optimizer).__name__}; give it a plain torch "
                "optimizer, such as torch.optim.AdamW(model.parameters())"
            )
        self._optimizer = optimizer
        self._configure(topology, options)
        # This sets up torch's hooks without touching the groups. The inner optimizer makes
        # and loads the state, so it must see the hooks on that.
        self.__setstate__({k: v for k, v in vars(optimizer).items() if "state_dict_p" in k})
        self._connect(("the wrapped optimizer", type(optimizer).__name__))
        guard = optimizer.register_step_pre_hook(partial(_refuse_bare_step, self._algorithm))
        weakref.finalize(self, guard.remove).atexit = False

    @property
    def optimizer(self) -> Optimizer:
        """The wrapped optimizer."""
        return self._optimizer

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._optimizer.zero_grad(*args, **kwargs)

    def _add_group(self, group: dict[str, Any]) -> None:
        self._optimizer.add_param_group(group)

    def _torch_state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def _load_torch_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state_dict)

    def _adapt(self, closure: Closure, idle: bool) -> Any:
        self._admit("step()")
        loss = None
        if self._options.nonfinite == "skip" and not idle:
            # The gradients must be seen before the inner optimizer takes them into its state.
            with torch.enable_grad():
                loss = closure() if closure else None
            idle = self._skips_gradients()
            closure = closure and replaying(loss, closure)
        if idle:
            # A scheduler on the inner optimizer would warn that no step was taken.
            self._optimizer._opt_called = True  # type: ignore[attr-defined]
            return loss
        _stepping.add(id(self._optimizer))
        try:
            # Grad mode is as the user's loop has it, which an optimizer of their own may rely on.
            with torch.set_grad_enabled(self._grad_mode):
                return self._optimizer.step(closure) if closure else self._optimizer.step()
        finally:
            _stepping.discard(id(self._optimizer))


class AdaptThenCombine(Wrapper):
    """x⁺ = W(x + Δ), where Δ is the wrapped optimizer's update.

    It sends inside `step()`. Every rank builds it, with the same arguments.

    Example:
        opt = gm.optim.AdaptThenCombine(torch.optim.Adam(model.parameters()), topology="ring")
    """

    _algorithm = "AdaptThenCombine"

    def _update(self, closure: Closure, idle: bool) -> Any:
        loss = self._adapt(closure, idle)
        self._try_to_mix(self._mix)
        return loss

    def _mix(self) -> None:
        engine = self._plan()
        self._open(engine)
        engine.publish(_write_parameters)
        engine.collect(_add_pull)


class AdaptWithCombine(Wrapper):
    """x⁺ = Wx + Δ, where Δ is the wrapped optimizer's update.

    It sends a snapshot of x as a step ends, so the exchange is hidden behind the next forward and
    backward pass, in any loop. Every rank builds it, with the same arguments.

    Example:
        adamw = torch.optim.AdamW(model.parameters())
        opt = gm.optim.AdaptWithCombine(adamw, topology="one-peer-exponential")
    """

    _algorithm = "AdaptWithCombine"
    _runs_ahead = True
    # A loaded snapshot waits here for the next step, since loading needs no other rank.
    _loaded: list[Tensor | None] | None = None

    def _update(self, closure: Closure, idle: bool) -> Any:
        if self._size > 1 and self._planned is None and not self._recovery:
            self._send_first_snapshot()
        elif self._size > 1 and self._planned is None and self._loaded is None:
            # It waits for a step that mixes, the only point where survivors are sure to meet.
            self._admit("step()")
            live = dict(self._live())
            self._loaded = [param.clone() if param in live else None for param in self._params()]
        loss = self._adapt(closure, idle)
        if not self._try_to_mix(self._mix) and self._mixes:
            self._loaded = None
        return loss

    def _mix(self) -> None:
        if self._planned is None:
            self._send_first_snapshot()
        if not (engine := self._engine):
            raise Interrupted
        if self._averages:
            engine.collect(_add_pull)
        else:
            number = (self._steps + 1) // self._options.mix_every
            engine.relay(_add_pull, _write_parameters, number)

    def _after_step(self) -> None:
        if not self._engine or self._engine.is_open:
            return
        if self._recovery and not self._is_planned():
            self._planned = None
            return
        with contextlib.suppress(Interrupted):
            self._send(self._plan(), _write_parameters)

    def _after_loss(self) -> None:
        super()._after_loss()
        self._loaded = None

    def _send(self, engine: Engine, write: Write) -> None:
        self._open(engine)
        engine.publish(write)
        if not self._options.overlap:
            engine.exchange.wait(engine.exchange.in_flight())

    def _send_first_snapshot(self) -> None:
        self._admit("step()")
        if self._loaded is None:
            return self._send(self._plan(), _write_parameters)
        entries = [
            Entry(param, index)
            for index, group in enumerate(self.param_groups)
            for param in group["params"]
        ]
        saved = {e: s for e, s in zip(entries, self._loaded, strict=False) if s is not None}
        values = {entry.param: snapshot for entry, snapshot in saved.items()}
        self._send(self._plan(list(saved)), partial(_write_from, values))
        self._loaded = None

    def _own_state(self) -> dict[str, Any]:
        if self._planned is None or not self._engine:
            return {} if self._loaded is None else {"snapshot": self._loaded}
        views = {}
        for slab in self._engine.layout.slabs:
            flat = slab.zeros(slab.wire)
            for block in slab.blocks:
                flat[block.span] = self._engine.exchange.outgoing(block)
            views.update(slab.views(flat))
        return {"snapshot": [views.get(param) for param in self._params()]}

    def _load_own_state(self, gossip: dict[str, Any]) -> None:
        self._loaded = gossip.get("snapshot")


def _write_parameters(block: Block, z: Tensor) -> None:
    z.copy_(block.load("x", block.params))


def _write_from(values: dict[Tensor, Tensor], block: Block, z: Tensor) -> None:
    z.copy_(block.load("x", [values[param] for param in block.params]))


def _add_pull(block: Block, pull: Tensor) -> None:
    x = block.load("x", block.params)
    block.store("x", x.add_(pull), block.params)


def replaying(loss: Any, closure: Any) -> Closure:
    """The closure, whose first evaluation has been made already."""
    pending = [loss]
    return lambda: pending.pop() if pending else closure()


def _refuse_bare_step(wrapper: str, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if id(optimizer) not in _stepping:
        raise GossipError(
            f"this {type(optimizer).__name__} is wrapped in {wrapper}, and stepping it directly "
            "would never mix; call step() on the wrapper"
        )

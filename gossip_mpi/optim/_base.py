"""What all decentralized optimizers share: their public methods, and which steps mix."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ClassVar

import torch

from gossip_mpi._engine.trace import span
from gossip_mpi._job import runtime
from gossip_mpi._ops import averaging, survival
from gossip_mpi.optim import _gradients, _join, _options
from gossip_mpi.optim._engine import Engine
from gossip_mpi.optim._planning import PlanningOptimizer
from gossip_mpi.topology import Topology
from gossip_mpi.topology._builtin import resolve

log = logging.getLogger("gossip_mpi")

Closure = Callable[[], Any] | None
# torch itself sets these; GradScaler the last two, for the length of a step.
_SETTABLE = {"defaults", "state", "param_groups", "grad_scale", "found_inf"}
_numbers = itertools.count()
# While this is set, a new optimizer only describes an algorithm to the simulator.
simulated_size = ContextVar("simulated_size", default=0)


class GossipOptimizer(PlanningOptimizer):
    # Without this, GradScaler would skip step() on overflow and leave the neighbors waiting.
    _step_supports_amp_scaling = True
    _refused_options: ClassVar[tuple[str, ...]] = ()
    # Whether it weighs the ranks evenly on any graph, and whether it is wrong where that fails.
    _balances: ClassVar[bool] = False
    _needs_balance: ClassVar[bool] = False

    def _configure(self, topology: Topology | str, options: dict[str, Any]) -> None:
        own = [name for name in inspect.signature(type(self)).parameters if name != "options"]
        self._options = _options.parse(self._algorithm, options, own, self._refused_options)
        simulated = simulated_size.get()
        self._simulated = bool(simulated)
        job = None if simulated else runtime.world()
        self._rank, self._size = (job.rank, job.size) if job else (0, simulated)
        self._given = topology
        self._topology = job.recovery.topology(topology) if job else resolve(topology, simulated)
        self._recovery = job.recovery if job and job.recovery.enabled else None
        if self._recovery:
            self._recovery.watch(self._after_loss)
        if self._needs_balance and not self._topology._doubly_stochastic:
            raise ValueError(
                f"{self._algorithm} needs columns that sum to 1, which topology "
                f"{self._topology.name!r} lacks; use an undirected one, or StochasticGradientPush"
            )
        self._admitted = set()

    def _connect(self, *facts: tuple[str, str]) -> None:
        """Compares the settings between ranks, and gives all of them rank 0's parameters."""
        if not self._simulated:
            self._building_an_optimizer(facts)
            self._connected, self._rounds = True, f"rounds {next(_numbers)}"
        if not (self._topology._doubly_stochastic or self._balances) and self._rank == 0:
            log.warning(
                "the columns of topology %r do not sum to 1, so %s weighs the ranks' data unevenly",
                self._topology.name,
                self._algorithm,
            )

    @survival.atomic
    def _building_an_optimizer(self, facts: tuple[tuple[str, str], ...]) -> None:
        settings = [
            ("the algorithm", self._algorithm),
            ("the topology", self._topology._fingerprint),
        ]
        averaging.check_same([*settings, *facts, *self._options.shared()], "building an optimizer")
        self._admit("building an optimizer")

    @property
    def topology(self) -> Topology:
        return self._topology

    @torch.compiler.disable
    def step(self, closure: Closure = None) -> Any:
        """Updates this agent and mixes it with its neighbors. Every rank takes every step."""
        if self._simulated:
            raise TypeError("this optimizer belongs to a simulation; call step() on that")
        self._grad_mode = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.no_grad(), span("step"):
            overflowed = bool(getattr(self, "found_inf", False))
            if not overflowed and (scale := getattr(self, "grad_scale", None)) is not None:
                _gradients.unscale(self._params(), scale)
            _join.announce(self._idle_step)
            return self._step(closure, overflowed)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. Every rank calls it, and gets rank 0's values of the new parameters."""
        self._add_group(param_group)
        if self._connected:
            self._admit("add_param_group")

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Marks backward passes that only accumulate. It saves traffic, and changes no result."""
        yield

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Wraps a loop whose length differs by rank. Every rank enters it.

        A rank that reaches the end keeps mixing, without gradients, until all have.
        """
        with _join.join(self._idle_step):
            yield

    def state_dict(self) -> dict[str, Any]:
        """This agent's state. It needs no other rank."""
        gossip = {
            "algorithm": self._algorithm,
            "topology": self._topology._fingerprint,
            "size": self._size,
            "step": self._steps,
            "rule": {},
        }
        return {**self._torch_state_dict(), "gossip": gossip | self._own_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores this agent. Every rank must load before the next step.

        The state of a plain torch optimizer loads too, and starts the topology at step 0.
        """
        gossip = state_dict.get("gossip", {})
        same_size = gossip.get("size") == self._size
        ours = {"algorithm": self._algorithm, "topology": self._topology._fingerprint}
        for key in ours if same_size else ["algorithm"] if gossip else []:
            if gossip[key] != ours[key]:
                raise ValueError(
                    f"the state was saved with {key} {gossip[key]}, but this optimizer has "
                    f"{ours[key]}; build it as it was built then"
                )
        self._load_torch_state_dict({k: v for k, v in state_dict.items() if k != "gossip"})
        self._steps = gossip.get("step", 0)
        self._planned = None
        self._load_own_state(gossip if same_size else {})

    def __setattr__(self, name: str, value: Any) -> None:
        # A user's subclass may read attributes of its own.
        ours = type(self).__module__.startswith("gossip_mpi.")
        if ours and not (name.startswith("_") or name in _SETTABLE or hasattr(type(self), name)):
            raise AttributeError(
                f"{self._algorithm} does not read an attribute {name!r}. Set rates in "
                "param_groups, and other options when you build the optimizer."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            f"{self._algorithm} is tied to the other ranks, and cannot be copied or pickled; "
            "use its state_dict()"
        )

    def _update(self, closure: Closure, idle: bool) -> Any:
        """Takes step number `_steps`. An idle rank ignores its gradients, and still mixes."""
        raise NotImplementedError

    def _after_step(self) -> None:
        pass

    def _own_state(self) -> dict[str, Any]:
        return {}

    def _load_own_state(self, gossip: dict[str, Any]) -> None:
        pass

    def _add_group(self, group: dict[str, Any]) -> None:
        super().add_param_group(group)

    def _torch_state_dict(self) -> dict[str, Any]:
        return super().state_dict()

    def _load_torch_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)

    def _step(self, closure: Closure, idle: bool) -> Any:
        loss = self._update(closure, idle)
        if self._averages:
            params = [entry.param for entry in self._live()]
            averaging.average_in_place(params, f"the exact average after step {self._steps}")
        self._steps += 1
        runtime.world().steps_taken += 1
        self._after_step()
        if self._regrouped:
            self._regrouped = False
            survival.stop_if_too_few()
        return loss

    def _try_to_mix(self, mix: Callable[[], object]) -> bool:
        """Calls `mix` if this step mixes, again after each loss, and says whether it did.

        After a loss, ranks that are behind take local steps up to the round of the furthest.
        """
        if (self._steps + 1) % self._options.mix_every:
            return False
        mixed = runtime.world().recovery.round(self._rounds, mix)
        self._regrouped |= bool(self._recovery) and self._size == 1
        return mixed

    def _after_loss(self) -> None:
        """Turns to the ranks that are left, without communicating."""
        self._rank, self._size = runtime.rank(), runtime.size()
        self._topology = runtime.world().recovery.topology(self._given)
        self._engine = self._planned = None
        self._release()

    @torch.no_grad()
    def _idle_step(self) -> None:
        self._step(None, idle=True)

    def _skips_gradients(self) -> bool:
        return self._options.nonfinite == "skip" and not _gradients.are_finite(self._params())

    @property
    def _mixes(self) -> bool:
        """Whether the coming step mixes."""
        return self._size > 1 and (self._steps + 1) % self._options.mix_every == 0

    @property
    def _averages(self) -> bool:
        """Whether the coming step ends with the exact average."""
        every = self._options.average_every
        return bool(every and self._size > 1 and (self._steps + 1) % every == 0)

    def _open(self, engine: Engine) -> None:
        number = self._steps // self._options.mix_every
        engine.open(number, (number + 1) * self._options.mix_every - 1)

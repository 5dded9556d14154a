"""The options that every optimizer shares, and their checks."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, get_args, get_type_hints

import torch
from typing_extensions import TypedDict

from gossip_mpi._engine.codecs import BITS, Encoded, Quantized, Wire
from gossip_mpi._engine.low_rank import LowRank
from gossip_mpi._engine.schedule import Schedule
from gossip_mpi.rule import Rule

MOST_FRAGMENTS = 1024

Overlap = bool | Literal["force"]
Nonfinite = Literal["raise", "skip"]
CorrectDrift = bool | Literal["auto"]

# Keys that are plainly meant for the optimizer, unlike a "name" that the user keeps in a group.
_OPTION_NAMES = {
    *("betas", "dampening", "eps", "maximize", "momentum", "nesterov", "lr_floor"),
    *("learning_rate", "wd", "variant", "mixing_rate", "topology", "sigma", "tau"),
    *("overlap", "broadcast_parameters", "wire_dtype", "mix_every", "average_every"),
    *("shared_memory", "nonfinite", "grad_scaler", "data_weight", "compression", "fragments"),
    "directions",
}


class SendingOptions(TypedDict, total=False):
    """The keyword arguments of nearly all optimizers. `Options` has their defaults."""

    overlap: Overlap
    broadcast_parameters: bool
    wire_dtype: torch.dtype | None
    shared_memory: bool
    nonfinite: Nonfinite
    grad_scaler: torch.amp.GradScaler | None


class WeightedOptions(SendingOptions, total=False):
    data_weight: float


class GossipOptions(WeightedOptions, total=False):
    """Those of a rule that bears any wire and any schedule."""

    compression: str | None
    mix_every: int
    fragments: int
    average_every: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """See "Options" in docs/optimizers.md."""

    overlap: Overlap = True
    broadcast_parameters: bool = True
    wire_dtype: torch.dtype | None = None
    compression: str | None = None
    directions: int | None = None
    mix_every: int = 1
    fragments: int = 1
    delay: int = 0
    match_rate: bool = False
    correct_drift: CorrectDrift = False
    max_grad_norm: float | None = None
    data_weight: float = 1
    average_every: int | None = None
    shared_memory: bool = True
    nonfinite: Nonfinite = "raise"
    grad_scaler: torch.amp.GradScaler | None = None

    def __post_init__(self) -> None:
        one_of("overlap", self.overlap, (True, False, "force"))
        one_of("broadcast_parameters", self.broadcast_parameters, (True, False))
        one_of("wire_dtype", self.wire_dtype, (None, torch.bfloat16, torch.float16))
        one_of("shared_memory", self.shared_memory, (True, False))
        one_of("nonfinite", self.nonfinite, ("raise", "skip"))
        one_of("correct_drift", self.correct_drift, ("auto", True, False))
        one_of("match_rate", self.match_rate, (True, False))
        number(vars(self), "max_grad_norm")
        whole("mix_every", self.mix_every)
        whole("average_every", 1 if self.average_every is None else self.average_every)
        whole("fragments", self.fragments)
        whole("directions", 1 if self.directions is None else self.directions)
        whole("delay", self.delay, least=0)
        if self.fragments > MOST_FRAGMENTS:
            raise ValueError(
                f"fragments is {self.fragments}, and at most {MOST_FRAGMENTS}; to send less, "
                "exchange less often"
            )
        if self.delay > (period := self.schedule.period):
            raise ValueError(
                f"delay is {self.delay}, but each parameter is sent again after {period} steps; "
                "lower it, or use more fragments"
            )
        if self.compression and self.wire_dtype:
            raise ValueError("compression and wire_dtype both say how to send; give one of them")
        if not isinstance(self.grad_scaler, torch.amp.GradScaler | None):
            raise TypeError(f"grad_scaler is {self.grad_scaler!r}; give a torch.amp.GradScaler")

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.mix_every, self.average_every, self.fragments, self.delay)

    def wire(self, rule: Rule, algorithm: str) -> Wire:
        parts, name = len(rule.message_parts), self.compression
        if name in BITS and name not in rule.compressions:
            others = [f"compression={each!r}" for each in rule.compressions]
            raise ValueError(
                f"the rule of {algorithm} says that it trains worse with compression={name!r}; "
                f"use {' or '.join([*others, 'wire_dtype'])}"
            )
        one_of("compression", name, (None, *rule.compressions))
        if rule.wire_codec:
            return Encoded(parts, rule.wire_codec, name)
        wire = Wire(parts, self.wire_dtype)
        if name:
            wire = Quantized(parts, BITS[name], comparable=not self.directions)
        return LowRank(wire, self.directions) if self.directions else wire

    def shared(self) -> dict[str, Any]:
        """The options that must be the same on all ranks, in a JSON-serializable form."""
        own = "overlap", "nonfinite", "grad_scaler", "data_weight", "max_grad_norm"
        values = {name: value for name, value in vars(self).items() if name not in own}
        return values | {"wire_dtype": self.wire_dtype and str(self.wire_dtype)}


def with_options(constructor: Callable[..., None]) -> Callable[..., None]:
    """Spells out a constructor's `**options`, and says what an unknown keyword probably meant."""
    signature = inspect.signature(constructor)
    *own, last = signature.parameters.values()
    if last.kind is last.VAR_KEYWORD:
        (options,) = get_args(get_type_hints(constructor)[last.name])
        signature = signature.replace(
            parameters=own
            + [
                inspect.Parameter(name, last.KEYWORD_ONLY, default=getattr(Options, name))
                for name in options.__annotations__
            ]
        )
    known = list(signature.parameters)[1:]

    @functools.wraps(constructor)
    def checked(self: Any, *arguments: Any, **options: Any) -> None:
        for name in options:
            if name not in known:
                raise TypeError(f"{self._algorithm} has no option {name!r}{_hint(name, known)}")
        constructor(self, *arguments, **options)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return checked


def one_of(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, allowed))}")


def whole(name: str, value: Any, least: int = 1) -> None:
    if not (isinstance(value, int) and value >= least):
        unit = "" if name in ("fragments", "directions") else " of steps"
        raise ValueError(f"{name} is {value!r}; give a whole number{unit}, at least {least}")


def fraction(value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError(f"fraction is {value}; it must be above 0 and at most 1")
    return float(value)


def check_mixing_rate(rate: float | None) -> None:
    if rate is not None and not 0 < rate <= 1:
        raise ValueError(f"mixing_rate is {rate}; it must be above 0 and at most 1")


def check_group_keys(algorithm: str, group: dict[str, Any], known: Collection[str]) -> None:
    for key in group.keys() - {"params", *known}:
        misspelled = difflib.get_close_matches(str(key).lower(), known, cutoff=0.81)
        if misspelled or (key in _OPTION_NAMES and group[key]):
            raise ValueError(
                f"{algorithm} does not read {key!r} from a parameter group{_hint(key, known)}"
            )


def number(group: Mapping[str, Any], key: str, below: float = math.inf) -> float:
    value = float(group.get(key) or 0)
    if not 0 <= value < below:
        raise ValueError(f"{key} is {value}; it must be at least 0 and below {below}")
    return value


def numbers(
    algorithm: str, defaults: Mapping[str, Any], wrapped: bool, group: dict[str, Any]
) -> dict[str, Any]:
    """A group's values for a rule. A wrapped optimizer checks its own, and applies the decay."""
    own = {key: group.get(key, default) for key, default in defaults.items()}
    own |= {key: float(value) for key, value in own.items() if hasattr(value, "shape")}
    if wrapped:
        return own | {"lr": group.get("lr"), "weight_decay": 0.0}
    own |= {key: number(group, key) for key in ("lr", "weight_decay")}
    # A scheduler may have put these there.
    if any(group.get(key) and key not in own for key in ("momentum", "nesterov")):
        check_group_keys(algorithm, group, own)
    return own


def _hint(name: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name.lower(), known, cutoff=0.7)
    return f"; did you mean {nearest[0]!r}?" if nearest else f"; it takes {', '.join(known)}"

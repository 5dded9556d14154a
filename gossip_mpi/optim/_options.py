"""The options that every optimizer shares, and their checks."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import torch

Overlap = bool | Literal["force"]
Nonfinite = Literal["raise", "skip"]

# Keys that are plainly meant for the optimizer, unlike a "name" that the user keeps in a group.
_OPTION_NAMES = {
    *("betas", "dampening", "eps", "maximize", "momentum", "nesterov", "lr_floor"),
    *("learning_rate", "wd", "variant", "mixing_rate", "topology", "sigma", "tau"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """See "Options" in docs/optimizers.md."""

    overlap: Overlap = True
    broadcast_parameters: bool = True
    wire_dtype: torch.dtype | None = None
    mix_every: int = 1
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
        for name in ("mix_every", "average_every"):
            value = getattr(self, name)
            optional = value is None and name == "average_every"
            if not (optional or (isinstance(value, int) and value >= 1)):
                raise ValueError(f"{name} is {value!r}; give a whole number of steps, at least 1")
        if not isinstance(self.grad_scaler, torch.amp.GradScaler | None):
            raise TypeError(f"grad_scaler is {self.grad_scaler!r}; give a torch.amp.GradScaler")

    def shared(self) -> list[tuple[str, str]]:
        """The options that must be the same on all ranks."""
        names = "broadcast_parameters", "wire_dtype", "mix_every", "average_every", "shared_memory"
        return [(name, str(getattr(self, name))) for name in names]


_FIELDS = [field.name for field in dataclasses.fields(Options)]


def among(arguments: Mapping[str, Any]) -> Options:
    return Options(**{name: arguments[name] for name in _FIELDS if name in arguments})


def with_hints(constructor: Callable[..., None]) -> Callable[..., None]:
    """Makes the error for an unknown keyword say what was probably meant."""
    known = list(inspect.signature(constructor).parameters)[1:]

    @functools.wraps(constructor)
    def checked(self: Any, *arguments: Any, **options: Any) -> None:
        for name in options:
            if name not in known:
                raise TypeError(f"{self._algorithm} has no option {name!r}{_hint(name, known)}")
        constructor(self, *arguments, **options)

    return checked


def one_of(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, allowed))}")


def check_mixing_rate(rate: float | None) -> None:
    if rate is not None and not 0 < rate <= 1:
        raise ValueError(f"mixing_rate is {rate}; it must be above 0 and at most 1")


def check_group_keys(algorithm: str, group: dict[str, Any], known: Collection[str]) -> None:
    for key in group.keys() - {"params", *known}:
        misspelled = difflib.get_close_matches(str(key).lower(), known, cutoff=0.81)
        if misspelled or (key in (*_OPTION_NAMES, *_FIELDS) and group[key]):
            raise ValueError(
                f"{algorithm} does not read {key!r} from a parameter group{_hint(key, known)}"
            )


def number(group: Mapping[str, Any], key: str, below: float = math.inf) -> float:
    value = float(group.get(key) or 0)
    if not 0 <= value < below:
        raise ValueError(f"{key} is {value}; it must be at least 0 and below {below}")
    return value


def numbers(
    algorithm: str, group: dict[str, Any], defaults: Mapping[str, Any], wrapped: bool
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

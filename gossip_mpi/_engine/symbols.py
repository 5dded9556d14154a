"""Records arithmetic on tensors as a list of operations on single numbers.

A `Symbol` stands in for a tensor, so the same Python code either computes or is recorded. Plain
numbers become arguments of the recording, so a new learning rate needs no new kernel.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import torch

# An operation's name, then the places in the list of those that it takes its operands from.
Node = tuple[Any, ...]


class Untraceable(Exception):
    """The code does something that only real tensors can."""


class Recording:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.numbers: list[float] = []

    def add(self, *node: Any) -> Symbol:
        self.nodes.append(node)
        return Symbol(self, len(self.nodes) - 1)

    def apply(self, name: str, *operands: Any) -> Symbol:
        return self.add(name, *map(self.place, operands))

    def place(self, value: Any) -> int:
        if type(value) is Symbol:
            return value.at
        if not (isinstance(value, numbers.Real) or (torch.is_tensor(value) and not value.ndim)):
            raise Untraceable
        self.numbers.append(float(value))
        return self.add("number", len(self.numbers) - 1).at


class Symbol:
    __slots__ = "at", "recording"

    def __init__(self, recording: Recording, at: int) -> None:
        self.recording, self.at = recording, at

    def copy_(self, other: Any) -> Symbol:
        self.at = self.recording.place(other)
        return self

    fill_ = copy_

    def zero_(self) -> Symbol:
        return self.copy_(0)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        out = options.pop("out", None)
        if function.__name__ not in _OPERATIONS or type(args[0]) is not Symbol:
            raise Untraceable
        result = _OPERATIONS[function.__name__](*args, **options)
        return result if out is None else out.copy_(result)

    def _refuse(self, *_: object) -> Any:
        raise Untraceable

    # Python's defaults for these would silently give another result than a tensor does.
    __getattr__ = __bool__ = __eq__ = __ne__ = _refuse
    __array_ufunc__ = None


def _basic(name: str) -> Callable[..., Symbol]:
    return lambda a, *others: a.recording.apply(name, a, *others)


def _add(a: Symbol, b: Any, *, alpha: float = 1) -> Symbol:
    # One rounding for the product and the sum, as in torch, gives torch's bits.
    return a.recording.apply(*("add", a, b) if alpha == 1 else ("fma", b, alpha, a))


def _sub(a: Symbol, b: Any, *, alpha: float = 1) -> Symbol:
    return a.recording.apply(*("sub", a, b) if alpha == 1 else ("fma", b, -alpha, a))


def _clamp(a: Any, min: Any = None, max: Any = None) -> Symbol:
    raised = a.clone() if min is None else a.maximum(min)
    return raised if max is None else raised.minimum(max)


def _lerp(a: Symbol, b: Any, weight: float) -> Symbol:
    # From the nearer end, as in torch, so that a weight of 1 gives b exactly.
    apply = a.recording.apply
    base, share = (a, weight) if abs(weight) < 0.5 else (b, apply("sub", weight, 1))
    return apply("fma", apply("sub", b, a), share, base)


_OPERATIONS: dict[str, Callable[..., Symbol]] = {
    **{name: _basic(name) for name in ("mul", "div", "neg", "abs", "sqrt", "maximum", "minimum")},
    "add": _add,
    "sub": _sub,
    "clamp": _clamp,
    "clone": lambda a: Symbol(a.recording, a.at),
    "square": lambda a: a.mul(a),
    "lerp": _lerp,
    "addcmul": lambda a, b, c, *, value=1: a.recording.apply("fma", b.mul(value), c, a),
    "addcdiv": lambda a, b, c, *, value=1: a.add(b.mul(value).div(c)),
}


def _define_methods() -> None:
    def in_place(operation: Callable[..., Symbol]) -> Callable[..., Symbol]:
        return lambda a, *others, **options: a.copy_(operation(a, *others, **options))

    methods = {
        "__neg__": _OPERATIONS["neg"],
        "__abs__": _OPERATIONS["abs"],
        "__radd__": _add,
        "__rmul__": _OPERATIONS["mul"],
        "__rsub__": lambda a, b: a.recording.apply("sub", b, a),
        # Torch multiplies by the reciprocal.
        "__rtruediv__": lambda a, b: a.recording.apply("div", 1, a).mul(b),
    }
    for name, operation in _OPERATIONS.items():
        methods |= {name: operation, f"{name}_": in_place(operation)}
    for sign, name in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():
        methods[f"__{sign}__"], methods[f"__i{sign}__"] = methods[name], methods[f"{name}_"]
    for name, method in methods.items():
        setattr(Symbol, name, method)


_define_methods()

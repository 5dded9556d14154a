"""CHOCO-SGD. Its message is small and made from whole tensors, so it needs no buckets."""

from __future__ import annotations

import hashlib
import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gossip_mpi._engine.trace import span
from gossip_mpi._job import runtime
from gossip_mpi._job.ending import UNEVEN_STEPS_CURE
from gossip_mpi._ops import averaging, collectives, survival
from gossip_mpi._ops.calls import Calls
from gossip_mpi._ops.neighbors import with_neighbors
from gossip_mpi._transport.channel import Activity, Link, Steps
from gossip_mpi.errors import GossipError
from gossip_mpi.optim import _compression, _options, _rules
from gossip_mpi.optim._base import Closure
from gossip_mpi.optim._from_rule import RuleOptimizer
from gossip_mpi.optim._gradients import Gradients
from gossip_mpi.topology import Topology


class ChocoSGD(RuleOptimizer):
    """v = x − γg, q = compress(v − h), h⁺ = h + q and x⁺ = v + η(Wh⁺ − h⁺). Only q is sent.

    It needs a static graph, and sends inside `step()`. Every rank builds it, with the same
    arguments.

    Args:
        compression: "top-k" sends the largest numbers of each tensor with their places, and
            "sign" one bit for each number.
        fraction: the share of each tensor that "top-k" sends.
        mixing_rate: η. The stronger the compression, the smaller it must be.
    """

    _algorithm = "ChocoSGD"
    _rule = _rules.Choco()
    _needs_balance = True
    _refused_options = ("overlap", "wire_dtype", "mix_every", "shared_memory", "grad_scaler")

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        topology: Topology | str,
        compression: str,
        fraction: float = 0.1,
        mixing_rate: float = 0.2,
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        _options.one_of("compression", compression, ("top-k", "sign"))
        _options.check_mixing_rate(mixing_rate)
        if not 0 < fraction <= 1:
            raise ValueError(f"fraction is {fraction}; it must be above 0 and at most 1")
        self._codec = _compression.Sign() if compression == "sign" else _compression.TopK(fraction)
        self._eta = float(mixing_rate)
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay}, topology, options)
        if self._topology.period != 1:
            raise ValueError(
                f"ChocoSGD needs the same W at every step, which topology "
                f"{self._topology.name!r} lacks; use 'ring', 'exponential' or another static one"
            )
        facts = {"compression": compression, "fraction": float(fraction), "mixing_rate": self._eta}
        self._connect(*((name, str(value)) for name, value in facts.items()))

    def _release(self) -> None:
        super()._release()
        self._calls: Calls | None = None

    @survival.atomic
    def _opening_a_channel(self) -> Calls:
        self._calls = calls = Calls(lanes=1, lasting=False)
        calls.channel.buckets = 1
        self._regrouped = bool(self._recovery)
        return calls

    def _settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return super()._settings(group) | {"mixing_rate": self._eta, "q": 0}

    def _update(self, closure: Closure, idle: bool) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        idle = idle or self._skips_gradients()
        if not self._try_to_mix(partial(self._gossip, Gradients(idle=idle))):
            self._step_alone(Gradients(idle=idle))
        return loss

    def _gossip(self, gradients: Gradients) -> None:
        self._admit("step()")
        calls, settings = self._calls or self._opening_a_channel(), self._all_settings()
        live = {param: group for param, group in self._live() if param.numel()}
        everything = [
            self._whole_values(p, group, gradients, settings) for p, group in live.items()
        ]
        with span("send"):
            encoded = self._encode(calls, everything)
        with span("wait"):
            received = self._swap(calls, encoded, everything)
        with span("mix"):
            for values, own, *others in zip(everything, encoded, *received.values(), strict=True):
                values.q, *theirs = (self._decode(parts, values.x) for parts in (own, *others))
                out, spare = (
                    torch.empty_like(values.q, dtype=collectives.wide(values.q.dtype)) for _ in "12"
                )
                sources = list(zip(self._neighbors().sources.values(), theirs, strict=True))
                self._rule.finish(values, collectives.pull(values.q, sources, out, spare))

    def _encode(self, calls: Calls, everything: list[_rules.Values]) -> list[list[Tensor]]:
        encoded, finite = [], []
        for values in everything:
            self._rule.message(values, z := torch.empty_like(values.x))
            finite.append(z.sum(dtype=collectives.wide(z.dtype)).isfinite().cpu())
            encoded.append(self._codec.encode(_real(z)))
        if not all(finite):
            reason = (
                f"rank {self._rank} has a value that is not finite in step {self._steps} of "
                "ChocoSGD, and no other rank has mixed it in. Lower the rate or mixing_rate, or "
                "pass nonfinite='skip' to drop such gradients."
            )
            calls.channel.close(reason)
            runtime.world().raised = True
            raise GossipError(reason)
        return encoded

    def _swap(
        self, calls: Calls, encoded: list[list[Tensor]], everything: list[_rules.Values]
    ) -> dict[int, list[list[Tensor]]]:
        """Each source's parts, grouped by parameter as ours are."""
        like = [part for parts in encoded for part in parts]
        message = _compression.pack(like) if like else torch.empty(0, dtype=torch.uint8)
        trained = {values.x for values in everything}
        shapes = [averaging.describe(p) if p in trained else "frozen" for p in self._params()]
        what = f"step {self._steps} of ChocoSGD"
        header = f"{what}, training set {hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]}"

        def fetch(link: Link, sources: list[int], destinations: list[int]) -> Steps:
            inbox = {peer: torch.empty_like(message) for peer in sources}
            yield from collectives.swap(link, message, destinations, inbox)
            return inbox

        inbox = calls.start(
            lambda link, _: with_neighbors(link, header, self._neighbors(), fetch),
            Activity(what, UNEVEN_STEPS_CURE),
        ).wait()
        streams = {peer: iter(_compression.unpack(data, like)) for peer, data in inbox.items()}
        return {
            peer: [list(itertools.islice(stream, len(parts))) for parts in encoded]
            for peer, stream in streams.items()
        }

    def _neighbors(self) -> Any:
        return self._topology.neighbors(self._rank)

    def _decode(self, parts: list[Tensor], like: Tensor) -> Tensor:
        flat = self._codec.decode(parts, like.numel() * (1 + like.is_complex()))
        return flat.view(like.dtype).view(like.shape)

    def _as_sent(self, z: Tensor) -> Tensor:
        return self._decode(self._codec.encode(_real(z)), z) if z.numel() else z


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)

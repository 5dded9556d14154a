"""DSG-RMS and EDSG-RMS, which hide each gradient behind a private random matrix."""

from __future__ import annotations

import hashlib
import logging
import math
import operator
import secrets
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gossip_mpi._ops.collectives import wide
from gossip_mpi.optim import _options, _rms_limits, _rules
from gossip_mpi.optim._from_rule import RuleOptimizer
from gossip_mpi.optim._gradients import Gradients
from gossip_mpi.optim._layout import Block
from gossip_mpi.topology import Topology

log = logging.getLogger("gossip_mpi")


class RMSOptimizer(RuleOptimizer):
    _exact: ClassVar[bool]

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        topology: Topology | str,
        sigma: float,
        tau: float,
        weight_decay: float = 0,
        mixing_rate: float | None = None,
        key: int | None = None,
        **options: Any,
    ) -> None:
        if not math.isfinite(tau):
            raise ValueError(f"tau is {tau}; give a number between -1 and 1")
        _options.check_mixing_rate(mixing_rate)
        self._tau = float(tau)
        self._key = str(secrets.randbits(256) if key is None else operator.index(key))
        self._previous_mask = 0.0
        defaults = {"lr": lr, "weight_decay": weight_decay, "sigma": sigma}
        super().__init__(params, defaults, topology, options)
        self._rate = _rms_limits.checked_rate(
            self._algorithm, self._topology, self._exact, mixing_rate, self._rank
        )
        self._check_tau()
        self._connect(("tau", str(self._tau)), ("mixing_rate", str(float(self._rate))))

    def _after_loss(self) -> None:
        super()._after_loss()
        self._rate = min(self._rate, _rms_limits.mixing_rate(self._topology, self._exact))

    @property
    def mixing_rate(self) -> float:
        """The α in use."""
        return self._rate

    def _check_tau(self) -> None:
        limit = _rms_limits.tau_limit(self._topology, self._exact, self._rate)
        where = f"{self._algorithm} on {self._topology.name!r}"
        if self._rank == 0 and abs(self._tau) >= limit and self._size > 1:
            cure = ", or mixing_rate=0.5, which allows up to 1" if limit < 1 else ""
            log.warning(
                "%s can diverge with tau=%g; use a tau below %.3g in size%s",
                *(where, self._tau, limit, cure),
            )

    def _settings(self, group: dict[str, Any]) -> dict[str, Any]:
        _options.number(group, "sigma")
        return super()._settings(group)

    def _release(self) -> None:
        super()._release()
        self._mask: float | None = None
        self._hidden: dict[Tensor, Tensor] = {}
        self._places: dict[Tensor, tuple[int, int]] = {}

    def _begin_step(self) -> None:
        # The parameters may have been edited since a hook looked at them.
        self._mask = None

    def _after_step(self) -> None:
        self._previous_mask, self._mask = self._mask or 0.0, None

    def _all_settings(self) -> list[dict[str, Any]]:
        if self._mask is None:
            params = dict(self._live()) if self._mixes and self._tau else {}
            self._mask = float(self._mask_of([param.detach()[None] for param in params]))
        mask = self._previous_mask if self._exact else self._mask
        return [settings | {"mask": mask} for settings in super()._all_settings()]

    def _mask_of(self, stacks: list[Tensor]) -> Tensor:
        """τ‖x‖/√L for each agent, from tensors that have agents along their first axis."""
        squares = torch.zeros((), dtype=torch.float64, device="cpu")
        for x in stacks:
            norms = torch.linalg.vector_norm(x[..., None].flatten(1), dim=1, dtype=wide(x.dtype))
            squares = squares.to(x.device) + norms.double().square()
        return self._tau * (squares / max(1, sum(x[0].numel() for x in stacks))).sqrt()

    def _gradients(self, idle: bool = False, factor: Tensor | None = None) -> Gradients:
        return _Hidden(self, idle, factor)

    def _place_of(self, param: Tensor) -> tuple[int, int]:
        """Its number among all parameters, and that of its group."""
        if param not in self._places:
            pairs = [(p, g) for g, group in enumerate(self.param_groups) for p in group["params"]]
            self._places = {p: (number, g) for number, (p, g) in enumerate(pairs)}
        return self._places[param]

    def _hide(self, param: Tensor, g: Tensor, rank: int) -> Tensor:
        """Mg, drawn as g + σ‖g‖ξ/√ℓ, in a buffer that the next call for `param` reuses."""
        number, group = self._place_of(param)
        sigma = float(self.param_groups[group]["sigma"])
        if not sigma or not g.numel():
            return g
        if param not in self._hidden:
            self._hidden[param] = torch.empty(param.shape, dtype=wide(param.dtype), device="cpu")
        noise = self._hidden[param]
        numbers = (torch.view_as_real(noise) if noise.is_complex() else noise).numpy()
        # torch's generator on the CPU keeps 32 bits of a seed, which a listener could search.
        digest = hashlib.sha256(f"{self._key} {rank} {self._steps} {number}".encode()).digest()
        generator = np.random.Generator(np.random.PCG64(int.from_bytes(digest, "big")))
        generator.standard_normal(dtype=numbers.dtype, out=numbers)
        scale = torch.linalg.vector_norm(g, dtype=noise.dtype) * (sigma / math.sqrt(numbers.size))
        return noise.to(g.device).mul_(scale).add_(g)

    def _own_state(self) -> dict[str, Any]:
        return {"rule": {"key": self._key, "previous_mask": self._previous_mask}}

    def _load_own_state(self, gossip: dict[str, Any]) -> None:
        # On another number of ranks there is no rule state, and each agent keeps its new key.
        rule = gossip.get("rule", {})
        self._key, self._previous_mask = rule.get("key", self._key), rule.get("previous_mask", 0.0)


class _Hidden(Gradients):
    """Mg needs the norm of a whole parameter's gradient, so it is made once for all its blocks."""

    def __init__(self, optimizer: RMSOptimizer, idle: bool, factor: Tensor | None) -> None:
        super().__init__(idle=idle, factor=factor)
        self._optimizer = optimizer
        self._made: dict[Tensor, Tensor] = {}

    def load(self, block: Block, x: Tensor | None = None, decay: float = 0) -> Tensor:
        return block.load("g", [self.whole(param, decay) for param in block.params])

    def whole(self, param: Tensor, decay: float) -> Tensor:
        if param not in self._made:
            g = super().whole(param, decay)
            self._made[param] = self._optimizer._hide(param, g, self._optimizer._rank)
        return self._made[param]


class DSGRMS(RMSOptimizer):
    """DSGD with a hidden gradient: z = x − γMg + c(x) and x⁺ = Wz − c(x).

    M is a private random matrix with mean I, and c(x) is τ‖x‖/√L in each of the L entries. This
    is obfuscation, not differential privacy: see docs/privacy.md. Every rank builds it, with the
    same `topology`, `tau` and `mixing_rate`.

    Args:
        sigma: the size of the noise in Mg, relative to ‖g‖ in each parameter tensor.
        tau: the size of the mask.
        mixing_rate: the α of the lazy weights (1 − α)I + αW. By default 1, or ½ on a graph where
            that would diverge.
        key: fixes M, for experiments. By default it is private entropy of this process.

    Example:
        opt = gm.optim.DSGRMS(model.parameters(), 0.1, topology="ring", sigma=0.5, tau=0.3)
    """

    _algorithm = "DSGRMS"
    _rule = _rules.MaskedDSGD()
    _exact = False


class EDSGRMS(RMSOptimizer):
    """Exact diffusion with a hidden gradient, which has no bias from data that differs by rank.

    ψ = x − γMg,  z = ψ + x − ψ_previous + c(x_previous),  x⁺ = Wz − c(x_previous).

    It takes the arguments of `DSGRMS`, and needs a static graph.
    """

    _algorithm = "EDSGRMS"
    _rule = _rules.MaskedExactDiffusion()
    _exact = True
    # Its correction belongs to one W, so every step must use that one.
    _refused_options = ("mix_every", "average_every")

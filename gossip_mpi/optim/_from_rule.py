"""The optimizer for a rule of your own."""

from __future__ import annotations

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from gossip_mpi.optim import _rule_check
from gossip_mpi.optim._optimizer import GossipOptimizer
from gossip_mpi.optim._options import Nonfinite, Overlap
from gossip_mpi.optim._rule import Rule
from gossip_mpi.topology import Topology


class FromRule(GossipOptimizer):
    """Runs a `Rule` of your own, with overlap, checkpoints and all options of the others.

    Every rank builds it, with the same arguments. See docs/new-algorithms.md.

    Args:
        params: the parameters, or a torch optimizer. That one takes each step first, with its own
            `lr` and `weight_decay`, and the rule then runs only in steps that mix.

    Examples:
        >>> class Descent(gm.optim.Rule):
        ...     def message(self, v, z):
        ...         z.copy_(v.x - v.lr * v.g)
        ...
        ...     def finish(self, v, pull):
        ...         v.x.add_(pull - v.lr * v.g)
        >>> opt = gm.optim.FromRule(model.parameters(), 0.1, rule=Descent(), topology="ring")
        >>> model(inputs).sum().backward()
        >>> opt.step()
    """

    def __init__(
        self,
        params: ParamsT | Optimizer,
        lr: float | None = None,
        *,
        topology: Topology | str,
        rule: Rule,
        weight_decay: float = 0,
        data_weight: float = 1,
        overlap: Overlap = True,
        broadcast_parameters: bool = True,
        wire_dtype: torch.dtype | None = None,
        compression: str | None = None,
        mix_every: int = 1,
        fragments: int = 1,
        average_every: int | None = None,
        shared_memory: bool = True,
        nonfinite: Nonfinite = "raise",
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        arguments = dict(locals())
        _rule_check.check_form(rule)
        self._algorithm = f"FromRule({type(rule).__name__})"
        if isinstance(params, Optimizer) == (lr is not None or bool(weight_decay)):
            raise TypeError("give FromRule parameters and an lr, or a torch optimizer alone")
        if rule.keeps_ranks_equal and (mix_every > 1 or average_every or fragments != 1):
            raise TypeError(
                "a rule that keeps ranks equal takes no mix_every, fragments or average_every"
            )
        if rule.wire_codec and (wire_dtype or compression or fragments != 1):
            raise TypeError("a rule with a codec takes no wire_dtype, compression or fragments")
        if isinstance(params, Optimizer):
            arguments["optimizer"] = params
        super().__init__(rule, arguments)
        with torch.no_grad():
            _rule_check.check(rule, self._stepper.plain_values()[0])

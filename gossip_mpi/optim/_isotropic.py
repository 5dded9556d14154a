"""The isotropic outer step of `DiLoCo`, which evens out the singular values of a mean change.

Averaging keeps the few directions in which all ranks have moved, and shrinks the many in which each
has learned something from its own data. This gives those their weight back.
"""

import torch
from torch import Tensor

# A Newton–Schulz iteration with these coefficients, which are Muon's, takes all singular values but
# the tiniest to about 1 in so many turns.
_A, _B, _C, _TURNS = 3.4445, -4.775, 2.0315, 5
# A period of more steps has settings of its own.
LONG = 20
# The error of sending signs is nearly as large as the change, and would keep the ranks so far
# apart. A little must stay, or a weight that does not change would get the same sign every time.
DROPPED_OF_SIGNS = 0.75


def isotropic(change: Tensor) -> Tensor:
    """For a matrix USVᵀ, the nearest multiple of UVᵀ. A vector stays as it is."""
    if change.ndim < 2:
        return change
    matrix = change.flatten(1)
    tall = len(matrix) > matrix.shape[1]
    wide = matrix.mT if tall else matrix
    tiny = torch.finfo(change.dtype).tiny
    # Ranks must get the same result, also if only some call step() under autocast.
    with torch.autocast(change.device.type, enabled=False):
        u = wide / wide.norm().clamp(min=tiny)
        for _ in range(_TURNS):
            gram = u @ u.mH
            u = torch.addmm(u, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), u, beta=_A)
        u *= (u.conj() * wide).sum().real / u.norm().square().clamp(min=tiny)
    return (u.mT if tall else u).reshape(change.shape)


def rates(period: int) -> tuple[float, float]:
    """The outer rate and momentum that suit so many steps between two outer steps."""
    return (0.6, 0.8) if period <= LONG else (0.9, 0.7)


def lowest_factor(period: int) -> float:
    """How far `match_rate` may lower the inner rate. Ranks stray as the root of the period."""
    return min(0.5, max(0.125, (3.75 / period) ** 0.5))

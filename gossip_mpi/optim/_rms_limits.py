"""The graphs and masks with which DSG-RMS and EDSG-RMS converge, from linearizing them."""

from __future__ import annotations

import logging

from gossip_mpi.topology import Topology
from gossip_mpi.topology._analysis import smallest_eigenvalue

log = logging.getLogger("gossip_mpi")

# A graph that leaves less room than this for tau is too near divergence, and is made lazy.
_LEAST_ROOM = 0.1
LAZY = 0.5


def tau_limit(topology: Topology, exact: bool, mixing_rate: float, algorithm: str = "") -> float:
    """The bound on |tau|, which is not above 0 if the graph itself diverges."""
    eigenvalue = smallest_eigenvalue(topology)
    if eigenvalue is None or (exact and topology.period != 1):
        needs = "the same symmetric W at every step" if exact else "a symmetric W"
        raise ValueError(
            f"{algorithm or ('EDSGRMS' if exact else 'DSGRMS')} needs {needs}, which topology "
            f"{topology.name!r} lacks; use 'symmetric-exponential', 'ring' or another static, "
            f"undirected graph{'' if exact else ', or random-match'}"
        )
    least = 1 - mixing_rate * (1 - eigenvalue)
    return 1.0 if least >= 0 else round((1 + (3 if exact else 1) * least) / (1 - least), 4)


def mixing_rate(topology: Topology, exact: bool) -> float:
    return 1.0 if tau_limit(topology, exact, 1.0) >= _LEAST_ROOM else LAZY


def checked_rate(
    algorithm: str, topology: Topology, exact: bool, pinned: float | None, rank: int
) -> float:
    """The user's rate if it converges, or else ours, which rank 0 logs if it is lazy."""
    where = f"{algorithm} on {topology.name!r}"
    if tau_limit(topology, exact, pinned or LAZY, algorithm) <= 0 and pinned:
        raise ValueError(f"{where} diverges with mixing_rate {pinned:g}; leave that unset")
    rate = pinned or mixing_rate(topology, exact)
    if rank == 0 and rate != (pinned or 1):
        log.warning("%s mixes with (I + W)/2, since W itself is at or near divergence", where)
    return rate

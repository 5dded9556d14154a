"""The one place that imports matplotlib, which is optional."""

from __future__ import annotations

from typing import Any

from gossip_mpi.errors import GossipError


def figure(width: float, height: float) -> Any:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise GossipError("drawing needs matplotlib; run: pip install matplotlib") from None
    # Users' names may have dollar signs.
    matplotlib.rcParams["text.parse_math"] = False
    return Figure((width, height), layout="constrained")

"""Compare topologies: how fast they mix, what they send, and which algorithms are stable on them.

Give built-in names with -n, or files that hold a matrix or an edge list. Without any, it shows
all built-in ones.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np

from gossip_mpi import topology
from gossip_mpi.cli._output import figure, print_table
from gossip_mpi.errors import GossipError
from gossip_mpi.topology import Topology
from gossip_mpi.topology._analysis import MOST_RANKS, analyze

_MOST_DRAWN = 64
_COLUMNS = 4
_FORMATS = (".png", ".svg", ".pdf")
_NOTES = """
degree    the most neighbors that a rank has in one step
gap       the share of the slowest disagreement that a step removes
steps     until 0.1% of the disagreement between independent values is left
MB        sent by the busiest rank until then, for a model of {megabytes:g} MB
stable    with zero gradients; DecentLaM with momentum {momentum:g}. α is the mixing_rate it picks.
weighted  the columns of W do not sum to 1, so ranks' data count unevenly"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("graphs", nargs="*", metavar="NAME_OR_FILE")
    parser.add_argument("-n", type=int, dest="size", metavar="RANKS", help="for built-in names")
    parser.add_argument("--seed", type=int, default=0, help="of a random graph (default 0)")
    parser.add_argument(
        "--directed", action=argparse.BooleanOptionalAction, help="how to read a file's edges"
    )
    parser.add_argument("--momentum", type=float, default=0.9, help="of DecentLaM (default 0.9)")
    parser.add_argument("--model-mb", type=float, default=100, help="model size (default 100)")
    parser.add_argument("--draw", type=Path, metavar="FILE", help="draw them: .png, .svg or .pdf")


def main(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.momentum < 1:
        raise GossipError(f"--momentum is {arguments.momentum}; it must be at least 0 and below 1")
    if not 0 < arguments.model_mb < math.inf:
        raise GossipError(f"--model-mb is {arguments.model_mb}; give a positive number")
    try:
        graphs = _graphs(arguments)
        if arguments.draw:
            _draw(graphs, arguments.draw)
    except ValueError as error:
        raise GossipError(str(error)) from None
    except OSError as error:
        raise GossipError(f"{error.filename}: {error.strerror}") from None
    _print_rows([_speed(graph, arguments.model_mb) for graph in graphs])
    print()
    _print_rows([_stability(graph, arguments.momentum) for graph in graphs])
    print(_NOTES.format(megabytes=arguments.model_mb, momentum=arguments.momentum))
    return 0


def _graphs(arguments: argparse.Namespace) -> list[Topology]:
    def checked(size: int) -> int:
        if size > MOST_RANKS:
            raise ValueError(f"{size} ranks are too many to analyze; the limit is {MOST_RANKS}")
        return size

    size, graphs = arguments.size, []
    every = [
        n for n in topology.names() if "hypercube" not in n or not size or size.bit_count() == 1
    ]
    for given in arguments.graphs or every:
        name = given.lower()
        if name not in topology.names() and (Path(given).is_file() or {".", "/"} & set(given)):
            graph = topology.from_file(given, directed=arguments.directed)
            if size not in (None, checked(graph.size)):
                raise ValueError(f"{given} has {graph.size} ranks, but -n is {size}")
        else:
            graph = topology.get(name, 1 if size is None else checked(size), arguments.seed)
            if size is None:
                raise ValueError("a built-in topology needs the number of ranks, as in -n 16")
        graphs.append(graph)
    return graphs


def _speed(graph: Topology, megabytes: float) -> dict[str, str]:
    degree, sends, gap, steps = analyze(graph)
    return {
        "topology": graph.name,
        "ranks": str(graph.size),
        "period": str(graph.period or "none"),
        "degree": str(degree),
        "gap": f"{gap:.3g}",
        "steps": "never" if steps is None else str(steps),
        "MB": "" if steps is None else f"{round(steps * sends * megabytes, 2):.12g}",
    }


def _stability(graph: Topology, momentum: float) -> dict[str, str]:
    from gossip_mpi.optim import _corrected, _decentlam

    def verdict(choice: _decentlam.Choice, growth: float) -> str:
        rate = f", α={choice[1]:g}" if choice[1] != 1 else ""
        return "diverges" if growth >= 1 else choice[0] + rate

    def rms(exact: bool) -> str:
        try:
            rate = _corrected.safe_rate(graph, exact)
        except ValueError:
            return "refused"
        limit = _corrected.room(graph, exact, rate)
        return f"|tau|<{limit:.2g}" + (f", α={rate:g}" if rate != 1 else "")

    plain = _decentlam.growth(graph, ("published", 1.0), 0.0) < 1 - 1e-9
    weighted = "" if graph._doubly_stochastic else ", weighted"
    return {
        "topology": graph.name,
        "DSGD, DmSGD, wrappers": ("stable" if plain else "oscillate") + weighted,
        "DecentLaM": verdict(*_decentlam.choose(graph, momentum, 1, "auto", None)),
        "DSGRMS": rms(False),
        "EDSGRMS": rms(True),
    }


def _print_rows(rows: list[dict[str, str]]) -> None:
    print_table([list(rows[0]), *(list(row.values()) for row in rows)])


def _draw(graphs: list[Topology], path: Path) -> None:
    """A panel for a static topology, and one for each first step of the others."""
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"--draw is {path}; give a name that ends in {', '.join(_FORMATS)}")
    if (size := max(graph.size for graph in graphs)) > _MOST_DRAWN:
        raise ValueError(f"{size} ranks are too many to draw; the limit is {_MOST_DRAWN}")
    panels = [(t, step) for t in graphs for step in range(min(t.period or _COLUMNS, _COLUMNS))]
    columns, rows = min(len(panels), _COLUMNS), -(-len(panels) // _COLUMNS)
    page = figure(3.2 * columns, 3.2 * rows)
    for place, (graph, step) in enumerate(panels, start=1):
        _panel(page.add_subplot(rows, columns, place), graph, step)
    page.savefig(path)


def _panel(axes: Any, graph: Topology, step: int) -> None:
    import networkx as nx

    edges = (graph.matrix(step).T != 0) & ~np.eye(graph.size, dtype=bool)
    directed = bool((edges != edges.T).any())
    drawn = nx.from_numpy_array(edges, create_using=nx.DiGraph if directed else nx.Graph)
    spread_out = graph.name in ("mesh", "star")
    places = (
        nx.spring_layout(drawn, iterations=500, seed=0) if spread_out else nx.circular_layout(drawn)
    )
    scale = min(1.0, 18 / graph.size)
    nx.draw_networkx(
        drawn,
        places,
        ax=axes,
        node_size=260 * scale**2,
        font_size=9 * scale,
        node_color="#c6dbf5",
        edge_color="#66707f",
    )
    axes.set_title(graph.name + ("" if graph.period == 1 else f", step {step}"), size=11)
    axes.set_axis_off()

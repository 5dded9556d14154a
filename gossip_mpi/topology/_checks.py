"""Turns a user's matrix, edges or networkx graph into weights, and checks that they can average."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._weights import (
    Floats,
    Ranks,
    SparseWeights,
    distinct_edges,
    equal_weights,
    metropolis_weights,
)

# Admits 0.33 + 0.33 + 0.33. The last digits are for floating point.
_TYPED_ROUNDING = 0.01 + 1e-9
_FLOAT_ROUNDING = 1e-14
_RANGES_SHOWN = 8


def is_graph(value: object) -> bool:
    # Whoever holds a graph has imported networkx, and nobody else should pay for that import.
    networkx = sys.modules.get("networkx")
    return networkx is not None and isinstance(value, networkx.Graph)


def matrix_weights(matrix: Any) -> SparseWeights:
    if is_graph(matrix):
        raise TypeError("W is a networkx graph, not a matrix; use topology.from_graph(graph)")
    try:
        array = np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix)
    except ValueError:
        raise ValueError("W's rows differ in length; give n rows of n weights") from None
    if array.ndim == 0:
        raise TypeError(f"W must be a square array of weights, not {type(matrix).__name__}")
    if array.ndim != 2 or array.shape[0] != array.shape[1] or array.size == 0:
        raise ValueError(f"W must be square, with a row for each rank, not of shape {array.shape}")
    # The object dtype is allowed for `fractions.Fraction`.
    if array.dtype.kind not in "biufO":
        raise TypeError(f"W must hold real numbers, not {array.dtype}")
    array = array.astype(np.float64, copy=False)

    rows, columns = np.nonzero(array)
    values = array[rows, columns]
    cure = "correct the row, or divide it by its sum"
    if len(values) and np.all(values == 1):
        cure = "for an adjacency matrix A, use topology.from_graph(networkx.from_numpy_array(A))"
    return _checked(len(array), rows, columns, values, cure)


def edge_weights(
    size: int, senders: Ranks, receivers: Ranks, values: Floats | None, directed: bool, cure: str
) -> SparseWeights:
    """`values` are the weights that receivers give to senders. `cure` says how to omit them."""
    # 1 is what networkx writes on an edge that was given no weight.
    if values is None or np.all(values == 1):
        return (equal_weights if directed else metropolis_weights)(size, senders, receivers)

    keys = receivers * size + senders
    if not directed:
        keys, values = np.append(keys, senders * size + receivers), np.append(values, values)
    keys, first, group = np.unique(keys, return_index=True, return_inverse=True)
    rows, columns = np.divmod(keys, size)
    clashes = np.flatnonzero(~np.isclose(values, values[first][group], atol=0, equal_nan=True))
    if len(clashes):
        edge = group[clashes[0]]
        raise ValueError(
            f"the edge from rank {columns[edge]} to rank {rows[edge]} has two weights, "
            f"{values[first[edge]]:g} and {values[clashes[0]]:g}; keep one"
            + ("" if directed else ", or make the graph directed")
        )
    values = values[first]

    # A rank without a self-loop keeps what its edges leave over.
    left_over = 1 - np.bincount(rows, values, size)
    keepers = np.setdiff1d(np.flatnonzero(left_over > 1e-12), rows[rows == columns])
    return _checked(
        size,
        np.append(rows, keepers),
        np.append(columns, keepers),
        np.append(values, left_over[keepers]),
        f"correct the weights of the edges into it, or {cure} to have weights chosen for you",
    )


def graph_weights(graph: Any, weight: str | None, cure: str) -> SparseWeights:
    rank_of = {node: rank for rank, node in enumerate(_nodes_in_rank_order(graph))}
    edges = list(graph.edges(data=True))
    senders = np.array([rank_of[sender] for sender, _, _ in edges], dtype=np.int64)
    receivers = np.array([rank_of[receiver] for _, receiver, _ in edges], dtype=np.int64)
    values = None
    if weight is not None and any(data.get(weight, 1) != 1 for _, _, data in edges):
        values = np.empty(len(edges))
        for index, (sender, receiver, data) in enumerate(edges):
            try:
                values[index] = float(data[weight])
            except (KeyError, TypeError, ValueError):
                raise ValueError(
                    f"edge {(sender, receiver)} has no number as its {weight!r}; "
                    f"give every edge one, or {cure}"
                ) from None
    return edge_weights(len(rank_of), senders, receivers, values, graph.is_directed(), cure)


def _nodes_in_rank_order(graph: Any) -> list[Any]:
    """Sorted, because the order of insertion may differ between processes."""
    nodes = list(graph)
    if not nodes:
        raise ValueError("the graph has no nodes; it needs one for each rank")
    # networkx reads node numbers from a file as strings, where "10" sorts before "2".
    if all(isinstance(node, str) and node.isdecimal() for node in nodes):
        return sorted(nodes, key=int)
    try:
        return sorted(nodes)
    except TypeError:
        raise TypeError(
            "the graph's nodes cannot be sorted into ranks; number them from 0, "
            "for example with networkx.convert_node_labels_to_integers(graph)"
        ) from None


def _checked(size: int, rows: Ranks, columns: Ranks, values: Floats, cure: str) -> SparseWeights:
    """W from its distinct entries. `cure` ends the error for a row that does not sum to 1."""
    invalid = np.flatnonzero(~np.isfinite(values) | (values < 0))
    if len(invalid):
        row, column, value = rows[invalid[0]], columns[invalid[0]], values[invalid[0]]
        raise ValueError(
            f"W[{row}, {column}], the weight that rank {row} gives to rank {column}, is "
            f"{value:g}; weights must be finite and not negative"
        )

    sums = np.bincount(rows, values, size)
    wrong = np.flatnonzero(np.abs(sums - 1) > _TYPED_ROUNDING)
    if len(wrong):
        if np.all(np.abs(np.bincount(columns, values, size) - 1) <= _TYPED_ROUNDING):
            cure = "the columns do sum to 1, so you may need the transpose"
        others = f" (also wrong: {_listed('row', wrong[1:])})" if len(wrong) > 1 else ""
        raise ValueError(
            f"row {wrong[0]} of W, the weights that rank {wrong[0]} gives, sums to "
            f"{sums[wrong[0]]:.6g}, not 1{others}; {cure}"
        )

    diagonal = np.zeros(size)
    diagonal[rows[rows == columns]] = values[rows == columns]
    # Rounding goes to the self weight, since scaling rows would break a symmetric W's symmetry.
    missing = np.where(np.abs(sums - 1) > _FLOAT_ROUNDING, 1 - sums, 0.0)
    absorbs = diagonal > np.abs(missing)
    scale = np.where(absorbs, 1.0, 1 - missing)
    diagonal = np.where(absorbs, diagonal + missing, diagonal / scale)
    edges = (rows != columns) & (values > 0)
    return SparseWeights(diagonal, rows[edges], columns[edges], (values / scale[rows])[edges])


def disconnection(steps: Sequence[SparseWeights]) -> str | None:
    """Which ranks are cut off in the union of these steps' graphs, and the cure. None if none."""
    size = steps[0].size
    receivers, senders = distinct_edges(
        size,
        np.concatenate([weights.rows for weights in steps]),
        np.concatenate([weights.columns for weights in steps]),
    )
    downstream = _reached_from_rank_0(size, senders, receivers)
    upstream = _reached_from_rank_0(size, receivers, senders)
    if downstream.all() and upstream.all():
        return None
    near = upstream if downstream.all() else downstream
    here, there = _listed("rank", np.flatnonzero(near)), _listed("rank", np.flatnonzero(~near))
    if np.array_equal(near[senders], near[receivers]):
        return f"no edge joins {here} to {there}; add one between the two groups"
    origin, target = (there, here) if downstream.all() else (here, there)
    return f"nothing from {origin} ever reaches {target}; add an edge in that direction"


def _reached_from_rank_0(size: int, tails: Ranks, heads: Ranks) -> np.ndarray:
    order = np.argsort(tails)
    starts = np.searchsorted(tails[order], np.arange(size + 1)).tolist()
    following = heads[order].tolist()
    reached, pending = {0}, [0]
    while pending:
        rank = pending.pop()
        new = set(following[starts[rank] : starts[rank + 1]]) - reached
        reached |= new
        pending += new
    return np.isin(np.arange(size), list(reached))


def _listed(noun: str, numbers: Ranks) -> str:
    """Such as "rank 3" or "ranks 0-3, 7"."""
    breaks = np.flatnonzero(np.diff(numbers) != 1) + 1
    runs = np.split(numbers, breaks[:_RANGES_SHOWN])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    if len(runs) > _RANGES_SHOWN:
        parts[-1] = f"and {len(runs[-1])} more"
    return f"{noun}{'s' if len(numbers) > 1 else ''} {', '.join(parts)}"

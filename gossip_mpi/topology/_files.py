"""Topologies from a file that holds a matrix or an edge list."""

import os
from pathlib import Path

import numpy as np

from ._base import Topology
from ._checks import edge_weights, matrix_weights
from ._custom import Listed
from ._table import Table, read_table
from ._weights import Floats, Ranks, SparseWeights

_MAX_TEXT_MIB = 16
_MAX_NPY_MIB = 256
_MAX_RANKS = 1_000_000


def from_file(path: str | os.PathLike[str], *, directed: bool | None = None) -> Topology:
    """A static topology from a UTF-8 text file (up to 16 MiB) or a `.npy` file (up to 256 MiB).

    The file holds a matrix, read as by `from_matrix`, or one edge a row, read as by `from_graph`:
    two ranks and perhaps a weight. Edges go both ways, unless `directed` is true: then the first
    rank sends to the second. Every rank must be able to read the file.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"from_file takes a path, not {type(path).__name__}")
    path = Path(path).expanduser()
    try:
        table = _read_npy(path) if path.suffix.lower() == ".npy" else _read_text(path)
        if _is_edge_list(table, directed):
            return Listed(path.name, [_edge_list_weights(table, directed)])
        return Listed(path.name, [matrix_weights(table.numbers)])
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _check_size(path: Path, limit_mib: int, cure: str) -> None:
    if path.stat().st_size > limit_mib << 20:
        raise ValueError(f"the file is larger than the limit of {limit_mib} MiB; {cure}")


def _read_text(path: Path) -> Table:
    _check_size(path, _MAX_TEXT_MIB, "list the edges instead of a matrix, or use a .npy file")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("this is not UTF-8 text; save it as CSV in UTF-8, or as .npy") from None
    return read_table(text)


def _read_npy(path: Path) -> Table:
    _check_size(path, _MAX_NPY_MIB, "list the edges instead of a matrix")
    try:
        # A mapping never unpickles, and allocates nothing on the word of a damaged header.
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(
            f"this is not a plain array ({error}); write it with numpy.save(path, W), W of floats"
        ) from None
    if array.ndim != 2 or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"the array is {array.dtype} of shape {array.shape}; save a 2-D array of real numbers"
        )
    return Table(np.array(array, dtype=np.float64))


def _is_edge_list(table: Table, directed: bool | None) -> bool:
    if table.is_edge_list is not None:
        return table.is_edge_list
    height, width = table.numbers.shape
    if height != width:
        if width in (2, 3):
            return True
        raise ValueError(
            f"the table has {height} rows of {width} values; a matrix is square, and an edge "
            "list has two ranks and perhaps a weight in each row"
        )
    if width == 2 and sorted(table.numbers.tolist()) == [[0, 1], [1, 0]]:
        if directed is None:
            raise ValueError(
                "this could be a matrix or two edges; put the header 'source,target' above "
                "edges, or give a matrix to topology.from_matrix"
            )
        return True
    # A mixing matrix that starts every row with whole numbers has only zeros and ones.
    return (
        width in (2, 3)
        and bool(_is_whole(table.numbers[:, :2]).all())
        and not np.isin(table.numbers, (0, 1)).all()
    )


def _is_whole(numbers: Floats) -> np.ndarray:
    return numbers == np.floor(numbers)


def _edge_list_weights(table: Table, directed: bool | None) -> SparseWeights:
    ends = table.numbers[:, :2]
    invalid = np.argwhere(~(_is_whole(ends) & (ends >= 0) & (ends < _MAX_RANKS)))
    if len(invalid):
        row, column = invalid[0]
        where = f"line {table.lines[row]}" if table.lines else f"row {row}"
        raise ValueError(
            f"{where}: {ends[row, column]:.12g} is not a rank; an edge joins two whole numbers "
            f"from 0 to {_MAX_RANKS - 1:,}, and a matrix has as many rows as columns"
        )
    ranks = ends.astype(np.int64)
    if ranks.min() == 1:
        ranks -= 1
    size, senders, receivers = int(ranks.max()) + 1, ranks[:, 0], ranks[:, 1]
    if directed is None:
        _check_looks_undirected(size, senders, receivers)
    values = table.numbers[:, 2] if table.numbers.shape[1] == 3 else None
    return edge_weights(size, senders, receivers, values, bool(directed), "remove the third column")


def _check_looks_undirected(size: int, senders: Ranks, receivers: Ranks) -> None:
    reversed_too = np.isin(receivers * size + senders, senders * size + receivers)
    reversed_too = reversed_too[senders != receivers]
    if reversed_too.any() and not reversed_too.all():
        raise ValueError(
            "some edges are listed in both directions and some in one; pass directed=True "
            "if that is meant, or directed=False if every edge goes both ways"
        )

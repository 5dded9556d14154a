"""Topologies from a file that holds a matrix or an edge list."""

import csv
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ._base import Topology
from ._checks import edge_weights, matrix_weights
from ._custom import Listed
from ._weights import Floats, SparseWeights

_MAX_RANKS = 1_000_000
_SENDER = {"source", "src", "from", "sender"}
_RECEIVER = {"target", "destination", "dst", "dest", "to", "receiver"}
# What to strip from a line: comments (but not a spreadsheet's errors, such as #REF!), brackets and
# code fences around a pasted array, and the {'weight': ...} of networkx.write_edgelist.
_SYNTAX = re.compile(
    r"#(?!N/A|NAME\?|[A-Z/0]+!).*|^```.*|[][]|\{('weight': (np\.\w+\()?)?|(?<=\d)\)(?=\})|\}"
)

# Each line's number in the file, and its cells.
Rows = list[tuple[int, list[str]]]


def from_file(path: str | os.PathLike[str], *, directed: bool | None = None) -> Topology:
    """A static topology from a UTF-8 text file (up to 16 MiB) or a `.npy` file (up to 256 MiB).

    The file holds a matrix, read as by `from_matrix`, or one edge a row, read as by `from_graph`:
    two ranks and perhaps a weight. Edges go both ways, unless `directed` is true: then the first
    rank sends to the second. Every rank must be able to read the file.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"from_file takes a path, not {type(path).__name__}")
    path = Path(path).expanduser()
    read, limit = (_read_npy, 256) if path.suffix.lower() == ".npy" else (_read_text, 16)
    try:
        if path.stat().st_size > limit << 20:
            raise ValueError(f"the file is over the limit of {limit} MiB; list the edges instead")
        return Listed(path.name, [read(path, directed)])
    except UnicodeDecodeError:
        raise ValueError(f"{path}: this is not UTF-8 text; save it as CSV in UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _read_npy(path: Path, directed: bool | None) -> SparseWeights:
    try:
        # A memory map never unpickles, and a damaged header cannot make it allocate a huge array.
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"this is not a plain array ({error}); numpy.save one of floats") from None
    if array.ndim != 2 or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(f"this is {array.dtype} of shape {array.shape}; save a 2-D array of reals")
    return _matrix_or_edges(np.array(array, dtype=np.float64), [], directed)


def _read_text(path: Path, directed: bool | None) -> SparseWeights:
    text = path.read_text(encoding="utf-8-sig")
    rows = list(_split(text))
    if not rows:
        raise ValueError("the file is empty; write a matrix or an edge list in it")
    # A spreadsheet may leave empty columns beside a table, or inside it.
    full = (cells for _, cells in rows if len(cells) == len(rows[-1][1]))
    empty = {index for index, column in enumerate(zip(*full, strict=True)) if not any(column)}
    rows = [(line, [c for i, c in enumerate(row) if c or i not in empty]) for line, row in rows]
    width = len(rows[-1][1])
    for start, (_, cells) in enumerate(rows):  # Skips titles.
        names = [cell.lower() for cell in cells]
        is_title = "from" in names and "to" in names[names.index("from") + 2 :]
        if _SENDER & {*names} and _RECEIVER & {*names} and (len(cells) == width or not is_title):
            body = _named_columns(names, rows[start + 1 :])
            return _edges(_numbers(body), body, directed)
        if len(rows) - start == width and _labels_a_matrix(names, rows[start + 1 :]):
            return matrix_weights(_numbers([(line, row[1:]) for line, row in rows[start + 1 :]]))
        # A first row with a mistyped number must not pass for a title.
        numeric = [_number(cell) is not None for cell in cells if cell]
        if all(numeric) or (any(numeric) and len(cells) == width):
            break
    else:
        raise ValueError("no line holds only numbers; write rows of weights, or pairs of ranks")

    header, body = rows[start - 1][1] if start else [], rows[start:]
    # pandas numbers the columns of a bare array, and leaves its index column without a name.
    if not cells[0] and _counts_up(cells[1:]) and len(cells) == width:
        header, body = cells, body[1:]
    elif _counts_up(cells) and len(cells) == width and body[1:]:
        ends = (below := _numbers(body[1:]))[:, :2]
        could_be_edges = width < 4 and _are_whole(ends) and (ends.max() > 1 or _number(cells[0]))
        if len(below) == width and not could_be_edges:
            return matrix_weights(below)
        if cells == ["0", "1", "2"]:  # No edge has a weight of 2.
            body = body[1:]
        elif text.split()[0] == "0,1" and below.min() == 1:
            logging.getLogger("gossip_mpi").warning(
                "%s: '0,1' is read as rank 0's only edge, and not as the header that pandas "
                "writes; put the header 'source,target' above the edges to make sure",
                path,
            )
    if len(header) == width and not header[0]:
        labels, body = [row[0] for _, row in body], [(line, row[1:]) for line, row in body]
        if header[1:] != labels and sorted(header[1:]) == sorted(labels):
            raise ValueError("the rows and the columns are in different orders; sort both by rank")
    elif all(row[0] and _number(row[0]) is None for _, row in body):
        raise ValueError(
            f"the rows start with labels such as {body[0][1][0][:40]!r}; remove them, or put the "
            "same labels in the same order in a header above the matrix"
        )
    return _matrix_or_edges(_numbers(body), body, directed)


def _split(text: str) -> Iterator[tuple[int, list[str]]]:
    """The lines that hold anything, without empty cells at the end."""
    text = unicodedata.normalize("NFKC", text).replace("\u2044", "/").replace("\u2212", "-")
    for line, content in enumerate(text.splitlines(), start=1):
        content = _SYNTAX.sub("", content).rstrip(" \t,;|")
        # The comma comes last: beside any other separator it is a decimal comma.
        separator = next((mark for mark in ";|\t," if mark in content), " ")
        # Numbers may be lined up by hand, with any mix of tabs and spaces.
        lined_up = separator == "\t" and re.search(r"\d +[\d.]|\d\t\t|\d \t", content)
        if separator == " " or (lined_up and None not in map(_number, content.split())):
            content, separator = " ".join(content.split()), " "
        cells = next(csv.reader([content], delimiter=separator, skipinitialspace=True))
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


def _number(cell: str) -> float | None:
    """The value of 0.25, 0,25, 1/4 or 25%, or None if the cell holds no number."""
    above, slash, below = cell.rstrip(",").replace(",", ".").replace("%", "/100").partition("/")
    try:
        return float(above) / float(below) if slash else float(above)
    except (ValueError, ZeroDivisionError):
        return None


def _numbers(body: Rows) -> Floats:
    if not body:
        raise ValueError("there is nothing below the header; add the rows")
    table = np.empty((len(body), len(body[0][1])))
    for row, (line, cells) in enumerate(body):
        values = [_number(cell) for cell in cells]
        if None in values:
            cell = cells[values.index(None)]
            problem = f"{cell[:40]!r} is not a number" if cell else "a value is missing"
            raise ValueError(f"line {line}: {problem}; correct it, or put # before a note")
        if len(cells) != table.shape[1]:
            raise ValueError(
                f"line {line} has {len(cells)} values, but line {body[0][0]} has "
                f"{table.shape[1]}; give every row the same number, zeros included"
            )
        table[row] = values
    return table


def _counts_up(cells: list[str]) -> bool:
    return list(map(_number, cells)) in (list(range(len(cells))), list(range(1, len(cells) + 1)))


def _are_whole(numbers: Floats) -> bool:
    return bool((numbers == np.floor(numbers)).all())


def _labels_a_matrix(header: list[str], body: Rows) -> bool:
    """Whether the header repeats the rows' first cells. A number in its corner makes it data."""
    labels = [cells[0].lower() for _, cells in body]
    repeats = header == labels or (header[1:] == labels and _number(header[0]) is None)
    if not (labels and repeats) or _number(body[0][1][-1]) is None:
        return False
    return _counts_up(labels) or None in map(_number, labels)


def _named_columns(names: list[str], body: Rows) -> Rows:
    """The senders, the receivers and any weights, in that order."""
    kinds = _SENDER, _RECEIVER, {"weight", "weights"}
    wanted = [index for kind in kinds for index, name in enumerate(names) if name in kind]
    if any(sum(name in kind for name in names) > 1 for kind in kinds):
        raise ValueError("the header has two columns for one purpose; keep source, target, weight")
    for line, cells in body:
        if len(cells) > len(names):
            raise ValueError(
                f"line {line} has {len(cells)} values, but the header names {len(names)}"
            )
        cells += [""] * (len(names) - len(cells))
        for index, name in enumerate(names if len(wanted) == 2 else ()):
            if name and index not in wanted and _number(cells[index]) is not None:
                raise ValueError(f"column {name!r} holds numbers; name it 'weight', or remove it")
    return [(line, [cells[index] for index in wanted]) for line, cells in body]


def _matrix_or_edges(table: Floats, body: Rows, directed: bool | None) -> SparseWeights:
    height, width = table.shape
    if width in (2, 3):
        swap = sorted(table[:3].tolist()) == [[0, 1], [1, 0]]
        if swap and directed is None:
            raise ValueError(
                "this could be a matrix or two edges; put the header 'source,target' above "
                "edges, or give a matrix to topology.from_matrix"
            )
        # A mixing matrix that starts every row with whole numbers has only zeros and ones.
        if (
            swap
            or height != width
            or (_are_whole(table[:, :2]) and not np.isin(table, (0, 1)).all())
        ):
            return _edges(table, body, directed)
    if height != width:
        raise ValueError(
            f"the table has {height} rows of {width} values; a matrix is square, and an edge "
            "list has two ranks and perhaps a weight in each row"
        )
    return matrix_weights(table)


def _edges(table: Floats, body: Rows, directed: bool | None) -> SparseWeights:
    ends = table[:, :2]
    for row, column in np.argwhere(ends != np.floor(ends).clip(0, _MAX_RANKS - 1)):
        raise ValueError(
            f"{f'line {body[row][0]}' if body else f'row {row}'}: {ends[row, column]:.12g} is not "
            f"a rank; an edge joins two whole numbers below {_MAX_RANKS:,}, and a matrix is square"
        )
    senders, receivers = ranks = ends.T.astype(np.int64) - (ends.min() == 1)
    size = int(ranks.max()) + 1
    both_ways = np.isin(receivers * size + senders, senders * size + receivers)
    if directed is None and len(np.unique(both_ways[senders != receivers])) == 2:
        raise ValueError(
            "some edges are listed in both directions and some in one; pass directed=True "
            "if that is meant, or directed=False if every edge goes both ways"
        )
    values = table[:, 2] if table.shape[1] == 3 else None
    return edge_weights(size, senders, receivers, values, bool(directed), "remove the third column")

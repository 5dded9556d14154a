import networkx as nx
import numpy as np
import pytest

from gossip_mpi import topology
from tests.topology.checks import assert_is, metropolis

MATRIX = [[0.5, 0, 0.5], [0.25, 0.75, 0], [0, 0.5, 0.5]]
PATH = metropolis(nx.path_graph(4))
WEIGHTED = [[0.75, 0.25, 0], [0.25, 0.25, 0.5], [0, 0.5, 0.5]]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "graph.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return topology.from_file(path, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "0.5,0,0.5\n0.25,0.75,0\n0,0.5,0.5\n",
        "\ufeff0.5, 0, 0.5\r\n\r\n0.25, 0.75, 0\r\n,,\r\n0, 0.5, 0.5,\t",
        "0,5;0;0,5\n0,25;0,75;0\n0;0,5;0,5",
        '"0,5",0,"0,5"\n"0,25","0,75",0\n0,"0,5","0,5"',
        "0,5\t0\t0,5\n0,25\t0,75\t0\n0\t0,5\t0,5",
        "  .5\t\t0 .5  # rank 0\n.25 \t .75 0\n0   .5   .5",
        "1/2 0 ½\n25% 75% 0\n0 5e-1 5E-1",
        "```python\n[[0.5 , 0.  , 0.5 ],\n [0.25, 0.75, 0.  ],\n [0.  , 0.5 , 0.5 ]]\n```",
        "Weights for 3 ranks\n\nrank 0,rank 1,rank 2\n0.5,0,0.5\n0.25,0.75,0\n0,0.5,0.5",
        "Weights from rank to rank\n0.5,0,0.5\n0.25,0.75,0\n0,0.5,0.5",
        "0,1,2\n0.5,0,0.5\n0.25,0.75,0\n0,0.5,0.5",
        ",0,1,2\n0,0.5,0,0.5\n1,0.25,0.75,0\n2,0,0.5,0.5",
        "\t0\t1\t2\n0\t0.5\t0\t0.5\n1\t0.25\t0.75\t0\n2\t0\t0.5\t0.5",
        "rank,1,2,3\n1,0.5,0,0.5\n2,0.25,0.75,0\n3,0,0.5,0.5",
        "A B C\na 0.5 0 0.5\nb 0.25 0.75 0\nc 0 0.5 0.5",
        "0.5,,0,0.5\n0.25,,0.75,0\n0,,0.5,0.5",
        "0.0,1.0,2.0\n0.5,0,0.5\n0.25,0.75,0\n0,0.5,0.5",
        "My weights,,,\n,0.5,0,0.5\n,0.25,0.75,0\n,0,0.5,0.5",
    ],
)
def test_a_matrix_as_people_save_it(read, text):
    assert_is(read(text), MATRIX)


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 2\n2 3\n",
        "1 2\n2 3\n3 4\n",
        "0 1\n1 0\n1 2\n2 1\n2 3\n3 2\n",
        "0 1 1\n1 2 1\n2 3 1\n",
        "\ufeffOur cluster\r\n\r\nSource;TARGET\r\n0;1\r\n;\r\n1;2\r\n2;3\r\n",
        "\tfrom\tto\n\t0\t1\n\t1\t2\n\t2\t3\n",
        "node 1,node 2\n0,1\n1,2\n2,3\n",
        ",source,target\n0,0,1\n1,1,2\n2,2,3\n",
        ",0,1\n0,0,1\n1,1,2\n2,2,3\n",
        "note,source,target\nfast,0,1\n,1,2\nslow,2,3\n",
    ],
)
def test_an_edge_list_as_people_save_it(read, text):
    assert_is(read(text), PATH)


@pytest.mark.parametrize(
    "text",
    [
        "0 1 0.25\n1 2 0.5",
        "0 1 0.25\n1 2 0.5\n1 1 0.25",
        "Weight,Target,Id,Source\n0.25,1,7,0\n0.5,2,8,1",
    ],
)
def test_a_weighted_edge_list(read, text):
    assert_is(read(text), WEIGHTED)


@pytest.mark.parametrize("corner", [None, "", "rank"])
@pytest.mark.parametrize(
    "matrix",
    [[[1]], [[0, 1], [1, 0]], [[0.0, 1.0], [0.5, 0.5]], [[0, 1, 0], [0, 0, 1], [1, 0, 0]], MATRIX],
)
def test_a_matrix_below_the_header_of_pandas(read, matrix, corner):
    rows = [range(len(matrix)), *matrix]
    if corner is not None:
        rows = [[label, *row] for label, row in zip([corner, *rows[0]], rows, strict=True)]
    assert_is(read("".join(",".join(map(str, row)) + "\n" for row in rows)), matrix)


def test_edges_below_the_header_of_pandas(read, caplog):
    assert_is(read("0,1,2\n1,2,0.25\n2,3,0.5\n"), WEIGHTED)
    assert_is(read("0,1\n1,2\n2,0\n"), np.full((3, 3), 1 / 3))
    assert not caplog.text
    assert_is(read("0,1\n1,2\n2,3\n"), PATH)
    assert "'0,1' is read as rank 0's only edge, and not as the header" in caplog.text


def test_directed_edges(read):
    assert_is(read("2 0 0.5\n0 1 0.25\n1 2 0.5", directed=True), MATRIX)
    assert_is(read("to,from\n1,0\n2,1\n0,2", directed=True), np.ceil(MATRIX) / 2)
    assert_is(read("0 1\n1 0\n1 2\n2 3", directed=False), PATH)


def test_the_smallest_files(read):
    assert_is(read("1"), [[1]])
    for text in "0 1", "0.5 0.5\n0.5 0.5", "source target\n0 1\n1 0":
        assert_is(read(text), np.full((2, 2), 0.5))
    assert_is(read("0 1\n1 2"), metropolis(nx.path_graph(3)))


def test_files_that_numpy_and_networkx_write(tmp_path):
    text, binary = tmp_path / "graph.txt", tmp_path / "graph.npy"
    for array, expected in (MATRIX, MATRIX), ([[0, 1], [1, 2], [2, 3]], PATH):
        np.savetxt(text, array, header="saved by numpy")
        np.save(binary, array)
        assert_is(topology.from_file(str(text)), expected)
        assert_is(topology.from_file(binary), expected)
        assert topology.from_file(text)._fingerprint == topology.from_file(binary)._fingerprint
    weighted = nx.from_numpy_array(np.array(WEIGHTED))
    for graph, expected in (nx.path_graph(4), PATH), (weighted, WEIGHTED):
        nx.write_edgelist(graph, text)
        assert_is(topology.from_file(text), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n# nothing\n", "the file is empty"),
        ("source,target\n", "nothing below the header"),
        ("a b\nb c\n", "no line holds only numbers"),
        ("O 1\n1 2\n2 0\n", "line 1: 'O' is not a number"),
        ("0,1\n#REF!,2\n1,2\n", "line 2: '#REF!' is not a number"),
        ("0.5,,0.5\n0.25,0.75,0\n0,0.5,0.5", "line 1: a value is missing"),
        ("0 1\n\n1 2 0.5\n", "line 3 has 3 values, but line 1 has 2"),
        ("source,target,weight\n0,1,0,5\n", "line 2 has 4 values, but the header names 3"),
        ("source,target,gbits\n0,1,10\n", "column 'gbits' holds numbers"),
        ("source,from,target\n0,1,2\n", "two columns for one purpose"),
        (",b,a\na,0.25,0.75\nb,0.5,0.5", "different orders"),
        ("a 0.5 0.5\nb 0.5 0.5", "rows start with labels such as 'a'"),
        ("0 1\n1 0\n", "could be a matrix or two edges"),
        ("0 1\n1 0\n1 2\n", "pass directed=True"),
        ("0 1 0.5\n1 0 0.25\n", "two weights.*directed"),
        ("0 1 10\n1 2 25\n", "sums to 10.*remove the third column"),
        ("0 1 1\n1 0 1\n1 1 0\n", "adjacency matrix"),
        ("0.25 0.25 0.25 0.25\n" * 3, "3 rows of 4 values"),
        ("0 1\n1 -2\n2 0\n", "line 2: -2 is not a rank"),
        ("0 1\n1 2\n2 99999999999\n", "line 3: 99999999999 is not a rank"),
        ("0 1\n1 2\n4 5\n", "no edge joins ranks 0-2 to ranks 3-5"),
        ("0 1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(ValueError, match=rf"graph\.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.array([[1.0]], dtype=object), "not a plain array"), (np.ones(3), r"shape \(3,\)")],
)
def test_a_npy_file_holds_a_plain_table(tmp_path, array, message):
    np.save(tmp_path / "graph.npy", array)
    with pytest.raises(ValueError, match=message):
        topology.from_file(tmp_path / "graph.npy")


@pytest.mark.parametrize(("name", "mib"), [("graph.csv", 16), ("graph.npy", 256)])
def test_a_file_past_the_limit_is_refused(tmp_path, name, mib):
    with (tmp_path / name).open("wb") as file:
        file.truncate((mib << 20) + 1)
    with pytest.raises(ValueError, match=f"limit of {mib} MiB"):
        topology.from_file(tmp_path / name)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        topology.from_file(tmp_path / "absent.csv")

import re
import sys

import numpy as np
import pytest

from gossip_mpi import topology
from gossip_mpi.cli import main
from gossip_mpi.topology._analysis import analyze, smallest_eigenvalue
from tests.launching import run


def rows(capsys, *arguments):
    assert main(["topology", *map(str, arguments)]) == 0
    return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]


def test_figures_that_are_known_in_closed_form(capsys):
    table = rows(capsys, "Ring", "one-peer-exponential", "complete", "-n", 16, "--model-mb", 10)
    gap = 1 - (1 + 2 * np.cos(2 * np.pi / 16)) / 3
    assert table[1][:5] == ["ring", "16", "1", "2", f"{gap:.3g}"]
    assert table[2] == ["one-peer-exponential", "16", "4", "1", "1", "4", "40"]
    assert table[3] == ["complete", "16", "1", "15", "1", "1", "150"]
    assert table[6] == ["ring", "stable", "published", "|tau|<0.5", "|tau|<1, α=0.5"]
    assert table[7][2].startswith("stabilized") and table[7][3:] == ["refused", "refused"]


@pytest.mark.parametrize("size", [2, 6, 13])
@pytest.mark.parametrize("name", [name for name in topology.names() if "hypercube" not in name])
def test_steps_and_eigenvalues_against_plain_products(name, size):
    graph = topology.get(name, size)
    state, steps = np.eye(size), 0
    while np.linalg.norm(state - 1 / size) > 1e-3 * np.sqrt(size - 1):
        state, steps = graph.matrix(steps) @ state, steps + 1
    assert analyze(graph).steps == steps
    matrices = [graph.matrix(step) for step in range(graph.period or 32)]
    if all(np.allclose(w, w.T, atol=1e-12, rtol=0) for w in matrices):
        least = min(np.linalg.eigvalsh(w)[0] for w in matrices)
        assert smallest_eigenvalue(graph) == pytest.approx(least, abs=0.002, rel=0)
    else:
        assert smallest_eigenvalue(graph) is None


def test_a_file_that_never_reaches_consensus_and_a_drawing(capsys, tmp_path):
    file = tmp_path / "swap $x^$.csv"
    file.write_text("0,1,0,0\n0,0,1,0\n0,0,0,1\n1,0,0,0\n")
    table = rows(capsys, file, "base-2", "-n", 4, "--draw", tmp_path / "out.png")
    assert table[1][3:] == ["1", "0", "never"]
    assert table[5][1] == "oscillate"
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rign -n 4", "did you mean 'ring'"),
        ("ring", "needs the number of ranks"),
        ("ring -n 0", "at least 1"),
        ("ring -n 100000000", "the limit is 1024"),
        ("missing.csv", "missing.csv: No such file"),
        ("ring -n 100 --draw a.png", "the limit is 64"),
        ("ring -n 4 --draw a.doc", "ends in .png"),
        ("ring -n 4 --momentum 1", "below 1"),
    ],
)
def test_bad_input(arguments, message, capsys):
    assert main(["topology", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_all_built_in_graphs_without_starting_mpi():
    source = (
        "from gossip_mpi.cli import main; main(['topology', '-n', '4']);"
        "import sys; print('started', 'mpi4py.MPI' in sys.modules)"
    )
    output = run([sys.executable, "-c", source]).stdout
    assert all(name in output for name in topology.names()) and "started False" in output

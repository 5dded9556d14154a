from pathlib import Path

import networkx as nx
import numpy as np
import pytest

from gossip_mpi import topology
from gossip_mpi.topology._builtin import resolve


def test_a_name_means_seed_0_and_is_built_once():
    built = resolve("random-match", 6)
    assert built._fingerprint == topology.get("random-match", 6, seed=0)._fingerprint
    assert resolve("random-match", 6) is built
    assert resolve(built, 6) is built


def test_the_size_must_be_the_jobs():
    with pytest.raises(ValueError, match="'ring' has 4 ranks, but the job has 8"):
        resolve(topology.get("ring", 4), 8)


@pytest.mark.parametrize(
    ("value", "cure"),
    [
        (np.eye(2), "from_matrix"),
        ([[1.0]], "from_matrix"),
        (nx.path_graph(2), "from_graph"),
        (Path("graph.csv"), "from_file"),
        (lambda step: np.eye(2), "from_function"),
        (None, "such as 'ring'"),
    ],
)
def test_other_values_are_pointed_to_their_constructor(value, cure):
    with pytest.raises(TypeError, match=cure):
        resolve(value, 2)

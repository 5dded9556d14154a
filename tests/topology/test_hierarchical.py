import numpy as np
import pytest

from gossip_mpi import topology
from tests.topology.checks import assert_is


@pytest.mark.parametrize("local_size", [1, 3])
@pytest.mark.parametrize(
    "between",
    [
        topology.get("ring", 1),
        topology.get("star", 4),
        topology.get("one-peer-exponential", 5),
        topology.get("random-match", 3, seed=2),
        topology.from_matrix([[0, 0.5, 0.5], [0.25, 0.75, 0], [0, 0.5, 0.5]]),
    ],
    ids=repr,
)
def test_is_the_kronecker_product(between, local_size):
    size = between.size * local_size
    built = topology.hierarchical(between, size, local_size)
    assert (built._between, built._local_size) == (between, local_size)
    assert (built.period, built._doubly_stochastic) == (between.period, between._doubly_stochastic)
    average = np.full((local_size, local_size), 1 / local_size)
    matrices = np.array([np.kron(between.matrix(step), average) for step in range(8)])
    for step, matrix in enumerate(matrices):
        assert_is(built, matrix, step)


def test_a_name_is_built_over_the_blocks():
    built = topology.hierarchical("random-match", 8, 2)
    assert built._fingerprint == "hierarchical(random-match(size=4, seed=0), local_size=2)"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ring", 8, 3), "8 ranks do not split into blocks of 3"),
        (("ring", 8, 0), "local_size must be at least 1"),
        ((topology.get("ring", 8), 8, 2), "make 4 blocks, but topology 'ring' has size 8"),
        (("hypercube", 12, 4), "make 3 blocks, and topology 'hypercube' needs a power of two"),
    ],
)
def test_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        topology.hierarchical(*arguments)

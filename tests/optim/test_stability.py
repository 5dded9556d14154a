"""The self-check against growth factors from a separate dense simulation."""

import pytest

from gossip_mpi.optim._decentlam import choose, growth
from gossip_mpi.topology import get

PUBLISHED, STABILIZED = ("published", 1.0), ("stabilized", 0.5)


@pytest.mark.parametrize(
    ("name", "size", "choice", "momentum", "expected"),
    [
        ("random-match", 8, PUBLISHED, 0.7, 0.96),
        ("random-match", 8, PUBLISHED, 0.9, 1.065),
        ("random-match", 32, PUBLISHED, 0.9, 1.094),
        ("random-match", 32, STABILIZED, 0.9, 0.922),
        ("one-peer-exponential", 8, PUBLISHED, 0.9, 1.114),
        ("one-peer-exponential", 8, STABILIZED, 0.9, 0.897),
        ("one-peer-hypercube", 32, STABILIZED, 0.9, 1.002),
    ],
)
def test_growth(name, size, choice, momentum, expected):
    assert growth(get(name, size), choice, momentum) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("name", "size", "mix_every", "expected"),
    [
        ("ring", 10_000, 1, PUBLISHED),
        ("complete", 8, 1, PUBLISHED),
        ("random-match", 1, 1, PUBLISHED),
        ("random-match", 10_000, 1, STABILIZED),
        ("one-peer-hypercube", 32, 1, ("stabilized", 0.3)),
        ("complete", 2, 16, ("stabilized", 0.2)),
    ],
)
def test_choice(name, size, mix_every, expected):
    assert choose(get(name, size), 0.9, mix_every, "auto", None)[0] == expected

"""Sending Python objects."""

from fractions import Fraction

import pytest
import torch

import gossip_mpi as gm

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(3)]


def value(rank):
    return [None, "text", {(1, 2): Fraction(1, 3), "long": bytes(200_000)}][rank]


def test_every_rank_gets_every_value():
    assert gm.allgather_object(value(gm.rank())) == [*map(value, range(3))]
    gathered = gm.allgather_object(torch.arange(gm.rank()))
    assert [tensor.tolist() for tensor in gathered] == [[], [0], [0, 1]]


@pytest.mark.parametrize("root", range(3))
def test_only_the_roots_value_counts(root):
    own = value(root) if gm.rank() == root else (lambda: "cannot be pickled")
    assert gm.broadcast_object(own, root) == value(root)


def test_a_mistake_on_one_rank_raises_on_all_and_later_calls_work():
    own = (lambda: None) if gm.rank() == 1 else 0
    for send in (gm.allgather_object, lambda x: gm.broadcast_object(x, root=1)):
        with pytest.raises(TypeError, match="rank 1 cannot pickle its value"):
            send(own)
    with pytest.raises(gm.GossipError, match=r"root=0\).*root=1\)"):
        gm.broadcast_object(0, root=min(gm.rank(), 1))
    with pytest.raises(ValueError, match="give a rank from 0 to 2"):
        gm.broadcast_object(0, root=3)
    assert gm.allgather_object(gm.rank()) == [0, 1, 2]

"""How often a ShardSampler with weights gives each sample."""

import itertools

import numpy as np
import pytest
import torch

import gossip_mpi as gm
from gossip_mpi.data import ShardSampler

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(3)]

COUNT = 60
DATA = range(COUNT)
WEIGHTS = np.arange(COUNT) % 5 * 0.7


def counts(sampler, count=COUNT):
    return gm.allreduce(np.bincount(list(sampler), minlength=count), op="sum")


@pytest.mark.parametrize("shuffle", [True, False])
def test_each_sample_comes_as_often_as_it_is_due(shuffle):
    due = WEIGHTS / WEIGHTS.sum() * COUNT
    sampler = ShardSampler(DATA, weights=WEIGHTS, shuffle=shuffle)
    epochs = np.stack([counts(sampler) for _ in range(100)])
    assert (abs(epochs - due) < 1).all() and (epochs.sum(1) == COUNT).all()
    np.testing.assert_allclose(epochs.mean(0), due, atol=0.15, rtol=0)


def test_weights_hold_across_chunks():
    weights = np.arange(150_000) % 3
    assert (counts(ShardSampler(weights, weights=weights), len(weights)) == weights).all()


@pytest.mark.parametrize(
    "weights", [[3] * COUNT, torch.ones(COUNT, dtype=torch.bfloat16), np.full(COUNT, 1e308)]
)
def test_equal_weights_change_nothing(weights):
    assert list(ShardSampler(DATA, weights=weights)) == list(ShardSampler(DATA))


def test_a_lasting_share_is_weighted_within_itself():
    labels = np.arange(COUNT) // 20
    weights = np.arange(COUNT) % 2 * 10.0**labels
    sampler = ShardSampler(DATA, split="label", labels=labels, weights=weights)
    assert sorted(sampler) == sorted(2 * [*range(20 * gm.rank() + 1, 20 * gm.rank() + 20, 2)])
    with pytest.raises(ValueError, match="all samples of rank 1 have the weight 0"):
        ShardSampler(DATA, split="label", labels=labels, weights=labels != 1)


def test_it_resumes_in_mid_epoch_and_only_with_the_same_weights():
    first, second = (ShardSampler(DATA, weights=WEIGHTS) for _ in range(2))
    indices = iter(first)
    list(itertools.islice(indices, 7))
    second.load_state_dict(state := first.state_dict())
    assert [*second, *second] == [*indices, *first]
    for other in (None, WEIGHTS[::-1]):
        with pytest.raises(ValueError, match="saved with weights="):
            ShardSampler(DATA, weights=other).load_state_dict(state)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], r"each of the 60 samples, not the shape \(2,\)"),
        ([1] * 59 + [-1], r"weights\[59\] is -1"),
        ([np.nan] * COUNT, r"weights\[0\] is nan"),
        ([0] * COUNT, "all weights are 0"),
        ({0: 1.0}, "a list or an array of numbers"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        ShardSampler(DATA, weights=weights)

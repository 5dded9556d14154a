"""Which samples a ShardSampler gives to which rank."""

import tracemalloc
import zlib
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import gossip_mpi as gm
from gossip_mpi._ops.everyone import allgather_objects
from gossip_mpi.data import ShardSampler, _splits

COUNT = 203
DATA = range(COUNT)
LABELS = np.arange(COUNT) * 7 % 10
SPLITS = {
    "even": {},
    "label": {"split": "label", "labels": torch.from_numpy(LABELS)},
    "dirichlet": {"split": "dirichlet", "labels": LABELS.tolist(), "alpha": 0.3},
}


def shares(sampler):
    own = list(sampler)
    assert len(own) == len(sampler)
    return allgather_objects(own, "shares")


def joined(lists):
    return [item for items in lists for item in items]


@pytest.mark.mpi
@pytest.mark.parametrize("split", SPLITS)
def test_remainders(split):
    kept, padded, dropped = (
        shares(ShardSampler(DATA, remainder=remainder, **SPLITS[split]))
        for remainder in ("keep", "pad", "drop")
    )
    sizes = [len(share) for share in kept]
    assert sorted(joined(kept)) == list(DATA)
    assert split == "dirichlet" or max(sizes) - min(sizes) <= 1
    assert {len(share) for share in padded} == {max(sizes)}
    assert set(joined(padded)) == set(DATA)
    assert {len(share) for share in dropped} == {min(sizes)}
    assert len(set(joined(dropped))) == min(sizes) * gm.size()


@pytest.mark.mpi
@pytest.mark.parametrize("count", [1, 5, COUNT])
def test_unshuffled_even_split_is_distributed_samplers(count):
    expected = torch.utils.data.DistributedSampler(range(count), gm.size(), gm.rank(), False)
    sampler = ShardSampler(range(count), shuffle=False)
    assert list(sampler) == list(sampler) == list(expected)


@pytest.mark.mpi
@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("split", SPLITS)
def test_epochs_reshuffle_alike_with_and_without_set_epoch(split):
    plain, told = (ShardSampler(DATA, remainder="keep", **SPLITS[split]) for _ in range(2))
    epochs = [list(plain) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    for epoch in (2, 0, 1, 1):
        told.set_epoch(epoch)
        assert list(told) == epochs[epoch]
    assert (set(epochs[0]) == set(epochs[1])) == (split != "even" or gm.size() == 1)
    assert list(ShardSampler(DATA, seed=1, remainder="keep", **SPLITS[split])) != epochs[0]


@pytest.mark.mpi
@pytest.mark.parametrize("names", [list(range(10)), list("abcdefghij")])
def test_label_split_cuts_the_sorted_data(names):
    labels = [names[label] for label in LABELS]
    parts = shares(ShardSampler(DATA, split="label", labels=labels, remainder="keep"))
    assert joined(sorted(labels[index] for index in part) for part in parts) == sorted(labels)


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_laws_variance(alpha):
    size, classes = 4, np.repeat(np.arange(1000), 200)
    owners = _splits.by_dirichlet(classes, size, 0, alpha)
    fractions = np.bincount(classes * size + owners, minlength=1000 * size).reshape(-1, size) / 200
    assert fractions.mean(0) == pytest.approx([1 / size] * size, abs=0.04, rel=0)
    assert fractions.var() == pytest.approx(
        (size - 1) / (size**2 * (size * alpha + 1)), rel=0.1, abs=0
    )


@pytest.mark.parametrize("alpha", [1e-9, 1e-3, 1e6])
def test_dirichlet_leaves_no_rank_empty(alpha):
    for seed in range(20):
        owners = _splits.by_dirichlet(np.arange(20) % 2, 16, seed, alpha)
        assert set(Counter(owners.tolist())) == set(range(16))


def large(split, count):
    labels = np.arange(count) * 7919 % 1009
    return {
        "even": {},
        "label": {"split": "label", "labels": labels},
        "dirichlet": {"split": "dirichlet", "labels": labels % 10, "alpha": 0.3},
    }[split]


@pytest.mark.mpi
@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("split", "released"),
    [
        ("even", [2239515399, 842830831, 3674562855]),
        ("label", [2614106045, 1675973931, 1944113414]),
        ("dirichlet", [1638571072, 1824368589, 3239429601]),
    ],
)
def test_orders_and_states_are_those_that_stored_checkpoints_assume(split, released):
    sampler = ShardSampler(range(150_000), **large(split, 150_000))
    sampler.set_epoch(2)
    assert zlib.crc32(str([list(sampler), sampler.state_dict()]).encode()) == released[gm.rank()]


@pytest.mark.mpi
@pytest.mark.ranks(1)
@pytest.mark.parametrize("split", SPLITS)
def test_a_sample_costs_under_eight_bytes(split):
    peaks = []
    for count in (1_000_000, 2_000_000):
        options = large(split, count)
        tracemalloc.start()
        next(iter(ShardSampler(range(count), **options)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 8e6


class Stream(IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(range(3))


@pytest.mark.mpi
@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "empty"),
        (Stream(), {}, "split a stream"),
        (100, {}, "with a length"),
        (range(2), {"remainder": "drop"}, "2 samples are too few for 3 ranks"),
        (DATA, {"seed": -1}, "seed must be"),
        (DATA, {"split": "labels"}, "'even', 'label' or 'dirichlet', not 'labels'"),
        (DATA, {"remainder": True}, "'pad', 'drop' or 'keep'"),
        (DATA, {"split": "label"}, "needs labels"),
        (DATA, {"labels": LABELS}, "does not use labels"),
        (DATA, {"alpha": 1.0}, "does not use alpha"),
        (DATA, {"split": "label", "labels": LABELS[1:]}, r"203 samples.*\(202,\)"),
        (DATA, {"split": "dirichlet", "labels": LABELS}, "positive alpha"),
        (DATA, {"split": "dirichlet", "labels": LABELS, "alpha": float("nan")}, "positive alpha"),
    ],
)
def test_bad_arguments(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ShardSampler(data, **options)

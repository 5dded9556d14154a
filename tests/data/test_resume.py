"""A resumed ShardSampler goes on as if it had never stopped, whatever the DataLoader does."""

import gc
import multiprocessing
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import gossip_mpi as gm
from gossip_mpi.data import ShardSampler, _random_states
from tests.launching import run_script

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.set_vital")


class Augmented(Dataset):
    """Draws from all three generators, as augmentations do."""

    def __len__(self):
        return 11 * gm.size()

    def __getitem__(self, index):
        assert type(index) is int
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


def build(seed, kind=DataLoader, **options):
    _random_states.seed((seed, gm.rank()))
    sampler = ShardSampler(Augmented())
    return sampler, kind(Augmented(), sampler=sampler, **options)


def train(sampler, loader, first_epoch=0, *, set_epoch=False):
    """What happened, and what one could have saved after each event."""
    events, saves = [], []

    def record(event, epoch):
        events.append((event, torch.rand(2).tolist()))  # As dropout does.
        saves.append((epoch, sampler.state_dict(), _random_states.capture()))

    for epoch in range(first_epoch, 2):
        if set_epoch:
            sampler.set_epoch(epoch)
        for batch in loader:
            record(batch.tolist(), epoch)
        record("end of epoch", epoch + 1)
    return events, saves


@pytest.mark.mpi
@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("options", "set_epoch"),
    [
        ({"batch_size": 4}, False),
        ({"batch_size": 4}, True),
        ({"batch_size": 4, "drop_last": True}, False),
        ({"batch_size": None}, False),
        ({"batch_size": 3, "num_workers": 2, "prefetch_factor": 1}, False),
        ({"batch_size": 4, "num_workers": 1, "drop_last": True}, True),
        ({"batch_size": 4, "num_workers": 2, "persistent_workers": True}, False),
        ({"batch_size": None, "num_workers": 1, "persistent_workers": True}, True),
        ({"batch_size": 4, "kind": StatefulDataLoader}, False),
        ({"batch_size": 4, "kind": StatefulDataLoader, "num_workers": 1}, False),
    ],
    ids=str,
)
def test_resumes_from_every_point_of_an_epoch(options, set_epoch):
    if "num_workers" in options:
        options = {**options, "multiprocessing_context": "fork"}
    events, saves = train(*build(0, **options), set_epoch=set_epoch)
    for done, (epoch, position, states) in enumerate(saves[: len(saves) // 2 + 1], start=1):
        sampler, loader = build(1, **options)
        sampler.load_state_dict(position)
        assert sampler.state_dict() == position
        _random_states.restore(states)
        resumed, later_saves = train(sampler, loader, epoch, set_epoch=set_epoch)
        assert resumed == events[done:]
        assert later_saves == saves[done:]


@pytest.mark.mpi
@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ({"batch_size": 4}, ["loader"]),
        ({"batch_size": None}, ["loader", "sampler"]),
        ({"batch_size": 4, "num_workers": 1, "drop_last": True}, ["loader"]),
        ({"batch_size": 4, "num_workers": 1, "persistent_workers": True}, ["loader", "sampler"]),
    ],
    ids=str,
)
def test_a_stateful_loader_in_a_checkpoint(options, saved, shared_path):
    def run(seed, checkpoint=None):
        generator = torch.Generator().manual_seed(5)
        sampler, loader = build(seed, StatefulDataLoader, generator=generator, **options)
        state = {name: {"loader": loader, "sampler": sampler}[name] for name in saved}
        events, paths = [], []

        def record(event, epoch):
            events.append((event, torch.rand(2).tolist()))
            if not checkpoint:
                paths.append(gm.checkpoint.save(shared_path, state | {"epoch": epoch}, keep=None))

        for epoch in range(gm.checkpoint.load(checkpoint, state)["epoch"] if checkpoint else 0, 2):
            for batch in loader:
                record(batch.tolist(), epoch)
            record("end of epoch", epoch + 1)
        return events, paths

    events, paths = run(0)
    for done in {1, len(paths) // 2 - 1, len(paths) // 2}:
        assert run(1, paths[done - 1])[0] == events[done:]


@pytest.mark.mpi
@pytest.mark.ranks(1)
def test_frozen_objects_and_a_pickled_sampler():
    sampler, loader = build(0, batch_size=2, num_workers=1, persistent_workers=True)
    try:
        for epoch in range(2):
            gc.freeze()
            places = [sampler.state_dict()["consumed"] for _ in loader]
            assert places == [2, 4, 6, 8, 10, 11]
            assert pickle.loads(pickle.dumps(sampler)).state_dict()["epoch"] == epoch + 1
    finally:
        gc.unfreeze()


@pytest.mark.mpi
@pytest.mark.ranks(1)
def test_warns_where_workers_hide_the_end_of_the_loop(caplog):
    sampler, loader = build(0, batch_size=6, num_workers=1)
    for _ in zip(range(2), loader, strict=False):  # Leaves the loop after its last batch.
        pass
    sampler.load_state_dict(sampler.state_dict())
    sampler.set_epoch(0)
    assert "had finished epoch 0, and repeats it" in caplog.text

    sampler, loader = build(0, batch_size=6, num_workers=1, persistent_workers=True)
    assert len(list(held := iter(loader))) == 2
    sampler.load_state_dict(sampler.state_dict())
    assert list(held := iter(loader)) == [] and "resumes with an empty pass" in caplog.text
    assert next(held, None) is None and len(list(loader)) == 2


def test_resumes_with_spawned_workers(tmp_path):
    source = """
        import torch
        from torch.utils.data import DataLoader
        import gossip_mpi as gm

        class Noisy:
            def __len__(self):
                return 10

            def __getitem__(self, index):
                return index + torch.rand(())

        if __name__ == "__main__":
            gm.init()
            sampler = gm.data.ShardSampler(Noisy())
            loader = DataLoader(
                Noisy(), 2, sampler=sampler, num_workers=1, persistent_workers=True,
                multiprocessing_context="spawn",
            )
            seen = [(b.tolist(), torch.rand(()).item(), sampler.state_dict()) for b in loader]
            sampler.load_state_dict(seen[1][2])
            resumed = [(b.tolist(), torch.rand(()).item()) for b in loader]
            assert len(resumed) == 3 and resumed == [event[:2] for event in seen[2:]]
    """
    job = run_script(1, source, tmp_path)
    assert job.returncode == 0, job.stdout


@pytest.mark.mpi
@pytest.mark.ranks(2)
def test_workers_draw_other_numbers_by_batch_epoch_rank_and_seed():
    draws = []
    for seed in (0, 1):
        _, loader = build(seed, batch_size=2, num_workers=1, multiprocessing_context="fork")
        torch.manual_seed(seed)  # The same on all ranks.
        draws += [batch[:, 1:].flatten() for _ in range(2) for batch in loader]
    everyones = torch.cat(gm.allgather(torch.cat(draws)))
    assert len(everyones.unique()) == len(everyones) == 2 * 2 * 2 * 11 * 3


@pytest.mark.mpi
@pytest.mark.ranks(1)
def test_break_keeps_the_position_and_ends_the_workers():
    before = set(multiprocessing.active_children())
    sampler, loader = build(0, batch_size=2, num_workers=2, multiprocessing_context="fork")
    for step, _ in enumerate(loader):
        if step == 1:
            break
    assert set(multiprocessing.active_children()) <= before

    resumed, whole = ShardSampler(Augmented()), ShardSampler(Augmented())
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == list(whole)[4:]
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(1)
    assert list(resumed) == list(whole)


@pytest.mark.mpi
@pytest.mark.ranks(1)
@pytest.mark.parametrize("workers", [0, 1])
def test_two_loaders_side_by_side(workers):
    def pair(positions):
        built = [build(0, batch_size=3, num_workers=count) for count in (workers, 0)]
        samplers, loaders = zip(*built, strict=True)
        for sampler, position in zip(samplers, positions, strict=False):
            sampler.load_state_dict(position)
        return [
            (torch.cat(batches).tolist(), [sampler.state_dict() for sampler in samplers])
            for batches in zip(*loaders, strict=True)
        ]

    whole = pair([])
    for done in (1, 2):  # After the second batch, workers have taken all indices.
        assert pair(whole[done - 1][1]) == whole[done:]


@pytest.mark.mpi
@pytest.mark.ranks(1)
@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterator_that_is_never_read_keeps_a_loaded_position(workers):
    sampler, loader = build(0, batch_size=3, num_workers=workers)
    events, saves = train(sampler, loader)
    sampler.load_state_dict(saves[0][1])
    iter(loader)
    assert sampler.state_dict() == saves[0][1]
    assert train(sampler, loader)[0] == events[1:]


@pytest.mark.mpi
@pytest.mark.ranks(1)
def test_without_a_dataloader():
    sampler, resumed = ShardSampler(range(9)), ShardSampler(range(9))
    indices = iter(sampler)
    next(indices), next(indices)
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == list(indices)
    assert list(resumed) == list(sampler)


class Bucketed(BatchSampler):
    def __iter__(self):
        yield from sorted(super().__iter__())


class Eager(BatchSampler):
    def __iter__(self):
        return iter(sorted(super().__iter__()))


@pytest.mark.mpi
@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("cause", "workers"), [("Bucketed", 0), ("Eager", 0), ("Bucketed", 1), ("in_order=False", 1)]
)
def test_refuses_a_position_that_it_cannot_know(cause, workers):
    sampler = ShardSampler(range(9))
    sampler.load_state_dict(sampler.state_dict())
    if kind := {"Bucketed": Bucketed, "Eager": Eager}.get(cause):
        loader = DataLoader(range(9), batch_sampler=kind(sampler, 2, False), num_workers=workers)
    else:
        loader = DataLoader(range(9), 2, sampler=sampler, num_workers=workers, in_order=False)
    for _ in loader:
        with pytest.raises(RuntimeError, match=f"{cause}.*save between epochs"):
            sampler.state_dict()
    assert (sampler.state_dict()["epoch"], sampler.state_dict()["consumed"]) == (1, 0)


@pytest.mark.mpi
@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (10, {}, "samples=9 but now has samples=10"),
        (9, {"seed": 4}, "seed=0 but now has seed=4"),
        (9, {"split": "label", "labels": range(9)}, "split='even'"),
    ],
)
def test_refuses_the_position_of_another_sampler(count, options, message):
    with pytest.raises(ValueError, match=message):
        ShardSampler(range(count), **options).load_state_dict(ShardSampler(range(9)).state_dict())

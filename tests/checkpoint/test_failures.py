"""Kills, full disks, damaged files and wrong arguments lose nothing, and raise on every rank."""

import contextlib
import errno
import fcntl
import hashlib
import io
import itertools
import json
import os
import shutil
import signal
import stat
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import gossip_mpi as gm
from gossip_mpi._job.world import World
from gossip_mpi._ops import collectives
from tests.checkpoint.helpers import (
    Holder,
    disk_full_after,
    names,
    on_rank_0,
    plain,
    random_states,
    trained,
)
from tests.launching import run_script


def on_ranks(*sizes):
    return lambda test: pytest.mark.mpi(pytest.mark.ranks(*sizes)(test))


def refused(directory, state, message):
    before = plain(state), random_states()
    with pytest.raises(gm.GossipError, match=message):
        gm.checkpoint.load(directory, state, missing_ok=True)
    assert (plain(state), random_states()) == before


@on_ranks(1, 3)
@pytest.mark.parametrize("earlier", [0, 1])
def test_every_moment_of_a_save_leaves_a_whole_checkpoint(earlier, shared_path):
    """Copies the directory after each file operation of any rank: what a kill would leave."""
    run, moments = shared_path / "run", shared_path / "moments"
    run.mkdir(exist_ok=True)
    if earlier:
        gm.checkpoint.save(run, {**trained(0), "seed": 0})
    state = {**trained(1), "seed": 1}
    operations = (io.open, os.mkdir, os.open, os.replace, os.unlink, os.rmdir, os.fsync)
    seen = set()

    def watch(frame, event, function):
        if not event.startswith("c_") or function not in operations:
            return
        if event == "c_call":
            fcntl.flock(lock, fcntl.LOCK_EX)
            return
        listing = tuple((path, path.is_file() and path.stat().st_size) for path in run.rglob("*"))
        if listing not in seen:
            seen.add(listing)
            shutil.copytree(run, moments / f"{gm.rank()}-{len(seen)}")
        fcntl.flock(lock, fcntl.LOCK_UN)

    with open(shared_path / "lock", "w") as lock:
        sys.setprofile(watch)
        try:
            gm.checkpoint.save(run, state, keep=1)
        finally:
            sys.setprofile(None)
    gm.barrier()

    outcomes = set()
    for name in names(moments):
        fresh = trained(2)
        seed = (gm.checkpoint.load(moments / name, fresh, missing_ok=True) or {"seed": 2})["seed"]
        assert plain(fresh) == plain(trained(seed))
        outcomes.add(seed)
        newest = gm.checkpoint.save(moments / name, fresh, keep=1)
        assert names(moments / name) == [newest.name]
    assert outcomes == ({0, 1} if earlier else {2, 1})


@contextlib.contextmanager
def failing_at(moment, failure):
    """Raises once, in place of the file operation or wait of that number. Yields what it hit."""
    operations = (io.open, os.mkdir, os.open, os.replace, os.unlink, os.rmdir, os.fsync, os.utime)
    count, hit = itertools.count(), []

    def watch(frame, event, function):
        waits = event == "call" and frame.f_code is World.wait.__code__
        if (waits or (event == "c_call" and function in operations)) and next(count) == moment:
            hit.append("wait" if waits else function.__name__)
            raise failure

    sys.setprofile(watch)
    try:
        yield hit
    finally:
        sys.setprofile(None)


@on_ranks(3)
@pytest.mark.parametrize(("victim", "failure"), [(0, KeyboardInterrupt()), (2, MemoryError())])
def test_a_save_cut_short_at_any_point_loses_nothing(victim, failure, shared_path):
    model, seen = torch.nn.Linear(1, 1), set()
    gm.checkpoint.save(shared_path, {"model": model, "moment": -1}, keep=1)
    for moment in itertools.count():
        raised = None
        try:
            with failing_at(moment if gm.rank() == victim else -1, failure) as hit:
                gm.checkpoint.save(shared_path, {"model": model, "moment": moment}, keep=1)
        except (gm.GossipError, type(failure)) as error:
            raised = error
        if not gm.allreduce(bool(hit), op="max"):
            break
        seen.update(hit)
        if hit and isinstance(failure, KeyboardInterrupt):
            assert raised is failure
        loaded = gm.checkpoint.load(shared_path, {"model": model})["moment"]
        assert loaded == moment or (raised and loaded == -1)
        newest = gm.checkpoint.save(shared_path, {"model": model, "moment": -1}, keep=1)
        with on_rank_0():
            assert names(shared_path) == [newest.name]
    assert gm.rank() != victim or {"wait", "open", "fsync"} <= seen


class Impatient(Holder):
    def state_dict(self):
        for _ in range(self.content["presses"]):
            signal.raise_signal(signal.SIGINT)
        return self.content


@on_ranks(1, 3)
def test_ctrl_c_lets_the_save_finish(shared_path):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) if gm.rank() == 0 else contextlib.nullcontext():
            gm.checkpoint.save(shared_path, {"user": Impatient(presses=gm.rank() == 0), "epoch": 1})
        assert gm.checkpoint.load(shared_path, {}) == {"epoch": 1}
        with pytest.raises(KeyboardInterrupt):
            gm.checkpoint.save(shared_path, {"user": Impatient(presses=2), "epoch": 2})
        assert gm.checkpoint.load(shared_path, {}) == {"epoch": 1}
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@on_ranks(1, 3)
@pytest.mark.parametrize("spoiled", ["weight", "infinite weight", "statistic", "momentum"])
def test_the_last_finite_checkpoint_is_kept(spoiled, shared_path, caplog):
    state = trained(0)
    model, optimizer = state.values()
    model.register_buffer("mask", torch.tensor(-torch.inf))
    *_, finite = (gm.checkpoint.save(shared_path, state) for _ in range(2))
    assert not caplog.messages
    tensor = {
        "statistic": model[1].running_var,
        "momentum": optimizer.state[model[0].bias]["momentum_buffer"],
    }
    if gm.rank() == gm.size() - 1:
        value = torch.inf if "infinite" in spoiled else torch.nan
        tensor.get(spoiled, model[0].weight).data[0] = value
    saved = [gm.checkpoint.save(shared_path, state) for _ in range(3)]
    assert names(shared_path) == [path.name for path in (finite, *saved[1:])]
    gm.checkpoint.load(shared_path, state)
    assert len(caplog.messages) == (4 if gm.rank() == 0 else 0)
    assert all("not finite" in text and str(finite) in text for text in caplog.messages)

    gm.checkpoint.load(finite, state)
    healed = gm.checkpoint.save(shared_path, state, keep=1)
    assert names(shared_path) == [healed.name]


def emptied(checkpoint):
    shutil.rmtree(checkpoint)
    checkpoint.mkdir()


def dangling(checkpoint):
    shutil.rmtree(checkpoint)
    checkpoint.symlink_to("unmounted")


@on_ranks(1, 3)
@pytest.mark.parametrize("damage", [emptied, dangling])
def test_a_newest_checkpoint_that_is_gone_is_named(damage, shared_path):
    older, newest = (gm.checkpoint.save(shared_path, trained(seed)) for seed in (0, 1))
    with on_rank_0() as here:
        if here:
            damage(newest)
    for path in (shared_path, newest):
        refused(path, trained(2), str(newest))
    # What is gone does not count as one of the two that are kept.
    gm.checkpoint.save(shared_path, trained(3))
    assert (older / "manifest.json").exists()


@on_ranks(1, 3)
@pytest.mark.parametrize("outer", [0, 1])
def test_a_checkpoint_inside_another_is_named(outer, shared_path):
    saved = [gm.checkpoint.save(shared_path, trained(seed)) for seed in (0, 1)]
    inner = gm.checkpoint.save(saved[outer], {**trained(2), "seed": 2})
    refused(shared_path, trained(3), f"{inner} was saved inside another")
    assert gm.checkpoint.load(inner, trained(3)) == {"seed": 2}


@on_ranks(1, 3)
@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_file_system_that_refuses_to_sync_a_directory(code, shared_path, monkeypatch):
    def only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", only_files)
    if code == errno.EIO:
        with pytest.raises(gm.GossipError, match="Input/output error"):
            gm.checkpoint.save(shared_path, {})
    else:
        gm.checkpoint.save(shared_path, {"epoch": 1})
        gm.checkpoint.export(trained(0)["model"], shared_path / "model.pt")
        assert gm.checkpoint.load(shared_path, {}) == {"epoch": 1}


@on_ranks(4)
def test_bookkeeping_is_not_repeated_by_every_rank(shared_path, monkeypatch):
    gm.checkpoint.save(shared_path, {})
    removed, unlink = [], os.unlink
    monkeypatch.setattr(os, "unlink", lambda path: (removed.append(path.name), unlink(path)))
    with mock.patch.object(collectives, "gather", wraps=collectives.gather) as gather:
        gm.checkpoint.save(shared_path, {}, keep=1)
        gm.checkpoint.load(shared_path, {})
    # By rank 0, and by the rank that made the folder.
    assert gm.allreduce(removed.count("manifest.json"), op="sum") in (1, 2)
    told = {peer for call in gather.call_args_list for peer in call.args[3]}
    assert gm.rank() == 0 or told == {0}


def test_a_rank_killed_while_it_writes(tmp_path):
    source = """
        import resource, signal
        import torch
        import gossip_mpi as gm

        gm.init()
        model = torch.nn.Linear(300, 300)
        saved = gm.checkpoint.load("run", {"model": model}, missing_ok=True)
        if saved:
            assert (model.weight == gm.rank()).all() and saved == {"epoch": 1}
        else:
            torch.nn.init.constant_(model.weight, gm.rank())
            gm.checkpoint.save("run", {"model": model, "epoch": 1}, keep=1)
            if gm.rank() == 1:  # The kernel kills it at that byte of its file.
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        torch.nn.init.ones_(model.weight)
        gm.checkpoint.save("run", {"model": model, "epoch": 2}, keep=1)
    """
    assert run_script(2, source, tmp_path, cwd=tmp_path).returncode != 0
    assert (tmp_path / "run/gossip-000002/rank-00001.pt").stat().st_size == 100_000
    job = run_script(2, source, tmp_path, cwd=tmp_path)
    assert job.returncode == 0, job.stdout
    assert names(tmp_path / "run") == ["gossip-000003"]


@on_ranks(3)
@pytest.mark.parametrize("length", [0, 5_000, 200_000])
def test_a_full_disk_on_one_rank(length, shared_path):
    first = gm.checkpoint.save(shared_path, trained(0), keep=1)
    message = r"save failed on rank 1: .*File too large.*rank-00001\.pt"
    with pytest.raises(gm.GossipError, match=message), disk_full_after(length, rank=1):
        gm.checkpoint.save(shared_path, {**trained(1), "large": torch.ones(100_000)}, keep=1)
    gm.barrier()
    assert names(shared_path) == [first.name]
    fresh = trained(2)
    gm.checkpoint.load(shared_path, fresh)
    assert plain(fresh) == plain(trained(0))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def replacing(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@on_ranks(3)
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("rank-00001.pt", os.unlink, "is missing"),
        ("rank-00001.pt", flip_a_bit, "is damaged.*checksum"),
        ("rank-00001.pt", lambda path: os.truncate(path, 100), "is damaged.*100 bytes"),
        ("rank-00000.pt", lambda p: shutil.copy(p.with_name("rank-00001.pt"), p), "is damaged"),
        ("manifest.json", os.unlink, "is missing"),
        ("manifest.json", lambda path: os.truncate(path, 50), "is damaged"),
        ("manifest.json", lambda path: path.write_text("[]"), "is damaged"),
        ("manifest.json", replacing('"size": 3', '"size": 2'), "is damaged"),
        ("manifest.json", replacing('"version": 1', '"version": 2'), "has .*version 2.*upgrade"),
    ],
)
def test_damage_is_named_and_changes_nothing(name, damage, message, shared_path):
    older, newest = (gm.checkpoint.save(shared_path, trained(seed)) for seed in (0, 1))
    with on_rank_0() as here:
        if here:
            damage(newest / name)
    fresh = trained(2)
    refused(shared_path, fresh, f"{newest / name} {message}")
    gm.checkpoint.load(older, fresh)
    assert plain(fresh) == plain(trained(0))


class MakesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@on_ranks(1)
def test_loading_runs_no_code(shared_path):
    checkpoint = gm.checkpoint.save(shared_path, trained(0))
    part, path = checkpoint / "rank-00000.pt", checkpoint / "manifest.json"
    torch.save({"values": MakesDirectory(shared_path / "ran")}, part)
    content = part.read_bytes()
    parts = [{"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}]
    path.write_text(json.dumps({**json.loads(path.read_text()), "parts": parts}))
    refused(shared_path, trained(1), "cannot be read as tensors and plain values")
    assert not (shared_path / "ran").exists()


@on_ranks(3)
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"rates": [0.1, np.ones(2)]}, r"values\.extra\.rates\.1 is a numpy\.ndarray"),
        (Holder(rule=lambda: None), r"objects\.extra\.rule is a builtins\.function"),
        (MakesDirectory("never"), r"values\.extra is a .*MakesDirectory"),
    ],
)
def test_save_refuses_what_load_could_not_read(value, message, shared_path):
    with pytest.raises(gm.GossipError, match=f"rank 1: {message}"):
        gm.checkpoint.save(shared_path, {"extra": value if gm.rank() == 1 else 0})
    assert gm.checkpoint.load(shared_path, {}, missing_ok=True) is None


class Picky(Holder):
    def load_state_dict(self, content):
        super().load_state_dict(content)
        if content["kind"] != "new":
            raise KeyError("kind")


@on_ranks(3)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"model": trained(1, width=4)["model"]}, "(?s)'model'.*size mismatch"),
        (lambda s: {"model": s["model"][:1]}, "(?s)'model'.*Unexpected key"),
        (lambda s: {"optimizer": torch.optim.Adam(s["model"].parameters())}, "was SGD.*now Adam"),
        (lambda s: {"optimizer": trained(1, width=4)["optimizer"]}, r"parameter 0 was \[3, 2\]"),
        (lambda s: {"sampler": gm.data.ShardSampler(range(9))}, "'sampler'.*samples=8"),
        (lambda s: {"own": Picky(kind="new")}, "'own'.*KeyError"),
        (lambda s: {"modle": s["model"]}, "no object 'modle'.*'model'"),
        (lambda s: {"model": s["model"].state_dict()}, "pass the object itself"),
    ],
)
def test_a_state_that_does_not_fit_on_one_rank_changes_nothing(change, message, shared_path):
    def build(seed, kind):
        sampler = gm.data.ShardSampler(range(8))
        sampler.set_epoch(seed)
        return {"sampler": sampler, **trained(seed), "own": Holder(kind=kind)}

    gm.checkpoint.save(shared_path, build(0, "old"))
    state = build(1, "new")
    if gm.rank() == 1:
        state.update(change(state))
    refused(shared_path, state, message)


@on_ranks(3)
def test_only_our_own_old_files_are_deleted(shared_path):
    first = gm.checkpoint.save(shared_path, {})
    theirs = [shared_path / "checkpoint-1" / "rank-00000.pt", first / "notes.txt"]
    theirs += [shared_path / "gossip-000001.best" / "manifest.json", shared_path / "model.pt"]
    with on_rank_0() as here:
        for path in theirs if here else []:
            path.parent.mkdir(exist_ok=True)
            path.write_text("mine")
    saved = [gm.checkpoint.save(shared_path, {"epoch": epoch}, keep=3) for epoch in range(5)]
    assert [path.exists() for path in saved] == [False, False, True, True, True]
    assert [path.read_text() for path in theirs] == ["mine"] * 4
    assert names(first) == ["notes.txt"]
    assert gm.checkpoint.load(shared_path, {}) == {"epoch": 4}


@on_ranks(3)
def test_bad_arguments_on_one_rank_raise_on_all(shared_path):
    def either(good, bad):
        return bad if gm.rank() == 1 else good

    with pytest.raises(ValueError, match="rank 1: keep must be 1 or more"):
        gm.checkpoint.save(shared_path, {}, keep=either(1, 0))
    with pytest.raises(ValueError, match="keep must be the same"):
        gm.checkpoint.save(shared_path, {}, keep=either(1, 2))
    with pytest.raises(ValueError, match="rank 1: copies must be 1 or more"):
        gm.checkpoint.save(shared_path, {}, copies=either(2, True))
    with pytest.raises(ValueError, match="copies must be the same"):
        gm.checkpoint.save(shared_path, {}, copies=either(1, 2))
    with pytest.raises(ValueError, match="rank 1: state must be a dict"):
        gm.checkpoint.save(shared_path, either({}, torch.nn.ReLU()))
    with pytest.raises(ValueError, match="first argument must be a directory"):
        gm.checkpoint.load({}, shared_path)
    with pytest.raises(FileNotFoundError, match=r"no checkpoint in .*missing_ok=True"):
        gm.checkpoint.load(shared_path, {})
    assert gm.checkpoint.load(shared_path / "absent", {}, missing_ok=True) is None
    (shared_path / "file").touch()
    with pytest.raises(gm.GossipError, match="Not a directory"):
        gm.checkpoint.save(either(shared_path, shared_path / "file"), {})
    with pytest.raises(gm.GossipError, match=r"checkpoint\.save"):
        either(gm.checkpoint.save, gm.checkpoint.load)(shared_path, {})

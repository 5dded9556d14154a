"""Windows, push-sum, and training in which no rank waits."""

import random
import time
import weakref

import numpy as np
import pytest
import torch

import gossip_mpi as gm
from tests.optim.dense import gather

pytestmark = pytest.mark.mpi


def own(dtype=torch.float64):
    return torch.full([3, 2], gm.rank() + 1, dtype=dtype)


@pytest.mark.parametrize("call", ["put", "get", "accumulate"])
def test_then_update_is_a_product_with_w(call):
    window = gm.Window(own().T, "exponential", zero=call == "accumulate")
    with torch.inference_mode():
        getattr(window, call)()
    gm.barrier()
    assert set(window.unread().values()) <= {1}
    expected = gm.topology.get("exponential", gm.size()).matrix() @ np.arange(1, gm.size() + 1)
    np.testing.assert_allclose(window.update(), expected[gm.rank()])
    assert window.weight == pytest.approx(1) and not any(window.unread().values())
    window.free()
    with pytest.raises(gm.GossipError, match="has been freed"):
        window.put()


@pytest.mark.ranks(2, 3)
def test_a_rank_that_makes_no_call_is_read_and_written(shared_path):
    window = gm.Window(own().repeat(100_000, 1), "complete")
    if gm.rank() == 0:
        window.get()
        window.put({1: 7})
        assert window.update(0, {1: 1}, in_place=False)[-1, -1] == 2
        (shared_path / "done").touch()
    while not (shared_path / "done").exists():
        time.sleep(0.01)
    assert gm.rank() != 1 or window.update(0, {0: 1})[-1, -1] == 7
    window.free()


@pytest.mark.ranks(2, 4)
def test_not_one_count_is_lost_at_any_speeds():
    window, draws = gm.Window(own(torch.int64).zero_(), "complete", zero=True), random.Random(0)
    counts, received = [10 * (1 + rank) for rank in range(gm.size())], 0
    for _ in range(counts[gm.rank()]):
        window.tensor.fill_(1)
        window.accumulate(async_op=True)
        time.sleep(draws.random() / 100 / (1 + gm.rank()))
        received += window.collect()[0, 0].item() - 1
    # Requests to one rank are carried out in order, so this waits for all of them.
    window.tensor.zero_()
    window.accumulate()
    gm.barrier()
    assert received + window.collect()[0, 0].item() == sum(counts) - counts[gm.rank()]
    window.free()


@pytest.mark.ranks(3)
def test_a_lock_has_one_holder_and_keeps_exclusive_calls_out(shared_path):
    window = gm.Window(own(), "complete", zero=True)
    for _ in range(5):
        with window.lock([2, 0]), window.lock([0]):
            (shared_path / "held").mkdir()
            time.sleep(0.002)
            (shared_path / "held").rmdir()
    gm.barrier()
    with window.lock([0] if gm.rank() == 0 else []):
        gm.barrier()
        pending = window.put([0] if gm.rank() == 1 else [], exclusive=True, async_op=True)
        window.put([0] if gm.rank() == 2 else [])
        time.sleep(0.05)
        gm.barrier()
        assert gm.rank() or window.unread() == {1: 0, 2: 1}
    pending.wait()
    gm.barrier()
    assert gm.rank() or window.unread() == {1: 1, 2: 1}
    window.free()


LOPSIDED = np.array([[1, 0, 0, 1], [1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 1, 1]], float)


@pytest.mark.ranks(1, 3, 4)
def test_push_sum_keeps_its_mass_and_finds_the_mean():
    rows = LOPSIDED / LOPSIDED.sum(1, keepdims=True)
    graph = gm.topology.from_matrix(rows) if gm.size() == 4 else "one-peer-exponential"
    average, mean = gm.PushSum(own(torch.int32), graph), (gm.size() + 1) / 2
    for _ in range(12):
        for _ in range(4 if gm.rank() == 0 else 20):
            time.sleep(0.01 if gm.rank() == 0 else 0.002)
            average.step()
        average.drain()
        assert sum(gather(average.weight)) == pytest.approx(gm.size(), abs=1e-13)
        assert sum(gather(average.mass[0, 0].item())) == pytest.approx(gm.size() * mean, abs=1e-13)
    np.testing.assert_allclose(average.value, mean, atol=0.01, rtol=0)
    average.free()


@pytest.mark.ranks(3)
def test_a_silent_rank_takes_one_share_and_the_others_go_on():
    average = gm.PushSum(own(), "complete")
    for _ in range(60 if gm.rank() else 0):
        time.sleep(0.002)
        average.step()
    average.drain()
    assert gather(average.weight)[0] < 2 and min(gather(average.weight)) > 0.01
    average.free()


@pytest.mark.ranks(1, 4)
def test_asynchronous_training_with_any_numbers_of_steps(shared_path):
    model = torch.nn.ParameterList([own(), own(torch.bfloat16), own(torch.float32)])
    opt = gm.optim.AsyncPushSum(torch.optim.SGD(model.parameters(), 0.2), topology="ring")
    state = {"model": model, "opt": opt}
    gm.checkpoint.save(shared_path, state)
    for frozen in (False, True):
        gm.checkpoint.load(shared_path, state)
        model[2].requires_grad_(not frozen)
        with opt.join():
            # Rank 0 has no data at all, and learns from the others.
            for _ in range(60 if gm.rank() or gm.size() == 1 else 0):
                time.sleep(0.003)
                opt.zero_grad()
                sum((param - 5).square().sum() for param in model).backward()
                opt.step()
        means = [param.mean().item() for param in model]
        assert means == pytest.approx([5, 5, 1 if frozen else 5], abs=0.1)
        assert gm.consensus_distance(model) < 0.3
        opt.zero_grad()


@pytest.mark.ranks(2)
def test_mistakes():
    with pytest.raises(gm.GossipError, match=r"the tensor is float32 of shape \(0,\) on rank 0"):
        gm.Window(torch.zeros(gm.rank()), "ring")
    with pytest.raises(ValueError, match="never repeats"):
        gm.PushSum(own(), gm.topology.from_function(lambda _: np.full((2, 2), 0.5), 2))
    window = gm.Window(own(torch.int64), "ring")
    with pytest.raises(ValueError, match="not among this window's out-neighbors"):
        window.put([gm.rank()])
    with pytest.raises(ValueError, match="for integers"):
        window.update()
    window.free()
    x = torch.nn.Parameter(own())
    opt = gm.optim.AsyncPushSum(torch.optim.SGD([x]), topology="ring")
    x.grad = torch.full_like(x, torch.nan)
    with pytest.raises(gm.GossipError, match=f"rank {gm.rank()} has parameters that are not"):
        opt.step()


@pytest.mark.parametrize("kind", [gm.Window, gm.PushSum])
def test_the_memory_of_one_that_all_ranks_have_dropped_returns(kind):
    held = kind(own(), "ring")
    memory = weakref.ref(held.tensor if kind is gm.Window else held.mass)
    held.put(async_op=True) if kind is gm.Window else gm.barrier()
    del held
    deadline = time.monotonic() + 20
    while gm.allreduce(memory() is not None, op="max"):
        assert time.monotonic() < deadline


@pytest.mark.ranks(3)
def test_a_rank_that_has_dropped_its_window_still_answers():
    window = gm.Window(own(), "ring")
    if gm.rank() == 0:
        time.sleep(0.3)
        window.get()
        assert window.update(0, {1: 1, 2: 1}).unique().tolist() == [5]
    del window
    gm.barrier()


def test_a_dtype_without_arithmetic_is_refused():
    with pytest.raises(TypeError, match="uint16"):
        gm.Window(own(torch.uint16), "ring")

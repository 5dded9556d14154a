"""What is sent, and when."""

import gc
import logging
import threading
import time

import pytest
import torch
from torch.profiler import profile

import gossip_mpi as gm
from gossip_mpi._engine import layout, native
from gossip_mpi._engine.mixer import RankMixer
from gossip_mpi._job.runtime import world
from gossip_mpi._transport import shared
from tests.optim.table import (
    EARLY,
    SYNCHRONOUS,
    TABLE,
    assert_close,
    loss_of,
    mlp,
    ours,
    reference,
    train,
)

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]

MODEL_BYTES = 8 * (7 * 24 + 25 * 20 + 21 * 3)
NAME = "DecentLaM-stabilized"


def sent_during(action):
    before = world().progress.bytes_sent
    action()
    return world().progress.bytes_sent - before


def settle():
    """Lets what is under way end, since a hook never waits for it."""
    gm.barrier()
    progress = world().progress
    while progress.tasks or any(transfer.route.sending for transfer in progress.in_flight()):
        time.sleep(0.001)


def one_step(model, opt, step, between=lambda: None, scale=lambda loss: loss, take=None):
    """The models' worth of bytes sent in backward, and in step."""
    settle()
    opt.zero_grad()
    early = sent_during(scale(loss_of(model, step)).backward)
    between()
    late = sent_during(take or opt.step)
    return round(early / MODEL_BYTES), round(late / MODEL_BYTES)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("name", SYNCHRONOUS)
def test_the_message_leaves_during_backward_where_it_can_and_only_then(name, blocks):
    model, graph = mlp(), gm.topology.hierarchical("ring", 4, 2) if blocks else "ring"
    opt = ours(name, model.parameters(), graph, shared_memory=False)
    train(model, opt, range(2))
    early = []
    for step in range(3):
        settle()
        opt.zero_grad()
        before = world().progress.bytes_sent
        loss_of(model, step).backward()
        settle()
        early.append(world().progress.bytes_sent - before > MODEL_BYTES)
        late = sent_during(opt.step)
        assert late < MODEL_BYTES / 10 or not TABLE[name].early
    assert early == [TABLE[name].early] * 3


def test_on_a_fast_link_the_progress_thread_starts_the_sends_of_backward(monkeypatch):
    monkeypatch.setattr(layout, "BUCKET_BYTES", (2 * MODEL_BYTES, 2 * MODEL_BYTES))
    progress, senders, models = world().progress, [], [mlp(), mlp()]
    send = progress.send

    def noting(comm, buffer, peer, tag):
        if len(buffer[0]) > MODEL_BYTES / 3:
            senders.append(threading.current_thread())
        return send(comm, buffer, peer, tag)

    for fast, model in zip([False, True], models, strict=True):
        monkeypatch.setattr(progress.pace, "is_fast", fast)
        opt = ours(NAME, model.parameters(), shared_memory=False)
        train(model, opt, range(3))
        settle()
        opt.zero_grad()
        senders.clear()
        with monkeypatch.context() as patch:
            patch.setattr(progress, "send", noting)
            loss_of(model, 3).backward()
            deadline = time.monotonic() + 60
            while not senders and time.monotonic() < deadline:
                time.sleep(0.001)
        assert not fast or senders == [world().thread]
        opt.step()
    assert all(map(torch.equal, *(model.parameters() for model in models)))


@pytest.mark.parametrize("name", [NAME, "AverageGradients"])
def test_backward_goes_on_while_a_message_is_written_aside_from_memory_that_is_dropped(
    name, monkeypatch
):
    monkeypatch.setattr(RankMixer, "writes_aside", lambda *_: True)
    model, expected, queued, go = mlp(), mlp(), [], threading.Event()
    opt = ours(name, model.parameters(), **EARLY)

    def replace_the_first_gradients(_):
        queued.extend(flags for flags in exchange.sent.values() if not flags.query())
        for param in model[4].parameters():
            param.grad.data, param.data = param.grad.clone(), param.detach().clone()
        junk = [torch.full_like(param, torch.nan) for param in [*model[4].parameters()] * 8]
        go.set()
        for flags in queued:
            flags.join()
        del junk

    (exchange,) = opt._stepper.wiring.connection.exchanges
    model[0].bias.register_hook(replace_the_first_gradients)
    native.side_thread().submit(go.wait, 30)
    train(model, opt, [0])
    assert queued and not exchange.resent
    assert_close(model, train(expected, reference(name, expected.parameters()), [0]))


def test_a_scaler_that_is_passed_in_keeps_the_overlap():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", growth_interval=2)
    opt = ours(NAME, model.parameters(), shared_memory=False, grad_scaler=scaler)

    def take():
        scaler.step(opt)
        scaler.update()

    sent = [one_step(model, opt, step, scale=scaler.scale, take=take) for step in range(6)]
    assert sent[2:] == [(1, 0)] * 4


def test_a_loop_that_clips_backs_off_says_so_once_and_tries_again(caplog):
    caplog.set_level(logging.INFO)
    model = mlp()
    opt = ours(NAME, model.parameters(), shared_memory=False)
    clip = lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)  # noqa: E731
    clipping = [one_step(model, opt, step, clip) for step in range(20)]
    assert clipping.count((1, 1)) == 3 and clipping.count((0, 1)) == 17
    assert caplog.text.count("messages wait for step()") == 1
    assert [one_step(model, opt, step) for step in range(12)][-1] == (1, 0)


def test_accumulation_is_learned_and_sent_once():
    model = mlp()
    opt = ours(NAME, model.parameters(), shared_memory=False)
    for step in range(4):
        sent = one_step(model, opt, step, between=lambda: loss_of(model, 9).backward())
    assert sent == (0, 0)


def test_an_old_optimizers_hooks_do_nothing():
    model = mlp()
    old = ours(NAME, model.parameters(), shared_memory=False)
    train(model, old, range(3))
    new = ours(NAME, model.parameters(), overlap=False, shared_memory=False)
    assert one_step(model, new, 0) == (0, 1)


def test_frozen_parameters_are_not_sent():
    model = mlp()
    model[2].requires_grad_(False)
    opt = ours(NAME, model.parameters(), shared_memory=False)
    train(model, opt, range(2))
    assert sent_during(lambda: train(model, opt, [2])) < 0.4 * MODEL_BYTES


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 0),
        ({"shared_memory": False, "wire_dtype": torch.float16}, 1 / 4),
        ({"shared_memory": False, "mix_every": 4}, 1 / 4),
    ],
)
def test_bytes_on_the_wire(options, share):
    model = mlp()
    opt = ours(NAME, model.parameters(), **options)
    train(model, opt, range(4))
    sent = sent_during(lambda: train(model, opt, range(8)))
    assert sent / (8 * MODEL_BYTES) == pytest.approx(share, abs=0.03)


@pytest.mark.ranks(4)
def test_a_hierarchical_byte_leaves_a_host_once():
    model = mlp()
    opt = ours(NAME, model.parameters(), gm.topology.hierarchical("ring", 4, 2))
    train(model, opt, range(1))
    sent = []
    channel = opt._stepper.wiring.connection.exchanges[0].mixer.channel
    send = channel.send

    def counting(memory, peer, *rest):
        sent.append(
            memoryview(getattr(memory, "numpy", lambda: memory)()).nbytes
            * (peer // 2 != gm.rank() // 2)
        )
        return send(memory, peer, *rest)

    channel.send = counting
    train(model, opt, range(1))
    assert gm.allreduce(sum(sent), op="sum") / 2 / MODEL_BYTES == pytest.approx(1, abs=0.05)


def test_the_exchange_ends_while_neither_rank_calls_in():
    x = torch.nn.Parameter(torch.zeros(4_000_000))
    layout.PIECE_NUMBERS = 1 << 20, 1 << 20
    opt = ours("AdaptWithCombine", [x], shared_memory=False)
    opt.step()
    deadline = time.monotonic() + 30
    while not all(
        transfer.done for transfer in opt._stepper.wiring.connection.exchanges[0].round.in_flight()
    ):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.ranks(4)
def test_a_slow_rank_holds_up_only_its_neighbors(shared_path):
    model = mlp()
    opt = ours(NAME, model.parameters(), "ring")
    train(model, opt, range(1))
    # Rank 0 takes its step only once rank 2, which is no neighbor of it, has finished its own.
    while gm.rank() == 0 and not (shared_path / "2").exists():
        time.sleep(0.01)
    train(model, opt, range(1))
    (shared_path / str(gm.rank())).touch()
    assert opt.state_dict()["gossip"]["step"] == 2


def test_without_room_for_shared_memory_it_hints_and_sends_messages(monkeypatch, caplog):
    monkeypatch.setattr(shared, "_HEADROOM_BYTES", gm.rank() << 60)
    model, expected = mlp(), mlp()
    opt = ours(NAME, model.parameters())
    assert sent_during(lambda: train(model, opt, range(3))) > 3 * MODEL_BYTES
    assert_close(model, train(expected, reference(NAME, expected.parameters()), range(3)))
    assert ("--shm-size" in caplog.text) == (gm.rank() == 0)


@pytest.mark.parametrize("name", [NAME, "AdaptWithCombine"])
def test_a_step_allocates_no_tensor_memory(name):
    x = torch.nn.Parameter(torch.zeros(20_000))
    x.grad = torch.ones_like(x)
    layout.PIECE_NUMBERS = 10_000, 10_000
    opt = ours(name, [x], shared_memory=False, inner=lambda params: torch.optim.SGD(params))
    opt.step()
    opt.step()
    with profile(profile_memory=True) as trace:
        opt.step()
    assert max(event.cpu_memory_usage for event in trace.events()) < 100
    assert {"gossip_mpi.send", "gossip_mpi.mix"} <= {event.name for event in trace.events()}


@pytest.mark.parametrize("name", [NAME, "AdaptWithCombine"])
def test_memory_is_flat_over_5000_steps(name):
    def resident():
        gc.collect()
        # First, because the list of all objects leaves megabytes of heap behind.
        objects = len(gc.get_objects())
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * 4096, objects

    x = torch.nn.Parameter(torch.zeros(190))
    opt = ours(name, [x], "random-match", shared_memory=False, inner=torch.optim.SGD)
    with opt.join():
        for step in range(6500):
            # By then MPI has touched all of its own pools.
            if step == 1500:
                memory, objects = resident()
            opt.zero_grad()
            (x - gm.rank()).square().mean().backward()
            opt.step()
        memory_after, objects_after = resident()
    assert memory_after - memory < 1 << 20
    assert objects_after - objects < 500

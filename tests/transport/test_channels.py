"""Channels, progress, shared memory and staging, on real ranks. One rank sends to itself."""

import threading
import weakref
from types import SimpleNamespace

import pytest
import torch

import gossip_mpi as gm
from gossip_mpi._job.runtime import world
from gossip_mpi._transport import progress, shared, staging
from gossip_mpi._transport.channel import Activity, Channel, Link

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(1, 3)]


@pytest.fixture
def ring():
    gm.barrier()
    channel = world().open_channel(2)
    yield channel, (gm.rank() + 1) % gm.size(), (gm.rank() - 1) % gm.size()
    gm.barrier()
    channel.close("the test has ended")


def wait(*items):
    world().wait(items, "a test")


def test_tags_and_channels_keep_messages_apart(ring):
    first, ahead, behind = ring
    links = [Link(first, 0), Link(first, 1), Link(world().open_channel(1), 0)]
    inbox = [bytearray(2) for _ in links]
    sends = [link.send(bytes([gm.rank(), n]), ahead) for n, link in enumerate(links)]
    wait(*sends, *[links[n].receive(inbox[n], behind) for n in (2, 1, 0)])
    assert inbox == [bytes([behind, n]) for n in range(3)]


def test_a_gate_holds_back_its_message_and_the_later_ones_of_its_route(ring):
    channel, ahead, behind = ring
    opened, early, inbox = threading.Event(), bytearray(b"?"), [bytearray(1) for _ in range(3)]
    sends = [
        channel.send(early, ahead, 0, SimpleNamespace(query=opened.is_set)),
        channel.send(b"b", ahead, 0),
        channel.send(b"c", ahead, 1),
    ]
    receives = [channel.receive(inbox[n], behind, n // 2) for n in range(3)]
    wait(receives[2])
    assert not receives[0].done
    gm.barrier()
    early[:] = b"a"
    opened.set()
    wait(*sends, *receives)
    assert inbox == [b"a", b"b", b"c"]


def test_what_has_a_gate_is_posted_without_waiting_for_a_poll_and_keeps_its_place(ring):
    channel, ahead, behind = ring
    polling, posted, inbox = threading.Event(), threading.Event(), [bytearray(1) for _ in range(3)]

    def long_poll():
        with world().progress.lock:
            polling.set()
            posted.wait(30)
            in_time.append(posted.is_set())

    def steps():
        yield [channel.send(b"c", ahead, 1)]

    in_time, thread = [], threading.Thread(target=long_poll)
    thread.start()
    polling.wait()
    gate = SimpleNamespace(query=lambda: True)
    items = [channel.send(b"a", ahead, 0, gate), channel.spawn(steps(), 1, gate)]
    posted.set()
    items += [channel.send(b"b", ahead, 0)]
    wait(*items, *[channel.receive(inbox[n], behind, n // 2) for n in range(3)])
    thread.join()
    assert in_time == [True] and inbox == [b"a", b"b", b"c"]


def test_a_probe_counts_what_was_added_without_the_lock(ring, monkeypatch):
    channel, ahead, behind = ring
    gate, followed = SimpleNamespace(query=lambda: True), []
    hop = [ahead, ["a test", ""], [gm.rank(), channel.first_tag, False], 0]
    with world().progress.lock, monkeypatch.context() as patch:
        thread = threading.Thread(target=channel.send, args=(b"a", ahead, 0, gate))
        thread.start()
        thread.join(30)
        patch.setattr(world(), "waiting", (Activity("another call"), []))
        patch.setattr(world().watchdog, "_follow", lambda path, *_: followed.append(path))
        world().watchdog._on_probe(ahead, [hop], 1)
    wait(channel.receive(inbox := bytearray(1), behind, 0))
    assert (followed, inbox) == ([], b"a")


@pytest.mark.parametrize(("length", "parts"), [(0, 1), (64, 1), (65, 2), (1000, 16)])
def test_a_long_message_travels_in_parts(ring, monkeypatch, length, parts):
    channel, ahead, behind = ring
    with monkeypatch.context() as patch:
        patch.setattr(progress, "PART_BYTES", 64)
        data, into = torch.arange(length), torch.zeros(length, dtype=torch.uint8)
        send = channel.send((data + gm.rank()).byte(), ahead, 0)
        receive = channel.receive(into, behind, 0)
    wait(send, receive)
    assert torch.equal(into, (data + behind).byte()) and len(send.requests) == parts


def test_tasks_of_one_tag_run_in_turn_and_an_error_stays_with_its_own(ring):
    channel, ahead, behind = ring
    link, order = Link(channel, 0), []

    def steps(number):
        order.append(number)
        yield [link.send(bytes([number]), ahead), link.receive(into := bytearray(1), behind)]
        order.append(number)
        return 6 // into[0]

    tasks = [channel.spawn(steps(number), 0) for number in (2, 0, 3)]
    wait(tasks[0], tasks[2])
    assert (order, tasks[0].result, tasks[2].result) == ([2, 2, 0, 0, 3, 3], 3, 2)
    with pytest.raises(ZeroDivisionError):
        wait(tasks[1])


@pytest.mark.parametrize("close", ["close", "close_soon"])
def test_a_closed_channel_raises_its_reason(ring, close):
    channel, ahead, behind = ring
    receive = channel.receive(bytearray(1), behind, 0)
    getattr(channel, close)("the reason")
    for use in (lambda: wait(receive), lambda: channel.send(b"x", ahead, 0)):
        with pytest.raises(gm.GossipError, match="the reason"):
            use()


def test_shared_memory_shows_each_ranks_writes(ring):
    memories = shared.share(Link(ring[0], 0), 5, Activity("a test"))
    assert sorted(memories) == ([0, 1, 2] if gm.size() > 1 else [])
    if memories:
        memories[gm.rank()].fill_(gm.rank() + 1)
        gm.barrier()
        assert [memories[rank].tolist() for rank in range(3)] == [[1] * 5, [2] * 5, [3] * 5]


def test_no_rank_shares_memory_if_one_cannot(ring, monkeypatch, tmp_path):
    monkeypatch.setattr(shared, "DIRECTORY", tmp_path / "missing" if gm.rank() == 1 else tmp_path)
    assert shared.share(Link(ring[0], 0), 5, Activity("a test")) == {}
    assert not list(tmp_path.iterdir())


def test_a_staged_buffer_reaches_computation_only_when_it_is_admitted(ring, monkeypatch):
    channel, ahead, behind = ring
    monkeypatch.setenv("GOSSIP_MPI_STAGING", "1")
    outbox, inbox = staging.Buffer(torch.arange(4.0) + gm.rank()), staging.Buffer(torch.zeros(4))
    wait(
        channel.send(outbox.wire, ahead, 0, outbox.export()),
        channel.receive(inbox.wire, behind, 0, inbox.vacate()),
    )
    assert not inbox.tensor.any()
    assert inbox.admit().tolist() == [behind + i for i in range(4)]


def test_a_transfer_starts_only_after_those_that_it_names(ring):
    channel, ahead, behind = ring
    first, second = bytearray(1), bytearray(1)
    earlier = channel.receive(first, behind, 0)
    later = channel.receive(second, behind, 1, after=[earlier])
    sent = channel.send(b"b", ahead, 1)
    world().poll()
    assert not later.requests
    gm.barrier()
    wait(channel.send(b"a", ahead, 0), sent, later)
    assert first + second == b"ab"


@pytest.mark.ranks(1)
def test_memory_outlives_a_change_of_communicator_until_its_request_has_completed():
    comm = world().comm.duplicate(60)
    mover, memory = progress.Progress(comm, [0]), torch.zeros(4)
    Channel(SimpleNamespace(progress=mover), 0).receive(memory, 0, 0)
    alive, memory = weakref.ref(memory), None
    (request,) = mover.in_flight()[0].requests
    mover.move_to(comm, [0])
    comm.mpi.Send(torch.ones(4).numpy(), 0)
    request.Wait()
    assert alive().tolist() == [1] * 4
    mover.move_to(comm, [0])
    assert alive() is None


@pytest.mark.parametrize("nbytes", [0, 1, 3, 1000, 1024, 1025, 1500, 102_228_128, 5 << 30])
def test_segments_waste_at_most_a_tenth_of_pinned_memory(nbytes):
    sizes = staging.segments(nbytes)
    assert sum(sizes) == nbytes and len(sizes) <= 4
    assert sum(1 << (size - 1).bit_length() for size in sizes if size) <= 1.1 * nbytes


def test_arithmetic_does_not_hold_the_lock_that_progress_needs(ring):
    def other_thread():
        with world().progress.lock:
            reached.set()

    def work():
        threading.Thread(target=other_thread).start()
        found.append(reached.wait(10))

    def steps():
        yield work

    reached, found = threading.Event(), []
    wait(ring[0].spawn(steps(), 0))
    assert found == [True]

import pytest

from gossip_mpi._transport.pace import Pace

MEGABYTE = 1 << 20


def burst(pace, start, seconds_each, late=0.0):
    for _ in range(4):
        pace.posted(start, receiving=True)
    for part in range(4):
        pace.ended(start + late + (part + 1) * seconds_each, MEGABYTE, receiving=True)


@pytest.mark.parametrize("late", [0.0, 5.0])
def test_a_pause_is_what_the_link_needs_for_the_socket_buffer(late):
    pace = Pace()
    assert pace.patience(1.0) == 0
    burst(pace, 0.0, 0.04, late)
    assert pace.patience(10.0) == pytest.approx(0.015)


def test_a_new_transfer_is_polled_at_once():
    pace = Pace()
    burst(pace, 0.0, 0.04)
    pace.posted(10.0, receiving=False)
    assert pace.patience(10.0) == 0


def test_one_fast_burst_ends_long_pauses():
    pace = Pace()
    burst(pace, 0.0, 0.04)
    burst(pace, 1.0, 0.0004)
    assert pace.patience(10.0) == pytest.approx(0.00015)


def test_a_transfer_that_queues_behind_another_is_not_hurried():
    pace = Pace()
    burst(pace, 0.0, 0.04)
    pace.posted(9.0, receiving=False)
    pace.posted(10.0, receiving=False)
    assert pace.patience(10.0) == pytest.approx(0.015)

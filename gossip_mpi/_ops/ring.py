"""Times the link from each rank to the next, with all of them in use at once, as in training."""

import time
from typing import NamedTuple

import numpy as np

from gossip_mpi._job import runtime
from gossip_mpi._ops.everyone import allgather_objects
from gossip_mpi._ops.survival import atomic
from gossip_mpi._transport.channel import Channel

_WHAT = "the measurement of the links"
_BYTES = 1 << 15, 1 << 23
# A shorter trip says more about a rate limiter's burst, or TCP's slow start, than about the link.
_SECONDS, _ROUND_TRIPS = 0.08, 4


class Hop(NamedTuple):
    # In seconds, and in bytes a second.
    round_trip: float
    bandwidth: float


@atomic
def measuring_the_links() -> list[Hop]:
    """Every rank calls this, and gets the same list, which has a hop for each replica."""
    with runtime.across_replicas():
        channel = runtime.world().open_channel(3)
    channel.timed = True

    def trips(size: int) -> np.ndarray:
        """For each hop, the seconds of the whole trip, and those that its second half took."""
        seconds = allgather_objects(_trip(channel, size), _WHAT)
        # A replica's ranks may share a link, so they start together, and the last one counts.
        whole, second_half = np.reshape(seconds, (-1, runtime.replica_size(), 2)).max(1).T
        return np.array([whole, np.roll(second_half, -1)])

    pings = np.min([trips(0)[0] for _ in range(3)], 0)
    enough, size = _SECONDS + _ROUND_TRIPS * pings, _BYTES[0]
    while True:
        # A trip that is long enough has also used up the burst that a rate limiter lets through.
        if size == _BYTES[1] or (trips(size)[0] - pings >= enough).any():
            # Take the faster of two trips, as any one may be delayed by chance, that one included.
            whole, second_half = np.min([trips(size) for _ in range(2)], 0)
            if size == _BYTES[1] or (whole - pings > 0.75 * enough).any():
                break
        size *= 2
    # The second half leaves out handshakes, and what a limiter has saved up between two trips. But
    # a network may carry both halves side by side.
    seconds = np.maximum.reduce([second_half, (whole - pings) / 2, pings / 2])
    return list(map(Hop, pings.tolist(), (size / 2 / seconds).tolist()))


@runtime.across_replicas()
def _trip(channel: Channel, size: int) -> tuple[float, float]:
    """Sends `size` bytes to the next rank, in two halves.

    Returns the seconds until it acknowledges them, and those between the halves that came here.
    """
    world = runtime.world()
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    # Random, as a tunnel may compress.
    halves = [np.random.default_rng(half).bytes(size // 2) for half in range(2)]
    arrivals = [channel.receive(np.ones(len(half), np.uint8), before, 0) for half in halves]
    rest = [channel.send(b"", before, 1), channel.send(b"", before, 2, after=arrivals)]
    # The clock starts once the receiver is ready, so that a late rank is no slow link.
    world.wait([channel.receive(bytearray(), after, 1)], _WHAT)
    began = time.perf_counter()
    sends = [channel.send(half, after, 0) for half in halves]
    world.wait([channel.receive(bytearray(), after, 2), *sends], _WHAT)
    seconds = time.perf_counter() - began
    world.wait(rest, _WHAT)
    return seconds, arrivals[1].done_at - arrivals[0].done_at

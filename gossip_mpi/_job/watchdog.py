"""Finds out why a wait does not end.

A rank that has waited a moment sends a probe to the peer of each unfinished transfer. The peer
ignores it if it has posted the matching send or receive or is still computing, and answers if it
has left or failed. If the peer is itself waiting, it passes the probe on. A probe that returns to
its sender proves a deadlock.
"""

import functools
import time
from collections import defaultdict
from typing import Any

from gossip_mpi._job.place import Place
from gossip_mpi._transport import notes
from gossip_mpi._transport.channel import Activity, Channel, Route, Task, Transfer

_LISTEN_SECONDS = 0.04


class Watchdog:
    def __init__(self, world: Place) -> None:
        self._world = world
        self._tell = functools.partial(notes.send, world.progress)
        self._listened, self._probes_sent = 0.0, 0
        self.reset()

    def reset(self) -> None:
        """Forgets all about the other ranks."""
        self._passed_on: dict[tuple[int, int | None], int] = {}
        self._unwanted: dict[Channel, set[tuple[int, int]]] = defaultdict(set)
        # When each peer last said that it is waiting too, and when it last answered a ping.
        self.held_up: dict[int, float] = defaultdict(float)
        self.answered: dict[int, float] = defaultdict(float)

    def ping(self, peer: int) -> None:
        self._tell(peer, kind="ping")

    def probe(self, activity: Activity, transfers: list[Transfer]) -> None:
        self._probes_sent += 1
        self._pass_on([], self._probes_sent, activity, transfers)

    def abandon(self, channel: Channel, sends: list[Transfer]) -> None:
        """Has the messages of a closed channel received and dropped, or they would never match."""
        for peer, tag, _ in {send.route for send in sends}:
            self._tell(peer, kind="unwanted", tag=tag)
        for peer, tag in self._unwanted.pop(channel, ()):
            notes.discard(self._world.progress, (peer, tag))

    def listen(self) -> None:
        if time.monotonic() - self._listened < _LISTEN_SECONDS:
            return
        self._listened = time.monotonic()
        self._world.progress.look_for_faults()
        self._world.progress.settled()
        for source, fields in notes.receive(self._world.progress):
            getattr(self, "_on_" + fields.pop("kind"))(source, **fields)

    def _pass_on(
        self, path: list[Any], serial: int, activity: Activity, transfers: list[Transfer]
    ) -> None:
        for transfer in transfers:
            hop = [self._world.rank, activity, transfer.route, transfer.index]
            self._tell(transfer.route.peer, kind="probe", path=[*path, hop], serial=serial)

    def _on_probe(self, source: int, path: list[Any], serial: int) -> None:
        world = self._world
        _, fields, (_, tag, sending), index = path[-1]
        channel, left, waiting = world.channel_of(tag), world.left, world.waiting
        # The rank's own thread adds work without the lock, before it waits or leaves.
        world.progress.take_in()
        if channel and channel.posted[Route(source, tag, not sending)] > index:
            return
        if channel and channel.closed:
            self._fail(path[-1:], channel.closed)
        elif channel and channel.served:
            return
        elif tag in world.progress.tasks:
            self._tell(source, kind="held_up")
            self._follow(path, serial, Activity(*fields), [world.progress.tasks[tag][0]], tag)
        elif left:
            activity = Activity(*fields)
            self._fail(
                path[-1:],
                f"rank {source} waited in {activity.what} for rank {world.rank}, which has left "
                f"the job after {world.steps_taken} optimizer steps. {activity.cure}",
            )
        elif waiting:
            self._tell(source, kind="held_up")
            self._follow(path, serial, *waiting, None)

    def _follow(
        self,
        path: list[Any],
        serial: int,
        activity: Activity,
        items: list[Transfer | Task],
        task_tag: int | None,
    ) -> None:
        world = self._world
        origin, _, route, index = path[0]
        transfers = world.blocking(items)
        if origin == world.rank and any(
            (list(t.route), t.index) == (route, index) for t in transfers
        ):
            self._fail(path, self._describe_cycle(path))
        elif self._passed_on.get((origin, task_tag)) != serial:
            self._passed_on[origin, task_tag] = serial
            # The lowest rank that is really waiting finds the cycle; the others need not.
            if origin <= world.rank or task_tag is not None:
                self._pass_on(path, serial, activity, transfers)

    @staticmethod
    def _describe_cycle(path: list[Any]) -> str:
        first_in: dict[Activity, str] = {}
        for rank, fields, (peer, _, _), _ in path:
            activity = Activity(*fields)
            first_in.setdefault(
                activity, f"rank {rank} is in {activity.what} and needs rank {peer}"
            )
        cures = " ".join(dict.fromkeys(activity.cure for activity in first_in))
        return f"ranks wait for each other: {'; '.join(first_in.values())}. {cures}"

    def _fail(self, hops: list[Any], reason: str) -> None:
        for rank, _, (_, tag, _), _ in hops:
            self._tell(rank, kind="failure", tag=tag, reason=reason)

    def _on_held_up(self, source: int) -> None:
        self.held_up[source] = time.monotonic()

    def _on_ping(self, source: int) -> None:
        self._tell(source, kind="pong")

    def _on_pong(self, source: int) -> None:
        self.answered[source] = time.monotonic()

    def _on_failure(self, source: int, tag: int, reason: str) -> None:
        if channel := self._world.channel_of(tag):
            channel.close(reason)

    def _on_unwanted(self, source: int, tag: int) -> None:
        channel = self._world.channel_of(tag)
        if channel and channel.closed:
            notes.discard(self._world.progress, (source, tag))
        elif channel:
            self._unwanted[channel].add((source, tag))

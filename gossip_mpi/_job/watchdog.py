"""Finds out why a wait does not end.

A rank that has waited a moment sends a probe to the peer of each unfinished transfer. The peer
ignores it if it has posted the matching send or receive or is still computing, and answers if it
has left or failed. If the peer is itself waiting, it passes the probe on. A probe that returns to
its sender proves a deadlock.
"""

from __future__ import annotations

import json
import time
from collections import defaultdict
from typing import Any

from gossip_mpi._job.place import CONTROL_TAG, Place
from gossip_mpi._transport.channel import Activity, Channel, Route, Task, Transfer
from gossip_mpi._transport.library import MPI

_LISTEN_SECONDS = 0.04


def _cures(activities: list[Activity]) -> str:
    return " ".join(dict.fromkeys(activity.cure for activity in activities))


class Watchdog:
    def __init__(self, world: Place) -> None:
        self._world = world
        self._listened = 0.0
        self._probes_sent = 0
        self._housekeeping: list[MPI.Request] = []
        self.reset()

    def reset(self) -> list[MPI.Request]:
        """Forgets all about the other ranks, and returns the requests that were in flight."""
        self._passed_on: dict[tuple[int, int | None], int] = {}
        self._unwanted: dict[Channel, set[tuple[int, int]]] = defaultdict(set)
        # When each peer last said that it is waiting too, and when it last answered a ping.
        self.held_up: dict[int, float] = defaultdict(float)
        self.answered: dict[int, float] = defaultdict(float)
        abandoned, self._housekeeping = self._housekeeping, []
        return abandoned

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
            self.discard(peer, tag)

    def discard(self, peer: int, tag: int) -> None:
        status, progress = MPI.Status(), self._world.progress
        everywhere = [(comm, tag) for comm in progress.comms]
        with progress.guard():
            for comm, own in everywhere if tag == MPI.ANY_TAG else [progress.locate(tag)]:
                while message := comm.Improbe(peer, own, status):
                    self._housekeeping.append(message.Irecv(bytearray(status.Get_count())))

    def settled(self) -> bool:
        self._world.progress.test(self._housekeeping)
        self._housekeeping = [request for request in self._housekeeping if request]
        return not self._housekeeping

    def listen(self) -> None:
        if time.monotonic() - self._listened < _LISTEN_SECONDS:
            return
        self._listened = time.monotonic()
        self._world.progress.look_for_faults()
        self.settled()
        status = MPI.Status()
        while message := self._world.comm.Improbe(MPI.ANY_SOURCE, CONTROL_TAG, status):
            text = bytearray(status.Get_count())
            message.Recv(text)
            fields = json.loads(text)
            getattr(self, "_on_" + fields.pop("kind"))(status.Get_source(), **fields)

    def _tell(self, peer: int, **fields: Any) -> None:
        text = json.dumps(fields).encode()
        with self._world.progress.guard():
            self._housekeeping.append(self._world.comm.Isend(text, peer, CONTROL_TAG))

    def _pass_on(
        self, path: list[Any], serial: int, activity: Activity, transfers: list[Transfer]
    ) -> None:
        for transfer in transfers:
            hop = [self._world.rank, activity, transfer.route, transfer.index]
            self._tell(transfer.route.peer, kind="probe", path=[*path, hop], serial=serial)

    def _on_probe(self, source: int, path: list[Any], serial: int) -> None:
        world = self._world
        _, fields, (_, tag, sending), index = path[-1]
        channel = world.channel_of(tag)
        if channel and channel.posted[Route(source, tag, not sending)] > index:
            return
        if channel and channel.closed:
            self._fail(path[-1:], channel.closed)
        elif channel and channel.served:
            return
        elif tag in world.progress.tasks:
            self._tell(source, kind="held_up")
            self._follow(path, serial, Activity(*fields), [world.progress.tasks[tag][0]], tag)
        elif world.left:
            activity = Activity(*fields)
            self._fail(
                path[-1:],
                f"rank {source} waited in {activity.what} for rank {world.rank}, which has left "
                f"the job after {world.steps_taken} optimizer steps. {activity.cure}",
            )
        elif waiting := world.waiting:  # Read once, since the rank's own thread clears it.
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
        return f"ranks wait for each other: {'; '.join(first_in.values())}. {_cures([*first_in])}"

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
            self.discard(source, tag)
        elif channel:
            self._unwanted[channel].add((source, tag))

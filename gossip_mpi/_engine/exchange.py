"""Takes the buckets through a round: writes, checks, sends and finishes them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from gossip_mpi._engine.flags import Answers, Flags
from gossip_mpi._engine.layout import Bucket
from gossip_mpi._engine.low_rank import Factors
from gossip_mpi._engine.mixer import Closing, Inputs, Mixer, RankMixer, Round
from gossip_mpi._engine.packing import Flat
from gossip_mpi._engine.schedule import Turn
from gossip_mpi._engine.trace import span
from gossip_mpi._job.ending import UNEVEN_STEPS_CURE
from gossip_mpi._transport.channel import Activity, Task


class Writer(Protocol):
    def message(self, bucket: Bucket, z: Flat, flags: Flags, *, compare: bool = False) -> None:
        """Writes the bucket's message into `z`, or compares the two. It changes nothing else."""


class Finisher(Protocol):
    def finish(self, bucket: Bucket, inputs: Inputs, z: Flat | None = None) -> Flags:
        """Updates the bucket, and in the same pass writes its next message into `z`."""

    def restrict(self, used: bytes) -> None:
        """Leaves out the parameters that no rank has used."""


@dataclass
class Tally:
    """The seconds that an optimizer has waited for messages, and that any were on their way."""

    waited: float = 0.0
    in_flight: float = 0.0
    last_arrival: float = 0.0


class Exchange:
    def __init__(self, rounds: Mixer | Factors, name: str, tally: Tally) -> None:
        mixer = rounds if isinstance(rounds, Mixer) else rounds.mixer
        self._tally, self._opened = tally, 0.0
        self.mixer, self._name = mixer, name
        self.layout, self.wire, self._begin = rounds.layout, rounds.wire, rounds.begin
        self.round: Round | None = None
        # The buckets that the round carries, in the places of those that the mixer knows.
        self.fragment = self.layout.buckets
        # Those that have been sent, with what the passes that wrote them have found.
        self.sent: dict[Bucket, Flags] = {}
        # Whether the last `publish` found that a bucket had changed since it was sent.
        self.resent = False
        # This rank's note in the last round that has ended, and those that it heard.
        self.notes: tuple[Sequence[float], dict[int, Sequence[float]]] = (), {}
        # Where only a GPU knows whether a message is finite, the host need not wait to hear.
        self._background = mixer if isinstance(mixer, RankMixer) and mixer.on_device else None
        self._verdict: Task | None = None

    def open(self, turn: Turn) -> Round:
        """Begins this round, unless that is done already."""
        if not self.round:
            self._announce(turn.step)
            self.fragment = self.layout.fragments[turn.fragment]
            self.round = self._begin(turn)
            self._opened = time.monotonic()
            self.round.listen()
        return self.round

    def send_early(self, bucket: Bucket, writer: Writer) -> bool:
        """Sends a provisional bucket if the round carries it. Returns False in place of waiting."""
        assert self.round
        if bucket is not self.fragment[bucket.index]:
            return True
        if not self.mixer.are_done(self.round.busy(bucket := self.layout.buckets[bucket.index])):
            return False
        # The last bucket has nothing to hide behind, and the user's own code comes next.
        aside = self.mixer.writes_aside(bucket) and len(self.sent) + 1 < len(self.fragment)
        with span("send"):
            if not aside:
                self._join()
            # It is tested when it is computed again.
            flags = self._write(bucket, writer, Flags(wanted=False, aside=aside))
            self.round.send(bucket, flags if aside else None)
        return True

    def publish(self, writer: Writer, closing: Closing, *, ahead: bool = False) -> list[Bucket]:
        """Makes the message final, or else returns the buckets in which it is not finite.

        If it leaves `ahead` of the step that mixes it in, `verify` may return those instead.
        """
        assert self.round
        self._join()
        wire, found = self.wire, {}
        early = [bucket for bucket in self.layout.buckets if bucket in self.sent]
        for bucket in [bucket for bucket in self.layout.buckets if bucket not in self.sent]:
            self.mixer.wait(self.round.busy(bucket))
            with span("send"):
                found[bucket] = self._write(bucket, writer, Flags())
                self.round.send(bucket)
        if ahead and self._background:
            self._close_if_finite(self.round, closing, found)
            return []
        # Users edit gradients after backward in ways that leave no trace.
        with span("send"):
            for bucket in early:
                sent, found[bucket] = wire.blank(bucket, self.round.outbox(bucket)), Flags()
                writer.message(self.fragment[bucket.index], sent, found[bucket], compare=True)
        if broken := self._broken(found, Answers(found.values())):
            return broken
        stale = [b for b in early if not (wire.in_place and found[b].repeats(self.sent[b]))]
        for bucket in stale:
            self.mixer.wait(self.round.busy(bucket))
            with span("send"):
                self._write(bucket, writer, Flags())
        self._close(self.round, closing, stale)
        self.resent, self._note = bool(stale), closing.note
        return []

    def messages(self) -> Iterator[tuple[Bucket, Flat]]:
        """What this rank has sent in the round that is open."""
        assert self.round
        for bucket, slot in zip(self.fragment, self.layout.buckets, strict=True):
            yield bucket, self.wire.read(slot, self.round.outbox(slot))

    def verify(self) -> list[Bucket]:
        """The buckets that a GPU has found not to be finite. Call it before the round's end."""
        verdict, self._verdict = self._verdict, None
        if not verdict:
            return []
        self.mixer.wait([verdict])
        return verdict.result

    def collect(self, finisher: Finisher, *, sends_soon: bool) -> None:
        """Finishes each bucket as it arrives."""
        assert self.round
        ending = self.round
        for bucket, inputs in self._arrivals(finisher):
            if sends_soon:
                ending.recycle(bucket)
            with span("mix"):
                finisher.finish(self.fragment[bucket.index], inputs)
        self._count(ending)

    def relay(self, finisher: Finisher, closing: Closing, turn: Turn) -> list[Bucket]:
        """As `collect`, and sends each bucket of the next round at once, so the link stays busy.

        It returns the ones that are not finite, unsent, or on a GPU leaves that to `verify`.
        """
        assert self.round
        ending, wire = self.round, self.wire
        arrivals = self._arrivals(finisher)
        found: dict[Bucket, Flags] = {}
        following = self._begin(turn)
        if self.mixer.interruptible:
            self.mixer.wait([item for b in self.layout.buckets for item in following.busy(b)])
        if not self._background:
            self._close(following, closing)
        self._note = closing.note
        with following.defer_sends():
            for bucket, inputs in arrivals:
                ending.recycle(bucket)
                self.mixer.wait(following.busy(bucket))
                with span("mix"):
                    z = wire.blank(bucket, following.outbox(bucket))
                    found[bucket] = finisher.finish(self.fragment[bucket.index], inputs, z)
                    wire.seal(bucket, z, following.outbox(bucket))
                if self._background or all(flags.finite for flags in found.values()):
                    with span("send"):
                        following.send(bucket)
        self._count(ending)
        self._announce(turn.step)
        self.round, self._opened = following, time.monotonic()
        if self._background:
            self._close_if_finite(following, closing, found)
            return []
        return self._broken(found, Answers(found.values()))

    def _close(self, round: Round, closing: Closing, stale: Sequence[Bucket] = ()) -> None:
        round.close(closing._replace(stale=bytes(b in stale for b in self.layout.buckets)))

    def _close_if_finite(self, round: Round, closing: Closing, found: dict[Bucket, Flags]) -> None:
        """What has been sent stays provisional until the GPU answers, and for good if need be."""
        assert self._background
        answers, self._note = Answers(found.values()), closing.note

        def decide() -> list[Bucket]:
            if not (broken := self._broken(found, answers)):
                self._close(round, closing)
            return broken

        self._verdict = self._background.once_open(answers, decide)

    def _broken(self, found: dict[Bucket, Flags], answers: Answers) -> list[Bucket]:
        answers.fetch()
        return [self.fragment[bucket.index] for bucket, flags in found.items() if not flags.finite]

    def _arrivals(self, finisher: Finisher) -> Iterator[tuple[Bucket, Inputs]]:
        """Waits for the first bucket. If this round is to fail, it has failed by then."""
        assert self.round
        arrivals = self.round.arrivals()
        first = list(itertools.islice(arrivals, 1))
        finisher.restrict(self.round.used)
        self.notes, self.round, self.sent = (self._note, self.round.notes), None, {}
        return itertools.chain(first, arrivals)

    def _count(self, ended: Round) -> None:
        tally, arrival = self._tally, ended.arrived_at()
        tally.in_flight += max(0.0, arrival - max(self._opened, tally.last_arrival))
        tally.last_arrival = max(arrival, tally.last_arrival)
        tally.waited, self.mixer.waited = tally.waited + self.mixer.waited, 0.0

    def _announce(self, step: int) -> None:
        self.mixer.activity = Activity(f"step {step} of {self._name}", UNEVEN_STEPS_CURE)

    def _write(self, bucket: Bucket, writer: Writer, flags: Flags) -> Flags:
        assert self.round
        outbox = self.round.outbox(bucket)
        z = self.wire.blank(bucket, outbox)
        writer.message(self.fragment[bucket.index], z, flags)
        self.wire.seal(bucket, z, outbox)
        self.sent[bucket] = flags
        return flags

    def _join(self) -> None:
        for flags in self.sent.values():
            flags.join()

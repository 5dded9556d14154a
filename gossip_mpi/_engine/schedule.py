"""What travels at which step. Steps count from 0, and a *round* is one exchange of a fragment."""

from __future__ import annotations

from typing import NamedTuple


class Turn(NamedTuple):
    """A round's place in the schedule."""

    # Which of the topology's matrices mixes it. Each fragment counts through them by itself.
    number: int
    # The optimizer's step that mixes the message in.
    step: int
    fragment: int
    # Rounds that are in flight together have different *lanes*, each with buffers of its own.
    lane: int


class Schedule(NamedTuple):
    mix_every: int = 1
    average_every: int | None = None
    fragments: int = 1
    # A message leaves as a step ends, and is mixed in so many steps later. With 0, in that step.
    delay: int = 0

    @property
    def period(self) -> int:
        """The steps between two exchanges of a parameter."""
        return self.mix_every * self.fragments

    @property
    def lanes(self) -> int:
        return max(1, -(-self.delay // self.mix_every))

    def mixes(self, step: int) -> bool:
        return (step + 1) % self.mix_every == 0

    def averages(self, step: int) -> bool:
        """Whether this step ends with the exact average."""
        return bool(self.average_every and (step + 1) % self.average_every == 0)

    def turn(self, step: int, later: int = 0) -> Turn:
        """The first round that ends in this step or after it, or so many rounds later."""
        count = step // self.mix_every + later
        number, fragment = divmod(count, self.fragments)
        return Turn(number, (count + 1) * self.mix_every - 1, fragment, count % self.lanes)

    def in_flight(self, step: int) -> list[Turn]:
        """The rounds whose messages have left when this step begins."""
        turns = (self.turn(step, later) for later in range(self.lanes))
        return [turn for turn in turns if turn.step - self.delay < step]

    @property
    def relays(self) -> bool:
        """Whether the step that mixes in a fragment's message also sends its next one."""
        return self.delay == self.period

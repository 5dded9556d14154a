"""Which steps mix. Steps count from 0, and a *round* is one exchange between neighbors."""

from __future__ import annotations

from typing import NamedTuple


class Schedule(NamedTuple):
    mix_every: int = 1
    average_every: int | None = None
    # Whether a message is sent as the round before it ends, and not in the step that mixes it in.
    delayed: bool = False

    def mixes(self, step: int) -> bool:
        return (step + 1) % self.mix_every == 0

    def averages(self, step: int) -> bool:
        """Whether this step ends with the exact average."""
        return bool(self.average_every and (step + 1) % self.average_every == 0)

    def round_of(self, step: int) -> tuple[int, int]:
        """The number of the round that this step belongs to, and the step that ends it."""
        number = step // self.mix_every
        return number, (number + 1) * self.mix_every - 1

"""What a pass has found out about the numbers that it wrote, also later or on a GPU."""

from __future__ import annotations

import cmath
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from gossip_mpi._engine import native
from gossip_mpi._engine.native import Findings
from gossip_mpi._engine.vector import DIFFERS, NOT_FINITE
from gossip_mpi._transport.streams import Reading


class Sums:
    """The squares and the digest of each tensor, from its rows in any number of loops."""

    def __init__(self) -> None:
        self.squares: dict[Tensor, float] = defaultdict(float)
        self.digests: dict[Tensor, int] = defaultdict(int)
        # Those of which no loop has seen some part.
        self.incomplete: set[Tensor] = set()

    def __contains__(self, owner: Tensor) -> bool:
        return owner in self.squares and owner not in self.incomplete

    def add(self, owners: Sequence[Tensor], found: Findings) -> None:
        """`owners` names the tensor of each row."""
        for owner, digest, squares in zip(itertools.cycle(owners), found.digests, found.squares):
            self.digests[owner] += digest
            self.squares[owner] += squares


class Flags:
    """What a pass found out about its message. A GPU's findings come through `Answers`."""

    def __init__(
        self, *, wanted: bool = True, aside: bool = False, measured: Sums | None = None
    ) -> None:
        """Unless they are `wanted`, a pass may save itself the tests.

        With `aside`, its compiled loops run on another thread. This is then their gate. Several
        passes may add to the same `measured`.
        """
        self.bits, self.wanted, self._aside = 0, wanted, aside
        self.on_device: list[Tensor] = []
        self.measured = measured or Sums()
        self._digest = 0
        self._running: list[Future[None]] = []

    @property
    def finite(self) -> bool:
        return not self.bits & NOT_FINITE

    def repeats(self, written: Flags) -> bool:
        """Whether this pass, which compared, came to the message that an earlier one wrote."""
        return not self.bits & DIFFERS and self._digest == written._digest

    def run(self, loop: Callable[[], Findings], memory: object, measured: list[Tensor]) -> None:
        """`memory` is kept alive meanwhile. If the loop measures, give its rows' parameters."""

        def take(_: object) -> None:
            found = loop()
            self.bits |= found.flags
            self._digest = (self._digest + sum(found.digests)) % (1 << 64)
            self.measured.add(measured, found)

        if self._aside:
            self._running.append(native.side_thread().submit(take, memory))
        else:
            take(memory)

    def query(self) -> bool:
        return all(loop.done() for loop in self._running)

    def join(self) -> None:
        for loop in self._running:
            loop.result()

    def note(self, finding: bool | complex) -> None:
        """Takes in whether a part of the message differs, or the sum of its numbers."""
        if isinstance(finding, bool):
            self.bits |= DIFFERS * finding
        elif not cmath.isfinite(finding):
            self.bits |= NOT_FINITE


class Answers:
    """Findings on their way from a GPU into their flags. It serves as a gate too."""

    def __init__(self, many: Iterable[Flags]) -> None:
        kinds: dict[Hashable, list[tuple[Flags, Tensor]]] = {}
        for flags in many:
            for finding in flags.on_device:
                kinds.setdefault((finding.device, finding.dtype), []).append((flags, finding))
        self._readings = {
            Reading(torch.stack([finding for _, finding in kind])): [flags for flags, _ in kind]
            for kind in kinds.values()
        }

    def query(self) -> bool:
        return all(reading.query() for reading in self._readings)

    def fetch(self) -> None:
        """The last comes first, so that the host waits only once."""
        for reading, owners in reversed(self._readings.items()):
            for flags, finding in zip(owners, reading.values(), strict=True):
                flags.note(finding)

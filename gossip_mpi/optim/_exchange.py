"""What the engine asks of a way to move buckets between ranks."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from gossip_mpi._engine.trace import UNOBSERVED, span
from gossip_mpi._job import runtime
from gossip_mpi._job.ending import UNEVEN_STEPS_CURE
from gossip_mpi._transport.channel import Activity, Link, Task, Transfer
from gossip_mpi.optim._layout import Block, Bucket, Layout

# After the buckets' tags come these.
CLOSING, RELEASE = 0, 1


class Exchange(ABC):
    """One round is: `open`, `send` for each bucket, `commit`, then `arrivals`.

    What `send` hands over is provisional, and no rank uses any of it before `commit`. From
    `arrivals` on, `readers` and `outgoing` refer to the next round.
    """

    # Whether a bucket that is sent before `commit` starts to travel.
    gains_from_early = True

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.world = runtime.world()
        self.channel = self.world.open_channel(len(layout.buckets) + 2)
        self.channel.buckets = len(layout.buckets)
        self.activity = Activity("building an optimizer")
        reason = (
            f"rank {self.world.rank} has dropped its optimizer while another rank goes on "
            f"stepping. {UNEVEN_STEPS_CURE}"
        )
        weakref.finalize(self, self.channel.close_soon, reason).atexit = False

    def link(self, purpose: int) -> Link:
        return Link(self.channel, len(self.layout.buckets) + purpose)

    def wait(self, items: Sequence[Transfer | Task]) -> None:
        with UNOBSERVED if all(item.done for item in items) else span("wait"):
            self.world.wait(items, self.activity)

    def gains_from_relay(self) -> bool:
        """Whether `pass_on` is possible and worth it."""
        return False

    def pass_on(self, bucket: Bucket, number: int) -> None:
        """During `arrivals`, sends for the next round, as final, a bucket that has arrived."""
        raise NotImplementedError

    @abstractmethod
    def open(self, number: int) -> None:
        """Begins the round that uses step `number` of the topology."""

    @abstractmethod
    def readers(self, bucket: Bucket) -> Sequence[Transfer | Task]:
        """What must be done before the bucket's outgoing buffer may be written."""

    @abstractmethod
    def outgoing(self, block: Block) -> Tensor:
        """Where this rank's message goes."""

    @abstractmethod
    def send(self, bucket: Bucket) -> None: ...

    @abstractmethod
    def commit(self, stale: list[Bucket], resend: Callable[[Bucket], None], rate: float) -> None:
        """Makes the message final. `rate` is the α of the lazy weights (1 − α)I + αW."""

    @abstractmethod
    def arrivals(self) -> Iterator[Bucket]:
        """Each bucket once its inputs are there. A rank's failure raises before the first."""

    @abstractmethod
    def pull(self, block: Block) -> Tensor:
        """Wz − z for a block of a bucket that has arrived, in at least float32."""

    @abstractmethod
    def in_flight(self) -> Sequence[Transfer | Task]:
        """What this rank still has to receive in the round."""

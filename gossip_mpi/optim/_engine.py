"""Runs one round of mixing for any rule: builds, checks, sends and finishes the buckets."""

from __future__ import annotations

import cmath
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gossip_mpi._engine.trace import span
from gossip_mpi._job.ending import UNEVEN_STEPS_CURE
from gossip_mpi._transport.channel import Activity
from gossip_mpi.errors import GossipError
from gossip_mpi.optim._exchange import Exchange
from gossip_mpi.optim._layout import Block, Bucket

# Writes a block's message into a flat tensor, changing nothing else.
Write = Callable[[Block, Tensor], None]
# Updates a block from its Wz − z.
Finish = Callable[[Block, Tensor], None]

# With more than these still on their way, the next round would only take bandwidth from them.
_LEAD_BUCKETS = 3


class Engine:
    def __init__(self, exchange: Exchange, name: str) -> None:
        self.exchange = exchange
        self.layout = exchange.layout
        self.is_open = False
        self.sent_early: set[Bucket] = set()
        self.resent = False
        self._name = name
        # What `relay` has written of the next message, and has not sent.
        self._prepared: list[Bucket] | None = None
        # Each block leaves a sum and a flag on its device, so that a step reads them all at once.
        self._sums: dict[Block, Tensor] = {}
        self._differs: dict[Block, Tensor] = {}
        self._reports = []
        for slab in self.layout.slabs:
            dtype = torch.float32 if slab.wire == torch.float16 else slab.wire
            sums = torch.zeros(len(slab.blocks), dtype=dtype, device=slab.device)
            differs = torch.zeros_like(sums, dtype=torch.uint8)
            self._sums.update(zip(slab.blocks, sums, strict=True))
            self._differs.update(zip(slab.blocks, differs, strict=True))
            self._reports.append((slab.blocks, sums, differs))

    def open(self, number: int, step: int) -> None:
        """Posts the receives of the round that ends in `step`, unless that is done already."""
        if not self.is_open:
            self.exchange.activity = Activity(f"step {step} of {self._name}", UNEVEN_STEPS_CURE)
            self.exchange.open(number)
            self.is_open = True

    def send_early(self, bucket: Bucket, write: Write) -> bool:
        """Sends a provisional bucket, unless that would mean waiting."""
        if not all(reader.done for reader in self.exchange.readers(bucket)):
            return False
        self.sent_early.add(bucket)
        self._send(bucket, write, measure=False)
        return True

    def publish(self, write: Write, rate: float = 1.0, instead: Write | None = None) -> bool:
        """Makes the neighbors' copy of the message final.

        If it is not finite, sends `instead` and returns False, or raises if there is none.
        """
        early, self.sent_early = self.sent_early, set()
        prepared, self._prepared = self._prepared, None
        for bucket in self.layout.buckets if prepared is None else ():
            if bucket not in early:
                self._send(bucket, write)
        for bucket in early:
            self._compare(bucket, write)
        changed, broken = self._read_reports()
        stale = [b for b in self.layout.buckets if b in early and not changed.isdisjoint(b.blocks)]
        self.resent = bool(stale)
        skipped = bool(broken and instead)
        if broken and instead:
            write, stale = instead, self.layout.buckets
            for bucket in stale:
                self._compare(bucket, write)
            _, broken = self._read_reports()
        if broken:
            raise self._not_finite(broken)
        # These wait for the check, since `relay` may have declared the round final already.
        for bucket in prepared or ():
            with span("send"):
                self.exchange.send(bucket)
        self.exchange.commit(stale, lambda bucket: self._send(bucket, write, measure=False), rate)
        return not skipped

    def arrivals(self) -> Iterator[Bucket]:
        """Waits for the first bucket. If this round is to fail, it has failed by then."""
        arrivals = self.exchange.arrivals()
        return itertools.chain(list(itertools.islice(arrivals, 1)), arrivals)

    def collect(self, finish: Finish, arrivals: Iterator[Bucket] | None = None) -> None:
        """Calls `finish` with each block and its Wz − z, as the buckets arrive."""
        for bucket in arrivals or self.exchange.arrivals():
            with span("mix"):
                for block in bucket.blocks:
                    finish(block, self.exchange.pull(block))
        self.is_open = False

    def relay(self, finish: Finish, write: Write, number: int) -> None:
        """As `collect`, and writes the message of round `number` while each block is in cache.

        Where the link is what a step waits for, that message starts to leave as this round nears
        its end, so that the link does not run dry in between. `publish` does the rest.
        """
        exchange, unsent = self.exchange, []
        hurry, lead = exchange.gains_from_relay(), _LEAD_BUCKETS
        arrivals = self.arrivals()
        if exchange.world.recovery.enabled:
            # All has arrived. A loss can cut any wait short, so none may follow the first change.
            exchange.wait([r for bucket in self.layout.buckets for r in exchange.readers(bucket)])
            lead = len(self.layout.buckets)
        for bucket in arrivals:
            exchange.wait(exchange.readers(bucket))
            with span("mix"):
                for block in bucket.blocks:
                    finish(block, exchange.pull(block))
                    self._write(block, write, exchange.outgoing(block), True)
            unsent.append(bucket)
            if hurry and len(self.layout.buckets) - bucket.index - 1 <= lead:
                # No closing message can take these back.
                hurry = not self._read_reports()[1]
                while hurry and unsent:
                    with span("send"):
                        exchange.pass_on(unsent.pop(0), number)
        self.is_open, self._prepared = False, unsent

    def _send(self, bucket: Bucket, write: Write, *, measure: bool = True) -> None:
        self.exchange.wait(self.exchange.readers(bucket))
        with span("send"):
            for block in bucket.blocks:
                self._write(block, write, self.exchange.outgoing(block), measure)
            self.exchange.send(bucket)

    def _write(self, block: Block, write: Write, out: Tensor, measure: bool) -> None:
        if out.dtype == block.slab.dtype:
            write(block, out)
        else:
            write(block, block.scratch("work"))
            out.copy_(block.scratch("work"))
        if measure:
            # A sum is finite only if every term is, and far cheaper than asking each.
            total = self._sums[block]
            torch.sum(out, 0, dtype=total.dtype, out=total)

    def _compare(self, bucket: Bucket, write: Write) -> None:
        for block in filter(len, bucket.blocks):
            again = block.scratch("work", block.slab.wire)
            self._write(block, write, again, True)
            sent = self.exchange.outgoing(block).view(torch.uint8)
            torch.amax(again.view(torch.uint8).bitwise_xor_(sent), 0, out=self._differs[block])

    def _read_reports(self) -> tuple[set[Block], list[Block]]:
        changed, broken = set(), []
        for blocks, sums, differs in self._reports:
            report = torch.stack([sums, differs.to(sums.dtype)], dim=1).tolist()
            for block, (total, differ) in zip(blocks, report, strict=True):
                if differ:
                    changed.add(block)
                if not cmath.isfinite(total):
                    broken.append(block)
        return changed, broken

    def _not_finite(self, broken: list[Block]) -> GossipError:
        world = self.exchange.world
        where = "a value that is not finite"
        cure = "Lower the rate or clip, or pass nonfinite='skip' to drop such gradients."
        params = [param for block in broken for param in block.params]
        if not all(param.isfinite().all() for param in params):
            where = "parameters that are not finite"
        elif any(block.slab.wire == torch.float16 != block.slab.dtype for block in broken):
            cure += " If values exceed 65504, use wire_dtype=torch.bfloat16."
        reason = (
            f"rank {world.rank} has {where} in {self.exchange.activity.what}, and no other rank "
            f"has mixed it in. {cure}"
        )
        self.exchange.channel.close(reason)
        world.raised = True
        return GossipError(reason)

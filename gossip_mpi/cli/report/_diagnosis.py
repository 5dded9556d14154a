"""Works out from run logs who is slow, and how much of the exchange was hidden."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from gossip_mpi._run_log.log_format import RankLog

_SLOW_RANK, _SLOW_LINK = 1.25, 2.0
# A delay below this share of a step is not worth naming.
_MATTERS = 0.05


@dataclass
class Rank:
    """Seconds and bytes for one step."""

    seconds: float
    computing: float
    waiting: float
    in_flight: float
    sent: float
    waiting_for: dict[int, float]
    received: dict[int, float]

    @property
    def hidden(self) -> float | None:
        return max(0.0, 1 - self.waiting / self.in_flight) if self.in_flight else None


def ranks(logs: dict[int, RankLog]) -> dict[int, Rank]:
    summaries = {}
    for rank, log in logs.items():
        # The first steps also set things up.
        records = log.records[min(2, len(log.records) // 2) :]
        steps = max(1, sum(record["steps"] for record in records))
        waits: dict[int, float] = defaultdict(float)
        received: dict[int, float] = defaultdict(float)
        for record in records:
            for peer, (nbytes, _) in record["received"].items():
                received[int(peer)] += nbytes / steps
            for peer, seconds in record["waiting_for"].items():
                waits[int(peer)] += seconds / steps
        summaries[rank] = Rank(
            seconds=sum(record["seconds"] for record in records) / steps,
            # The median leaves out an evaluation now and then.
            computing=median(r["computing"] / max(1, r["steps"]) for r in records),
            waiting=sum(record["waiting"] for record in records) / steps,
            in_flight=sum(record["in_flight"] for record in records) / steps,
            sent=sum(flow[0] for r in records for flow in r["sent"].values()) / steps,
            waiting_for=dict(waits),
            received=dict(received),
        )
    return summaries


def link_rates(logs: dict[int, RankLog]) -> dict[tuple[int, int], float]:
    """Bytes a second from one rank to another, slowest first.

    The end that is ready first also counts its wait for the other, so the faster reading is true.
    """
    readings = defaultdict(list)
    for rank, log in logs.items():
        for record in log.records:
            for end in ("sent", "received"):
                for peer, (nbytes, seconds) in record[end].items():
                    link = (rank, int(peer)) if end == "sent" else (int(peer), rank)
                    readings[link, end].append(nbytes / max(seconds, 1e-6))
    rates: dict[tuple[int, int], float] = {}
    for (link, _), values in readings.items():
        rates[link] = max(rates.get(link, 0.0), float(np.median(values)))
    return dict(sorted(rates.items(), key=lambda item: item[1]))


def consensus_distances(logs: dict[int, RankLog]) -> dict[int, float]:
    """At each step for which every rank has a sketch."""
    sketches: dict[tuple[int, int], dict[int, list[float]]] = defaultdict(dict)
    for rank, log in logs.items():
        for record in log.records:
            if "sketch" in record:
                sketches[record["step"], record["size"]][rank] = record["sketch"]
    return {
        step: float(np.sqrt(np.array(list(found.values()), float).var(axis=0).sum()))
        for (step, size), found in sorted(sketches.items())
        if len(found) == size
    }


def findings(logs: dict[int, RankLog]) -> list[str]:
    summaries = ranks(logs)
    delays = [*_slow_ranks(logs, summaries), *_slow_links(link_rates(logs), summaries)]
    return [
        *(delays or ["No rank and no link is much slower than the others."]),
        _overlap(list(summaries.values())),
        *_gaps(logs),
    ]


def _slow_ranks(logs: dict[int, RankLog], summaries: dict[int, Rank]) -> Iterator[str]:
    times = sorted(summary.computing for summary in summaries.values())
    usual = times[(len(times) - 1) // 2]
    for rank, own in summaries.items():
        if own.computing > max(_SLOW_RANK * usual, usual + _MATTERS * own.seconds):
            yield (
                f"Rank {rank} on {logs[rank].header['host']} is slow: it computes for "
                f"{1000 * own.computing:.1f} ms a step, and a typical rank for {1000 * usual:.1f}."
            )


def _slow_links(rates: dict[tuple[int, int], float], summaries: dict[int, Rank]) -> Iterator[str]:
    usual = list(rates.values())[len(rates) // 2] if rates else 0
    # Handshakes queue in a slow direction and so slow the other, which makes the two one finding.
    named = set()
    for (source, target), rate in rates.items():
        receiver = summaries.get(target)
        if not receiver or (target, source) in named:
            continue
        waited = receiver.waiting_for.get(source, 0)
        # If the transfer does not explain the wait, the neighbor is late and the link is not.
        explains = receiver.received.get(source, 0) > rate * waited / 2
        if rate * _SLOW_LINK < usual and explains and waited > _MATTERS * receiver.seconds:
            named.add((source, target))
            low, high = sorted((source, target))
            yield (
                f"The link between ranks {low} and {high} is slow: it carries "
                f"{rate * 8e-6:.0f} Mbit/s, and a typical link {usual * 8e-6:.0f}. Rank {target} "
                f"waits {1000 * waited:.1f} ms a step for rank {source}."
            )


def _overlap(summaries: list[Rank]) -> str:
    in_flight = sum(summary.in_flight for summary in summaries)
    waiting = sum(s.waiting for s in summaries) / max(sum(s.seconds for s in summaries), 1e-9)
    share = f"Ranks waited for their neighbors for {waiting:.0%} of the time."
    if not in_flight:
        return f"No message was sent, as with one rank or shared memory, so none is hidden. {share}"
    hidden = sum((summary.hidden or 0) * summary.in_flight for summary in summaries) / in_flight
    return f"{hidden:.0%} of the exchange was hidden behind computation. {share}"


def _gaps(logs: dict[int, RankLog]) -> Iterator[str]:
    size = max(logs.values(), key=lambda log: log.header["time"]).header["size"]
    if missing := [rank for rank in range(size) if rank not in logs]:
        yield (
            f"There is no log of rank {_some(missing)}, so there is no consensus distance. If "
            "hosts have disks of their own, copy all logs into one directory."
        )
    ends = {rank: log.records[-1]["step"] for rank, log in logs.items() if rank < size}
    if len(set(ends.values())) > 1:
        first = [rank for rank, end in ends.items() if end == min(ends.values())]
        yield (
            f"The log of rank {_some(first)} ends first, at step {min(ends.values())}; others go "
            f"on to step {max(ends.values())}."
        )
    if damaged := [rank for rank, log in logs.items() if log.damaged_lines]:
        yield f"The log of rank {_some(damaged)} has cut or damaged lines, which were left out."


def _some(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[:8])) + (" and more" if numbers[8:] else "")

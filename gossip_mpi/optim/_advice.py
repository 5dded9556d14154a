"""Chooses a method from measurements, for `Auto` and the doctor.

Mixing more always saves steps, and costs no time while it hides behind computation. So the choice
is the most that the links carry within a step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gossip_mpi._engine.codecs import BITS
from gossip_mpi._engine.packing import BLOCK
from gossip_mpi._ops.ring import Hop
from gossip_mpi._step import drift
from gossip_mpi.optim import _isotropic
from gossip_mpi.topology import Topology, hierarchical

# The share of a step for which a link may be busy: with delayed messages, and with an all-reduce,
# which only the backward pass can hide.
_BUSY, BUSY_IF_EXACT = 0.95, 0.3
# What a round costs for each peer beyond its numbers, in headers and acknowledgements over TCP.
_HEADER_BYTES = 640
# Fragments of whole matrices differ in length, and all are sent as long as the longest.
_PADDING = 1.05
# The share of the steps' time that the isotropic step's matrix products may take, and the longest
# period that is chosen for their sake. A longer one would cost final loss.
_OUTER_WORK, _LONGEST_FOR_WORK = 0.08, 12
# Ranks are in one site if their link is so many times as fast as the slowest.
_SITE = 8
# Gossip between sites must mix so many times as often as the exact mean to do as well.
_GOSSIP_NEEDS = 3
# More would be mostly handshakes. Each message in flight also has buffers of its own.
_MOST_FRAGMENTS = 64
# A choice stands until the links could carry so many times as much.
_SPARE = 1.4
# Above this skew, steps on a rank's own data do more harm than good. Ranks then only accumulate,
# unless a gradient would have to wait for over so many steps.
_STRONG_SKEW, _MOST_ACCUMULATED = 0.4, 32
# The work for each number of a matrix grows with its directions.
_MOST_DIRECTIONS = 32
# Beyond this period no method that we know comes near all-reduce's loss, and beyond this one none
# does on such data.
_LONG_PERIOD, _SHORT_WAIT = 24, 8


class Measurements(NamedTuple):
    # The trained numbers, their bytes, and the seconds of a step without any exchange.
    numbers: int
    nbytes: int
    seconds: float
    # From each rank to the next.
    hops: Sequence[Hop]
    one_host: bool = False
    # Whether the optimizer can take the mean gradient, and whether the ranks' data weighs the same.
    exact: bool = True
    even: bool = True
    # Whether the optimizer's steps do not grow with the gradient, as Adam's do not.
    scale_free: bool = True
    # Whether the model starts near its goal: most of it is frozen, or its rate is very low.
    fine_tunes: bool = False
    # Whether the drift correction is on, which takes a part of the link.
    corrects: bool = False
    # The share of a rank's gradient that lastingly sets it apart.
    skew: float = 0.0
    # Whether the model looks up tokens.
    embeds: bool = False
    # The seconds that the isotropic step takes for the whole model, and a typical matrix's numbers.
    outer_seconds: float = 0.0
    matrix: int = 1
    # The rows and columns of all matrices together, and the numbers of all other parameters.
    sides: int = 0
    vectors: int = 0

    @property
    def all_reduce_seconds(self) -> float:
        slowest = min((hop.bandwidth for hop in self.hops), default=math.inf)
        return 2 * (self.nbytes / slowest + max((hop.round_trip for hop in self.hops), default=0))


class Choice(NamedTuple):
    """The method that Auto picked. It is JSON-serializable, for checkpoints."""

    method: str
    options: dict[str, Any]
    # The ranks of a site, which average exactly with each other.
    site: int = 1

    def topology(self, size: int) -> Topology | str:
        name = self.options.get("topology", "complete")
        return hierarchical(name, size, self.site) if self.site > 1 else name

    @property
    def period(self) -> int:
        options = self.options
        return options.get("sync_every") or options.get("mix_every", 1) * options.get(
            "fragments", 1
        )

    def bits_a_step(self, job: Measurements) -> float:
        """For each weight. The exact mean outdoes all."""
        bits = int((self.options.get("compression") or "int32")[3:])
        if directions := self.options.get("directions"):
            return bits * (directions * job.sides + job.vectors) / job.numbers
        return bits / self.period if self != EXACT else 64

    def call(self, **more: str) -> str:
        """`more` are further arguments, as text."""
        texts = {name: repr(value) for name, value in self.options.items()} | more
        if self.site > 1:
            graph = texts["topology"]
            texts["topology"] = f"gm.topology.hierarchical({graph}, gm.size(), {self.site})"
        arguments = ["optimizer", *(f"{name}={text}" for name, text in texts.items())]
        return f"gm.optim.{self.method}({', '.join(arguments)})"


EXACT = Choice("AverageGradients", {})


class _Route(NamedTuple):
    """The steps for which a round keeps the slowest link busy."""

    per_byte: float
    headers: float

    def steps(self, nbytes: float) -> float:
        return nbytes * self.per_byte + self.headers


def choose(job: Measurements) -> Choice:
    step = max(job.seconds, 1e-6)
    if job.one_host or job.all_reduce_seconds <= BUSY_IF_EXACT * step:
        if job.exact:
            return EXACT
        # On a graph that is not symmetric, the lightest rank would slow the mixing of all.
        topology = "one-peer-exponential" if job.even else "base-2"
        return Choice("AdaptWithCombine", {"topology": topology, "match_rate": True})

    size, slowest = len(job.hops), min(hop.bandwidth for hop in job.hops)
    ends = [rank for rank, hop in enumerate(job.hops) if hop.bandwidth < _SITE * slowest]
    sites = [(b - a) % size or size for a, b in zip([*ends[-1:], *ends], ends, strict=False)]
    widest = max(sites) if len(ends) > 1 else 1
    # Each rank sends its message and its share of the mean, and those of a site share one way out.
    peers = widest * (size - widest)
    to_all = _Route(2 * peers / size / slowest / step, peers * _HEADER_BYTES / slowest / step)
    # Ranks with other tokens differ strongly at first, but outer steps soon cure that. And a
    # language model bears late gradients badly.
    strong = job.skew > _STRONG_SKEW and not job.embeds
    if job.exact and strong and (accumulating := _accumulating(job, to_all)):
        return accumulating
    mean = _outer_steps(job, ["int8", "int4", "int2"], to_all, hops=2)
    # Signs are coarse, and worth it only where they shorten a long period.
    if mean.options.get("isotropic") and mean.period > _isotropic.LONG:
        mean = _outer_steps(job, ["int2", "int1"], to_all, hops=2)
    if not (widest > 1 and job.even and set(sites) == {widest} and ends[0] == widest - 1):
        return mean
    # Or a site takes its mean, which is not compressed, and gossips as one.
    inside = min(hop.bandwidth for rank, hop in enumerate(job.hops) if rank not in ends)
    parts = 1 + job.scale_free
    local = 2 * parts * job.nbytes / inside
    to_one = _Route(parts / slowest / step, widest * _HEADER_BYTES / slowest / step)
    gossip = _outer_steps(job, ["int8", "int4"], to_one, hops=1, local=local / step)
    if gossip.period * (1 if len(sites) == 2 else _GOSSIP_NEEDS) >= mean.period:
        return mean
    return Choice("DiLoCo", {"topology": "one-peer-exponential"} | gossip.options, widest)


def _accumulating(job: Measurements, route: _Route) -> Choice | None:
    """Gradients that mostly cancel need 4 bits. Each step sends as much of them as it hides."""
    latency = 2.5 * max(hop.round_trip for hop in job.hops) / max(job.seconds, 1e-6)
    room = (_BUSY - route.headers) / route.per_byte
    if room <= 0:
        return None
    sizes = _sizes(job, ["int8", "int4"])
    compression = min(sizes, key=lambda name: math.ceil(sizes[name] / room))
    fragments = math.ceil(sizes[compression] / room)
    options: dict[str, Any] = {"compression": compression} if compression else {}
    # A few directions of all matrices in every step train better than whole ones in turns.
    numbers = job.numbers * (room - latency / route.per_byte) / sizes["int4"]
    directions = min(int(numbers - job.vectors) // job.sides, _MOST_DIRECTIONS) if job.sides else 0
    if fragments > 2 and directions > 0:
        return Choice("AverageGradients", {"directions": directions, "delay": 1} | options)
    delay = _delay(route.steps(sizes[compression] / fragments) + latency)
    if (fragments := max(fragments, delay)) > _MOST_ACCUMULATED:
        return None
    return Choice("AverageGradients", {"fragments": fragments, "delay": delay} | options)


def _sizes(job: Measurements, compressions: list[str]) -> dict[str | None, int]:
    """The bytes of the model as it is, and in each of these forms."""
    padded = job.numbers + BLOCK
    return {n: BITS[n].nbytes(padded) if n else job.nbytes for n in (None, *compressions)}


def _delay(steps: float) -> int:
    """For a message that takes so many steps. A late one costs more than a short wait does."""
    return max(1, math.ceil(steps - 0.15))


def _outer_steps(
    job: Measurements, compressions: list[str], route: _Route, hops: int, local: float = 0.0
) -> Choice:
    """The freshest exchange that stays hidden, and then the most bits that it has room for.

    All times here are in steps. `local` is a site's for its mean.
    """
    step = max(job.seconds, 1e-6)
    # A hop begins with a handshake.
    latency = (0.5 + hops) * max(hop.round_trip for hop in job.hops) / step
    # SGD's own steps are as long as under all-reduce, and fine-tuning begins near its goal. A push
    # would overshoot for both.
    pushes = job.scale_free and not job.fine_tunes
    work = pushes * min(job.outer_seconds / step / _OUTER_WORK, _LONGEST_FOR_WORK)
    least = max(1 + job.scale_free, local / _BUSY, latency, work)
    correction = job.corrects * drift.BITS.nbytes(job.numbers + BLOCK) / 2
    padding = _PADDING if pushes else 1
    plans = []
    for compression, nbytes in _sizes(job, compressions).items():
        # The isotropic step needs whole matrices, but a long period gains more from less delay.
        most = (1.5 if compression == "int1" else 1) * job.numbers // job.matrix
        for fragments in range(1, min(_MOST_FRAGMENTS, max(2, int(most))) + 1):
            travel = route.steps((padding * nbytes + correction) / fragments)
            period = fragments * math.ceil(max(travel / _BUSY, least / fragments))
            delay = min(_delay(travel + local / fragments + latency), period)
            # A step of delay costs about as much final loss as two steps of the period.
            plans.append((period + 2 * delay, -nbytes, -fragments, period, delay, compression))
    _, _, fragments, period, delay, compression = min(plans, key=lambda plan: plan[:3])
    options = {"sync_every": period, "fragments": -fragments, "delay": delay}
    outer = {"isotropic": True} if pushes else {"outer_lr": 1, "outer_momentum": 0}
    outer |= {"match_rate": True} if job.scale_free else {}
    return Choice("DiLoCo", options | outer | ({"compression": compression} if compression else {}))


def growth(current: Choice, new: Choice, job: Measurements) -> float:
    """How many times as much the new choice sends."""
    return new.bits_a_step(job) / current.bits_a_step(job)


def still_suits(current: Choice, best: Choice, job: Measurements) -> bool:
    """Whether the present method would be the choice on links a little faster or slower."""

    def on_links(factor: float) -> Choice:
        hops = [hop._replace(bandwidth=hop.bandwidth * factor) for hop in job.hops]
        return choose(job._replace(hops=hops))

    # A link that is too slow stalls every step, while one with room to spare costs little.
    factors = np.geomspace(1 / _SPARE, 1.15, 16)
    # A slower link may get a shorter period with a longer delay, so the two ends are not enough.
    lowest, *_, highest = sorted(on_links(float(factor)).bits_a_step(job) for factor in factors)
    same = current.method == best.method and current.site == best.site
    return (same or EXACT in (current, best)) and lowest <= current.bits_a_step(job) <= highest


def cost(choice: Choice) -> str:
    """What a link that is too slow for any method will cost, or nothing."""
    if choice.method == EXACT.method and choice.period > _SHORT_WAIT:
        return (
            ". The ranks' data differs so much that they only exchange gradients. Each waits for "
            f"up to {choice.period} steps, so expect to need more epochs than under all-reduce."
        )
    if choice.period <= _LONG_PERIOD:
        return ""
    # A fit to the GPT of docs/slow-links.md.
    above = 5.1 * math.log2(choice.period / 11)
    return (
        f". Ranks can then mix only once in {choice.period} steps. Trained from scratch, expect a "
        f"final loss about {above:.0f}% above all-reduce's. More gradient accumulation, or fewer "
        "trained weights as with LoRA, would lower that."
    )


def reason(job: Measurements) -> str:
    if job.one_host:
        return "all ranks share a host"
    step = f"a step takes {job.seconds:.3g} s"
    slowest = min(hop.bandwidth for hop in job.hops)
    return (
        f"{step}, and the model takes {job.nbytes / slowest:.3g} s on the slowest link "
        f"({slowest * 8e-6:.1f} Mbit/s, round trip {max(job.hops).round_trip * 1e3:.1f} ms)"
    )

"""Lays out the report: one HTML page that loads nothing else."""

from __future__ import annotations

import base64
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

import numpy as np

from gossip_mpi._run_log.log_format import RankLog
from gossip_mpi.cli._output import figure
from gossip_mpi.cli.report import _diagnosis

_MOST_POINTS = 400
_MOST_VALUES = 24
_LINKS_SHOWN = 10
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff;
  max-width: 70rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
ul { background: #eef3fa; border-radius: .5rem; padding: 1rem 2rem }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr));
  gap: 1.5rem }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
.table { overflow-x: auto } table { border-collapse: collapse; overflow-wrap: normal }
th, td { text-align: right; padding: .2rem .8rem; border-bottom: 1px solid #d5dbe5 }
"""


def page(title: str, logs: dict[int, RankLog], findings: list[str]) -> str:
    header = max(logs.values(), key=lambda log: log.header["time"]).header
    last = max(log.records[-1]["step"] for log in logs.values())
    summary = f"{header['algorithm']} on {header['topology']}, {header['size']} ranks, {last} steps"
    ranks = _diagnosis.ranks(logs)
    rows = [
        [
            rank,
            logs[rank].header["host"],
            f"{1000 * own.computing:.1f}",
            f"{1000 * own.waiting:.1f}",
            f"{own.sent / 1e6:.3g}",
            "" if own.hidden is None else f"{own.hidden:.0%}",
        ]
        for rank, own in ranks.items()
    ]
    head = "rank", "host", "computing, ms", "waiting, ms", "sent, MB", "hidden"
    links = [[*link, f"{rate * 8e-6:.0f}"] for link, rate in _diagnosis.link_rates(logs).items()]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style>",
        f"<h1>{escape(title)}</h1><p>{escape(summary)}</p>",
        "<ul>" + "".join(f"<li>{escape(finding)}</li>" for finding in findings) + "</ul>",
        '<div class="plots">',
        *(_embedded(caption, axes) for caption, axes in _plots(logs, ranks)),
        "</div>",
        _table("A step on each rank", head, rows),
        _table("Slowest links", ("from rank", "to rank", "Mbit/s"), links[:_LINKS_SHOWN]),
    ]
    return "\n".join(parts) + "\n"


def _plots(logs: dict[int, RankLog], ranks: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    values: dict[str, list[tuple[int, float]]] = defaultdict(list)
    seconds, sent = [], []
    for record in (record for log in logs.values() for record in log.records):
        step, steps = record["step"], max(1, record["steps"])
        for name, value in record["values"].items():
            if value is not None:
                values[name].append((step, value))
        seconds.append((step, 1000 * record["seconds"] / steps))
        sent.append((step, sum(flow[0] for flow in record["sent"].values()) / 1e6 / steps))
    for name in list(values)[:_MOST_VALUES]:
        yield f"{name}: mean and range over ranks", _series(values[name], "")
    if distances := _diagnosis.consensus_distances(logs):
        axes = _series(list(distances.items()), "")
        axes.set_ylim(bottom=0)
        yield "Consensus distance, estimated", axes
    yield "Time of a step: mean and range over ranks", _series(seconds, "ms")
    if any(megabytes for _, megabytes in sent):
        yield "Sent in a step: mean and range over ranks", _series(sent, "MB")

    axes = _axes("rank", "ms a step")
    computing = [1000 * own.computing for own in ranks.values()]
    axes.bar(list(ranks), computing, label="computing")
    axes.bar(
        list(ranks), [1000 * r.waiting for r in ranks.values()], bottom=computing, label="waiting"
    )
    axes.figure.legend(loc="outside upper right", ncols=2, frameon=False)
    yield "Where the time goes", axes

    waits = [(peer, r, 1000 * s) for r, own in ranks.items() for peer, s in own.waiting_for.items()]
    if waits:
        axes = _axes("waits for this neighbor", "this rank")
        peers, waiters, ms = zip(*waits, strict=True)
        size = max(4, (170 / (1 + max(*peers, *waiters))) ** 2)
        dots = axes.scatter(peers, waiters, size, ms, marker="s", vmin=0, cmap="Oranges", ec="0.7")
        axes.figure.colorbar(dots, label="ms a step")
        ends = -0.5, max(*peers, *waiters) + 0.5
        axes.set(xlim=ends, ylim=ends[::-1])
        axes.yaxis.get_major_locator().set_params(integer=True)
        yield "Who waits for whom", axes


def _axes(xlabel: str, ylabel: str) -> Any:
    axes = figure(6, 3.2).add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _series(points: list[tuple[int, float]], unit: str) -> Any:
    steps, values = np.array(sorted(points), float).T
    starts = np.unique(steps, return_index=True)[1]
    starts = starts[:: -(-len(starts) // _MOST_POINTS)]
    counts = np.diff(starts, append=len(steps))
    x, mean = (np.add.reduceat(column, starts) / counts for column in (steps, values))
    axes = _axes("step", unit)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    axes.fill_between(x, low, high, alpha=0.25, linewidth=0)
    axes.plot(x, mean, marker="." if len(x) < 30 else "")
    if unit:
        axes.set_ylim(0, 1.05 * high.max() or 1)
    return axes


def _embedded(caption: str, axes: Any) -> str:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg")
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    text = escape(caption)
    return f'<figure><figcaption>{text}</figcaption><img alt="{text}" src="{source}"></figure>'


def _table(title: str, head: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "\n".join([line("th", head), *(line("td", row) for row in rows)])
    return f'<h2>{title}</h2><div class="table"><table>{body}</table></div>' if rows else ""

"""Sets several runs side by side."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import mean
from typing import Any

import numpy as np

from gossip_mpi.cli.report import _diagnosis, _page
from gossip_mpi.cli.report._summary import Run

# One step's loss is noisy, so a value's end is the mean of this share of its points.
_END = 0.05


def rows(runs: dict[str, Run]) -> list[list[Any]]:
    """A table with a column for each run, under a row of their names."""
    settings = _side_by_side([run.settings for run in runs.values()])
    differing = [row for row in settings if any(cell != row[1] for cell in row[2:])]
    return [["run", *runs], *differing, *_side_by_side([*map(_figures, runs.values())])]


def page(runs: dict[str, Run]) -> str:
    head, *body = rows(runs)
    findings = [f"{name}: {line}" for name, run in runs.items() for line in _findings(run)]
    return _page.document(
        f"{len(runs)} runs",
        _page.table("Settings that differ, and a rank's mean figures", head, body),
        _page.figures(_plots(runs)),
        _page.bullets(findings),
    )


def _side_by_side(columns: list[dict[str, Any]]) -> list[list[Any]]:
    names = dict.fromkeys(name for column in columns for name in column)
    return [[name, *(column.get(name, "-") for column in columns)] for name in names]


def _figures(run: Run) -> dict[str, Any]:
    ranks = run.ranks.values()
    figures = {
        "ranks": run.header["size"],
        "steps": run.last_step,
        "ms a step": f"{1000 * mean(own.seconds for own in ranks):.1f}",
        "of which waiting": f"{1000 * mean(own.waiting for own in ranks):.1f}",
        "MB a step": f"{mean(own.sent for own in ranks) / 1e6:.3g}",
        "seconds": f"{mean(own.all_seconds for own in ranks):.1f}",
        "MB sent": f"{mean(own.all_sent for own in ranks) / 1e6:.1f}",
    }
    for name, series in run.values.items():
        means = series.points()[1]
        figures[f"{name} at the end"] = f"{means[int((1 - _END) * len(means)) :].mean():.4g}"
    return figures


def _findings(run: Run) -> Iterator[str]:
    yield from _diagnosis.findings(run)
    if "settings" not in run.header:
        yield "Its log is of an earlier release, which counts only the bytes of buckets."


def _plots(runs: dict[str, Run]) -> Iterator[tuple[str, Any]]:
    for value in dict.fromkeys(value for run in runs.values() for value in run.values):
        plots = {unit: _page.new_axes(unit, "") for unit in ("steps", "seconds", "MB sent")}
        names = [name for name, run in runs.items() if value in run.values]
        for name in names:
            run = runs[name]
            steps, means, *_ = run.values[value].points()
            sums = run.elapsed.points(), run.all_megabytes.points()
            totals = (np.interp(steps, at, total) for at, total, *_ in sums)
            for axes, x in zip(plots.values(), (steps, *totals), strict=True):
                axes.plot(x, means, color=f"C{list(runs).index(name)}")
        for unit, axes in plots.items():
            axes.legend(axes.lines, names, frameon=False)
            yield f"{value} against {unit}", axes

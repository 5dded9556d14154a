"""Writes the tables and the plot of time_to_loss.py."""

import math
from statistics import mean

import numpy as np
import report
from loss_results import AUTO, COMPUTE
from matplotlib.ticker import LogLocator

NAMES = {
    "ddp16": "DistributedDataParallel, 16 bits",
    "decent_dp": "Decent-DP",
    "powersgd": "PowerSGD",
    "post_local_sgd": "post-local SGD",
    "torchft_diloco": "torchft's DiLoCo",
    "by hand": "gossip_mpi, set by hand",
    "Auto": "gossip_mpi, Auto",
    "compute": "the limit: compute alone",
}
STYLES = {
    "by hand": {"color": "black", "linewidth": 1, "marker": "."},
    "Auto": {"color": "black", "linewidth": 2.5, "marker": "o"},
    "compute": {"color": "gray", "linestyle": ":"},
}


def write(results, stem):
    lines = [*counts(results), ""]
    for link in results.links:
        lines += [*timings(results, link), ""]
    text = "\n".join(lines)
    print(text)
    stem.with_name(f"{stem.name}.md").write_text(text)
    if shaped := [
        name for name, link in results.links.items() if link["mbit"] and not link["latency_ms"]
    ]:
        plot(results, shaped).savefig(stem.with_name(f"{stem.name}.png"), dpi=110)


def counts(results):
    """A row for each call and rate."""
    equal, ddp_bytes = results.limit_steps(), results.bytes(results.ddp_call())
    rows = []
    for call, rate in sorted({(run["call"], run["rate"]) for run in results.counts}):
        runs = results.runs(call=call, rate=rate)
        steps = ", ".join(f"{results.steps_of(run):.0f}" for run in runs).replace("inf", "never")
        loss = mean(np.interp(equal, *zip(*run["curve"], strict=True)) for run in runs)
        fewer = ddp_bytes / max(1, results.bytes(call))
        rows.append([f"`{call}`", rate, f"{fewer:.1f}", steps, f"{loss:.3f}"])
    head = "call", "rate", "times fewer bytes", "steps for each seed", f"loss at step {equal:.0f}"
    return [str(results.setup), "", *report.table(head, rows)]


def timings(results, link):
    """A row for each timed call."""
    entry, rows = results.links[link], []
    ddp, limit = (results.seconds(link, call) for call in (results.ddp_call(), COMPUTE))
    for call in sorted(entry["calls"], key=lambda call: results.seconds(link, call)):
        (steps, ms), seconds = results.outcome(link, call), results.seconds(link, call)
        if call != AUTO and seconds == math.inf:
            continue
        name = f"Auto: `{entry['calls'][call]['choice']}`" if call == AUTO else f"`{call}`"
        ratios = f"{ddp / seconds:.2f}", f"{seconds / limit:.2f}"
        rows.append([name, f"{steps:.0f}", f"{ms:.1f}", f"{seconds:.1f}", *ratios])
    head = "call", "steps", "ms a step", "seconds", "speed / DDP", "time / limit"
    return [f"Link {link}, {entry['mbit'] or 'any'} Mbit/s", "", *report.table(head, rows)]


def plot(results, links):
    links = sorted(links, key=lambda link: results.links[link]["mbit"])
    rates = [results.links[link]["mbit"] for link in links]
    figure = report.figure_of(7.5, 4.6)
    axes = figure.add_subplot(xscale="log", yscale="log")
    winners = [results.winners(link) for link in links]
    for family, name in NAMES.items():
        seconds = [
            results.seconds(link, best[family]) if family in best else math.nan
            for link, best in zip(links, winners, strict=True)
        ]
        axes.plot(rates, seconds, label=name, **STYLES.get(family, {"marker": "."}))
    labels = [f"{rate:.3g} Mbit/s\nT = {link} C" for rate, link in zip(rates, links, strict=True)]
    axes.set_xticks(rates, labels)
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.set_xlabel("link; T is one float32 model's time on it, and C a step's compute")
    axes.set_ylabel(f"seconds to a validation loss of {results.setup['target']}")
    axes.set_title(f"A small transformer with AdamW, on {results.setup['ranks']} ranks")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure

"""Writes a benchmark's results as a Markdown table, JSON and a plot."""

import itertools
import json
import operator
from statistics import median


def step_times(rows, run, stem):
    settings = [(key, list(group)) for key, group in itertools.groupby(rows, _setting)]
    lines = []
    for title, group in settings:
        ms = {row["contender"]: median(row["step_ms"]) for row in group}
        turns = {row["contender"]: row["step_ms"] for row in group}
        ddp = turns.get("ddp", turns.get("ddp-16"))
        cells = []
        for row in group:
            name, times = row["contender"], row["step_ms"]
            exchange = ms.get("exchange-16" if name.endswith("-16") else "exchange")
            limit = exchange and "compute" in ms and max(ms["compute"], exchange)
            cells.append(
                [
                    name,
                    f"{ms[name]:.1f} ({min(times):.1f} to {max(times):.1f})",
                    f"{median(row['update_ms']):.1f}",
                    f"{median(row['cpu_ms']):.1f}",
                    # Round by round, since the machine's speed drifts.
                    f"{median(map(operator.truediv, ddp, times)):.2f}" if ddp else "",
                    f"{ms[name] / limit:.2f}" if limit else "",
                    ", ".join(f"{key}={value}" for key, value in row["settings"].items()),
                ]
            )
        head = ["contender", "ms a step", "in step()", "on a core"]
        head += ["speed / DDP", "time / limit", "settings"]
        lines += [title, "", *table(head, cells), ""]

    columns = min(3, len(settings))
    figure = figure_of(
        4.5 * columns, (1 + 0.3 * len(settings[0][1])) * -(-len(settings) // columns)
    )
    for place, (title, group) in enumerate(settings, start=1):
        axes = figure.add_subplot(-(-len(settings) // columns), columns, place)
        middle = [median(row["step_ms"]) for row in group]
        below = [m - min(row["step_ms"]) for m, row in zip(middle, group, strict=True)]
        above = [max(row["step_ms"]) - m for m, row in zip(middle, group, strict=True)]
        axes.barh([row["contender"] for row in group], middle, xerr=[below, above])
        axes.set_title(title.replace("; ", "\n"), fontsize="medium")
        axes.set_xlabel("ms a step")
        axes.invert_yaxis()
    write(stem, lines, {"run": run, "rows": rows}, figure)


def curves(lines, rows, metric, run, stem):
    figure = figure_of(6, 4)
    axes = figure.add_subplot(xlabel="seconds of training", ylabel=metric)
    for row in rows:
        axes.plot(row["seconds"], row[metric], marker=".", label=row["contender"])
    axes.legend()
    write(stem, lines, {"run": run, "rows": rows}, figure)


def table(head, rows):
    return ["| " + " | ".join(map(str, row)) + " |" for row in (head, ["---"] * len(head), *rows)]


def write(stem, lines, results, figure=None):
    text = "\n".join([", ".join(f"{k}: {v}" for k, v in results["run"].items()), "", *lines])
    print(text)
    save(stem, results)
    stem.with_name(f"{stem.name}.md").write_text(text + "\n")
    if figure:
        figure.savefig(stem.with_name(f"{stem.name}.png"), dpi=80)


def save(stem, results):
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_name(f"{stem.name}.json").write_text(json.dumps(results, indent=1) + "\n")


def figure_of(width, height):
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _setting(row):
    title = f"{row['model']} of {row['model_bytes'] / 1e6:.1f} MB, batch {row['batch']}"
    if row["mbit"] == "unshaped":
        title += "; unshaped links"
    elif row["mbit"]:
        wire = row["model_bytes"] * 8 / row["mbit"] / 1000
        title += f"; {row['mbit']:g} Mbit/s, so bytes/rate is {wire:.0f} ms"
    return title

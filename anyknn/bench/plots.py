"""Plots of search results. Each function returns None if there is nothing to draw."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from ..backends.registry import NAMES
from .case import Result

_BACKEND_COLORS = ("#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#f0e442")  # colour-blind safe


def plot_ratios(results: Sequence[Result]) -> Figure | None:
    """Draw one bar per case: the fastest other contender's time over anyknn's."""
    bars = [(result.case.name, result.ratio) for result in results if result.ratio]
    if not bars:
        return None
    names, ratios = zip(*bars, strict=True)
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colors = ["#009e73" if ratio >= 1 else "#d55e00" for ratio in ratios]
    axes.bar_label(axes.barh(range(len(bars)), ratios, color=colors), fmt="%.2fx", padding=3)
    axes.set_yticks(range(len(bars)), names, parse_math=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.set_xlabel("fastest other contender's time over anyknn's")
    return figure


def plot_times(results: Sequence[Result]) -> Figure | None:
    """Draw each contender's time against the row count, with one panel per series and column count."""
    panels = _group_results(results, "{series}\n{shape.columns} columns")
    panels = {title: group for title, group in panels.items() if len({r.shape.rows for r in group}) > 1}
    if not panels:
        return None
    names = list(dict.fromkeys(m.contender for r in results for m in r.measurements if m.best))
    figure, all_axes = _create_panels(list(panels))
    lines = {}
    for axes, group in zip(all_axes, panels.values(), strict=True):
        for index, name in enumerate(names):
            entries = ((r.shape.rows, m) for r in group for m in r.measurements if m.contender == name)
            if points := sorted((row_count, entry.seconds) for row_count, entry in entries if entry.best):
                style = "o-" if name == "auto" or name in NAMES else "x--"
                (lines[name],) = axes.loglog(*zip(*points, strict=True), style, color=f"C{index}")
        axes.set(xlabel="rows", ylabel="seconds")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    figure.legend(lines.values(), lines, loc="outside right center", fontsize=8)
    return figure


def plot_winners(results: Sequence[Result]) -> Figure | None:
    """Draw the fastest backend by shape, and the slowdown of "auto" where it selected another."""
    panels = _group_results([result for result in results if result.fastest_backend], "{series}")
    if not panels:
        return None
    colors = {name: _BACKEND_COLORS[i % len(_BACKEND_COLORS)] for i, name in enumerate(NAMES)}
    figure, all_axes = _create_panels(list(panels))
    winners = set()
    for axes, group in zip(all_axes, panels.values(), strict=True):
        rows, columns = sorted({r.shape.rows for r in group}), sorted({r.shape.columns for r in group})
        for result in group:
            x, y = columns.index(result.shape.columns), rows.index(result.shape.rows)
            winners.add(name := result.fastest_backend.contender)
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=colors[name], edgecolor="white"))
            if result.plan[0] not in (None, name) and result.subject.best:
                slowdown = result.subject.seconds / result.fastest_backend.seconds
                axes.text(x, y, f"{slowdown:.1f}x", ha="center", va="center", fontsize=8)
        axes.set_xticks(range(len(columns)), map(str, columns))
        axes.set_yticks(range(len(rows)), [f"{count:,}" for count in rows])
        axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5))
        axes.set(xlabel="columns", ylabel="rows")
    handles = [Patch(color=colors[name], label=name) for name in NAMES if name in winners]
    title = "Fastest backend. A number: auto chose\nanother, and took this much longer."
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), title=title, frameon=False)
    return figure


PLOTS = {"ratios": plot_ratios, "times": plot_times, "winners": plot_winners}


def _group_results(results: Sequence[Result], title_format: str) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for result in results:
        if series := getattr(result.case, "series", ""):
            groups[title_format.format(series=series, shape=result.shape)].append(result)
    return groups


def _create_panels(titles: list[str]) -> tuple[Figure, list[Any]]:
    column_count = math.ceil(math.sqrt(len(titles)))
    row_count = math.ceil(len(titles) / column_count)
    figure = Figure(figsize=(1.2 + 4 * column_count, 0.8 + 3 * row_count), dpi=90, layout="constrained")
    all_axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(titles))]
    for axes, title in zip(all_axes, titles, strict=True):
        axes.set_title(title, fontsize=10, parse_math=False)
    return figure, all_axes

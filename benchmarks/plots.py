"""The docs' plots of results. A line is the median of the seeds, and a band is their range."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from page import of_cell
from records import Record, Records
from regret import CURVE_POINTS
from scoring import allowed_sea_episodes
from suites import TABLES

_RULE_COLOURS = {"mex": "tab:blue", "ps": "tab:orange", "ucb": "tab:green"}


def draw(folder: Path, known: Records) -> None:
    for name, plot in {"deep-sea": _deep_sea, "regret": _regret}.items():
        plot(known).savefig(folder / f"{name}.png", dpi=100)


def _band(axes: Axes, x: Any, by_seed: np.ndarray, label: str, **look: Any) -> None:
    """`by_seed` is [seeds, points]."""
    (line,) = axes.plot(x, np.median(by_seed, axis=0), label=label.replace("`", ""), **look)
    axes.fill_between(x, by_seed.min(axis=0), by_seed.max(axis=0), color=line.get_color(), alpha=0.15, lw=0)
    axes.grid(alpha=0.3)


def _deep_sea(known: Records) -> Figure:
    """Methods that solve no sea share one line, at the episodes that they were allowed."""
    figure = Figure((9, 3.2), layout="constrained")
    axes, cells = figure.subplots(), TABLES["deep-sea"].cells
    sizes, failed = [int(row) for row in cells], []
    for method in cells[str(sizes[0])]:
        runs = {size: of_cell(known, "deep-sea", str(size), method) for size in sizes}
        figures = {size: [each.figure for each in cell] for size, cell in runs.items() if cell}
        label = f"{method.replace('`', '')} (run to size {max(figures, default=0)})"
        if any(math.isfinite(each) for cell in figures.values() for each in cell):
            _band(axes, list(figures), np.array(list(figures.values())).T, label, marker="o")
        elif figures:
            failed.append(label)
    allowed = [allowed_sea_episodes(size) for size in sizes]
    axes.plot(
        sizes, allowed, ":", color="grey", label="\n  ".join(["Episodes allowed. Never solved by:", *failed])
    )
    axes.set(xlabel="Size of the sea", ylabel="Episodes to solve DeepSea", ylim=(0, None), xticks=sizes)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _regret_curves(axes: Axes, title: str, by_method: dict[str, list[Record]]) -> None:
    for method, runs in by_method.items():
        if runs:
            colour = _RULE_COLOURS[method.strip("`").partition("-")[0]]
            curves = np.array([[0, *each.curve] for each in runs])
            _band(axes, [0, *CURVE_POINTS], curves, method, color=colour, ls="--" if "-mb" in method else "-")
    axes.set(title=title, xlabel="Episodes", ylabel="Total regret")
    if axes.lines:
        axes.legend()


def _regret(known: Records) -> Figure:
    figure, cells = Figure((9, 3.6), layout="constrained"), TABLES["agent-regret"].cells
    agents = [row for row in cells if row.startswith("`") and "inf" not in row]
    for axes, task in zip(figure.subplots(1, 2), cells[agents[0]], strict=True):
        _regret_curves(axes, task, {agent: of_cell(known, "agent-regret", agent, task) for agent in agents})
    return figure

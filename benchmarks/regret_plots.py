"""The pictures of the regret benchmark. Each curve is the mean over seeds."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from regret_rows import AGENT_EPISODES, DIMENSIONS, SLOPE_FROM, STATES, Run

COLOURS = {"mex": "tab:blue", "ps": "tab:orange", "ucb": "tab:green", "psrl": "black", "ucbvi": "grey"}
STYLES = {"eta-inf": ":", "narrow": "--", "pooled": "-."}

Rows = dict[str, list[Run]]


def draw(rows: Rows, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, plot in {"regret-finite": _finite, "regret-agents": _agents, "gec": _gec}.items():
        plot(rows).savefig(folder / f"{name}.png", dpi=90)


def _finite(rows: Rows) -> Figure:
    figure = Figure((10, 7), layout="constrained")
    titles = ("RiverSwim likelihood", "Revealing likelihood", "RiverSwim minimax", "RiverSwim average")
    for axes, title in zip(figure.subplots(2, 2).flat, titles, strict=True):
        _curves(axes, rows, f"finite {title} ", SLOPE_FROM)
        axes.set(title=title.replace(" ", ": "), xscale="log", yscale="log")
        (left, right), (bottom, _) = axes.dataLim.intervalx, axes.dataLim.intervaly
        axes.plot([left, right], bottom * np.sqrt([1, right / left]), color="silver", label="slope 1/2")
        axes.legend()
    return figure


def _agents(rows: Rows) -> Figure:
    figure = Figure((10, 7), layout="constrained")
    for pair, task in zip(figure.subplots(2, 2, sharey="row"), ("RiverSwim", "NoisySea"), strict=True):
        for axes, kind in zip(pair, ("-mf", "-mb"), strict=True):
            chosen = {name: runs for name, runs in rows.items() if kind in name}
            _curves(axes, chosen, f"agent {task} ", last=AGENT_EPISODES)
            axes.set(title=f"{task}: {'Q-networks' if kind == '-mf' else 'models'}")
        _curves(pair[1], rows, f"baseline {task} ", last=AGENT_EPISODES)
        for axes in pair:
            axes.legend()
    return figure


def _gec(rows: Rows) -> Figure:
    figure = Figure((10, 3.6), layout="constrained")
    for axes, (key, title) in zip(
        figure.subplots(1, 2, sharey=True),
        {"gec": "GEC, a lower bound", "gec_ratio": "Simplified ratio"}.items(),
        strict=True,
    ):
        for states, style in zip(STATES, ("o-", "x--"), strict=True):
            runs = [rows[f"linear states={states} dimension={dimension}"] for dimension in DIMENSIONS]
            means = [np.mean([run[key] for run in each]) for each in runs]
            axes.plot(DIMENSIONS, means, style, label=f"{states} states")
        bounds = [each[0]["bound"] for each in runs]
        axes.plot(DIMENSIONS, bounds, color="silver", label="twice the information gain")
        axes.set(title=title, xscale="log", yscale="log", xlabel="Feature dimension")
        axes.set_xticks(DIMENSIONS, map(str, DIMENSIONS))
        axes.set_xticks([], minor=True)
        axes.legend()
    return figure


def _curves(axes: Axes, rows: Rows, prefix: str, first: float = 0, last: float = np.inf) -> None:
    for name, runs in rows.items():
        if name.startswith(prefix):
            words = name.removeprefix(prefix).split()
            episodes, mean = np.array(runs[0]["episodes"]), np.mean([run["total"] for run in runs], axis=0)
            shown = (first <= episodes) & (episodes <= last)
            look = {"color": COLOURS[words[0].partition("-")[0]], "linestyle": STYLES.get(words[-1], "-")}
            axes.plot(episodes[shown], mean[shown], label=" ".join(words).replace("eta-inf", "η = ∞"), **look)
    axes.set(xlabel="Episodes", ylabel="Total regret")

"""A task's picture: evaluation and training returns, and where there are any, solved seeds and regret."""

import io
import textwrap
import warnings
from collections.abc import Callable
from typing import Final

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from mex_torch.report.estimates import Estimate, over_seeds
from mex_torch.report.results import Result
from mex_torch.settings.text import counted

Curve = tuple[np.ndarray, Estimate]

_POINTS = 60
_LEAST_EPISODES_A_POINT = 5
_COLOURS = [colormaps["tab10"](index) for index in range(10)]
_STYLES: Final = ("-", "--", ":", "-.")
_LONGEST_LABEL = 200
_DODGE = 0.025  # of the axis, between lone points that would otherwise cover each other


def picture(task: str, methods: dict[str, list[Result]], all_methods: list[str]) -> bytes:
    """A PNG. A method has the same colour in every picture."""
    panels: dict[tuple[str, str], Callable[[list[Result]], Curve]] = {
        ("Environment steps", "Evaluation return (IQM)"): _evaluations,
        ("Environment steps", "Training return (IQM)"): _training,
    }
    if any(runs[0].settings.goal != "none" for runs in methods.values()):
        panels = {("Environment steps", "Share of seeds that met the goal"): _solved} | panels
    if any(runs[0].total_regret is not None for runs in methods.values()):
        panels["Episodes", "Total regret (mean)"] = _regret
    labels = [_wrapped(_label(method, runs), 55) for method, runs in methods.items()]
    # Names are the user's, so a dollar sign is not TeX, and a letter that the font lacks is no cause to warn.
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        legend_height = 0.12 * sum(1 + label.count("\n") for label in labels)
        figure = Figure((5 * len(panels), 4.2 + legend_height), layout="constrained")
        figure.suptitle(_wrapped(task, 100))
        places = [all_methods.index(method) for method in methods]
        # Dashes differ too, so that curves that tie both show.
        looks = [Line2D([], [], color=_COLOURS[at % 10], linestyle=_STYLES[at % 4]) for at in places]
        for axes, ((across, up), curve) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
            for index, (runs, look) in enumerate(zip(methods.values(), looks, strict=True)):
                _draw(axes, *curve(runs), look, dodge=_DODGE * (len(looks) - 1 - index))
            if not any(len(np.asarray(line.get_xdata())) for line in axes.lines):
                axes.text(0.5, 0.5, "No episode ended", ha="center", transform=axes.transAxes)
            axes.set(xlabel=across, ylabel=up, xlim=(0, None))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
        figure.legend(looks, labels, loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return png.getvalue()


def _label(method: str, runs: list[Result]) -> str:
    cut = "; evaluation episodes cut short" if any(run.has_cut_curve for run in runs) else ""
    return f"{method} ({counted(len(runs), 'seed')}{cut})"


def _wrapped(name: str, width: int) -> str:
    return textwrap.fill(name if len(name) <= _LONGEST_LABEL else name[:_LONGEST_LABEL] + "…", width)


def _draw(axes: Axes, across: np.ndarray, estimate: Estimate, look: Line2D, dodge: float) -> None:
    colour = look.get_color()
    if len(across) == 1:
        across = across * (1 - dodge)
    marker = "o" if len(across) <= 12 and across[:1].all() else None  # a curve from zero needs no dots
    axes.plot(
        across, estimate.value, color=colour, linestyle=look.get_linestyle(), marker=marker, markersize=4
    )
    if len(across) == 1:
        axes.vlines(across, estimate.low, estimate.high, color=colour, alpha=0.3, linewidth=6)
    axes.fill_between(across, estimate.low, estimate.high, color=colour, alpha=0.18, linewidth=0)


def _solved(runs: list[Result]) -> Curve:
    """A staircase, with no band."""
    solved_at = np.array([run.steps for run in runs if run.solved], int)
    steps = np.unique([0, *(solved_at - 1), *solved_at, max(run.steps for run in runs)])
    share = (solved_at <= steps[:, None]).sum(axis=1) / len(runs)
    return steps, Estimate(share, share, share)


def _evaluations(runs: list[Result]) -> Curve:
    """At the steps where all that still ran were evaluated. One that has stopped keeps its final return."""
    steps = [
        step
        for step in sorted({step for run in runs for step in run.evaluations})
        if all(step in run.evaluations or step > run.steps for run in runs)
    ]
    scores = [[run.evaluations.get(step, run.final_return) for step in steps] for run in runs]
    return np.array(steps), over_seeds(np.array(scores, np.float64))


def _training(runs: list[Result]) -> Curve:
    """The mean of the episodes that ended in each stretch of steps. A stretch with none repeats the last."""
    last = max(run.steps for run in runs)
    fewest_episodes = min(len(run.episodes) * last // run.steps for run in runs)  # had all gone so far
    points = min(_POINTS, max(1, fewest_episodes // _LEAST_EPISODES_A_POINT))
    ends = np.linspace(0, last, points + 1)[1:]
    curves = np.full((len(runs), points), np.nan)
    for curve, run in zip(curves, runs, strict=True):
        stretches = np.split(run.episodes[:, 1], np.searchsorted(run.episodes[:, 0], ends, side="right"))
        for index, returns in enumerate(stretches[:points]):
            if len(returns):
                curve[index:] = returns.mean()
    has_all = ~np.isnan(curves).any(axis=0)
    return ends[has_all], over_seeds(curves[:, has_all])


def _regret(runs: list[Result]) -> Curve:
    totals = [np.append(0, run.total_regret) for run in runs if run.total_regret is not None]
    episodes = np.unique(np.linspace(0, min(map(len, totals)) - 1, 2 * _POINTS).round().astype(int))
    return episodes, over_seeds(np.array([total[episodes] for total in totals]), np.mean)

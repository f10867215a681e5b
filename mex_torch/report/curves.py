"""A task's picture: evaluation and training returns, and where there are any, successes and regret."""

import io
import textwrap
import warnings
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from mex_torch.report.estimates import Estimate, over_seeds
from mex_torch.report.results import Result
from mex_torch.report.tables import Cell
from mex_torch.settings.text import counted

Curve = tuple[np.ndarray, Estimate]

# With no date, so that the same runs give the same files.
FORMATS: dict[str, Any] = {"png": None, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
# A dollar sign in a name is not TeX. Journals refuse Type 3 fonts, which are the default.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "svg.hashsalt": ""}

_POINTS = 60
_LEAST_EPISODES_A_POINT = 5
_COLOURS = [colormaps["tab10"](index) for index in range(10)]
_STYLES: Final = ("-", "--", ":", "-.")
_LONGEST_LABEL = 200
_DODGE = 0.025  # of the axis, between lone points that would otherwise cover each other


class Panel(NamedTuple):
    """One kind of curve, for each method."""

    name: str  # in curves.csv
    across: str
    up: str
    curves: list[Curve]


def panels_of(methods: dict[str, list[Result]]) -> list[Panel]:
    everyone, steps = [run for runs in methods.values() for run in runs], "Environment steps"
    kinds = [
        (
            any(run.settings.goal != "none" for run in everyone),
            _solved,
            "solved",
            steps,
            "Share of seeds that met the goal",
        ),
        (True, _evaluations, "evaluation_return", steps, "Evaluation return (IQM)"),
        (
            any(run.success for run in everyone),
            _success,
            "success_rate",
            steps,
            "Evaluation success rate (IQM)",
        ),
        (True, _training, "training_return", steps, "Training return (IQM)"),
        (
            any(run.total_regret is not None for run in everyone),
            _regret,
            "total_regret",
            "Episodes",
            "Total regret (mean)",
        ),
    ]
    return [
        Panel(name, across, up, [*map(curve, methods.values())])
        for is_shown, curve, name, across, up in kinds
        if is_shown
    ]


def points(task: str, methods: Iterable[str], panels: list[Panel]) -> list[list[Cell]]:
    """Rows of curves.csv."""
    return [
        [task, method, panel.name, *map(float, point)]
        for panel in panels
        for method, (across, estimate) in zip(methods, panel.curves, strict=True)
        for point in zip(across, *estimate, strict=True)
    ]


def pictures(
    task: str, methods: dict[str, list[Result]], panels: list[Panel], all_methods: list[str]
) -> dict[str, bytes]:
    """By format. A method has the same colour in every picture."""
    labels = [_wrapped(_label(method, runs), 55) for method, runs in methods.items()]
    # Names are the user's, so a letter that the font lacks is no cause to warn.
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        legend_height = 0.12 * sum(1 + label.count("\n") for label in labels)
        figure = Figure((5 * len(panels), 4.2 + legend_height), layout="constrained")
        figure.suptitle(_wrapped(task, 100))
        places = [all_methods.index(method) for method in methods]
        # Dashes differ too, so that curves that tie both show.
        looks = [Line2D([], [], color=_COLOURS[at % 10], linestyle=_STYLES[at % 4]) for at in places]
        for axes, (_, across, up, curves) in zip(figure.subplots(1, len(panels)), panels, strict=True):
            for index, (curve, look) in enumerate(zip(curves, looks, strict=True)):
                _draw(axes, *curve, look, dodge=_DODGE * (len(looks) - 1 - index))
            if not any(len(np.asarray(line.get_xdata())) for line in axes.lines):
                axes.text(0.5, 0.5, "No episode ended", ha="center", transform=axes.transAxes)
            axes.set(xlabel=across, ylabel=up, xlim=(0, None))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
        figure.legend(looks, labels, loc="outside lower center", ncols=2, frameon=False)
        files = {}
        for kind, metadata in FORMATS.items():
            figure.savefig(file := io.BytesIO(), format=kind, dpi=110, metadata=metadata)
            figure.set_layout_engine("none")  # it is laid out by now, and that is half of the time
            files[kind] = file.getvalue()
    return files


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


def _success(runs: list[Result]) -> Curve:
    known = [
        run._replace(evaluations=run.success, final_return=run.success[run.steps])
        for run in runs
        if run.success
    ]
    return _evaluations(known) if known else (np.empty(0), Estimate(*np.empty((3, 0))))


def _training(runs: list[Result]) -> Curve:
    """The mean of the episodes that ended in each stretch of steps. A stretch with none repeats the last."""
    last = max(run.steps for run in runs)
    fewest_episodes = min(
        len(run.episodes) * last // max(1, run.steps) for run in runs
    )  # had all gone so far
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

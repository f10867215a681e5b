"""The report's tables, as Markdown and CSV. A name from a user stays text in both."""

import csv
import io
import math
import re
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mex_torch.report.estimates import chance_of_beating, over_seeds
from mex_torch.report.results import Result, Tasks
from mex_torch.settings.text import figure, printable

ALL_TASKS = "all tasks in common"

Cell = str | int | float


class Table(NamedTuple):
    """A table of the report, to be written as Markdown and as CSV."""

    columns: list[str]
    rows: list[list[Cell]]

    def as_csv(self) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [self.columns, *(map(_csv_cell, row) for row in self.rows)]
        )
        return text.getvalue()

    def as_markdown(self, estimate: str | None = None) -> str:
        """With `estimate`, that is the title of the column before `low` and `high`."""
        titles = [name.capitalize().replace("_", " ") for name in self.columns]
        lines = [[_markdown_cell(cell) for cell in row] for row in self.rows]
        if estimate:
            at = self.columns.index("low")
            titles[at - 1 : at + 2] = estimate, "95% interval"
            for line in lines:
                line[at : at + 2] = [line[at] and f"{line[at]} to {line[at + 1]}"]
        return "".join(f"| {' | '.join(line)} |\n" for line in [titles, ["---"] * len(titles), *lines])


def returns(tasks: Tasks) -> Table:
    """It has a column for episodes that were cut short only if there are some."""
    columns, rows = (
        ["task", "method", "seeds", "steps", "iqm", "low", "high", "cut_short"],
        list[list[Cell]](),
    )
    for task, methods in tasks.items():
        for method, runs in methods.items():
            steps, cut = max(run.steps for run in runs), sum(run.cut_short for run in runs)
            rows.append([task, method, len(runs), steps, *map(float, over_seeds(_scores(runs))), cut])
    width = len(columns) if any(row[-1] for row in rows) else -1
    return Table(columns[:width], [row[:width] for row in rows])


def figures(tasks: Tasks) -> Table:
    rows: list[list[Cell]] = []
    for task, methods in tasks.items():
        for method, runs in methods.items():
            for name in dict.fromkeys(name for run in runs for name in run.info):
                values = np.array([run.info[name] for run in runs if name in run.info], np.float64)
                rows.append([task, method, printable(name), len(values), *map(float, over_seeds(values))])
    return Table(["task", "method", "figure", "seeds", "iqm", "low", "high"], rows)


def goals(tasks: Tasks) -> Table:
    rows: list[list[Cell]] = []
    for task, methods in tasks.items():
        for method, runs in methods.items():
            if runs[0].settings.goal != "none":
                costs = [run.cost_of_goal for run in runs]
                medians = np.nan_to_num(np.median(costs, axis=0), posinf=np.nan).tolist()
                rows.append([task, method, len(runs), sum(run.solved for run in runs), *medians])
    return Table(["task", "method", "seeds", "solved", "episodes", "steps", "seconds"], rows)


def comparisons(tasks: Tasks) -> Table:
    rows: list[list[Cell]] = []
    for first, second in combinations(dict.fromkeys(method for each in tasks.values() for method in each), 2):
        shared = {
            task: (_merits(methods[first]), _merits(methods[second]))
            for task, methods in tasks.items()
            if first in methods and second in methods
        }
        groups = [(task, [pair]) for task, pair in shared.items()]
        groups += [(ALL_TASKS, list(shared.values()))] * (len(shared) > 1)
        rows += [[first, second, task, *map(float, chance_of_beating(pairs))] for task, pairs in groups]
    return Table(["method", "rival", "task", "probability", "low", "high"], rows)


def markdown_text(name: str) -> str:
    """An underscore inside a word means nothing, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|$&~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", name)


def _scores(runs: list[Result]) -> np.ndarray:
    return np.array([run.final_return for run in runs], np.float64)


def _merits(runs: list[Result]) -> np.ndarray:
    """A goal makes final returns alike, so then it is the sooner that wins. Failures tie."""
    if runs[0].settings.goal == "none":
        return _scores(runs)
    return np.array([1 / run.cost_of_goal.steps for run in runs], np.float64)


def _markdown_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return markdown_text(cell)
    return "" if math.isnan(cell) else figure(cell, 4)


def _csv_cell(cell: Cell) -> Cell:
    """A spreadsheet runs a cell that begins as a formula does. Some split cells at a semicolon."""
    if isinstance(cell, str):
        return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", cell)
    return "" if math.isnan(cell) else cell

"""Putting a report's files together, in DIR/report."""

from pathlib import Path

from mex_torch import storage
from mex_torch.errors import MexError
from mex_torch.report import curves, tables
from mex_torch.report.results import collect, labelled
from mex_torch.report.tables import markdown_text
from mex_torch.settings.text import file_name, printable

_RETURNS = """\
The interquartile mean (IQM), over seeds, of the saved policy's return in its final evaluation. Intervals and
bands are 95% percentile bootstraps over seeds. With fewer than about 10 seeds they are too narrow.
Steps are the longest seed's. In the curves, a seed that stopped early keeps its last value."""

_CUT_SHORT = """\
Some final evaluation episodes were cut short, at the task's eval_max_steps, and count only the rewards up to
there. The last column says how many. All of that task's figures depend on that limit."""

_FIGURES = """\
Each number in the last `info` of the final evaluation's episodes: its mean over them,
and the IQM of that over seeds."""

_GOALS = """\
The seeds that met their goal, and the median cost of meeting it. That is blank unless most seeds did."""

_COMPARISONS = """\
The probability that a seed of the method ends with a higher return than a seed of its rival.
Where there is a goal, it is that of meeting it in fewer steps. A tie counts as a half."""


def write_report(root: Path, labels: dict[str, str] | None = None) -> str:
    """Returns what to tell the user."""
    tasks, left_out = collect(root)
    tasks = labelled(tasks, labels or {})
    figures, points = (
        tables.figures(tasks),
        tables.Table(["task", "method", "curve", "x", "value", "low", "high"], []),
    )
    returns, goals, comparisons = tables.returns(tasks), tables.goals(tasks), tables.comparisons(tasks)
    named = {
        "returns.csv": returns,
        "goals.csv": goals,
        "comparisons.csv": comparisons,
        "figures.csv": figures,
    }
    files = {name: table.as_csv().encode() for name, table in named.items()}
    parts, shown = ["# Report"], []
    if goals.rows:
        parts += ["## Goals", _GOALS, goals.as_markdown()]
        shown += ["The median cost of meeting the goal:", goals.as_markdown()]
    shown += ["The final return, and the longest seed's steps:", returns.as_markdown("IQM")]
    if any(1 < len(runs) < 10 for methods in tasks.values() for runs in methods.values()):
        shown.append("With fewer than about 10 seeds, an interval is too narrow.")
    parts += ["## Returns", _RETURNS, returns.as_markdown("IQM")]
    if "cut_short" in returns.columns:
        shown.append(_CUT_SHORT)
        parts.append(_CUT_SHORT)
    if figures.rows:
        parts += ["## The env's own figures", _FIGURES, figures.as_markdown("IQM")]
    if comparisons.rows:
        parts += ["## Comparisons", _COMPARISONS, comparisons.as_markdown("Probability")]
    parts.append("## Curves")
    all_methods = list(dict.fromkeys(method for methods in tasks.values() for method in methods))
    for task, methods in tasks.items():
        name = file_name(task)
        while f"{name}.png".lower() in map(str.lower, files):
            name += "_"
        panels = curves.panels_of(methods)
        points.rows.extend(curves.points(task, methods, panels))
        files |= {
            f"{name}.{kind}": each
            for kind, each in curves.pictures(task, methods, panels, all_methods).items()
        }
        parts += [f"### {markdown_text(task)}", f"![Curves]({name}.png)"]
    files["curves.csv"] = points.as_csv().encode()
    omissions = [printable(f"{folder.relative_to(root)}: {why}") for folder, why in left_out.items()]
    if omissions:
        parts += ["## Left out", "\n".join(f"- Run {markdown_text(line)}" for line in omissions)]
    files["report.md"] = "\n".join(part.rstrip() + "\n" for part in parts).encode()

    folder = root / "report"
    if folder.is_symlink():
        raise MexError(f"{folder} is a link, and a report stays inside its folder. Remove the link.")
    with storage.writing(folder):
        folder.mkdir(exist_ok=True)
    for name, content in files.items():
        with storage.replacing(folder / name) as file:
            file.write(content)
    lines = [*shown, *(f"Left out {line}" for line in omissions)]
    return "\n".join([*lines, f"The report is in {folder / 'report.md'}."])

"""Fills in the docs' tables of results. Each stands between `<!-- table NAME -->` and `<!-- end -->`."""

import math
import re
from pathlib import Path
from statistics import fmean, median

from records import Record, Records, Run
from suites import TABLES

_MARKED = re.compile(r"(<!-- table (\S+) -->\n).*?(<!-- end -->)", re.S)
_MISSING = "not yet run"


def of_cell(known: Records, table: str, row: str, column: str) -> list[Record]:
    """Every seed's, or none while any is missing."""
    runs = [Run(table, row, column, seed) for seed in TABLES[table].seeds_of(row, column)]
    return [known[run] for run in runs] if all(run in known for run in runs) else []


def number(figure: float) -> str:
    if math.isinf(figure):
        return "unsolved"
    decimals = 0 if abs(figure) >= 100 else 1 if abs(figure) >= 10 else 2
    return f"{round(figure, decimals) + 0:,g}".replace("-", "−")


def median_and_range(figures: list[float]) -> str:
    if not figures:
        return _MISSING
    solved = [each for each in figures if math.isfinite(each)]
    if not solved:
        return f"0 of {len(figures)} solved" if len(figures) > 1 else "unsolved (one seed)"
    if len(figures) == 1:
        return f"**{number(figures[0])}** (one seed)"
    low, high = number(min(solved)), number(max(solved))
    notes = [f"{low} to {high}" if low != high else "every seed" if solved == figures else low]
    if solved != figures:
        notes.append(f"{len(solved)} of {len(figures)} solved")
    return f"**{number(median(figures))}** ({'; '.join(notes)})"


def mean_of(known: Records, table: str, column: str) -> str:
    cells = [of_cell(known, table, row, column) for row in TABLES[table].cells]
    return number(fmean(each.figure for cell in cells for each in cell)) if all(cells) else _MISSING


def markdown(rows: list[list[str]]) -> str:
    heading, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *body])


def results_table(name: str, known: Records) -> str:
    table = TABLES[name]
    texts = {
        row: {
            column: median_and_range([each.figure for each in of_cell(known, name, row, column)])
            for column in cells
        }
        | table.beside.get(row, {})
        for row, cells in table.cells.items()
    }
    if table.has_mean:
        measured = next(iter(table.cells.values()))
        texts["**Mean**"] = {each: mean_of(known, name, each) for each in measured} | table.beside["Mean"]
    columns = list(dict.fromkeys(column for cells in texts.values() for column in cells))
    heading = [each[0].upper() + each[1:] for each in table.heading.split(", ")]
    body = [
        [*row.split(", ", len(heading) - 1), *(cells.get(column, "") for column in columns)]
        for row, cells in texts.items()
    ]
    return markdown([heading + columns, *body])


def headlines(known: Records) -> str:
    """The README's table."""

    def of(table: str, column: str, *starts: str) -> str:
        """The median in each row that starts so."""
        rows = [row for row in TABLES[table].cells if row.startswith(starts)]
        if not all(cells := [of_cell(known, table, row, column) for row in rows]):
            return _MISSING
        return " / ".join(number(median(each.figure for each in cell)) for cell in cells)

    robots, mf, plain = TABLES["dm-control"].beside["Mean"], "`mex-mf`", "`--eta inf --dither 0.1`"
    timed, door = ("CartPole", "Pendulum", "LunarLander"), "MiniGrid DoorKey"
    return markdown(
        [
            ["", "mex-torch", "Peers"],
            [
                "Eight held-out dm_control tasks: mean return at 100k steps",
                f"{mf} {mean_of(known, 'dm-control', mf)}; "
                f"`mex-mb` {mean_of(known, 'dm-control', '`mex-mb`')}, on one seed",
                "; ".join(f"{each} {robots[each]}" for each in ("SAC", "TD-MPC2", "BRO")),
            ],
            [
                "Five MinAtar games: returns at 1M steps, on one seed",
                of("minatar", mf, ""),
                "PPO at 20M " + " / ".join(each["PPO at 20M"] for each in TABLES["minatar"].beside.values()),
            ],
            [
                f"{' / '.join(timed)}: CPU seconds to a good policy",
                f"{of('time-to-policy', mf, *timed)}; "
                f"a first run, which builds, {of('time-to-policy', 'Its first run', *timed)}",
                f"SB3 {of('time-to-policy', 'Stable-Baselines3', *timed)}; "
                f"SBX {of('time-to-policy', 'SBX', *timed)}",
            ],
            [
                "DeepSea 20: episodes until solved",
                f"{of('deep-sea', mf, '20')}; ε-greedy {of('deep-sea', f'`mex-mf {plain[1:]}', '20')}",
                "bootstrapped DQN " + of("deep-sea", "Bootstrapped DQN", "20"),
            ],
            [
                "MiniGrid DoorKey-8x8: return at 150k steps",
                f"{of('sparse-returns', 'Default', door)}; ε-greedy {of('sparse-returns', plain, door)}",
                TABLES["sparse-returns"].beside[f"{door}-8x8, 150k"]["Published"],
            ],
        ]
    )


def filled(text: str, known: Records) -> str:
    def table(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        return start + (headlines(known) if name == "headlines" else results_table(name, known)) + end

    return _MARKED.sub(table, text)


def rewrite(root: Path, known: Records) -> None:
    for path in (root / "README.md", root / "docs/results.md"):
        path.write_text(filled(path.read_text(encoding="utf-8"), known), encoding="utf-8")

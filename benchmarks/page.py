"""Fills in the docs' tables of results. Each stands between `<!-- table NAME -->` and `<!-- end -->`."""

import math
import re
from pathlib import Path
from statistics import median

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
    columns = list(dict.fromkeys(column for cells in texts.values() for column in cells))
    heading = [each[0].upper() + each[1:] for each in table.heading.split(", ")]
    body = [
        [*row.split(", ", len(heading) - 1), *(cells.get(column, "") for column in columns)]
        for row, cells in texts.items()
    ]
    return markdown([heading + columns, *body])


def headlines(known: Records) -> str:
    """The README's table."""

    def of(table: str, *rows: str, column: str) -> str:
        cells = [of_cell(known, table, row, column) for row in rows]
        if not all(cells):
            return _MISSING
        return " / ".join(number(median(each.figure for each in cell)) for cell in cells)

    def pair(table: str, *rows: str) -> list[str]:
        """The default, which is every row's first cell, and the same without optimism."""
        columns = list(TABLES[table].cells[rows[0]])
        plain = next(each for each in columns if "--eta inf" in each)
        return [of(table, *rows, column=column) for column in (columns[0], plain)]

    def published(table: str, *rows: str, column: str = "Published") -> str:
        return " / ".join(TABLES[table].beside[row][column] for row in rows)

    lander, door = "LunarLander, 100k", "MiniGrid DoorKey-8x8, 150k"
    cartpole, bodies = "cartpole-swingup_sparse, 100k", ("Hopper", "Walker2d", "HalfCheetah", "Ant")
    timed = "CartPole, DQN, 64"
    return markdown(
        [
            ["Task", "`mex-mf`", "Without optimism", "Peers"],
            ["LunarLander: return at 100k steps", *pair("classic", lander), published("classic", lander)],
            [
                f"{' / '.join(bodies)}: return at 100k",
                *pair("locomotion", *bodies),
                "SAC " + published("locomotion", *bodies, column="SAC"),
            ],
            [
                "dm_control's sparse cart-pole: return at 100k",
                *pair("sparse-returns", cartpole),
                published("sparse-returns", cartpole),
            ],
            [
                "MiniGrid DoorKey-8x8: return at 150k",
                *pair("sparse-returns", door),
                published("sparse-returns", door),
            ],
            [
                "DeepSea 20: episodes until solved",
                *pair("deep-sea", "20"),
                "bootstrapped DQN " + of("deep-sea", "20", column="Bootstrapped DQN"),
            ],
            [
                "CartPole: steps a second on one core",
                *pair("speed", timed),
                f"SBX {of('speed', timed, column='SBX, bursts of 64')}; "
                f"Stable-Baselines3 {of('speed', timed, column='Stable-Baselines3')}",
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

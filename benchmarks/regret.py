"""Exact regret and GEC of each rule, beside two tabular baselines: `python benchmarks/regret.py`.

Each finished run is appended to OUT/regret.jsonl, so running it again does only what is missing.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
from jobs import run_missing
from regret_rows import AGENT_EPISODES, SLOPE_FROM, Run, all_rows


def measure(row: str, seed: int) -> Run:
    return all_rows()[row](seed)


def slope(runs: list[Run], first: float) -> float:
    """Of the mean curve on log-log axes, by least squares at points evenly spread in log T."""
    episodes = runs[0]["episodes"]
    points = np.linspace(np.log(first), np.log(episodes[-1]), 50)
    mean = np.mean([run["total"] for run in runs], axis=0)
    return np.polyfit(points, np.interp(points, np.log(episodes), np.log(mean.clip(min=1e-9))), 1)[0]


def halves(runs: list[Run]) -> float:
    """The second 500 episodes' regret over the first 500's."""
    mean = np.mean([run["total"] for run in runs], axis=0)
    first, both = np.interp([AGENT_EPISODES / 2, AGENT_EPISODES], runs[0]["episodes"], mean)
    return both / first - 1 if first else np.nan


def print_row(name: str, runs: list[Run]) -> None:
    def each(values: list[float]) -> str:
        mean, *texts = (f"{x:.0f}" if x >= 10 else f"{x:.2g}" for x in [np.mean(values), *values])
        return f"**{mean}** ({', '.join(texts)})"

    episodes = runs[0]["episodes"][-1]
    cells = [name, str(episodes), each([run["total"][-1] for run in runs])]
    cells += [f"{slope(runs, first):.2f}" for first in (SLOPE_FROM, episodes / 10)]
    cells.append(f"{halves(runs):.2f}" if len(runs[0]["episodes"]) == episodes else "")
    cells += [each([run[key] for run in runs]) for key in ("gec", "gec_ratio") if key in runs[0]]
    if "bound" in runs[0]:
        cells.append(f"{min(run['bound'] for run in runs):.0f}")
    print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", default=[""], metavar="TEXT", help="those with TEXT in their name"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(101, 111)))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("runs/regret-benchmark"))
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="draw them there. It needs all rows")
    arguments = parser.parse_args()
    rows = [row for row in all_rows() if any(text in row for text in arguments.rows)]
    if not rows:
        parser.error(f"No row matches. They are: {'; '.join(all_rows())}.")
    if arguments.plots and len(rows) < len(all_rows()):
        parser.error("--plots needs all rows. Drop --rows.")

    jobs = list(product(rows, arguments.seeds))
    results = run_missing(measure, jobs, arguments.out / "regret.jsonl", arguments.workers, isolated=False)
    runs = {row: [results[row, seed] for seed in arguments.seeds] for row in rows}
    print("\n| Row | Episodes | Regret | Slope | Late slope | Halves | GEC | Simplified ratio | Bound |")
    print("|---" * 9 + "|")
    for row in rows:
        print_row(row, runs[row])
    if arguments.plots:
        from regret_plots import draw

        draw(runs, arguments.plots)


if __name__ == "__main__":
    main()

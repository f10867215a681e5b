"""The README's picture, from the runs of envs/exploration.toml.

python benchmarks/deep_sea_plot.py runs/exploration docs/images/deep-sea.png
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mex_torch.report.results import Result, collect

# By the report's name for each method.
SOLVERS = {
    "ps-mf eta=inf members=20": ("Bootstrapped DQN, 20 members", "tab:orange"),
    "mex-mf": ("mex-mf", "tab:blue"),
    "mex-mb": ("mex-mb", "tab:green"),
}
CONTROLS = {"mex-mf eta=inf": ("mex-mf --eta inf", "tab:red"), "sb3-dqn": ("SB3 DQN", "black")}

BySize = dict[int, list[Result]]


def seas(root: Path) -> dict[str, BySize]:
    by_method: dict[str, BySize] = {}
    for methods in collect(root)[0].values():
        for method, runs in methods.items():
            if runs[0].settings.goal == "bsuite":
                by_method.setdefault(method, {})[runs[0].settings.env_kwargs["size"]] = runs
    return by_method


def draw(axes: Axes, by_size: BySize, label: str, colour: str, shift: float = 0) -> None:
    """A dot is a solved seed, and the line their median. A seed that was stopped unsolved points up."""
    medians = []
    for size, runs in by_size.items():
        for run in runs:
            look = {"marker": "o", "s": 14} if run.solved else {"marker": "^", "facecolors": "none"}
            axes.scatter(size + shift, len(run.episodes), color=colour, **look)
        medians.append(np.median([run.cost_of_goal.episodes for run in runs]))
    look = {"marker": "^", "fillstyle": "none", "linestyle": ""} if np.isinf(medians).all() else {}
    axes.plot(list(by_size), medians, color=colour, label=label, **look)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()

    by_method = seas(arguments.runs)
    figure = Figure((7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for method, look in SOLVERS.items():
        draw(axes, by_method[method], *look)
    for shift, (method, look) in zip((-0.6, 0.6), CONTROLS.items(), strict=True):
        draw(axes, by_method[method], *look, shift)
    axes.set(xlabel="Size of the sea", ylabel="Episodes to solve DeepSea", ylim=(0, None))
    axes.set_xticks(list(by_method["mex-mf"]))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False, title="△ stopped unsolved")
    figure.savefig(arguments.picture, dpi=100)


if __name__ == "__main__":
    main()

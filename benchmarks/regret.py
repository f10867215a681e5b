"""Exact regret of each rule, beside two tabular baselines: `python benchmarks/regret.py --rows baseline`.

Each finished run is appended to OUT/regret.jsonl, so running it again does only what is missing.
"""

import argparse
import math
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import finite_classes
import gymnasium
import numpy as np
import tabular_baselines
import torch
from jobs import run_missing

import mex_torch
from mex_torch import finite
from mex_torch.envs.known import known_model
from mex_torch.measure.regret import EPSILON

EPISODES = 2_000
SLOPE_FROM = 10
RULES = ("mex", "ps", "ucb")

Make = Callable[[int], gymnasium.Env]


def river(seed: int) -> gymnasium.Env:
    return gymnasium.make("mex/RiverSwim-v0")


def noisy_sea(seed: int) -> gymnasium.Env:
    return gymnasium.make("mex/DeepSea-v0", size=10, noisy=True, mapping_seed=seed)


def revealing(seed: int) -> gymnasium.Env:
    return gymnasium.make("mex/Revealing-v0", model_seed=seed)


def linear(seed: int, states: int, dimension: int) -> gymnasium.Env:
    return gymnasium.make("mex/LinearMDP-v0", states=states, dimension=dimension, model_seed=seed)


def result(env: gymnasium.Env, measured: Any) -> dict[str, Any]:
    """The bound is twice the most information that T episodes can give about H·d features of norm 1."""
    known, episodes = known_model(env), len(measured["regret"])
    features = getattr(env.unwrapped, "features", None)
    dimension = len(known.model.first) * known.model.actions if features is None else features.shape[-1]
    bound = 2 * known.horizon * dimension * math.log1p(episodes / (dimension * EPSILON))
    return {"regret": measured["played_regret"].tolist(), "gec": measured["gec"][-1], "bound": bound}


def on_a_finite_class(make: Make, models_of: Callable, seed: int, **settings: Any) -> dict[str, Any]:
    torch.set_num_threads(1)
    env = make(seed)
    hypotheses = models_of(env, np.random.default_rng(seed))
    if "bellman_loss" in settings:
        hypotheses = finite_classes.q_tables(hypotheses, env.unwrapped.horizon)
    return result(env, finite.learn(hypotheses, env, EPISODES, seed=seed, **settings).measured)


def by_an_agent(make: Make, agent: str, episodes: int, seed: int, **settings: Any) -> dict[str, Any]:
    env = make(seed)
    settings |= {"steps": episodes * known_model(env).horizon, "seed": seed, "measure": "regret"}
    with tempfile.TemporaryDirectory() as folder:
        mex_torch.train(agent, env, run_dir=folder, quiet=True, **settings)
        return result(env, np.genfromtxt(Path(folder, "regret.csv"), delimiter=",", names=True))


def by_a_baseline(plan: tabular_baselines.Planner, pooled: bool, seed: int) -> dict[str, Any]:
    return {"regret": tabular_baselines.regret(plan, river(seed), EPISODES, seed, pooled)}


def all_rows() -> dict[str, Callable[[int], dict[str, Any]]]:
    """Each takes a seed."""
    rows = {}
    rivers = partial(on_a_finite_class, river, finite_classes.rivers)
    for rule in RULES:
        rows[f"finite RiverSwim likelihood {rule}"] = partial(rivers, rule=rule)
        rows[f"finite Revealing likelihood {rule}"] = partial(
            on_a_finite_class, revealing, finite_classes.revealing_pomdps, rule=rule
        )
        for loss in ("minimax", "average"):
            rows[f"finite RiverSwim {loss} {rule}"] = partial(rivers, rule=rule, bellman_loss=loss)
    rows["finite RiverSwim likelihood greedy"] = partial(rivers, eta=math.inf)
    for states, dimension in product((10, 100), (2, 4, 8)):
        make = partial(linear, states=states, dimension=dimension)
        name = f"finite LinearMDP states={states} dimension={dimension}"
        rows[name] = partial(on_a_finite_class, make, finite_classes.linear_mdps, bellman_loss="minimax")
    for (task, make), rule, kind in product(
        {"RiverSwim": river, "NoisySea": noisy_sea}.items(), RULES, ("mf", "mb")
    ):
        rows[f"agent {task} {rule}-{kind}"] = partial(by_an_agent, make, f"{rule}-{kind}", EPISODES // 2)
    rows["long RiverSwim mex-mb"] = partial(by_an_agent, river, "mex-mb", EPISODES)
    rows["long RiverSwim mex-mb eta-inf"] = partial(by_an_agent, river, "mex-mb", EPISODES, eta=math.inf)
    for plan, pooled in product((tabular_baselines.ucbvi, tabular_baselines.psrl), (False, True)):
        rows[f"baseline RiverSwim {plan.__name__}" + " pooled" * pooled] = partial(
            by_a_baseline, plan, pooled
        )
    return rows


def measure(row: str, seed: int) -> dict[str, Any]:
    return all_rows()[row](seed)


def print_row(name: str, runs: list[dict[str, Any]]) -> None:
    """The slope and the ratio of the halves are of the mean curve."""
    totals = np.cumsum([run["regret"] for run in runs], axis=1)
    mean = totals.mean(axis=0)
    episodes = np.geomspace(SLOPE_FROM, len(mean), 50).round().astype(int)
    slope = np.polyfit(np.log(episodes), np.log(mean[episodes - 1].clip(min=1e-9)), 1)[0]
    each = ", ".join(f"{total:.3g}" if total < 100 else f"{total:.0f}" for total in totals[:, -1])
    gec = f"{np.mean([run['gec'] for run in runs]):.3g} of {runs[0]['bound']:.0f}" if "gec" in runs[0] else ""
    halves = mean[-1] / mean[len(mean) // 2 - 1] - 1
    print(f"| {name} | {mean[-1]:.4g} ({each}) | {slope:.2f} | {halves:.2f} | {gec} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", default=[""], metavar="TEXT", help="those with TEXT in their name"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(101, 111)))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("runs/regret-benchmark"))
    arguments = parser.parse_args()
    rows = [row for row in all_rows() if any(text in row for text in arguments.rows)]
    if not rows:
        parser.error(f"No row matches. They are: {'; '.join(all_rows())}.")

    jobs = list(product(rows, arguments.seeds))
    results = run_missing(measure, jobs, arguments.out / "regret.jsonl", arguments.workers, isolated=False)
    print("\n| Row | Mean regret (each seed) | Slope | Second half / first | GEC, and its bound |")
    print("|---|---|---|---|---|")
    for row in rows:
        print_row(row, [results[row, seed] for seed in arguments.seeds])


if __name__ == "__main__":
    main()

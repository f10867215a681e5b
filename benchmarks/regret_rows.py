"""The rows of the regret benchmark. Each is a function from a seed to that run's curves."""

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

import mex_torch
from mex_torch import finite
from mex_torch.envs.known import known_model
from mex_torch.exact.unrolled import Unrolled
from mex_torch.measure.regret import EPSILON

EPISODES, AGENT_EPISODES, LINEAR_EPISODES = 2_000, 1_000, 10_000
SLOPE_FROM = 20
RULES = ("mex", "ps", "ucb")
STATES, DIMENSIONS = (10, 100), (2, 4, 8, 16)
# The β of the Bellman losses is for the worst case, and too wide to rule much out in 2,000 episodes.
NARROW_RADIUS = {"minimax": 0.1, "average": 0.01}

Make = Callable[[int], gymnasium.Env]
Run = dict[str, Any]


def river(seed: int) -> gymnasium.Env:
    return gymnasium.make("mex/RiverSwim-v0")


def noisy_sea(seed: int) -> gymnasium.Env:
    return gymnasium.make("mex/DeepSea-v0", size=10, noisy=True, mapping_seed=seed)


def revealing(seed: int) -> gymnasium.Env:
    return gymnasium.make("mex/Revealing-v0", model_seed=seed)


def linear(seed: int, states: int, dimension: int) -> gymnasium.Env:
    return gymnasium.make("mex/LinearMDP-v0", states=states, actions=32, dimension=dimension, model_seed=seed)


def curve(regrets: Any) -> Run:
    return {"episodes": list(range(1, len(regrets) + 1)), "total": np.cumsum(regrets).tolist()}


def with_gec(env: gymnasium.Env, measured: Any, of_q: bool) -> Run:
    gec = {"gec": measured["gec"][-1], "gec_ratio": measured["gec_ratio"][-1]}
    bound = {"bound": gec_bound(env, len(measured["regret"]))} if of_q else {}
    return curve(measured["played_regret"]) | gec | bound


def gec_bound(env: gymnasium.Env, episodes: int) -> float:
    """Twice the most information that the episodes can give about each step's features, of norm 1.

    It is for Bellman residuals. A table has a feature for each pair that can be reached at the step.
    """
    known = known_model(env)
    if hasattr(env.unwrapped, "features"):
        dimensions = [env.unwrapped.features.shape[-1]] * known.horizon
    else:
        dimensions = [each.size for each in Unrolled(known.model, known.horizon, False, known.end).rewards]
    return 2 * sum(each * math.log1p(episodes / (each * EPSILON)) for each in dimensions)


def on_a_finite_class(make: Make, class_of: Callable, episodes: int, seed: int, **settings: Any) -> Run:
    torch.set_num_threads(1)
    env = make(seed)
    hypotheses = class_of(env, np.random.default_rng(seed))
    measured = finite.learn(hypotheses, env, episodes, seed=seed, **settings).measured
    return with_gec(env, measured, of_q=isinstance(hypotheses[0], np.ndarray))


def by_the_trajectory_average(seed: int, **settings: Any) -> Run:
    """Rounds of a fixed length leave a fixed error, so each T has a run, with N_batch ∝ T^(2/3)."""
    lengths = np.geomspace(SLOPE_FROM, EPISODES, 7).round().astype(int).tolist()
    learn = partial(on_a_finite_class, river, finite_classes.river_q_tables, bellman_loss="average")
    runs = [learn(each, seed, batch_episodes=round(each ** (2 / 3) / 4), **settings) for each in lengths]
    return runs[-1] | {"episodes": lengths, "total": [run["total"][-1] for run in runs]}


def by_an_agent(make: Make, agent: str, episodes: int, seed: int, **settings: Any) -> Run:
    env = make(seed)
    settings |= {"steps": episodes * known_model(env).horizon, "seed": seed, "measure": "regret"}
    with tempfile.TemporaryDirectory() as folder:
        mex_torch.train(agent, env, run_dir=folder, quiet=True, **settings)
        measured = np.genfromtxt(Path(folder, "regret.csv"), delimiter=",", names=True)
    return with_gec(env, measured, of_q=agent.endswith("-mf"))


def by_a_baseline(plan: tabular_baselines.Planner, pooled: bool, seed: int) -> Run:
    return curve(tabular_baselines.regret(plan, river(seed), EPISODES, seed, pooled))


def all_rows() -> dict[str, Callable[[int], Run]]:
    rows = {}
    for name, learn in {
        "RiverSwim likelihood": partial(on_a_finite_class, river, finite_classes.rivers, EPISODES),
        "Revealing likelihood": partial(
            on_a_finite_class, revealing, finite_classes.revealing_pomdps, EPISODES
        ),
        "RiverSwim minimax": partial(on_a_finite_class, river, finite_classes.river_q_tables, EPISODES),
        "RiverSwim average": by_the_trajectory_average,
    }.items():
        rows |= {f"finite {name} {rule}": partial(learn, rule=rule) for rule in RULES}
        if radius := NARROW_RADIUS.get(name.split()[1]):
            rows[f"finite {name} ucb narrow"] = partial(learn, rule="ucb", radius=radius)
        rows[f"finite {name} mex eta-inf"] = partial(learn, eta=math.inf)
    for states, dimension in product(STATES, DIMENSIONS):
        make = partial(linear, states=states, dimension=dimension)
        rows[f"linear states={states} dimension={dimension}"] = partial(
            on_a_finite_class, make, finite_classes.linear_q_tables, LINEAR_EPISODES, rule="ucb"
        )
    for (task, make), rule, kind in product(
        {"RiverSwim": river, "NoisySea": noisy_sea}.items(), RULES, ("mf", "mb")
    ):
        agent = partial(by_an_agent, make, f"{rule}-{kind}", AGENT_EPISODES)
        rows[f"agent {task} {rule}-{kind}"] = agent
        if rule != "ucb":  # with no radius it is mex with no V
            rows[f"agent {task} {rule}-{kind} eta-inf"] = partial(agent, eta=math.inf)
    rows["agent RiverSwim mex-mb"] = partial(by_an_agent, river, "mex-mb", EPISODES)
    for plan, pooled in product((tabular_baselines.ucbvi, tabular_baselines.psrl), (False, True)):
        name = f"baseline RiverSwim {plan.__name__}" + " pooled" * pooled
        rows[name] = partial(by_a_baseline, plan, pooled)
    return rows

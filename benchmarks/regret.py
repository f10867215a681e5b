"""Exact regret. Each function gives its running total at the episodes in `CURVE_POINTS`."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import finite_classes
import gymnasium
import numpy as np
import tabular_baselines

import mex_torch
from mex_torch import finite
from mex_torch.envs.known import known_model
from mex_torch.measure.regret import EPSILON
from mex_torch.run.folder import RunFolder

EPISODES, LINEAR_EPISODES = 1_000, 10_000
CURVE_POINTS = (20, 50, 100, 200, 300, 400, 600, 800, EPISODES)

Make = Callable[[int], gymnasium.Env]


def river(seed: int) -> gymnasium.Env:
    return gymnasium.make("mex/RiverSwim-v0")


def noisy_sea(seed: int) -> gymnasium.Env:
    return gymnasium.make("mex/DeepSea-v0", size=10, noisy=True, mapping_seed=seed)


def revealing(seed: int) -> gymnasium.Env:
    return gymnasium.make("mex/Revealing-v0", model_seed=seed)


def _linear(seed: int, states: int, dimension: int) -> gymnasium.Env:
    return gymnasium.make("mex/LinearMDP-v0", states=states, actions=32, dimension=dimension, model_seed=seed)


def _curve(regrets: Any) -> list[float]:
    return np.cumsum(regrets)[np.array(CURVE_POINTS) - 1].tolist()


def of_an_agent(seed: int, make: Make, **settings: Any) -> list[float]:
    env = make(seed)
    settings |= {"steps": EPISODES * known_model(env).horizon, "seed": seed, "measure": "regret"}
    with tempfile.TemporaryDirectory() as folder:
        mex_torch.train(env=env, run_dir=folder, quiet=True, **settings)
        return _curve(RunFolder(Path(folder)).regret.read(["played_regret"], at_least=0)[:, 0])


def of_a_baseline(seed: int, plan: tabular_baselines.Planner, pooled: bool) -> list[float]:
    return _curve(tabular_baselines.regret(plan, river(seed), EPISODES, seed, pooled))


def on_a_finite_class(seed: int, make: Make, class_of: Callable, **settings: Any) -> list[float]:
    env = make(seed)
    hypotheses = class_of(env, np.random.default_rng(seed))
    return _curve(finite.learn(hypotheses, env, EPISODES, seed=seed, **settings).measured["played_regret"])


def on_arms(seed: int, has_clue: bool, **settings: Any) -> list[float]:
    models = finite_classes.arms(has_clue)
    truth = models[np.random.default_rng(seed).integers(len(models))]
    env = gymnasium.make("mex/POMDP-v0", model=truth, horizon=2)
    return _curve(finite.learn(models, env, EPISODES, seed=seed, **settings).measured["played_regret"])


def linear_gec(seed: int, states: int, dimension: int) -> float:
    env = _linear(seed, states, dimension)
    tables = finite_classes.linear_q_tables(env, np.random.default_rng(seed))
    return finite.learn(tables, env, LINEAR_EPISODES, "ucb", seed=seed).measured["gec"][-1]


def linear_gec_bound(dimension: int) -> float:
    """Twice the most information that the episodes can give about each step's features, of norm 1."""
    horizon = known_model(_linear(0, 100, dimension)).horizon
    return 2 * horizon * dimension * math.log1p(LINEAR_EPISODES / (dimension * EPSILON))

"""Learning from a log alone, beside d3rlpy's defaults. It needs `pip install d3rlpy`.

python benchmarks/offline.py ENV LOG.npz [--updates 5000] [--seed 0]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import mex_torch

Act = Callable[[np.ndarray], Any]

_EPISODES = 20


def ours(env: gymnasium.Env, log: Path, seed: int, updates: int) -> Act:
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"run_dir": folder, "quiet": True, "eval_episodes": 0, "seed": seed}
        policy = mex_torch.train(
            "mex-mf", env, data=log, steps=0, data_updates=updates, data_most_updates=updates, **options
        ).policy
    return lambda observation: policy.predict(observation)[0]


def theirs(env: gymnasium.Env, log: Path, seed: int, updates: int) -> Act:
    """TD3+BC, or CQL for discrete actions, with everything scaled. The observations must be vectors."""
    import d3rlpy
    from d3rlpy import algos, preprocessing

    d3rlpy.seed(seed)
    space: Any = env.action_space
    is_discrete, rows = isinstance(space, gymnasium.spaces.Discrete), np.load(log)
    dataset = d3rlpy.dataset.MDPDataset(
        *(rows[name] for name in ("observations", "actions", "rewards", "terminations")),
        timeouts=rows["truncations"] & ~rows["terminations"],
        action_space=d3rlpy.ActionSpace.DISCRETE if is_discrete else d3rlpy.ActionSpace.CONTINUOUS,
        action_size=int(space.n) if is_discrete else space.shape[0],
    )
    scalers = {
        "observation_scaler": preprocessing.StandardObservationScaler(),
        "reward_scaler": preprocessing.StandardRewardScaler(),
    }
    if is_discrete:
        learner = algos.DiscreteCQLConfig(**scalers).create()
    else:
        bounds = preprocessing.MinMaxActionScaler(space.low, space.high)
        learner = algos.TD3PlusBCConfig(action_scaler=bounds, **scalers).create()
    learner.fit(
        dataset, updates, updates, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False
    )
    return lambda observation: learner.predict(observation[None])[0]


def mean_return(env: gymnasium.Env, act: Act) -> float:
    total = 0.0
    for episode in range(_EPISODES):
        (observation, _), ends = env.reset(seed=episode), [False]
        while not any(ends):
            observation, reward, *ends, _ = env.step(act(observation))
            total += float(reward)
    return total / _EPISODES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("log", type=Path)
    parser.add_argument("--updates", type=int, default=5_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name, learn in {"mex-mf": ours, "d3rlpy": theirs}.items():
        env, start = gymnasium.make(options.env), time.process_time()
        act = learn(env, options.log, options.seed, options.updates)
        print(f"{name}: {time.process_time() - start:.0f} CPU s, return {mean_return(env, act):.4g}")


if __name__ == "__main__":
    main()

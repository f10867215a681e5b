"""Ways to train an agent and score the run. Each takes a seed and settings of `train`."""

import math
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import mex_torch
from mex_torch import exact
from mex_torch.run.folder import RunFolder
from mex_torch.sweep.baselines import train_baseline


def train(**settings: Any) -> Any:
    """The run's folder is not kept."""
    with tempfile.TemporaryDirectory() as folder:
        return mex_torch.train(**{"eval_every": 0} | settings, run_dir=folder, quiet=True)


def summary(**settings: Any) -> dict[str, Any]:
    """Of a run of ours, or of Stable-Baselines3's."""
    if not settings.get("agent", "").startswith("sb3-"):
        return train(**settings).summary
    with tempfile.TemporaryDirectory() as folder:
        train_baseline(Path(folder), {"eval_every": 0} | settings, on_step=lambda _: None)
        return RunFolder(Path(folder)).read_summary()


def final_return(seed: int, **settings: Any) -> float:
    return summary(seed=seed, **settings)["eval_return"]


def recurrent_ppo_return(seed: int, env: str, steps: int, eval_episodes: int) -> float:
    """Of sb3-contrib's RecurrentPPO, with its default settings."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    flat = gymnasium.wrappers.FlattenObservation  # it fails on a MultiDiscrete
    training, evaluation = (make_vec_env(env, seed=each, wrapper_class=flat) for each in (seed, seed + 1_000))
    model = RecurrentPPO("MlpLstmPolicy", training, seed=seed, device="cpu").learn(steps)
    return float(evaluate_policy(model, evaluation, eval_episodes)[0])


def steps_to_goal(seed: int, **settings: Any) -> float:
    """Infinite if no evaluation reaches the goal."""
    result = summary(seed=seed, **{"eval_episodes": 10} | settings)
    return result["steps"] if result["solved"] else math.inf


def _sea(seed: int, size: int, noisy: bool = False) -> dict[str, Any]:
    return {"env": "mex/DeepSea-v0", "env_kwargs": {"size": size, "noisy": noisy, "mapping_seed": seed}}


def allowed_sea_episodes(size: int) -> int:
    return min(40 * size, 1_000)


def episodes_to_solve_sea(seed: int, size: int, **settings: Any) -> float:
    """Infinite if it stays unsolved."""
    steps = size * allowed_sea_episodes(size)
    result = summary(seed=seed, steps=steps, goal="bsuite", eval_episodes=1, **_sea(seed, size), **settings)
    return result["episodes"] if result["solved"] else math.inf


def noisy_sea_return(seed: int, **settings: Any) -> float:
    return final_return(seed, steps=10_000, eval_episodes=200, **_sea(seed, 10, noisy=True), **settings)


def share_of_optimum(seed: int, env: str, horizon: int, **settings: Any) -> float:
    """The saved policy's exact value after 2,000 episodes, from 0 for random play to 1 for the optimum."""
    made = gymnasium.make(env, horizon=horizon, **({} if env == "mex/Tiger-v0" else {"model_seed": seed}))
    model = made.unwrapped.model
    policy = train(env=made, steps=2_000 * horizon, seed=seed, **settings).policy
    uniform = np.full(model.actions, 1 / model.actions)
    random = exact.policy_value(model, lambda history: uniform, horizon)
    return (exact.policy_value(model, policy, horizon) - random) / (
        exact.solve(model, horizon).value - random
    )


def episodes_to_open_lock(seed: int, **settings: Any) -> float:
    """Infinite if a lock of 10 steps is still shut after 400."""
    opened_at = math.inf

    def stop_once_open(event: Any) -> None:
        nonlocal opened_at
        if event.episode_return:
            opened_at = event.episodes
            event.stop()

    env = gymnasium.make("mex/Lock-v0", horizon=10, model_seed=seed)
    train(env=env, steps=4_000, seed=seed, callbacks=stop_once_open, **settings)
    return opened_at


def share_of_right_turns(seed: int, **settings: Any) -> float:
    """Of 200 episodes of the T-maze."""
    policy = train(env="mex/TMaze-v0", steps=50_000, seed=seed, **settings).policy
    env, right_turns = gymnasium.make("mex/TMaze-v0"), 0
    for episode in range(200):
        (observation, _), state, ended = env.reset(seed=episode), None, False
        while not ended:
            action, state = policy.predict(observation, state)
            observation, reward, ended, *_ = env.step(action)
        right_turns += float(reward) > 0
    return right_turns / 200

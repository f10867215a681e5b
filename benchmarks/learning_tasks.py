"""The kinds of task in the learning benchmark. Each trains an agent and scores the run."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation, TransformReward

import mex_torch
from mex_torch import exact

_SEA = 20


@dataclass(frozen=True)
class DeepSeaTask:
    """A sea of size 20 that envs/exploration.toml cannot describe, since it differs from seed to seed.

    Scored in episodes until solved; infinite if it is unsolved after `episodes`.
    """

    variants: list[str]
    reward_scale: float = 1.0
    dense_features: int = 0
    noisy: bool = False
    episodes: int = 480

    def make(self, seed: int) -> gymnasium.Env:
        env = gymnasium.make("mex/DeepSea-v0", size=_SEA, noisy=self.noisy, mapping_seed=seed)
        env = TransformReward(env, lambda reward: float(reward) * self.reward_scale)
        if self.dense_features:
            codes = np.random.default_rng(seed).standard_normal((_SEA**2, self.dense_features), np.float32)
            space = gymnasium.spaces.Box(-np.inf, np.inf, (self.dense_features,))
            env = TransformObservation(env, lambda grid: grid.ravel() @ codes, space)
        return env

    def score(self, seed: int, **settings: Any) -> float:
        settings |= {"steps": self.episodes * _SEA, "goal": "bsuite-noisy" if self.noisy else "bsuite"}
        run = mex_torch.train(env=self.make(seed), seed=seed, **settings)
        return run.summary["episodes"] if run.summary["solved"] else math.inf


@dataclass(frozen=True)
class ReturnTask:
    """Scored by the saved policy's mean return in the final evaluation."""

    env: str
    steps: int
    variants: list[str]
    settings: dict[str, Any] = field(default_factory=dict)

    def score(self, seed: int, **settings: Any) -> float:
        run = mex_torch.train(env=self.env, steps=self.steps, seed=seed, **self.settings, **settings)
        return run.summary["eval_return"]


@dataclass(frozen=True)
class ThresholdTask:
    """Scored in steps until an evaluation first reaches `threshold`; infinite if none does in `steps`."""

    env: str
    threshold: float
    variants: list[str] = field(default_factory=lambda: ["default"])
    steps: int = 20_000
    eval_every: int = 250
    settings: dict[str, Any] = field(default_factory=dict)

    def score(self, seed: int, **settings: Any) -> float:
        settings |= self.settings | {"eval_every": self.eval_every, "goal": self.threshold}
        summary = mex_torch.train(env=self.env, steps=self.steps, seed=seed, **settings).summary
        return summary["steps"] if summary["solved"] else math.inf


@dataclass(frozen=True)
class ExactTask:
    """Scored by the saved policy's exact value after 2,000 episodes; with `as_share`, as a share of the way
    from a random policy's value to the optimum."""

    env: str | Path
    horizon: int
    variants: list[str] = field(default_factory=lambda: ["default"])
    as_share: bool = True

    def make(self, seed: int) -> Any:
        if isinstance(self.env, Path):
            return gymnasium.make("mex/POMDP-v0", model=self.env, horizon=self.horizon)
        task = {} if self.env == "mex/Tiger-v0" else {"model_seed": seed}
        return gymnasium.make(self.env, horizon=self.horizon, **task)

    def score(self, seed: int, **settings: Any) -> float:
        env = self.make(seed)
        model = env.unwrapped.model
        run = mex_torch.train(env=env, steps=2_000 * self.horizon, seed=seed, **settings)
        value = exact.policy_value(model, run.policy, self.horizon)
        if not self.as_share:
            return value
        uniform = np.full(model.actions, 1 / model.actions)
        random = exact.policy_value(model, lambda history: uniform, self.horizon)
        return (value - random) / (exact.solve(model, self.horizon).value - random)


@dataclass(frozen=True)
class LongLockTask:
    """Scored in episodes until a lock of 10 steps first opens; infinite if it is still shut after 400."""

    variants: list[str] = field(default_factory=lambda: ["default", "eta-inf"])

    def score(self, seed: int, **settings: Any) -> float:
        opened_at = math.inf

        def stop_once_open(event: Any) -> None:
            nonlocal opened_at
            if event.episode_return:
                opened_at = event.episodes
                event.stop()

        env = gymnasium.make("mex/Lock-v0", horizon=10, model_seed=seed)
        mex_torch.train(env=env, steps=4_000, seed=seed, callbacks=stop_once_open, **settings)
        return opened_at


@dataclass(frozen=True)
class TMazeTask:
    """Scored by the share of 200 episodes in which the saved policy takes the right turn."""

    variants: list[str] = field(default_factory=lambda: ["default"])

    def score(self, seed: int, **settings: Any) -> float:
        run = mex_torch.train(env="mex/TMaze-v0", steps=50_000, seed=seed, **settings)
        env, right_turns = gymnasium.make("mex/TMaze-v0"), 0
        for episode in range(200):
            (observation, _), state, ended = env.reset(seed=episode), None, False
            while not ended:
                action, state = run.policy.predict(observation, state)
                observation, reward, ended, *_ = env.step(action)
            right_turns += float(reward) > 0
        return right_turns / 200


Task = DeepSeaTask | ReturnTask | ThresholdTask | ExactTask | LongLockTask | TMazeTask

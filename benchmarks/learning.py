"""The learning figures of docs/results.md: `python benchmarks/learning.py --agent mex-mb`.

Each finished run is appended to OUT/AGENT.jsonl, so running it again does only what is missing.
"""

import argparse
import math
import resource
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation, TransformReward
from jobs import run_missing

import mex_torch
from mex_torch import exact

# Public .POMDP files, by Cassandra and others. Tasks that need one are left out without it.
POMDP_FILES = Path(__file__).parents[2] / "shared/pomdp/files"

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "eta-inf": {"eta": math.inf},
    "dithered": {"eta": math.inf, "dither": 0.1},
    "literal": {"value_term": "literal"},
    "authors": {"value_term": "authors"},
}


class StopWhenSolved:
    """bsuite's rule: solved once under 90% of all episodes so far are bad; if noisy, 80% from episode 100."""

    def __init__(self, noisy: bool) -> None:
        self._share, self._first_episode = (0.8, 100) if noisy else (0.9, 1)
        self.bad_episodes = 0
        self.solved_at = math.inf

    def __call__(self, event: Any) -> None:
        if event.episode_return is not None:
            self.bad_episodes += event.info["bad_episode"]
            if event.episodes >= self._first_episode and self.bad_episodes < self._share * event.episodes:
                self.solved_at = event.episodes
                event.stop()


@dataclass(frozen=True)
class DeepSeaTask:
    """Scored in episodes until solved; infinite if it is unsolved after 0.6·size² × `patience`."""

    size: int
    variants: list[str] = field(default_factory=lambda: ["default"])
    reward_scale: float = 1.0
    dense_features: int = 0
    patience: float = 2
    noisy: bool = False

    def make(self, seed: int) -> gymnasium.Env:
        env = gymnasium.make("mex/DeepSea-v0", size=self.size, noisy=self.noisy, mapping_seed=seed)
        env = TransformReward(env, lambda reward: float(reward) * self.reward_scale)
        if self.dense_features:
            codes = np.random.default_rng(seed).standard_normal(
                (self.size**2, self.dense_features), np.float32
            )
            space = gymnasium.spaces.Box(-np.inf, np.inf, (self.dense_features,))
            env = TransformObservation(env, lambda grid: grid.ravel() @ codes, space)
        return env

    def score(self, seed: int, **settings: Any) -> float:
        steps = round(0.6 * self.size**2 * self.patience) * self.size
        rule = StopWhenSolved(self.noisy)
        mex_torch.train(env=self.make(seed), steps=steps, seed=seed, callbacks=rule, **settings)
        return rule.solved_at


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
    """Scored in steps until an evaluation first reaches `threshold`; infinite if none does in 20k."""

    env: str
    threshold: float
    variants: list[str] = field(default_factory=lambda: ["default"])

    def score(self, seed: int, **settings: Any) -> float:
        reached_at = math.inf

        def stop_at_threshold(event: Any) -> None:
            nonlocal reached_at
            if event.eval_return is not None and event.eval_return >= self.threshold:
                reached_at = event.step
                event.stop()

        settings["eval_every"] = 250
        mex_torch.train(env=self.env, steps=20_000, seed=seed, callbacks=stop_at_threshold, **settings)
        return reached_at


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

SAMPLE_EFFICIENCY: dict[str, Task] = {
    "CartPole-475": ThresholdTask("CartPole-v1", 475),
    "Pendulum-200": ThresholdTask("Pendulum-v1", -200),
}

MODEL_FREE: dict[str, Task] = {
    "DeepSea-20": DeepSeaTask(20, ["default", "eta-inf", "literal", "authors"]),
    "DeepSea-20-x1000": DeepSeaTask(20, reward_scale=1000),
    "DeepSea-20-x0.001": DeepSeaTask(20, reward_scale=0.001),
    "DeepSea-20-dense": DeepSeaTask(20, ["default", "eta-inf"], dense_features=32),
    "DeepSea-20-noisy": DeepSeaTask(20, ["default", "eta-inf"], patience=12.5, noisy=True),
    "DeepSea-30": DeepSeaTask(30, ["default", "eta-inf"], patience=1),
    "DeepSea-50": DeepSeaTask(50, patience=1),
    "CartPole": ReturnTask("CartPole-v1", 50_000, ["default", "dithered"]),
    "Acrobot": ReturnTask("Acrobot-v1", 50_000, ["default", "dithered"]),
    "MountainCar": ReturnTask("MountainCar-v0", 60_000, ["default"]),
    "FrozenLake": ReturnTask("FrozenLake-v1", 50_000, ["default"]),
    "Pendulum": ReturnTask("Pendulum-v1", 20_000, ["default", "dithered"]),
    "MountainCarContinuous": ReturnTask("MountainCarContinuous-v0", 30_000, ["default", "eta-inf"]),
    "Taxi": ReturnTask("Taxi-v4", 20_000, ["default"]),
    "MiniGrid": ReturnTask(
        "minigrid:MiniGrid-Empty-Random-6x6-v0",
        20_000,
        ["default"],
        {"wrappers": ["minigrid.wrappers:ImgObsWrapper"]},
    ),
    "HalfCheetah": ReturnTask("HalfCheetah-v5", 20_000, ["default", "dithered"]),
}

MODEL_BASED: dict[str, Task] = {
    "DeepSea-20": DeepSeaTask(20, ["default", "eta-inf", "literal"]),
    "FrozenLake": ReturnTask("FrozenLake-v1", 20_000, ["default", "literal"], {"eval_episodes": 1_000}),
    "Pendulum": ReturnTask("Pendulum-v1", 5_000, ["default"]),
    "CartPole": ReturnTask("CartPole-v1", 10_000, ["default"]),
    "MountainCarContinuous": ReturnTask("MountainCarContinuous-v0", 15_000, ["default", "eta-inf"]),
}

NEEDING_MEMORY: dict[str, Task] = {
    "TMaze": TMazeTask(),
    "CartPole-no-velocity": ReturnTask(
        "CartPole-v1", 100_000, ["default"], {"wrappers": ["mex_torch.envs.wrappers:HideFeatures([1, 3])"]}
    ),
    "RepeatPreviousEasy": ReturnTask(
        "popgym:popgym-RepeatPreviousEasy-v0", 300_000, ["default"], {"eval_episodes": 100}
    ),
}

LATENT: dict[str, Task] = {
    "Tiger": ExactTask("mex/Tiger-v0", 4, as_share=False),
    "Lock": ExactTask("mex/Lock-v0", 6, ["default", "eta-inf"]),
    "Lock-10": LongLockTask(),
} | {
    name: ExactTask(path, 6)
    for name in ("cheese", "paint")
    if (path := POMDP_FILES / f"{name}.95.POMDP").exists()
}

TASKS = {
    "mex-mf": MODEL_FREE | SAMPLE_EFFICIENCY | {"TMaze": TMazeTask()},
    "mex-mb": MODEL_BASED | SAMPLE_EFFICIENCY,
    "mex-rnn": NEEDING_MEMORY,
    "mex-pomdp": LATENT,
    "mex-psr": LATENT,
}


def measure(agent: str, task: str, variant: str, seed: int) -> dict[str, Any]:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as run_dir:
        settings = {"agent": agent, "run_dir": run_dir, "eval_every": 0, "quiet": True} | VARIANTS[variant]
        score = TASKS[agent][task].score(seed, **settings)
    costs = {
        "seconds": round(time.perf_counter() - start),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,  # Linux counts KiB
    }
    return {"score": score} | costs


def print_row(task: str, variant: str, runs: list[dict[str, Any]]) -> None:
    scores = [run["score"] for run in runs]
    cells = [
        task,
        variant,
        f"{statistics.median(scores):.4g}",
        ", ".join(f"{score:.4g}" for score in scores),
        max(run["seconds"] for run in runs),
        max(run["peak_mib"] for run in runs),
    ]
    print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", choices=TASKS, default="mex-mf")
    parser.add_argument("--tasks", nargs="+", metavar="TASK", help="default: all of the agent's")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, help="default: each task's own")
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("runs/learning-benchmark"))
    arguments = parser.parse_args()

    agent, tasks = arguments.agent, TASKS[arguments.agent]
    if unknown := set(arguments.tasks or ()) - set(tasks):
        parser.error(f"{agent} has no task {min(unknown)}. Choose from {', '.join(tasks)}.")

    rows = [
        (task, variant)
        for task in arguments.tasks or tasks
        for variant in arguments.variants or tasks[task].variants
    ]
    jobs = [(agent, *row, seed) for row in rows for seed in arguments.seeds]
    runs = run_missing(measure, jobs, arguments.out / f"{agent}.jsonl", arguments.workers, isolated=True)
    print("\n| Task | Variant | Median | Each seed | Most seconds | Most MiB |\n|---|---|---|---|---|---|")
    for row in rows:
        print_row(*row, [runs[agent, *row, seed] for seed in arguments.seeds])


if __name__ == "__main__":
    main()

"""The learning figures of docs/results.md: `python benchmarks/learning.py`.

Each finished run is appended to OUT/results.jsonl, so running it again does only what is missing.
"""

import argparse
import json
import math
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation, TransformReward

import mex_torch

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "eta-inf": {"eta": math.inf},
    "dithered": {"eta": math.inf, "dither": 0.1},
    "literal": {"value_term": "literal"},
    "authors": {"value_term": "authors"},
}


class StopWhenSolved:
    """bsuite's rule: solved once under 90% of all episodes so far are bad."""

    def __init__(self) -> None:
        self.bad_episodes = 0
        self.solved_at = math.inf

    def __call__(self, event: Any) -> None:
        if event.episode_return is not None:
            self.bad_episodes += event.info["bad_episode"]
            if self.bad_episodes < 0.9 * event.episodes:
                self.solved_at = event.episodes
                event.stop()


@dataclass(frozen=True)
class DeepSeaTask:
    """Scored in episodes until solved; infinite if it is unsolved after 0.6·size² × `patience`."""

    size: int
    variants: list[str] = field(default_factory=lambda: ["default"])
    reward_scale: float = 1.0
    dense_features: int = 0
    patience: int = 2

    def make(self, seed: int) -> gymnasium.Env:
        env = gymnasium.make("mex/DeepSea-v0", size=self.size, mapping_seed=seed)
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
        rule = StopWhenSolved()
        mex_torch.train(env=self.make(seed), steps=steps, seed=seed, callbacks=rule, **settings)
        return rule.solved_at


@dataclass(frozen=True)
class ReturnTask:
    """Scored by the saved policy's mean return over 20 episodes."""

    env: str
    steps: int
    variants: list[str]
    settings: dict[str, Any] = field(default_factory=dict)

    def score(self, seed: int, **settings: Any) -> float:
        run = mex_torch.train(env=self.env, steps=self.steps, seed=seed, **self.settings, **settings)
        return run.summary["eval_return"]


TASKS: dict[str, DeepSeaTask | ReturnTask] = {
    "DeepSea-20": DeepSeaTask(20, ["default", "eta-inf", "literal", "authors"]),
    "DeepSea-20-x1000": DeepSeaTask(20, reward_scale=1000),
    "DeepSea-20-x0.001": DeepSeaTask(20, reward_scale=0.001),
    "DeepSea-20-dense": DeepSeaTask(20, ["default", "eta-inf"], dense_features=32),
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


def measure(task: str, variant: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as run_dir:
        score = TASKS[task].score(seed, run_dir=run_dir, eval_every=0, quiet=True, **VARIANTS[variant])
    return {"task": task, "variant": variant, "seed": seed, "score": score}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, help="default: each task's own")
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("runs/learning-benchmark"))
    arguments = parser.parse_args()

    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = [
        (task, variant) for task in arguments.tasks for variant in arguments.variants or TASKS[task].variants
    ]
    with (arguments.out / "results.jsonl").open("a+", buffering=1) as log:
        log.seek(0)
        results = [json.loads(line) for line in log]
        done = {(result["task"], result["variant"], result["seed"]) for result in results}
        missing = [(*row, seed) for row in rows for seed in arguments.seeds if (*row, seed) not in done]
        with ProcessPoolExecutor(arguments.workers, get_context("spawn")) as pool:
            for future in as_completed([pool.submit(measure, *job) for job in missing]):
                results.append(future.result())
                print(json.dumps(results[-1]), file=log)
                print(*results[-1].values(), flush=True)

    scores = {(result["task"], result["variant"], result["seed"]): result["score"] for result in results}
    print("\n| Task | Variant | Median | Each seed |\n|---|---|---|---|")
    for task, variant in rows:
        each = [scores[task, variant, seed] for seed in arguments.seeds]
        print(
            f"| {task} | {variant} | {statistics.median(each):.4g} | {', '.join(f'{x:.4g}' for x in each)} |"
        )


if __name__ == "__main__":
    main()

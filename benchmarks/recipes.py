"""The figures of docs/results.md for parallel envs, demonstrations and fine-tuning.

python benchmarks/recipes.py envs-speed envs-steps demonstrations fine-tuning --seeds 201 202 203
"""

import argparse
import math
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import mex_torch
from mex_torch.envs.maze import LAYOUT

_FIELDS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
_DIRECTIONS = ((-1, 0), (0, 1), (1, 0), (0, -1))

# For each task: how its dynamics change, its goal, the steps of the first run, and those between evaluations.
_CHANGES = {
    "Pendulum-v1": ({"g": 13.0}, -220, 10_000, 250),
    "LunarLander-v3": ({"gravity": -7.0, "enable_wind": True, "wind_power": 8.0}, 200, 100_000, 2_000),
}


class Slow(gymnasium.Wrapper):
    """Waits 20 ms at each step, as for a simulator on another machine."""

    def step(self, action: Any) -> Any:
        time.sleep(0.02)
        return self.env.step(action)


def train(folder: Path, **settings: Any) -> Any:
    return mex_torch.train(run_dir=tempfile.mkdtemp(dir=folder), quiet=True, **settings)


def steps_to_goal(folder: Path, **settings: Any) -> float:
    summary = train(folder, **settings).summary
    return summary["steps"] if summary["solved"] else math.inf


def envs_speed(folder: Path, seed: int) -> dict[str, float]:
    """Steps a second over a whole run, of 800 steps for each copy."""

    def speed(envs: int) -> float:
        start = time.perf_counter()
        settings = {"envs": envs, "steps": 800 * envs, "seed": seed, "eval_episodes": 0}
        train(folder, env=lambda: Slow(gymnasium.make("CartPole-v1")), **settings)
        return round(800 * envs / (time.perf_counter() - start), 1)

    return {f"{envs} envs": speed(envs) for envs in (1, 8)}


def envs_steps(folder: Path, seed: int) -> dict[str, float]:
    task = {"env": "CartPole-v1", "goal": 475, "eval_every": 500, "eval_episodes": 10, "seed": seed}
    return {f"{envs} envs": steps_to_goal(folder, envs=envs, **task) for envs in (1, 8)}


def demonstrate(path: Path, episodes: int, seed: int, continuous: bool = False) -> None:
    """A shortest route through the maze, with one action in ten at random."""
    distance = {(row, line.index("G")): 0 for row, line in enumerate(LAYOUT) if "G" in line}
    queue = deque(distance)
    while queue:
        cell = queue.popleft()
        for down, right in _DIRECTIONS:
            if (near := (cell[0] + down, cell[1] + right)) not in distance and LAYOUT[near[0]][
                near[1]
            ] != "#":
                distance[near] = distance[cell] + 1
                queue.append(near)
    env: Any = gymnasium.make("mex/Maze-v0", continuous=continuous)
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        (observation, _), ends = env.reset(seed=1_000 * seed + episode), [False]
        while not any(ends):
            row, column = env.unwrapped.position.astype(int)
            action = np.argmin(
                [distance.get((row + down, column + right), math.inf) for down, right in _DIRECTIONS]
            )
            action = rng.integers(4) if rng.random() < 0.1 else action
            action = np.float32(_DIRECTIONS[action]) if continuous else action
            following, reward, *ends, _ = env.step(action)
            rows.append((observation, action, reward, following, *ends))
            observation = following
    np.savez(path, **dict(zip(_FIELDS, zip(*rows, strict=True), strict=True)))


def demonstrations(folder: Path, seed: int) -> dict[str, float]:
    figures = {}
    for name, continuous in (("discrete", False), ("continuous", True)):
        demonstrate(log := folder / "demonstrations.npz", 5, seed, continuous)
        task = {"env": "mex/Maze-v0", "env_kwargs": {"continuous": continuous}, "goal": 0.9, "seed": seed}
        figures[f"{name}: five"] = steps_to_goal(folder, data=log, eval_every=500, eval_episodes=10, **task)
        figures[f"{name}: none"] = steps_to_goal(folder, eval_every=2_000, eval_episodes=10, **task)
    return figures


def fine_tuning(folder: Path, seed: int) -> dict[str, float]:
    figures = {}
    for env, (change, goal, steps, every) in _CHANGES.items():
        old = train(folder, env=env, steps=steps, seed=seed + 1_000, eval_episodes=0).run_dir
        task = {"env": env, "env_kwargs": change, "seed": seed, "eval_episodes": 10}
        figures[f"{env}: the old policy's return"] = round(
            train(folder, init=old, steps=1, **task).summary["eval_return"]
        )
        task |= {"goal": goal, "steps": steps, "eval_every": every}
        figures[f"{env}: from it"] = steps_to_goal(folder, init=old, **task)
        figures[f"{env}: afresh"] = steps_to_goal(folder, **task)
    return figures


PARTS: dict[str, Callable[[Path, int], dict[str, float]]] = {
    "envs-speed": envs_speed,
    "envs-steps": envs_steps,
    "demonstrations": demonstrations,
    "fine-tuning": fine_tuning,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[201, 202, 203])
    arguments = parser.parse_args()
    for part in arguments.parts:
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                print(part, f"seed {seed}:", PARTS[part](Path(folder), seed), flush=True)

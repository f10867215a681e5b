"""Runs that start from demonstrations, or from another run."""

import math
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from scoring import steps_to_goal

import mex_torch
from mex_torch.envs.tasks.maze import LAYOUT

_FIELDS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
_DIRECTIONS = ((-1, 0), (0, 1), (1, 0), (0, -1))


def _distances_to_goal() -> dict[tuple[int, int], int]:
    distance = {(row, line.index("G")): 0 for row, line in enumerate(LAYOUT) if "G" in line}
    queue = deque(distance)
    while queue:
        cell = queue.popleft()
        for down, right in _DIRECTIONS:
            row, column = cell[0] + down, cell[1] + right
            if (row, column) not in distance and LAYOUT[row][column] != "#":
                distance[row, column] = distance[cell] + 1
                queue.append((row, column))
    return distance


def _demonstrate(path: Path, episodes: int, seed: int) -> None:
    """A shortest route through the maze, with one action in ten at random."""
    env: Any = gymnasium.make("mex/Maze-v0")
    distance, rng, rows = _distances_to_goal(), np.random.default_rng(seed), []
    for episode in range(episodes):
        (observation, _), ends = env.reset(seed=1_000 * seed + episode), [False]
        while not any(ends):
            row, column = env.unwrapped.position.astype(int)
            action = np.argmin(
                [distance.get((row + down, column + right), math.inf) for down, right in _DIRECTIONS]
            )
            action = rng.integers(4) if rng.random() < 0.1 else action
            following, reward, *ends, _ = env.step(action)
            rows.append((observation, action, reward, following, *ends))
            observation = following
    np.savez(path, **dict(zip(_FIELDS, zip(*rows, strict=True), strict=True)))


def steps_after_demonstrations(seed: int, **maze: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        _demonstrate(log := Path(folder, "log.npz"), 5, seed)
        return steps_to_goal(seed, data=log, **maze | {"eval_every": 500})


def steps_to_fine_tune(seed: int, **changed: Any) -> float:
    """The first run has another seed, and the env without its `env_kwargs`."""
    with tempfile.TemporaryDirectory() as first:
        task = {"env": changed["env"], "steps": changed["steps"], "eval_episodes": 0}
        mex_torch.train(seed=seed + 1_000, run_dir=first, quiet=True, **task)
        return steps_to_goal(seed, init=first, **changed)

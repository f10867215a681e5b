"""Plugging in your own env: write a `gymnasium.Env`, register it, and name its module.

python train.py --env envs.corridor:Corridor-v0 --steps 3000
"""

from typing import Any

import gymnasium
from gymnasium import spaces


class Corridor(gymnasium.Env[int, int]):
    """Walking to the far end pays 1. Stepping out through a side door pays 0.01 and ends the episode."""

    def __init__(self, length: int = 12) -> None:
        self.observation_space = spaces.Discrete(length + 1)
        self.action_space = spaces.Discrete(3)  # back, forward, out
        self._length = length
        self._position = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        # Seeds self.np_random. Draw randomness from it, and a resumed run is exact.
        super().reset(seed=seed)
        self._position = 0
        return self._position, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        if action == 2:
            return self._position, 0.01, True, False, {}
        self._position = max(0, self._position + (1 if action == 1 else -1))
        arrived = self._position == self._length
        return self._position, float(arrived), arrived, False, {}


gymnasium.register("Corridor-v0", entry_point=Corridor, max_episode_steps=50)

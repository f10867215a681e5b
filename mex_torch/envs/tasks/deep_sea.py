"""DeepSea, by the rules of bsuite (Osband et al., arXiv 1908.03568)."""

from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from mex_torch.errors import MexError
from mex_torch.exact import MDP
from mex_torch.exact.limits import MAX_NUMBERS, Budget

_COST_OF_CROSSING = 0.01
_WATER, _TREASURE, _DIVER = (12, 44, 84), (255, 196, 0), (255, 255, 255)


class DeepSea(gymnasium.Env[np.ndarray, np.int64]):
    """A diver sinks through a `size` × `size` grid, moving left or right at each row.

    Only going right every time reaches the treasure, which pays 1, and each move right costs
    0.01 / size. Which action means right is drawn for each cell from `mapping_seed`, so dithering
    needs about 2^size episodes. With `noisy`, a move right fails with probability 1 / size and the
    two end cells of the last row add N(0, 1) to the reward.

    The observation is the grid with a 1 at the diver, and all zeros once the episode is over.
    `info["bad_episode"]` turns true when the diver chooses left on the diagonal.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self, size: int = 10, noisy: bool = False, mapping_seed: int = 0, render_mode: str | None = None
    ) -> None:
        if not isinstance(size, int | np.integer) or size < 1:
            raise MexError(f"DeepSea's size must be a whole number of at least 1, not {size!r}")
        if noisy not in (True, False):
            raise MexError(f"DeepSea's noisy must be true or false, not {noisy!r}")
        self.size = size
        self.noisy = noisy
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0.0, 1.0, (size, size), np.float32)
        self.action_space = spaces.Discrete(2)
        # Not drawn from reset's seed: training and evaluation must dive in the same sea.
        self._right_action = np.random.default_rng(mapping_seed).integers(2, size=(size, size))
        self._row = self._column = 0
        self._bad_episode = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = self._column = 0
        self._bad_episode = False
        return self._observe(), {}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        last = self.size - 1
        reward = 0.0
        if self.noisy and self._row == last and self._column in (0, last):
            reward += self.np_random.standard_normal()
        if action == self._right_action[self._row, self._column]:
            reward += float(self._column == last) - _COST_OF_CROSSING / self.size
            if not self.noisy or self.np_random.random() >= 1 / self.size:
                self._column = min(self._column + 1, last)
        else:
            self._bad_episode |= self._row == self._column
            self._column = max(self._column - 1, 0)
        self._row += 1
        return self._observe(), reward, bool(self._row > last), False, {"bad_episode": self._bad_episode}

    def render(self) -> Any:
        image = np.full((self.size, self.size, 3), _WATER, np.uint8)
        image[-1, -1] = _TREASURE
        image[self._observe() == 1] = _DIVER
        return image if self.render_mode == "rgb_array" else None

    def _observe(self) -> np.ndarray:
        return self.shown(self._row * self.size + self._column)

    def shown(self, state: int) -> np.ndarray:
        grid = np.zeros((self.size, self.size), np.float32)
        if state < grid.size:
            grid.flat[state] = 1.0
        return grid

    @cached_property
    def model(self) -> MDP:
        """Its states are the cells, row by row, and then one for the end."""
        size, end = self.size, self.size**2
        Budget("This sea's model", MAX_NUMBERS, "probabilities").spend(2 * (end + 1) ** 2)
        cell, right = np.arange(end), self._right_action.ravel()
        row, column = np.divmod(cell, size)
        slip = self.noisy / size
        transitions, rewards = np.zeros((2, end + 1, end + 1)), np.zeros((2, end + 1))
        for action, move, chance in [(right, 1, 1 - slip), (right, 0, slip), (1 - right, -1, 1)]:
            following = ((row + 1) * size + (column + move).clip(0, size - 1)).clip(max=end)
            transitions[action, cell, following] += chance
        transitions[:, end, end] = 1
        rewards[right, cell] = (column == size - 1) - _COST_OF_CROSSING / size
        return MDP(transitions, rewards, np.arange(end + 1) == 0)

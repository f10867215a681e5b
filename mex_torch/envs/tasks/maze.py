"""A maze that is seen only through range finders, and that pays only at its goal."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from mex_torch.errors import MexError

# No two places in it look alike, so it needs no memory.
LAYOUT = (
    "#########",
    "#S..#...#",
    "##..#.#.#",
    "#...#.#.#",
    "#.##..#.#",
    "#.....#G#",
    "####..###",
    "#.#.....#",
    "#########",
)

_SPEED = 0.25  # cells a step
_SLIP = 0.02  # the deviation of the noise on each move, so that no observation recurs
_START_SPREAD = 0.25
_RAYS = 16
_MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])  # up, right, down, left
_PIXELS = 16  # along a cell's side
_COLOURS = {"#": (60, 60, 70), ".": (240, 240, 235), "S": (240, 240, 235), "G": (240, 190, 40)}
_ROBOT = (210, 60, 50)


class Maze(gymnasium.Env[np.ndarray, Any]):
    """A point that moves among square cells. Each feature is the distance to a wall in a fixed direction.

    `layout` has a string for each row, of `#` for walls, `.` for floor, one `S` and any number of `G`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(
        self, continuous: bool = False, layout: Sequence[str] = LAYOUT, render_mode: str | None = None
    ) -> None:
        if continuous not in (True, False):
            raise MexError(f"The maze's continuous must be true or false, not {continuous!r}.")
        self._cells, self.render_mode = _checked(layout), render_mode
        angles = 2 * np.pi * (np.arange(_RAYS) + 0.5) / _RAYS  # none runs along a wall
        self._steps_per_cell = 1 / np.array([np.sin(angles), np.cos(angles)])[:, :, None]
        self._walls = np.argwhere(self._cells == "#").T[:, None]
        self.observation_space = spaces.Box(0, sum(self._cells.shape), (_RAYS,), np.float32)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32) if continuous else spaces.Discrete(4)
        self.position = np.zeros(2)  # the row and the column

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        offset = self.np_random.uniform(-_START_SPREAD, _START_SPREAD, 2)
        self.position = np.argwhere(self._cells == "S")[0] + 0.5 + offset
        return self._ranges(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        is_discrete = isinstance(self.action_space, spaces.Discrete)
        direction = _MOVES[action] if is_discrete else action / max(1.0, float(np.linalg.norm(action)))
        move = _SPEED * direction + self.np_random.normal(0, _SLIP, 2)
        for along_one_axis in np.diag(move):  # so that it slides along a wall
            if self._cell(self.position + along_one_axis) != "#":
                self.position = self.position + along_one_axis
        has_arrived = self._cell(self.position) == "G"
        return self._ranges(), float(has_arrived), has_arrived, False, {"is_success": has_arrived}

    def _cell(self, position: np.ndarray) -> str:
        return str(self._cells[int(position[0]), int(position[1])])

    def _ranges(self) -> np.ndarray:
        """A ray is inside a wall while it is between both pairs of that wall's sides."""
        near = (self._walls - self.position[:, None, None]) * self._steps_per_cell
        far = near + self._steps_per_cell
        enters, leaves = np.minimum(near, far).max(axis=0), np.maximum(near, far).min(axis=0)
        ranges: np.ndarray = np.where((enters >= 0) & (enters <= leaves), enters, np.inf).min(axis=1)
        return ranges.astype(np.float32)

    def render(self) -> Any:
        image = np.array([[_COLOURS[cell] for cell in row] for row in self._cells], np.uint8)
        image = image.repeat(_PIXELS, axis=0).repeat(_PIXELS, axis=1)
        row, column = (self.position * _PIXELS).astype(int)
        image[row - 2 : row + 3, column - 2 : column + 3] = _ROBOT
        return image if self.render_mode == "rgb_array" else None


def _checked(layout: Sequence[str]) -> np.ndarray:
    is_text = isinstance(layout, list | tuple) and all(isinstance(row, str) for row in layout)
    if not is_text or len({len(row) for row in layout}) != 1:
        raise MexError("The maze's layout must be a list of strings that are equally long.")
    cells = np.array([list(row) for row in layout])
    if unknown := set(cells.flat) - set(_COLOURS):
        raise MexError(f"The maze's layout has {str(min(unknown))!r}. Use only #, ., S and G.")
    if (cells == "S").sum() != 1 or not (cells == "G").any():
        raise MexError("The maze's layout needs one S and at least one G.")
    if (cells[[0, -1]] != "#").any() or (cells[:, [0, -1]] != "#").any():
        raise MexError("The maze's layout needs walls all around it.")
    return cells

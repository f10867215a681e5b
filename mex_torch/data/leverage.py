"""Leverage, `u(s,a) = ρ / (λ + n(s,a))`: how little the data say about an action in a state.

But for the resolution ρ, it is `φᵀ(λI + Σφφᵀ)⁻¹φ` for features φ that mark the cell of the state and
the bin of the action. docs/objective.md says how cells are drawn and why.
"""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Replay
from mex_torch.envs.observations import Observations
from mex_torch.settings.constants import DataConfig
from mex_torch.storage import State

_EXACT_WIDTH = 1e-6  # cells this narrow hold one distinct observation each
_NUMBERS_PROJECTED_AT_ONCE = 2**20  # a whole replay of images would not fit in memory as floats


def action_bins(actions: Tensor, centre: float) -> Tensor:
    """A batch of actions → their bins.

    A discrete action is its own bin. A continuous one falls in bin 0 if it is near the centre,
    and otherwise in one of two bins for its largest component, by sign.
    """
    if actions.ndim == 1:
        return actions
    size, direction = torch.cat([actions, -actions], dim=1).max(dim=1)
    return (direction + 1) * (size > centre)


class Leverage:
    """Visit counts of a replay's transitions, over a random grid of cells."""

    def __init__(self, replay: Replay, observations: Observations, bins: int, config: DataConfig) -> None:
        self._replay, self._observations, self._config = replay, observations, config
        self._cell = np.zeros(replay.capacity, np.int64)  # by slot
        self._bin = np.zeros(replay.capacity, np.int64)  # by slot
        self._counts = np.zeros((0, bins), np.float32)  # by cell and bin
        self._cell_of: dict[bytes, int] = {}
        self._projection = np.zeros(
            (observations.features + observations.pixels + observations.categories, config.cell_directions)
        )
        self._offset = np.zeros(config.cell_directions)
        self._scale = ObservationScale(observations)  # as it was at the last redraw
        self._ridge = config.exact_ridge
        # 1, or less where cells had to be wider than the data's deviation. They are then no longer
        # neighbourhoods, and a low count says little about what is unknown.
        self.resolution = 1.0

    @property
    def cells(self) -> int:
        return len(self._cell_of)

    @property
    def pairs(self) -> int:
        return self.cells * self._counts.shape[1]

    def of_all_actions(self, slots: np.ndarray) -> np.ndarray:
        """[batch, bins]: u at the states in `slots`."""
        return self.resolution / (self._ridge + self._counts.take(self._cell[slots], axis=0))

    def visits(self, slots: np.ndarray) -> np.ndarray:
        """n(s,a) of the transitions in `slots`."""
        return self._counts.take(self._cell.take(slots) * self._counts.shape[1] + self._bin.take(slots))

    def count(self, numbers: np.ndarray) -> None:
        """Count the transitions with these `numbers`, which have just been stored."""
        replay, slots = self._replay, numbers % self._replay.capacity
        replaced = slots[numbers >= replay.capacity]
        np.subtract.at(self._counts, (self._cell[replaced], self._bin[replaced]), 1)
        corners = _corner(self._project(replay.state[slots], self._projection) + self._offset)
        cells = [self._cell_of.setdefault(corner.tobytes(), len(self._cell_of)) for corner in corners]
        if self.cells > len(self._counts):
            self._counts = np.pad(self._counts, ((0, self.cells), (0, 0)))
        self._cell[slots], self._bin[slots] = cells, self._bins(replay.action[slots])
        np.add.at(self._counts, (self._cell[slots], self._bin[slots]), 1)

    def _bins(self, actions: np.ndarray) -> np.ndarray:
        return (
            actions
            if actions.ndim == 1
            else action_bins(torch.from_numpy(actions), self._config.centre_bin).numpy()
        )

    def redraw(self, scale: ObservationScale, rng: np.random.Generator) -> None:
        """Lay a new grid that suits the data so far, and count the whole replay on it."""
        replay, size, config = self._replay, len(self._replay), self._config
        rows, row_index = np.unique(replay.state[:size], return_inverse=True)
        directions = rng.standard_normal(self._projection.shape)
        shift = rng.random(config.cell_directions)
        self._scale = copy.deepcopy(scale)
        columns = self._observations.features + self._observations.pixels + self._observations.indices
        chunks = np.array_split(rows, min(len(rows), 1 + len(rows) * columns // _NUMBERS_PROJECTED_AT_ONCE))
        positions = np.concatenate([self._project(chunk, directions) for chunk in chunks])
        spread = math.sqrt(positions.var(axis=0).mean()) or 1.0

        # Observations that recur are counted exactly. Others share cells, few enough that counts
        # grow and optimism fades whatever the dimension.
        recurring = 2 * len(rows) <= size
        if recurring:
            width, self.resolution = spread * _EXACT_WIDTH, 1.0
        else:
            width = _widen(
                positions, shift, spread, max(config.cell_budget, 2 * math.sqrt(size)), config.cell_widening
            )
            self.resolution = (spread / width) ** config.resolution_power
            width = _widen(positions, shift, width, max(1, size / config.cell_visits), config.cell_widening)
        corners, cell_index = _distinct(_corner(positions / width + shift))

        self._projection, self._offset = directions / width, shift
        self._ridge = config.exact_ridge if recurring else config.pooled_ridge
        self._cell_of = {corner.tobytes(): cell for cell, corner in enumerate(corners)}
        self._cell[:size] = cell_index[row_index]
        self._bin[:size] = self._bins(replay.action[:size])
        self._counts = np.zeros((len(corners), self._counts.shape[1]), np.float32)
        np.add.at(self._counts, (self._cell[:size], self._bin[:size]), 1)

    def _project(self, rows: np.ndarray, directions: np.ndarray) -> np.ndarray:
        inputs, observations = self._scale.normalise(self._replay.observations.take(rows)), self._observations
        if not observations.indices:
            return inputs @ directions
        indexed = np.s_[observations.features : observations.features + observations.indices]
        others, by_category = np.split(directions, [len(directions) - observations.categories])
        return np.delete(inputs, indexed, axis=1) @ others + by_category[inputs[:, indexed].astype(int)].sum(
            axis=1
        )

    def state_dict(self) -> State:
        size = len(self._replay)
        arrays = {
            "cell": self._cell[:size],
            "bin": self._bin[:size],
            "counts": self._counts,
            "corners": np.frombuffer(b"".join(self._cell_of), np.int64).reshape(-1, len(self._offset)),
            "projection": self._projection,
            "offset": self._offset,
        }
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        return {
            "ridge": self._ridge,
            "resolution": self.resolution,
            "scale": self._scale.state_dict(),
            "arrays": tensors,
        }

    def load_state_dict(self, state: State) -> None:
        self._ridge, self.resolution = state["ridge"], state["resolution"]
        self._scale.load_state_dict(state["scale"])
        arrays = {name: tensor.numpy().copy() for name, tensor in state["arrays"].items()}
        size = len(arrays["cell"])
        self._cell[:size], self._bin[:size], self._counts = arrays["cell"], arrays["bin"], arrays["counts"]
        self._cell_of = {corner.tobytes(): cell for cell, corner in enumerate(arrays["corners"])}
        self._projection, self._offset = arrays["projection"], arrays["offset"]


def _widen(positions: np.ndarray, shift: np.ndarray, width: float, max_cells: float, factor: float) -> float:
    while len(_distinct(_corner(positions / width + shift))[0]) > max_cells:
        width *= factor
    return width


def _corner(position: np.ndarray) -> np.ndarray:
    return np.maximum(np.minimum(np.floor(position), 2.0**62), -(2.0**62)).astype(np.int64)


def _distinct(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and each row's index among them. Comparing bytes is far faster than `axis=0`."""
    as_bytes = corners.view(f"V{corners[0].nbytes}").ravel()
    _, first, index = np.unique(as_bytes, return_index=True, return_inverse=True)
    return corners[first], index

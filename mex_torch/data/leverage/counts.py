"""`u(s,a)`, from counts of the state's cell and the action's bin. docs/exploration.md gives its forms."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.guidance import Guidance
from mex_torch.data.leverage.cells import Balls, ExactCells
from mex_torch.data.leverage.controllable import uncontrollable
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Replay
from mex_torch.data.value_scale import ValueScale
from mex_torch.envs.observations import Observations
from mex_torch.settings.constants import DataConfig
from mex_torch.storage import State

_NUMBERS_PROJECTED_AT_ONCE = 2**20  # a whole replay of images would not fit in memory as floats
_LARGEST_PROJECTION, _FEWEST_DIRECTIONS = 2**16, 8  # it is saved, and applied at every step
_SAMPLE = 8_192  # transitions, from which cells are laid out
_MOST_TESTED = 256  # features. The test's time is cubic in them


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
    """Visit counts of a replay's transitions. It has no cells until the first `redraw`."""

    def __init__(
        self, replay: Replay, guidance: Guidance, observations: Observations, bins: int, config: DataConfig
    ) -> None:
        self._replay, self._observations, self._config = replay, observations, config
        self._guidance = guidance
        self._cell = np.zeros(replay.capacity, np.int64)  # by slot
        self._bin = np.zeros(replay.capacity, np.int64)  # by slot
        self._counts = np.zeros((0, bins), np.float32)  # by cell and bin
        self._cells: ExactCells | Balls = ExactCells(1.0)
        self._projection = np.zeros((0, 0))
        self._scale = ObservationScale(observations)  # as it was at the last redraw
        self.ignored = np.zeros(observations.features, np.bool_)  # the features that no action affects
        # 1, or less where cells are so wide that a low count says little about what is unknown.
        self.resolution = 1.0
        self._noise = 0.0  # the weight of u's term for noisy rewards

    @property
    def cells(self) -> int:
        return len(self._cells)

    @property
    def pairs(self) -> int:
        return self.cells * self._counts.shape[1]

    @property
    def is_exact(self) -> bool:
        return isinstance(self._cells, ExactCells)

    @property
    def strength(self) -> float:
        """ρ: the resolution, or more while the rewards give little guidance."""
        return max(self.resolution, self._guidance.need)

    def of_all_actions(self, slots: np.ndarray) -> np.ndarray:
        """[batch, bins]: u at the states in `slots`."""
        config, counts = self._config, self._counts.take(self._cell[slots], axis=0)
        visits = counts @ np.ones((counts.shape[1], 1), np.float32)
        if self.is_exact:
            leverage = 1 / (config.exact_ridge + counts)
            return leverage + self._noise * np.sqrt(counts) / visits if self._noise else leverage
        return np.repeat(self.strength * config.pooled_leverage / visits, counts.shape[1], axis=1)

    def visits(self, slots: np.ndarray) -> np.ndarray:
        """n(s,a) of the transitions in `slots`."""
        return self._counts.take(self._cell.take(slots) * self._counts.shape[1] + self._bin.take(slots))

    def count(self, numbers: np.ndarray) -> None:
        """Count the transitions with these `numbers`, which have just been stored."""
        replay, slots = self._replay, numbers % self._replay.capacity
        replaced = slots[numbers >= replay.capacity]
        np.subtract.at(self._counts, (self._cell[replaced], self._bin[replaced]), 1)
        self._add(slots, self._assign(replay.state[slots]))

    def _add(self, slots: np.ndarray, cells: np.ndarray) -> None:
        if self.cells > len(self._counts):
            self._counts = np.pad(self._counts, ((0, self.cells), (0, 0)))
        actions = self._replay.action[slots]
        if actions.ndim > 1:
            actions = action_bins(torch.from_numpy(actions), self._config.centre_bin).numpy()
        self._cell[slots], self._bin[slots] = cells, actions
        np.add.at(self._counts, (cells, actions), 1)

    def redraw(self, scale: ObservationScale, rng: np.random.Generator) -> None:
        """Lay new cells that suit the data so far, and count the whole replay in them."""
        replay, size = self._replay, len(self._replay)
        rows, row_index = np.unique(replay.state[:size], return_inverse=True)
        sample = rng.choice(size, min(size, _SAMPLE), replace=False)
        self._scale, self.ignored[:] = copy.deepcopy(scale), False
        if 2 * len(rows) > size:
            self._ignore_uncontrollable(sample)
        self._draw_projection(rng)
        points = np.concatenate([self._project(chunk) for chunk in self._chunks(replay.state[sample])])
        spread = math.sqrt(points.var(axis=0).sum()) or 1.0
        self._cells, self.resolution = ExactCells(spread), 1.0
        # Without their noise, observations may recur after all.
        cells = self._assign(rows) if 2 * len(rows) <= size or self.ignored.any() else None
        if cells is None or 2 * self.cells > size:
            self._lay_balls(points, spread)
            cells = self._assign(rows)
        self._counts = np.zeros((self.cells, self._counts.shape[1]), np.float32)
        self._add(np.arange(size), cells[row_index])

    def _lay_balls(self, points: np.ndarray, spread: float) -> None:
        """Few enough that counts grow, and optimism fades, whatever the dimension."""
        size, config = len(self._replay), self._config
        budget = int(max(config.cell_budget, 2 * math.sqrt(size)))
        self._cells = finest = Balls.covering(points, budget)
        self.resolution = min(1.0, config.cell_radius * spread / finest.radius) ** config.resolution_power
        if (affordable := max(1, size // config.cell_visits)) < budget:
            self._cells = Balls.covering(points, affordable)

    def measure_noise(self, values: ValueScale) -> None:
        """Of rewards, about the mean of their own state and action. Only exact cells can show it."""
        size, self._noise = len(self._replay), 0.0
        if not self.is_exact:
            return
        rewards = values.centred(self._replay.reward[:size], self._replay.terminated[:size]) / values.unit
        rewards = rewards.clip(-self._config.value_headroom, self._config.value_headroom)
        _, first, pair = np.unique(
            self._cell[:size] * self._counts.shape[1] + self._bin[:size],
            return_index=True,
            return_inverse=True,
        )
        rewards -= rewards[first][pair]  # so that a sure reward leaves exactly zero
        means = np.bincount(pair, rewards) / np.bincount(pair)
        variance = np.square(rewards - means[pair]).sum() / max(1, size - len(first))
        self._noise = self._config.noise_leverage * math.sqrt(variance * values.horizon)

    def _ignore_uncontrollable(self, slots: np.ndarray) -> None:
        replay, features = self._replay, self._observations.features
        slots = slots[~replay.terminated[slots]]  # an episode's last observation may be anything
        tested = np.flatnonzero(~self._scale.features.binary)
        if not (len(slots) and 0 < len(tested) <= features <= _MOST_TESTED):
            return
        before, after = (
            self._scale.features.normalise(replay.observations.take(rows[slots])["features"][:, :features])
            for rows in (replay.state, replay.next_state)
        )
        others = np.column_stack([replay.action_features(slots), np.delete(before, tested, axis=1)])
        self.ignored[tested] = uncontrollable(before[:, tested], others, after[:, tested], self._config)
        # As in a contextual bandit. There is nowhere to go, but each context has its actions to try.
        if self.ignored.all() and not (self._observations.pixels or self._observations.indices):
            self.ignored[:] = False

    def _draw_projection(self, rng: np.random.Generator) -> None:
        """A random rotation, which keeps distances; or with many inputs a projection, which nearly does."""
        observations = self._observations
        inputs = observations.features + observations.pixels + observations.categories
        most = min(self._config.cell_directions, max(_FEWEST_DIRECTIONS, _LARGEST_PROJECTION // inputs))
        self._projection = np.linalg.qr(rng.standard_normal((inputs, min(inputs, most))))[0]
        self._projection[: observations.features][self.ignored] = 0

    def _assign(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([self._cells.assign(self._project(chunk)) for chunk in self._chunks(rows)])

    def _chunks(self, rows: np.ndarray) -> list[np.ndarray]:
        observations = self._observations
        columns = (
            observations.features + observations.pixels + observations.indices + self._projection.shape[1]
        )
        size = max(1, _NUMBERS_PROJECTED_AT_ONCE // columns)
        return [rows[first : first + size] for first in range(0, len(rows), size)]

    def _project(self, rows: np.ndarray) -> np.ndarray:
        observations = self._observations
        inputs = self._scale.normalise(self._replay.observations.take(rows))
        if not observations.indices:
            return inputs @ self._projection
        indexed = np.s_[observations.features : observations.features + observations.indices]
        others, by_category = np.split(self._projection, [len(self._projection) - observations.categories])
        embedded = by_category[inputs[:, indexed].astype(int)].sum(axis=1)
        return np.delete(inputs, indexed, axis=1) @ others + embedded

    def state_dict(self) -> State:
        size = len(self._replay)
        arrays = {
            "cell": self._cell[:size],
            "bin": self._bin[:size],
            "counts": self._counts,
            "projection": self._projection,
            "ignored": self.ignored,
        }
        return {
            "cells": self._cells.state_dict(),
            "resolution": self.resolution,
            "noise": self._noise,
            "scale": self._scale.state_dict(),
            "arrays": {name: torch.tensor(array) for name, array in arrays.items()},
        }

    def load_state_dict(self, state: State) -> None:
        self._cells = (Balls if "centres" in state["cells"] else ExactCells).from_state_dict(state["cells"])
        self.resolution, self._noise = state["resolution"], state["noise"]
        self._scale.load_state_dict(state["scale"])
        arrays = {name: tensor.numpy().copy() for name, tensor in state["arrays"].items()}
        size = len(arrays["cell"])
        self._cell[:size], self._bin[:size], self._counts = arrays["cell"], arrays["bin"], arrays["counts"]
        self._projection, self.ignored = arrays["projection"], arrays["ignored"]

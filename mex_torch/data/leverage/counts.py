"""`u(s,a)`, from counts of the state's cell and the action's bin. docs/exploration.md gives its forms."""

import math

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.guidance import Guidance
from mex_torch.data.leverage.cells import Balls, ExactCells
from mex_torch.data.leverage.embedding import Embedding
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Replay
from mex_torch.data.scales import Scales
from mex_torch.envs.observations import Observations
from mex_torch.settings.constants import DataConfig
from mex_torch.storage import State

_SAMPLE = 8_192  # transitions, from which cells are laid out


def action_bins(actions: Tensor, centre: float) -> Tensor:
    """A batch of actions → their bins.

    A discrete action is its own bin. A continuous one falls in bin 0 if it is near the centre,
    and otherwise in one of two bins for its largest component, by sign.
    """
    if actions.ndim == 1:
        return actions
    size, direction = torch.cat([actions, -actions], dim=1).max(dim=1)
    return (direction + 1) * (size > centre)


def _spread(points: np.ndarray) -> float:
    return math.sqrt(points.var(axis=0).sum()) or 1.0


class Leverage:
    """Visit counts of a replay's transitions. It has no cells until the first `redraw`."""

    def __init__(
        self,
        replay: Replay,
        guidance: Guidance,
        observations: Observations,
        bins: int,
        config: DataConfig,
        has_memory: bool,
    ) -> None:
        self._replay, self._guidance, self._config = replay, guidance, config
        self.embedding = Embedding(replay, observations, config)
        self._has_memory = has_memory
        self._cell = np.zeros(replay.capacity, np.int64)  # by slot
        self._bin = np.zeros(replay.capacity, np.int64)  # by slot
        self._counts = np.zeros((0, bins), np.float32)  # by cell and bin
        self._cells: ExactCells | Balls = ExactCells(1.0)
        # 1, or less where cells are so wide that a low count says little about what is unknown.
        self.resolution = 1.0
        self._episodes_at_news = 0
        # The weight of u's term for noisy rewards, by cell and bin. The last row is for cells that are newer.
        self._noise = np.zeros((0, 0), np.float32)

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
    def _most_lags(self) -> int:
        """0 once rewards guide the agent: trying each action after each history would only cost return."""
        return self._config.history_lags * (self._has_memory and self._guidance.is_scarce)

    @property
    def strength(self) -> float:
        """ρ: the resolution, or more while the rewards give little guidance."""
        return max(self.resolution, self._guidance.need)

    def at(self, slots: np.ndarray, bins: np.ndarray | None = None) -> np.ndarray:
        """[batch, bins]: u at the states in `slots`, for all bins or for those that each row lists."""
        return self._in_cells(self._cell[slots], self._counts.take(self._cell[slots], axis=0), bins)

    def of_observations(self, records: np.ndarray) -> np.ndarray:
        """[batch, bins]: u at any observations, each taken to begin an episode. Nothing is counted."""
        cells = (
            self._cells.find(self.embedding.first_points(records))
            if self.cells
            else np.full(len(records), -1)
        )
        counts = np.pad(self._counts, ((0, 1), (0, 0)))[cells]
        return self._in_cells(np.where(cells < 0, len(self._noise), cells), counts)

    def _in_cells(self, cells: np.ndarray, counts: np.ndarray, bins: np.ndarray | None = None) -> np.ndarray:
        def listed(by_bin: np.ndarray) -> np.ndarray:
            return by_bin if bins is None else np.take_along_axis(by_bin, bins, axis=1)

        config, visits = self._config, np.maximum(counts @ np.ones((counts.shape[1], 1), np.float32), 1)
        counts = listed(counts)
        if self.is_exact:
            leverage = 1 / (config.exact_ridge + counts)
            if self._noise.size:
                leverage += listed(self._noise.take(cells, axis=0, mode="clip")) * np.sqrt(counts) / visits
            return leverage
        return np.repeat(self.strength * config.pooled_leverage / visits, counts.shape[1], axis=1)

    def visits(self, slots: np.ndarray) -> np.ndarray:
        """n(s,a) of the transitions in `slots`."""
        return self._counts.take(self._cell.take(slots) * self._counts.shape[1] + self._bin.take(slots))

    def count(self, numbers: np.ndarray) -> None:
        """Count the transitions with these `numbers`, which have just been stored."""
        replay, slots = self._replay, numbers % self._replay.capacity
        replaced = slots[numbers >= replay.capacity]
        np.subtract.at(self._counts, (self._cell[replaced], self._bin[replaced]), 1)
        self._add(slots, self._assign(slots))
        if self._noise.size or self.visits(slots).min() == 1:
            self._episodes_at_news = replay.episodes_ended

    @property
    def episodes_without_news(self) -> int:
        """Episodes since an action was last new to its cell. It stays 0 where rewards are noisy."""
        return self._replay.episodes_ended - self._episodes_at_news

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
        size, embedding = len(self._replay), self.embedding
        rows_recur = 2 * len(np.unique(self._replay.state[:size])) <= size
        sample = rng.choice(size, min(size, _SAMPLE), replace=False)
        embedding.redraw(scale, sample[:0] if rows_recur else sample, rng)
        self.resolution = 1.0
        # Without their noise, observations may recur after all.
        cells = self._lay_exact_cells(sample) if rows_recur or embedding.ignored.any() else None
        if cells is None:
            embedding.lags = self._most_lags
            self._lay_balls(embedding.points(sample))
            cells = self._assign(np.arange(size))
        self._counts = np.zeros((self.cells, self._counts.shape[1]), np.float32)
        self._add(np.arange(size), cells)

    def _lay_exact_cells(self, sample: np.ndarray) -> np.ndarray | None:
        """Cells for the longest histories that recur often, or else for observations, if those recur."""
        size = len(self._replay)
        for lags in range(self._most_lags, -1, -1):
            self.embedding.lags = lags
            self._cells = ExactCells(_spread(self.embedding.points(sample)))
            cells = self._assign(np.arange(size))
            if self.cells * (self._config.history_visits if lags else 2) <= size:
                return cells
        return None

    def _lay_balls(self, points: np.ndarray) -> None:
        """Uses few enough balls that counts grow and optimism fades, whatever the dimension."""
        size, config = len(self._replay), self._config
        budget = int(max(config.cell_budget, 2 * math.sqrt(size)))
        neighbourhood = config.cell_radius * _spread(points)
        least = 0.0 if self._guidance.is_scarce else neighbourhood
        self._cells = finest = Balls.covering(points, budget, least)
        self.resolution = min(1.0, neighbourhood / finest.radius) ** config.resolution_power
        if (affordable := max(1, size // config.cell_visits)) < len(finest):
            self._cells = Balls.covering(points, affordable)

    def measure_noise(self, scales: Scales) -> None:
        """Measures how rewards vary for the same state and action, which only exact cells can show."""
        size, config = len(self._replay), self._config
        self._noise = np.zeros((0, 0), np.float32)
        if not self.is_exact:
            return
        rewards, horizon = scales.outcomes(np.arange(size))[0], scales.extremes.horizon
        limit = 2 * config.value_headroom  # or one outlier would be all the variance
        pairs, first, pair, visits = np.unique(
            self._cell[:size] * self._counts.shape[1] + self._bin[:size],
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        # Shifted so that a deterministic reward leaves exactly zero.
        shifted = (rewards - rewards[first][pair]).clip(-limit, limit)
        means = np.bincount(pair, shifted) / visits
        squares = np.bincount(pair, np.square(shifted - means[pair]))
        if not squares.any():
            return
        pooled = math.sqrt(squares.sum() / (size - len(pairs)))
        # A few rewards may happen to lie close together. So until it has paid the same twice, a pair is
        # presumed as noisy as those that vary, and as having also paid 0 once.
        varies = squares > 0
        presumed = 2 * squares.sum() / (visits[varies] - 1).sum() * (varies | (visits == 1))
        presumed += np.square((means + rewards[first]).clip(-limit, limit))
        own = np.sqrt(squares / visits + presumed / (visits + 1))
        noise = np.full((self.cells + 1, self._counts.shape[1]), pooled * math.sqrt(horizon))
        noise.flat[pairs] += config.own_noise * horizon * own
        self._noise = (config.noise_leverage * noise).astype(np.float32)

    def _assign(self, slots: np.ndarray) -> np.ndarray:
        chunks = (slots[first : first + _SAMPLE] for first in range(0, len(slots), _SAMPLE))
        return np.concatenate([self._cells.assign(self.embedding.points(chunk)) for chunk in chunks])

    def state_dict(self) -> State:
        size = len(self._replay)
        arrays = {
            "cell": self._cell[:size],
            "bin": self._bin[:size],
            "counts": self._counts,
            "noise": self._noise,
        }
        return {
            "cells": self._cells.state_dict(),
            "resolution": self.resolution,
            "episodes_at_news": self._episodes_at_news,
            "embedding": self.embedding.state_dict(),
            "arrays": {name: torch.tensor(array) for name, array in arrays.items()},
        }

    def load_state_dict(self, state: State) -> None:
        self._cells = (Balls if "centres" in state["cells"] else ExactCells).from_state_dict(state["cells"])
        self.resolution, self._episodes_at_news = state["resolution"], state["episodes_at_news"]
        self.embedding.load_state_dict(state["embedding"])
        arrays = {name: tensor.numpy().copy() for name, tensor in state["arrays"].items()}
        size = len(arrays["cell"])
        self._cell[:size], self._bin[:size], self._counts = arrays["cell"], arrays["bin"], arrays["counts"]
        self._noise = arrays["noise"]

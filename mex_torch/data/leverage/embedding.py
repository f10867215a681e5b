"""Transitions' states as points, between which distance means novelty."""

import copy

import numpy as np
import torch

from mex_torch.data.leverage.controllable import uncontrollable
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Replay
from mex_torch.envs.observations import Observations
from mex_torch.settings.constants import DataConfig
from mex_torch.storage import State

_NUMBERS_PROJECTED_AT_ONCE = 2**20  # a whole replay of images would not fit in memory as floats
_LARGEST_PROJECTION, _FEWEST_DIRECTIONS = 2**16, 8  # it is saved, and applied at every step
_MOST_TESTED = 256  # features. The test's time is cubic in them


def _summary(present: np.ndarray, past: np.ndarray) -> np.ndarray:
    """Rotated, since exact cells read only the first few directions."""
    return np.column_stack([present + past / 2, present / 2 - past])


class Embedding:
    """A random projection of the scaled observation, less its noise, and of `lags` earlier ones."""

    def __init__(self, replay: Replay, observations: Observations, config: DataConfig) -> None:
        self._replay, self._observations, self._config = replay, observations, config
        self._projection = np.zeros((0, 0))
        self._scale = ObservationScale(observations)  # as it was at the last redraw
        self.ignored = np.zeros(observations.features, np.bool_)  # the features that no action affects
        self.lags = 0  # how many of the observations 1, 2, 4, ... steps before summarise the history

    def redraw(self, scale: ObservationScale, tested: np.ndarray, rng: np.random.Generator) -> None:
        """The transitions in the slots `tested` show which features to ignore."""
        self._scale, self.ignored[:], self.lags = copy.deepcopy(scale), False, 0
        self._ignore_uncontrollable(tested)
        self._draw_projection(rng)

    def points(self, slots: np.ndarray) -> np.ndarray:
        """[slots, directions]."""
        present = self._observed(slots)
        if not self.lags:
            return present
        weights = np.exp(-np.arange(self.lags) / 2)  # irrational, so that unlike histories have unlike sums
        past = np.zeros_like(present)
        for lag, weight in enumerate(weights / weights.sum()):
            past += weight * self._observed(self._replay.episodes.back(slots, 2**lag)[0])
        return _summary(present, past)

    def first_points(self, records: np.ndarray) -> np.ndarray:
        """Of observations that begin their episodes."""
        present = self._project(records)
        return _summary(present, present) if self.lags else present

    def _observed(self, slots: np.ndarray) -> np.ndarray:
        observations = self._observations
        rows, row_index = np.unique(self._replay.state[slots], return_inverse=True)
        columns = observations.features + observations.pixels + observations.indices
        size = max(1, _NUMBERS_PROJECTED_AT_ONCE // (columns + self._projection.shape[1]))
        table, firsts = self._replay.observations, range(0, len(rows), size)
        chunks = [self._project(table.take(rows[first : first + size])) for first in firsts]
        return np.concatenate(chunks)[row_index]

    def _project(self, records: np.ndarray) -> np.ndarray:
        observations = self._observations
        inputs = self._scale.normalise(records)
        if not observations.indices:
            return inputs @ self._projection
        indexed = np.s_[observations.features : observations.features + observations.indices]
        others, by_category = np.split(self._projection, [len(self._projection) - observations.categories])
        embedded = by_category[inputs[:, indexed].astype(int)].sum(axis=1)
        return np.delete(inputs, indexed, axis=1) @ others + embedded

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

    def state_dict(self) -> State:
        return {
            "projection": torch.tensor(self._projection),
            "scale": self._scale.state_dict(),
            "ignored": torch.tensor(self.ignored),
            "lags": self.lags,
        }

    def load_state_dict(self, state: State) -> None:
        self._projection, self.ignored = state["projection"].numpy().copy(), state["ignored"].numpy().copy()
        self._scale.load_state_dict(state["scale"])
        self.lags = state["lags"]

"""Transitions' states as points, between which distance means novelty."""

import copy

import numpy as np

from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Replay
from mex_torch.explore.controllable import uncontrollable
from mex_torch.networks.mlp import USUAL_INPUT
from mex_torch.saving import Saved
from mex_torch.spaces.observations import Observations

_NUMBERS_PROJECTED_AT_ONCE = 2**20  # a whole replay of images would not fit in memory as floats
_MOST_DIRECTIONS, _FEWEST_DIRECTIONS = 32, 8
_LARGEST_PROJECTION = 2**16  # it is saved, and applied at every step
_LEAST_VARIANCE = 0.01  # a feature that varies as usual has about 0.5


def _summary(present: np.ndarray, past: np.ndarray) -> np.ndarray:
    return np.column_stack([present, past])


class Embedding(Saved):
    """A projection of the scaled observation, less its noise, and of those 1, 2, 4, ... steps before."""

    saved = ("_projection", "_scale", "lags", "ignored")

    def __init__(self, replay: Replay, observations: Observations) -> None:
        self._replay, self._observations = replay, observations
        self.lags = 0  # how many earlier observations there are in a point
        self._projection = np.zeros((0, 0))
        self._scale = ObservationScale(observations)  # as it was at the last redraw
        self.ignored = np.zeros(observations.features, np.bool_)  # the features that no action affects

    def redraw(
        self, scale: ObservationScale, tested: np.ndarray, spanning: np.ndarray, rng: np.random.Generator
    ) -> None:
        """The transitions in the slots `tested` show which features to ignore.

        Those in `spanning` cover the states evenly, and set the scale. The networks' own narrows to where the
        policy dwells, which would leave more to discover there than anywhere else.
        """
        self._scale, self.ignored[:] = copy.deepcopy(scale), False
        self._ignore_uncontrollable(tested, rng)
        self._scale.measure(self._replay.observations.take(self._replay.state[spanning]))
        self._scale.features.glide(1.0)
        self._draw_projection(rng)

    def distinct_points(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[points, directions], and the index of each slot's."""
        present, index = self._observed(slots)
        if not self.lags:
            return present, index
        weights = np.exp(-np.arange(self.lags) / 2)  # irrational, so that unlike histories have unlike sums
        past = np.zeros((len(slots), present.shape[1]))
        for lag, weight in enumerate(weights / weights.sum()):
            earlier, earlier_index = self._observed(self._replay.episodes.back(slots, 2**lag)[0])
            past += weight * earlier[earlier_index]
        return _summary(present[index], past), np.arange(len(slots))

    def first_points(self, records: np.ndarray) -> np.ndarray:
        """Of observations that begin their episodes."""
        present = self._project(records)
        return _summary(present, present) if self.lags else present

    def _observed(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        observations = self._observations
        rows, row_index = np.unique(self._replay.state[slots], return_inverse=True)
        columns = observations.features + observations.pixels + observations.indices
        size = max(1, _NUMBERS_PROJECTED_AT_ONCE // (columns + self._projection.shape[1]))
        table, firsts = self._replay.observations, range(0, len(rows), size)
        chunks = [self._project(table.take(rows[first : first + size])) for first in firsts]
        return np.concatenate(chunks), row_index

    def _project(self, records: np.ndarray) -> np.ndarray:
        observations = self._observations
        inputs = self._without_noise(self._scale.normalise(records))
        if not observations.indices:
            return inputs @ self._projection
        indexed = np.s_[observations.features : observations.features + observations.indices]
        others, by_category = np.split(self._projection, [len(self._projection) - observations.categories])
        embedded = by_category[inputs[:, indexed].astype(int)].sum(axis=1)
        return np.delete(inputs, indexed, axis=1) @ others + embedded

    def _without_noise(self, inputs: np.ndarray) -> np.ndarray:
        """An ignored feature still counts where it is far outside its usual range."""
        if not self.ignored.any():
            return inputs
        is_ignored = np.pad(self.ignored, (0, inputs.shape[1] - len(self.ignored)))
        cleaned: np.ndarray = inputs - is_ignored * inputs.clip(-USUAL_INPUT, USUAL_INPUT)
        return cleaned

    def _ignore_uncontrollable(self, slots: np.ndarray, rng: np.random.Generator) -> None:
        replay, observations, scale = self._replay, self._observations, self._scale.features
        slots = slots[~replay.terminated[slots]]  # an episode's last observation may be anything
        if not len(slots) or scale.binary.all():
            return
        before, after = (
            scale.normalise(replay.observations.take(rows[slots])["features"][:, : observations.features])
            for rows in (replay.state, replay.next_state)
        )
        is_usual = np.maximum(abs(before), abs(after)) < USUAL_INPUT
        action = replay.action_features(slots)
        # Without the asinh, so that a clock changes by the same amount at each step.
        old, new = (np.sinh(each * is_usual) for each in (before, after))
        self.ignored[:] = uncontrollable(old, action, new, ~scale.binary, rng)
        # As in a contextual bandit. There is nowhere to go, but each context has its actions to try.
        is_all = self._without_noise(before).var(axis=0).sum() < _LEAST_VARIANCE
        if is_all and not (observations.pixels or observations.indices):
            self.ignored[:] = False

    def _draw_projection(self, rng: np.random.Generator) -> None:
        """A random rotation, which keeps distances; or with many inputs a projection, which nearly does."""
        observations = self._observations
        inputs = observations.features + observations.pixels + observations.categories
        most = min(_MOST_DIRECTIONS, max(_FEWEST_DIRECTIONS, _LARGEST_PROJECTION // inputs))
        self._projection = np.linalg.qr(rng.standard_normal((inputs, min(inputs, most))))[0]

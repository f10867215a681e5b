"""How much optimism there is: its size beside the rewards, and its share of the episodes."""

import math

import numpy as np

from mex_torch.data.replay import Replay
from mex_torch.data.scales import Scales
from mex_torch.explore.leverage import Leverage
from mex_torch.saving import Saved
from mex_torch.settings.constants import DataConfig

_LATEST = 2**14  # transitions, whose rewards are read
_DEVIATIONS = 3.0  # beyond chance
_ROUNDING = 1e-10  # a deviation that is this share of the rewards is only their rounding
# What is added to the weight of leverage at full boldness. Too much holds D at its bound, with no direction.
_FLAT_WEIGHT, _LURED_WEIGHT = 3.0, 8.0  # while the rewards say nothing, and once there is one to give up
_LEAST_PLAIN = 0.2  # of the usual share of episodes without optimism


def reward_signal(rewards: np.ndarray, actions: np.ndarray, cells: np.ndarray) -> float:
    """The share of the rewards' variance that their `cells` explain, beyond the action alone and chance.

    So it is the same under a shift or a factor, and noise or a cost of effort leaves it at 0.
    """
    if rewards.std() <= _ROUNDING * abs(rewards.mean()):
        return 0.0
    rewards = (rewards - rewards.mean()) / rewards.std()
    efforts = [actions, abs(actions), np.square(actions), np.linalg.norm(actions, axis=1)]
    predictors = np.column_stack([np.ones(len(rewards)), *efforts])
    left = rewards - predictors @ np.linalg.lstsq(predictors.T @ predictors, predictors.T @ rewards)[0]
    visits, sums = np.bincount(cells), np.bincount(cells, left)
    groups, between = np.count_nonzero(visits), float((np.square(sums) / visits.clip(min=1)).sum())
    noise = (np.square(left).sum() - between) / max(1, len(rewards) - groups)
    return max(0.0, float(between - noise * (groups + _DEVIATIONS * math.sqrt(2 * groups))) / len(rewards))


def reward_floor(rewards: np.ndarray, cells: np.ndarray) -> float:
    """Near 1 where the worse cells all pay alike, and near 0 where pay falls ever faster from the best."""
    visits = np.bincount(cells)
    means = np.bincount(cells, rewards - rewards[0])[visits > 0] / visits[visits > 0]
    worst, worse = means.max() - np.quantile(means, [0.05, 0.25])
    return float(worse / worst) ** 2 if worst else 1.0


class Search(Saved):
    """Optimism may outweigh the rewards while they say nothing, or where there is little to cover."""

    saved = ("flatness", "floor", "_next_measurement")

    def __init__(self, replay: Replay, scales: Scales, leverage: Leverage, config: DataConfig) -> None:
        self._replay, self._scales, self._leverage, self._config = replay, scales, leverage, config
        self.flatness = 1.0  # falls to 0 as the rewards prove to depend on the state
        self.floor = 1.0  # falls to 0 as a search proves to cost more the further it goes
        self._next_measurement = 1

    def follow(self) -> None:
        """Comes after the leverage has counted the latest transitions."""
        replay = self._replay
        if replay.added >= self._next_measurement:
            slots = replay.slots(np.arange(min(len(replay), _LATEST)))
            rewards, actions = self._scales.outcomes(slots)[0], replay.action_features(slots)
            signal = reward_signal(rewards, actions, self._leverage.cell[slots])
            self.flatness = 1 / (1 + (signal / self._config.least_signal) ** 2)
            steps = len(slots) // 8 + 1
            # Slowly, since a floor shows only once the search has spread over it.
            rate = steps / (steps + 2 * self._config.optimism_patience * self._scales.extremes.horizon)
            self.floor += rate * (reward_floor(rewards, self._leverage.cell[slots]) - self.floor)
            self._next_measurement = replay.added + steps

    @property
    def strength(self) -> float:
        """Of optimism, from 0 to 1."""
        strength = max(self._leverage.resolution, self.flatness)
        # Discrete actions have no noise, so nothing else retries one that has been neglected.
        return math.sqrt(strength) if self._replay.action.ndim == 1 else strength

    @property
    def weight(self) -> float:
        """Of the leverage. Where actions share a ball's, it must be more to outweigh a search's cost."""
        bold = self.flatness * _FLAT_WEIGHT + (1 - self.flatness) * _LURED_WEIGHT
        return 1.0 if self._leverage.states_recur else 1 + bold * self.boldness**2

    @property
    def boldness(self) -> float:
        """How far the units go from what better actions could gain, to what a search could cost."""
        coverage = self._leverage.coverage
        if self._leverage.states_recur:  # the search will end, and no precision is lost meanwhile
            return max(coverage, self.flatness)
        return max(coverage * self.floor, self.flatness) * self._progress

    @property
    def share(self) -> float:
        """Of the episodes. Q's own mistakes are corrected only where it plays, so it always plays some."""
        if not (every := self._config.plain_every):
            return 1.0
        urgency = self.boldness if self._leverage.states_recur else self.flatness
        return (1 - (1 - (1 - _LEAST_PLAIN) * urgency) / every) * self._progress

    @property
    def _progress(self) -> float:
        """1 while the search finds actions that are new to their balls, and fading once it does not."""
        return 1 / math.sqrt(1 + self._leverage.episodes_without_news / self._config.optimism_patience)

    def measurements(self) -> dict[str, float]:
        return {
            f"explore/{name}": getattr(self, name) for name in ("flatness", "strength", "boldness", "share")
        }

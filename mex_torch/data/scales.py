"""Units for observations and values, taken from the data so that one set of defaults fits any task."""

import numpy as np
import torch

from mex_torch.storage import State

# A feature's range is stretched to this length, which gives an even spread a deviation near 1.
_NORMALISED_RANGE = 4.0
_NEGLIGIBLE_RANGE = 1e-20

# How far above the best return seen an optimistic value may go, in value units. It must outweigh the
# costs on the way to anything new, after discounting, and those can reach one unit.
_HEADROOM = 2.0


class ObservationScale:
    """Centres each feature and scales it by its range so far.

    Features that have only ever been 0 or 1 are left alone, so one-hot inputs stay sparse.
    """

    def __init__(self, size: int) -> None:
        self._count = 0
        self._mean = np.zeros(size)
        self._low, self._high = np.full(size, np.inf), np.full(size, -np.inf)
        self._binary = np.ones(size, np.bool_)
        self._refresh()

    def update(self, observation: np.ndarray) -> None:
        self._count += 1
        self._mean += (observation - self._mean) / self._count
        np.minimum(self._low, observation, out=self._low)
        np.maximum(self._high, observation, out=self._high)
        self._binary &= (observation == 0) | (observation == 1)
        self._refresh()

    def normalise(self, observations: np.ndarray) -> np.ndarray:
        return observations if self._all_binary else (observations - self._centre) * self.factor

    def _refresh(self) -> None:
        extent = self._high - self._low
        unscaled = self._binary | (extent < _NEGLIGIBLE_RANGE)
        self.factor = (_NORMALISED_RANGE / np.where(unscaled, _NORMALISED_RANGE, extent)).astype(np.float32)
        self._centre = np.where(self._binary, 0, self._mean).astype(np.float32)
        self._all_binary = self._binary.all()

    def _statistics(self) -> dict[str, np.ndarray]:
        return {"mean": self._mean, "low": self._low, "high": self._high, "binary": self._binary}

    def state_dict(self) -> State:
        return {"count": self._count} | {
            name: torch.tensor(array) for name, array in self._statistics().items()
        }

    def load_state_dict(self, state: State) -> None:
        self._count = state["count"]
        for name, array in self._statistics().items():
            array[:] = state[name].numpy()
        self._refresh()


class ValueScale:
    """The size of values, their bound and the horizon, from the rewards seen.

    It follows the running sum `R ← discount·R + reward`, which is as large as a discounted
    return but is known at every step, even in an episode that never ends.
    """

    def __init__(self, discount: float) -> None:
        self._discount = discount
        self._running_sum = self._largest_size = self._best = 0.0
        self._length = self._longest = 0

    def update(self, reward: float) -> None:
        self._running_sum = self._discount * self._running_sum + reward
        self._length += 1
        self._largest_size = max(self._largest_size, abs(self._running_sum), abs(reward))
        self._best = max(self._best, self._running_sum)
        self._longest = max(self._longest, self._length)

    def end_episode(self, bootstrapped: bool) -> None:
        # Values run on past a time limit, so the bound must allow for such episodes end to end.
        unplayed_share = self._discount**self._length
        if bootstrapped and unplayed_share < 1:
            self._best = max(self._best, self._running_sum / (1 - unplayed_share))
        self._running_sum, self._length = 0.0, 0

    @property
    def unit(self) -> float:
        """The reward that a network's output of 1 stands for. Any unit will do until there is a reward."""
        return self._largest_size or 1.0

    @property
    def bound(self) -> float:
        """The most that any hypothesis may promise, in value units."""
        return self._best / self.unit + _HEADROOM

    @property
    def horizon(self) -> float:
        """The longest episode, or the steps over which the discount fades, whichever is shorter."""
        return 1 / max(1 / self._longest, 1 - self._discount)

    def state_dict(self) -> State:
        return {name.lstrip("_"): value for name, value in vars(self).items()}

    def load_state_dict(self, state: State) -> None:
        vars(self).update({name: state[name.lstrip("_")] for name in vars(self)})

"""The range of actions that the policy uses, which may be a tiny part of their bounds."""

import numpy as np

from mex_torch.saving import Saved
from mex_torch.spaces.actions import Actions, ContinuousActions, FactoredActions

_NARROWEST = 1e-6  # float32 tells little finer apart
_FEWEST_LEVELS = 3  # of whole numbers in a radius, so that noise still reaches the next level


class ActionScale(Saved):
    """A centre and a radius for each component of an encoded action. Discrete ones keep 0 and 1."""

    saved = ("_now", "_goal")

    def __init__(self, actions: Actions) -> None:
        continuous = actions.continuous if isinstance(actions, FactoredActions) else actions
        self._size = continuous.size if isinstance(continuous, ContinuousActions) else 0
        self._now = np.array([[0.0], [1.0]]).repeat(actions.size if actions.dtype.shape else 0, axis=1)
        self._goal, self._narrowest = self._now.copy(), np.full(self._size, _NARROWEST)
        if isinstance(continuous, ContinuousActions):
            self._narrowest[continuous.is_whole] = (
                _FEWEST_LEVELS / continuous.radius[continuous.is_whole]
            ).clip(max=2)

    @property
    def range(self) -> np.ndarray:
        """[3, components]: the centre, the radius, and the radius before it is cut to the bounds."""
        centre, spread = self._now
        return np.array([centre, np.minimum(spread, 1 - abs(centre)), spread], np.float32)

    def measure(self, actions: np.ndarray, deviations: float, boldness: float) -> None:
        """A search needs all of the actions, so at a `boldness` of 1 the range does not narrow."""
        if self._size:
            actions = actions[:, : self._size].astype(np.float64)
            median = np.median(actions, axis=0)
            spread = (deviations * np.sqrt(np.square(actions - median).mean(axis=0))).clip(
                min=self._narrowest
            )
            spread = np.maximum(spread, spread ** (1 - boldness))
            room = (1 - spread).clip(min=0)
            self._goal[:, : self._size] = median.clip(-room, room), spread

    def glide(self, rate: float) -> None:
        if self._size:
            self._now += rate * (self._goal - self._now)

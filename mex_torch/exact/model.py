"""What a POMDP and a PSR share: a state vector that each action and observation maps linearly to the next.

A history is `(o₀, a₁, o₁, …, a_h, o_h)`. It holds no rewards, and steps count from 0. If nothing is seen
before the first action, `o₀` is the null observation, whose number follows the real ones'.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from mex_torch.errors import MexError

History = Sequence[int]

# Rounding leaves a PSR's impossible observations about this likely.
IMPOSSIBLE = 1e-13


class Model(ABC):
    """An MDP, POMDP or PSR in float64, as linear operators on a state."""

    actions: int
    observations: int  # not counting the null one
    steps: int | None  # how many it defines, or None if it is stationary
    first: np.ndarray  # [first observations, size]: the state after each o₀, times its probability

    @abstractmethod
    def successors(self, step: int, states: np.ndarray, action: slice = slice(None)) -> np.ndarray:
        """[n, size] → [n, actions, observations, next size]: each next state, times its probability."""

    @abstractmethod
    def pull_back(self, step: int, predictions: np.ndarray) -> np.ndarray:
        """[n, next size] → [n, actions, observations, size]: the transpose of `successors`."""

    @abstractmethod
    def rewards(self, step: int) -> np.ndarray:
        """[actions, size]: times a state, the expected reward."""

    @abstractmethod
    def normaliser(self, step: int) -> np.ndarray:
        """[size]: times a state, 1."""

    def filter(self, history: History) -> np.ndarray:
        """The belief, or the predictive state, after `history`."""
        state, probability = self._follow(history)
        if state is None:
            raise MexError(f"The history {tuple(history)} has probability {probability:g}.")
        return state

    def probability(self, history: History) -> float:
        """Of the observations in `history`, given its actions."""
        return self._follow(history)[1]

    def check_horizon(self, horizon: Any) -> int:
        """`horizon`, or the model's own if that is None."""
        if horizon is None and self.steps is None:
            raise MexError("A stationary model needs a horizon. Give one, such as --horizon 6.")
        horizon = whole_number("horizon", self.steps if horizon is None else horizon)
        if self.steps is not None and horizon > self.steps:
            raise MexError(f"The horizon is {horizon}, but the model defines only {self.steps} steps.")
        return horizon

    def _follow(self, history: History) -> tuple[np.ndarray | None, float]:
        sizes = [len(self.first), *[self.actions, self.observations] * (len(history) // 2)]
        if len(history) != len(sizes) or not all(map(_is_index, history, sizes)):
            raise MexError(
                f"{tuple(history)} is no history. It must be a first observation below {len(self.first)}, "
                f"then pairs of an action below {self.actions} and an observation below {self.observations}."
            )
        self.check_horizon(max(1, len(history) // 2))
        state, probability = self.first[history[0]], 1.0
        for step in range(len(history) // 2 + 1):
            if step:
                action, observation = history[2 * step - 1 : 2 * step + 1]
                state = self.successors(step - 1, state[None], slice(action, action + 1))[0, 0, observation]
            chance = float(state @ self.normaliser(step))
            if chance <= IMPOSSIBLE:
                return None, 0.0
            state, probability = state / chance, probability * chance
        return state, probability


def _is_index(value: Any, size: int) -> bool:
    return isinstance(value, int | np.integer) and 0 <= int(value) < size


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        kind = type(model).__name__
        raise MexError(
            f"Expected a POMDP or a PSR, not {kind}. One of our envs has it in env.unwrapped.model."
        )


def check_chances(step: int, chances: np.ndarray) -> None:
    """Over the last axis. Whether a PSR's are ever negative is undecidable, so they are checked as met."""
    is_bad = (chances.min(axis=-1) < -1e-6) | (abs(chances.sum(axis=-1) - 1) > 1e-6)
    if is_bad.any():
        raise MexError(
            f"After {step} steps the PSR gives the observations {chances[is_bad][0].round(6).tolist()}, "
            "which is no distribution. Check its start, operators and normaliser."
        )


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise MexError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def positive_number(name: str, value: Any, may_be_zero: bool = False) -> float:
    is_number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    if not (is_number and 0 <= value < np.inf and (value or may_be_zero)):
        raise MexError(
            f"{name} must be a finite number {'of at least' if may_be_zero else 'above'} 0, not {value!r}."
        )
    return float(value)


def distribution(name: str, weights: Any, size: int) -> np.ndarray:
    """In proportion to `weights`."""
    array = finite_array(name, weights, 1)
    if len(array) != size or array.min() < 0 or not array.any():
        raise MexError(
            f"{name} needs {size:,} weights, one for each hypothesis. None may be negative, nor all 0."
        )
    return array / array.sum()


def finite_array(name: str, values: Any, *dimensions: int) -> np.ndarray:
    try:
        array = np.array(values, np.float64)
    except (TypeError, ValueError):
        raise MexError(f"{name} is not an array of numbers.") from None
    if array.ndim not in dimensions or not array.size:
        raise MexError(f"{name} has shape {array.shape}, but needs {' or '.join(map(str, dimensions))} axes.")
    if not np.isfinite(array).all():
        raise MexError(f"{name} holds NaN or infinity.")
    return array


def check_shape(name: str, array: np.ndarray, expected: tuple[int, ...]) -> None:
    """Of the last axes, as many as `array` has."""
    if array.shape[-len(expected) :] != expected[-array.ndim :]:
        raise MexError(f"{name} has shape {array.shape}, which must end in {expected[-array.ndim :]}.")

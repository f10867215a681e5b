"""What a hypothesis predicts, in one form, so that one measurement serves them all."""

from typing import NamedTuple

import numpy as np


class Layer(NamedTuple):
    """The situations that can arise at one step, and the ways into them. It holds no chances or rewards.

    A situation is a state, or a whole history. A history has one way in, and its number is that way's.
    """

    observation: np.ndarray  # [situations]: the latest one's number
    origin: np.ndarray  # [ways]: a situation of the step before, or 0 at the first step
    action: np.ndarray  # [ways]: what was done there
    situation: np.ndarray  # [ways]: where that led


class Predictions(NamedTuple):
    """About one layer, in the env's rewards. A Q-function gives only `q`."""

    q: np.ndarray  # [situations, actions]
    reward: np.ndarray | None = None  # [situations, actions]: the mean
    arrival: np.ndarray | None = None  # [ways]: the chance of each, given its origin and action
    ending: np.ndarray | None = None  # [situations, actions]: the chance that the episode ends

    def blank(self) -> "Predictions":
        """Those of a hypothesis of the same kind that expects nothing."""
        return Predictions._make(part if part is None else np.zeros_like(part) for part in self)


def greedy(q: np.ndarray) -> np.ndarray:
    """[..., actions]: π_f, which breaks ties uniformly."""
    is_best = q == q.max(axis=-1, keepdims=True)
    return is_best / is_best.sum(axis=-1, keepdims=True)

"""Calling an env's `compute_reward`, which may or may not take a batch."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from mex_torch.errors import MexError

# Gymnasium-Robotics' `compute_reward(achieved_goal, desired_goal, info)`.
RewardFunction = Callable[[Any, Any, Any], Any]

_TOLERANCE = 1e-4  # observations are often rounded to float32 after the reward has been computed


class BadRewardFunction(MexError):
    """Says why `compute_reward` cannot be used."""


def at_once(function: RewardFunction, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """NaN if it cannot take a batch."""
    with suppress(Exception):
        rewards = function(achieved, desired, np.full(len(achieved), {}))
        return np.array(rewards, np.float64).reshape(len(achieved))
    return np.full(len(achieved), math.nan)


def one_by_one(function: RewardFunction, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    pairs = zip(*(each if each.ndim > 1 else each.tolist() for each in (achieved, desired)), strict=True)
    try:
        rewards = np.array([function(one, other, {}) for one, other in pairs], np.float64).reshape(
            len(achieved)
        )
    except Exception as error:
        raise BadRewardFunction(
            f"compute_reward, given an empty info, raised {type(error).__name__}: {error}"
        ) from error
    if not np.isfinite(rewards).all():
        raise BadRewardFunction("compute_reward gave a reward that is not finite")
    return rewards


def agree(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.isclose(first, second, rtol=_TOLERANCE, atol=_TOLERANCE * abs(second).max())

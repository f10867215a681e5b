"""Estimates over seeds, with percentile bootstrap intervals (Agarwal et al., arXiv 2108.13264)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import bootstrap, trim_mean

_RESAMPLES = 2_000


class Estimate(NamedTuple):
    """Numbers, or arrays of them. With one seed there is no interval, and its ends are NaN."""

    value: Any
    low: Any
    high: Any


def interquartile_mean(scores: np.ndarray, axis: int) -> np.ndarray:
    return trim_mean(scores, 0.25, axis=axis)


def over_seeds(scores: np.ndarray, statistic: Callable[..., np.ndarray] = interquartile_mean) -> Estimate:
    """`scores` is [seeds, ...]. A seed's whole curve is drawn at once."""
    return _estimate([scores], statistic)


def chance_of_beating(tasks: Sequence[tuple[np.ndarray, np.ndarray]]) -> Estimate:
    """That a seed of the first method scores above a seed of the second, on a task drawn at random.

    A tie counts as a half. Each method's seeds are resampled within each task.
    """

    def chance(*samples: np.ndarray, axis: int) -> np.ndarray:
        pairs = zip(samples[::2], samples[1::2], strict=True)
        return np.mean(
            [(1 + np.sign(a[..., None] - b[..., None, :]).mean(axis=(-2, -1))) / 2 for a, b in pairs], axis=0
        )

    return _estimate([scores for pair in tasks for scores in pair], chance)


def _estimate(samples: list[np.ndarray], statistic: Callable[..., np.ndarray]) -> Estimate:
    value = statistic(*samples, axis=0)
    if min(map(len, samples)) < 2 or not np.size(value):
        return Estimate(value, value * np.nan, value * np.nan)
    result = bootstrap(
        samples, statistic, n_resamples=_RESAMPLES, batch=100, method="percentile", random_state=0
    )
    return Estimate(value, *result.confidence_interval)

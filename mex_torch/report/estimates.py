"""Estimates over seeds, with percentile bootstrap intervals (Agarwal et al., arXiv 2108.13264)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import trim_mean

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
    picks = np.random.default_rng(0).integers(len(scores), size=(_RESAMPLES, len(scores)))
    resampled = np.concatenate([statistic(scores[some], axis=1) for some in np.array_split(picks, 20)])
    return _with_interval(statistic(scores, axis=0), resampled, len(scores))


def chance_of_beating(tasks: Sequence[tuple[np.ndarray, np.ndarray]]) -> Estimate:
    """That a seed of the first method scores above a seed of the second, on a task drawn at random.

    A tie counts as a half. Each method's seeds are resampled within each task.
    """
    rng, chances, resampled = np.random.default_rng(0), [], []
    for first, second in tasks:
        wins = (1 + np.sign(first[:, None] - second)) / 2
        rows, columns = (rng.multinomial(size, [1 / size] * size, _RESAMPLES) for size in wins.shape)
        chances.append(wins.mean())
        resampled.append((rows @ wins * columns).sum(axis=1) / wins.size)
    fewest_seeds = min(len(scores) for pair in tasks for scores in pair)
    return _with_interval(np.mean(chances), np.mean(resampled, axis=0), fewest_seeds)


def _with_interval(value: Any, resampled: np.ndarray, seeds: int) -> Estimate:
    ends = np.percentile(resampled, [2.5, 97.5], axis=0)
    return Estimate(value, *(ends if seeds > 1 else ends * np.nan))

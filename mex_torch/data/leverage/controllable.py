"""Which features the actions affect, by Granger's test: does one series help to predict another?"""

import math
from itertools import chain, combinations_with_replacement, islice, product

import numpy as np

from mex_torch.settings.constants import DataConfig

_RIDGE = 1e-6  # one-hot actions and repeated features are collinear
_ROWS_PER_PREDICTOR = 4  # with fewer, the test has no power
_MOST_PAIRS = 128
_FEWEST_CHANGES = 100  # a feature that changes less often, such as a key being held, cannot be judged
# Of a change's variance. Without it, a feature that its own past predicts exactly is judged on rounding.
_LEAST_RESIDUAL = 0.01


def uncontrollable(
    before: np.ndarray, causes: np.ndarray, after: np.ndarray, config: DataConfig
) -> np.ndarray:
    """[features]: those whose changes follow neither from `causes`, nor from a feature that those affect.

    Each argument has a row for each transition. `causes` has the action, and any untested features.
    """
    rows, features = before.shape
    changes = after.astype(np.float64) - before
    columns = np.column_stack([before, causes]).astype(np.float64)
    if rows < _ROWS_PER_PREDICTOR * columns.shape[1]:
        return np.zeros(features, np.bool_)
    left = np.count_nonzero(changes, axis=0) >= _FEWEST_CHANGES
    columns -= columns.mean(axis=0)
    changes -= changes.mean(axis=0)
    while left.any():
        suspects = np.flatnonzero(left)
        affected = _affected(columns, changes, suspects, np.zeros((0, 2), int), config)
        # A cosine changes by the sine times the speed, which no linear fit can see.
        affected = affected or _affected(columns, changes, suspects, _pairs(columns, suspects), config)
        if not affected:
            break
        left[affected] = False
    return left


def _pairs(columns: np.ndarray, suspects: np.ndarray) -> np.ndarray:
    """[pairs, 2]: causes with each other, and then with the suspects, up to as many as can be fitted."""
    causes = np.setdiff1d(np.arange(columns.shape[1]), suspects)
    pairs = chain(combinations_with_replacement(causes, 2), product(causes, suspects))
    return np.array(
        [*islice(pairs, min(_MOST_PAIRS, len(columns) // (2 * _ROWS_PER_PREDICTOR)))], int
    ).reshape(-1, 2)


def _affected(
    columns: np.ndarray, changes: np.ndarray, suspects: np.ndarray, pairs: np.ndarray, config: DataConfig
) -> list[int]:
    """The suspects that other columns, and the products of `pairs`, help the suspects to predict."""
    predictors = np.column_stack([columns, columns[:, pairs].prod(axis=2)])
    predictors -= predictors.mean(axis=0)
    rows, size = predictors.shape
    gram, sums = predictors.T @ predictors + _RIDGE * rows * np.eye(size), predictors.T @ changes

    def explained(feature: int, by: np.ndarray) -> float:
        return float(sums[by, feature] @ np.linalg.solve(gram[np.ix_(by, by)], sums[by, feature]))

    def is_affected(feature: int) -> bool:
        # Not by a product with itself, or a noisy TV would count: switching it on wipes its last picture.
        others = np.delete(np.arange(size), columns.shape[1] + np.flatnonzero((pairs == feature).any(axis=1)))
        total, by_all = np.square(changes[:, feature]).sum(), explained(feature, others)
        # By chance they would explain a chi-squared share, whose root has the deviation √½.
        chance = (math.sqrt(size - len(suspects)) + config.granger_deviations * 0.5**0.5) ** 2 / (rows - size)
        residual = total - by_all + _LEAST_RESIDUAL * total
        return bool(by_all - explained(feature, suspects) > max(chance, config.granger_share) * residual)

    return [feature for feature in suspects.tolist() if is_affected(feature)]

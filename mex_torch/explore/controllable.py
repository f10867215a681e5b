"""Which features the actions affect, by Granger's test: does one series help to predict another?"""

import math
from itertools import chain, combinations_with_replacement, islice, product

import numpy as np

_BLOCK = 32  # features that are tested together. It bounds each fit, so the time is linear in the features
_MOST_ROUNDS = 8  # each finds what those of the round before affect
_MOST_PAIRS = 128
_RIDGE = 1e-6  # one-hot actions and repeated features are collinear
_ROWS_PER_PREDICTOR = 4  # with fewer, the test has no power
_FEWEST_CHANGES = 100  # a feature that changes less often, such as a key being held, cannot be judged
_DEVIATIONS = 5.0  # beyond chance
# Of a change's variance. Without it, a feature that its own past predicts exactly is judged on rounding.
_LEAST_SHARE = 0.01


def uncontrollable(
    before: np.ndarray, action: np.ndarray, after: np.ndarray, tested: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """[features]: those `tested` whose changes follow neither from the action, nor from what that affects.

    `before`, `action` and `after` have a row for each transition.
    """
    left = tested & (np.count_nonzero(after != before, axis=0) >= _FEWEST_CHANGES)
    for _ in range(_MOST_ROUNDS):
        if not len(suspects := np.flatnonzero(left)):
            break
        causes = np.column_stack([_at_most_a_block(action, rng), _at_most_a_block(before[:, ~left], rng)])
        for block in np.array_split(suspects, math.ceil(len(suspects) / _BLOCK)):
            left[block] = ~_are_affected(before[:, block], causes, after[:, block] - before[:, block])
        if left[suspects].all():
            break
    return left


def _at_most_a_block(columns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Those that vary, or random mixtures of them."""
    columns = columns[:, np.ptp(columns, axis=0) > 0]
    count = columns.shape[1]
    return columns if count <= _BLOCK else columns @ rng.standard_normal((count, _BLOCK)) / math.sqrt(count)


def _are_affected(suspects: np.ndarray, causes: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """[suspects]: whether `causes` help the suspects' own values to predict their `changes`."""
    columns, count = np.column_stack([suspects, causes]).astype(np.float64), suspects.shape[1]
    rows, size = columns.shape
    if rows < _ROWS_PER_PREDICTOR * size:
        return np.ones(count, np.bool_)
    columns, changes = columns - columns.mean(axis=0), changes - changes.mean(axis=0, dtype=np.float64)
    are_affected = _test(columns, changes, np.zeros((0, 2), int))
    if are_affected.any():
        return are_affected
    # A cosine changes by the sine times the speed, which no linear fit can see.
    others = range(count, size)
    pairs = chain(combinations_with_replacement(others, 2), product(others, range(count)))
    most = min(_MOST_PAIRS, rows // (2 * _ROWS_PER_PREDICTOR))
    return _test(columns, changes, np.array([*islice(pairs, most)], int).reshape(-1, 2))


def _test(columns: np.ndarray, changes: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The suspects lead the columns. The products of `pairs` of columns are predictors too."""
    predictors = np.column_stack([columns, columns[:, pairs[:, 0]] * columns[:, pairs[:, 1]]])
    predictors -= predictors.mean(axis=0)
    (rows, size), count = predictors.shape, changes.shape[1]
    gram, sums = predictors.T @ predictors + _RIDGE * rows * np.eye(size), predictors.T @ changes
    inverse = np.linalg.inv(gram)
    weights = inverse @ sums
    by_all = (sums * weights).sum(axis=0)
    by_suspects = (sums[:count] * np.linalg.solve(gram[:count, :count], sums[:count])).sum(axis=0)
    # Not by a product with itself, or a noisy TV would count: switching it on wipes its last picture.
    for feature in np.unique(pairs[pairs < count]):
        own = columns.shape[1] + np.flatnonzero(pairs[:, 1] == feature)
        own_weights = weights[own, feature]
        by_all[feature] -= own_weights @ np.linalg.solve(inverse[np.ix_(own, own)], own_weights)
    # By chance they would explain a chi-squared share, whose root has the deviation √½.
    chance = (math.sqrt(size - count) + _DEVIATIONS * 0.5**0.5) ** 2 / (rows - size)
    residual = (1 + _LEAST_SHARE) * np.square(changes).sum(axis=0) - by_all
    are_affected: np.ndarray = by_all - by_suspects > max(chance, _LEAST_SHARE) * residual
    return are_affected

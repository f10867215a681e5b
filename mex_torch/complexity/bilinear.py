"""Bilinear classes (Du et al., arXiv 2103.10897): their factorisation, rank and information gain."""

import math
from collections.abc import Iterable
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from mex_torch.complexity.problem import Problem
from mex_torch.complexity.result import Result
from mex_torch.errors import MexError
from mex_torch.exact.limits import Budget
from mex_torch.exact.model import Model, finite_array, positive_number, whole_number
from mex_torch.exact.psr import RANK_TOLERANCE

_MOST_ENUMERATED = 2**21  # numbers, over all the ways to choose the features
_MOST_FEATURES = 512


class Factors(NamedTuple):
    """For each step, [members, rank]. `w[h][g] @ x[h][f]` is g's error where f's policy goes."""

    w: list[np.ndarray]  # none is longer than 1
    x: list[np.ndarray]


def factorise(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    left, sizes, right = np.linalg.svd(matrix, full_matrices=False)
    kept = sizes > RANK_TOLERANCE * max(1.0, sizes[0])
    w, x = left[:, kept] * np.sqrt(sizes[kept]), right[kept].T * np.sqrt(sizes[kept])
    longest = np.linalg.norm(w, axis=1).max() or 1.0
    return w / longest, x * longest


def rank_of(matrices: Iterable[np.ndarray]) -> Result[Factors]:
    w, x = map(list, zip(*map(factorise, matrices), strict=True))
    return Result(max(each.shape[1] for each in w), "exact", Factors(w, x))


def bilinear_rank(
    hypotheses: Iterable[Any], truth: Model, horizon: int | None = None, kind: str = "q-type"
) -> Result[Factors]:
    """The least dimension in which the members' mean Bellman residuals, with their signs, are bilinear."""
    problem = Problem(hypotheses, truth, horizon)
    return rank_of(problem.expected(problem.residual, kind))


def information_gain(
    features: Iterable[Any], episodes: int, epsilon: float = 1.0
) -> Result[list[np.ndarray]]:
    """`Σ_h max log det(I + Σ_t x_t·x_tᵀ / ε)`, over `episodes` choices among each step's [members, rank].

    The witness has how often each is chosen. If there are too many ways, fractions are allowed, and so the
    result is an upper bound.
    """
    episodes, epsilon = whole_number("episodes", episodes), positive_number("epsilon", epsilon)
    steps = [_gain(each, episodes, epsilon) for each in features]
    if not steps:
        raise MexError("features needs an array for each step, as a bilinear rank's witness.x has.")
    gains, counts, are_exact = zip(*steps, strict=True)
    return Result(sum(gains), "exact" if all(are_exact) else "upper bound", list(counts))


def _gain(given: Any, episodes: int, epsilon: float) -> tuple[float, np.ndarray, bool]:
    if np.ndim(given) == 2 and not np.size(given):  # of a step at which no member errs
        return 0.0, np.zeros(len(given)), True
    features = finite_array("Each step's features", given, 2) / math.sqrt(epsilon)
    size, rank = features.shape
    Budget("The information gain", _MOST_FEATURES, "features").spend(max(size, rank))
    products = features[:, :, None] * features[:, None]

    def log_det(counts: np.ndarray) -> Any:
        return np.linalg.slogdet(np.eye(rank) + np.tensordot(counts, products, 1))[1]

    if math.comb(episodes + size - 1, size - 1) * (rank**2 + size) <= _MOST_ENUMERATED:
        cuts = np.array(
            [(0, *each, episodes) for each in combinations_with_replacement(range(episodes + 1), size - 1)]
        )
        gains = log_det(counts := np.diff(cuts))
        return float(gains.max()), counts[gains.argmax()], True

    def slopes(shares: np.ndarray) -> np.ndarray:
        design = np.eye(rank) + episodes * np.tensordot(shares, products, 1)
        return episodes * (features * np.linalg.solve(design, features.T).T).sum(axis=1)

    shares = on_simplex(lambda each: (-log_det(episodes * each), -slopes(each)), np.full(size, 1 / size))
    # It is concave, so its tangent bounds it, however roughly it was maximised.
    gap = slopes(shares).max() - shares @ slopes(shares)
    return float(log_det(episodes * shares) + gap), episodes * shares, False


def on_simplex(value_and_slopes: Any, start: np.ndarray) -> np.ndarray:
    """A distribution at which it has a local minimum."""
    total = {"type": "eq", "fun": lambda each: each.sum() - 1, "jac": np.ones_like}
    found = minimize(
        value_and_slopes,
        start,
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * len(start),
        constraints=total,
        tol=1e-12,
    )
    shares: np.ndarray = found.x.clip(min=0)
    return shares / shares.sum()

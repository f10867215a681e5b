"""The decoupling coefficient (Zhang, arXiv 2110.00871; for MDPs, Agarwal and Zhang, arXiv 2203.08248)."""

from collections.abc import Iterable
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from mex_torch.complexity.bilinear import on_simplex
from mex_torch.complexity.problem import Problem, by_step
from mex_torch.complexity.result import Result
from mex_torch.exact.limits import Budget
from mex_torch.exact.model import Model

_MOST_ENUMERATED = 14  # members, whose every subset is tried
_MOST_SEARCHED, _STARTS = 256, 8
_NO_ERROR = 1e-9


class Coupling(NamedTuple):
    """The first observation and the distribution at which the ratio is largest."""

    first_observation: int
    distribution: np.ndarray  # q, over the hypotheses


def decoupling_coefficient(
    hypotheses: Iterable[Any], truth: Model, horizon: int | None = None
) -> Result[Coupling]:
    """The largest `(E_{f∼q}[V_f − V^π_f])₊² / E_{f,f′∼q} Σ_h E_{π_f′}[Bellman residual of f]²`.

    That is over distributions q and first observations, which are a bandit's contexts. It is a lower bound
    if over 14 members overrate themselves.
    """
    problem = Problem(hypotheses, truth, horizon)
    task, size, found = problem.task, problem.members.size, []
    for start, chance in enumerate(task.arrivals[0]):
        given_start = (np.arange(len(task.arrivals[0])) == start)[:, None] / chance
        policies = (
            [given_start * problem.policy[0][f], *(each[f] for each in problem.policy[1:])]
            for f in range(size)
        )
        taken, residuals = (
            np.hstack([each.reshape(size, -1) for each in tables])
            for tables in (by_step(map(task.occupancy, policies)), problem.residual)
        )
        found.append(_largest_ratio((taken * residuals).sum(axis=1), np.square(residuals) @ taken.T))
    start = int(np.argmax([value for value, _, _ in found]))
    kind: Any = "exact" if all(is_exact for _, _, is_exact in found) else "lower bound"
    return Result(found[start][0], kind, Coupling(int(task.layers[0].observation[start]), found[start][1]))


def _largest_ratio(errors: np.ndarray, squares: np.ndarray) -> tuple[float, np.ndarray, bool]:
    """With `y ∝ errors·q`, its inverse is a quadratic form to minimise over the simplex."""
    useful, q = np.flatnonzero(errors > _NO_ERROR), np.zeros(len(errors))
    if not len(useful):
        return 0.0, q + 1 / len(q), True
    Budget("The decoupling coefficient", _MOST_SEARCHED, "hypotheses that overrate themselves").spend(
        len(useful)
    )
    form = (squares + squares.T)[np.ix_(useful, useful)] / (2 * np.outer(errors[useful], errors[useful]))
    if is_exact := len(useful) <= _MOST_ENUMERATED:
        points = np.vstack([_stationary_points(form, count) for count in range(1, len(form) + 1)])
    else:
        starts = np.random.default_rng(0).dirichlet(np.ones(len(form)), _STARTS)
        points = np.vstack(
            [
                np.eye(len(form)),
                *(on_simplex(lambda y: (y @ form @ y, 2 * form @ y), each) for each in starts),
            ]
        )
    values = ((points @ form) * points).sum(axis=1)
    q[useful] = points[values.argmin()] / errors[useful]
    return float(1 / values.min()), q / q.sum(), is_exact


def _stationary_points(form: np.ndarray, count: int) -> np.ndarray:
    """Of each face with that many corners. A minimum with the fewest corners is one of them."""
    faces = np.array([*combinations(range(len(form)), count)])
    solutions = np.linalg.pinv(form[faces[:, :, None], faces[:, None]], hermitian=True).sum(axis=2)
    is_inside = (solutions > 0).all(axis=1)
    points = np.zeros((is_inside.sum(), len(form)))
    np.put_along_axis(points, faces[is_inside], solutions[is_inside], axis=1)
    return points / points.sum(axis=1, keepdims=True)

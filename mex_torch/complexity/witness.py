"""The witness rank of a class of MDPs (Sun et al., arXiv 1811.08540)."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from mex_torch.complexity.bilinear import factorise
from mex_torch.complexity.problem import Problem
from mex_torch.complexity.result import Result
from mex_torch.errors import MexError
from mex_torch.exact.limits import Budget
from mex_torch.exact.model import Model, finite_array, positive_number
from mex_torch.exact.pomdp import POMDP

_MOST_SEARCHED = 32  # members. With more, no lower rank is searched for
_MOST_MEMBERS = 1_024
_ROUNDS = 6  # of fitting each factor in turn
_SLACK = 1e-9


class Witnessed(NamedTuple):
    """For each step, `kappa·bellman_error ≤ w @ x.T ≤ misfit`. Those two are [g, f]."""

    w: list[np.ndarray]
    x: list[np.ndarray]
    kappa: float
    bellman_error: list[np.ndarray]
    misfit: list[np.ndarray]


def witness_rank(
    models: Iterable[Model],
    truth: POMDP,
    horizon: int | None = None,
    kind: str = "q-type",
    kappa: float | None = None,
    discriminators: Any = None,
) -> Result[Witnessed]:
    """The least rank that was found for a matrix between κ times the Bellman error and the witnessed misfit.

    `kappa` is by default the largest that holds, up to 1. `discriminators` is [functions, actions, states,
    next states], within [0, 1]; by default they are all such functions, which witness the total variation.
    Each `v` that is given brings `1 − v` with it. An error in a mean reward counts as misfit too.
    """
    problem = Problem(models, truth, horizon)
    if problem.by_history or not problem.members.has_models:
        raise MexError("The witness rank needs a truth and models that are all MDPs.")
    Budget("The witness rank", _MOST_MEMBERS, "models").spend(problem.members.size)
    errors, misfits = problem.expected(problem.residual, kind), _misfits(problem, truth, kind, discriminators)
    ratios = [
        (high[low > _SLACK] / low[low > _SLACK]).min(initial=1)
        for low, high in zip(errors, misfits, strict=True)
    ]
    largest = 1.0 if min(ratios) > 1 - _SLACK else float(min(ratios))
    if largest < _SLACK:
        raise MexError("These discriminators cannot witness some model's Bellman error, so no kappa holds.")
    if kappa is not None and positive_number("kappa", kappa) > largest + _SLACK:
        raise MexError(f"kappa can be at most {largest:.6g} here, not {kappa}.")
    kappa = min(kappa or 1, largest)
    w, x = map(
        list,
        zip(*(_between(kappa * low, high) for low, high in zip(errors, misfits, strict=True)), strict=True),
    )
    rank = max(each.shape[1] for each in w)
    return Result(rank, "exact" if rank <= 1 else "upper bound", Witnessed(w, x, kappa, errors, misfits))


def _misfits(problem: Problem, truth: POMDP, kind: str, given: Any) -> list[np.ndarray]:
    """The theory takes rewards as known. Here the error of a mean reward is witnessed too."""
    members, task = problem.members, problem.task
    states = [layer.observation for layer in task.layers]
    rewards = [abs(members.reward[step][:, at] - task.rewards[step]) for step, at in enumerate(states)]
    gaps = [
        members.chance[step + 1][:, at] - truth.transitions(step).swapaxes(0, 1)[at]
        for step, at in enumerate(states[:-1])
    ]
    last = [0 * rewards[-1]]  # no state follows the last action
    if given is None:
        witnessed = problem.expected([each.clip(min=0).sum(axis=3) for each in gaps] + last, kind)
    else:
        functions = finite_array("discriminators", given, 4)
        if functions.shape[1:] != truth.transitions(0).shape or functions.min() < 0 or functions.max() > 1:
            raise MexError(
                f"Each discriminator must have the shape {truth.transitions(0).shape}, within [0, 1]."
            )
        by_function = [
            problem.expected(
                [np.einsum("gsat,ast->gsa", gap, each[:, at]) for gap, at in zip(gaps, states, strict=False)]
                + last,
                kind,
            )
            for each in functions
        ]
        witnessed = list(abs(np.array(by_function)).max(axis=0))  # as if each came with its complement
    return [first + second for first, second in zip(witnessed, problem.expected(rewards, kind), strict=True)]


def _between(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least rank is NP-hard to find. This starts from either bound's, and lowers it while it can."""
    if low.max() <= _SLACK:
        return factorise(0 * low)
    w, x = min(map(factorise, (low, high)), key=lambda factors: factors[0].shape[1])
    while w.shape[1] > 1 and len(low) <= _MOST_SEARCHED:
        attempts = (
            _fit(low, high, factorise(start)[1][:, : w.shape[1] - 1]) for start in (w @ x.T, (low + high) / 2)
        )
        if (found := next((each for each in attempts if each is not None), None)) is None:
            break
        w, x = factorise(found)
    return w, x


def _fit(low: np.ndarray, high: np.ndarray, factor: np.ndarray) -> np.ndarray | None:
    """In turn, each factor is the linear program's answer to breaking the bounds least."""
    size = len(low)
    for turn in range(2 * _ROUNDS):
        products, slack = sparse.kron(sparse.eye_array(size), factor), -sparse.eye_array(size * size)
        result = linprog(
            np.repeat([0, 1], [factor.size, size * size]),
            A_ub=sparse.block_array([[products, slack], [-products, slack]]),
            b_ub=np.append(high, -low),
            bounds=[(None, None)] * factor.size + [(0, None)] * size**2,
        )
        if not result.success:
            return None
        other = result.x[: factor.size].reshape(factor.shape)
        matrix: np.ndarray = other @ factor.T
        if max((low - matrix).max(), (matrix - high).max()) <= _SLACK:
            return matrix.T if turn % 2 else matrix
        low, high, factor = low.T, high.T, other
    return None

"""Whether a class or a model meets the theory's assumptions, and by how much."""

import math
from collections.abc import Iterable
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import qr

from mex_torch.complexity.problem import Problem
from mex_torch.complexity.result import Result
from mex_torch.errors import MexError
from mex_torch.exact.limits import MAX_NUMBERS, Budget
from mex_torch.exact.model import IMPOSSIBLE, Model, check_model, whole_number
from mex_torch.exact.pomdp import POMDP
from mex_torch.exact.psr import RANK_TOLERANCE
from mex_torch.exact.regularity import continuations
from mex_torch.exact.structure import span

_DECIMALS = 9  # a gap that rounds to zero is none
_MOST_HISTORIES, _MOST_ENUMERATED = 2**16, 2**20
_MOST_COMPARED = 2**28


class Gap(NamedTuple):
    """The member nearest to the truth, or the one whose backup is furthest from the class; and where."""

    hypothesis: int
    step: int


class Weakest(NamedTuple):
    """The matrix that sets the value, with a row for each test."""

    step: int
    matrix: np.ndarray
    observation: int | None = None  # in a latent MDP


def realizability(hypotheses: Iterable[Any], truth: Model, horizon: int | None = None) -> Result[Gap]:
    """How far the nearest member is from Q*, or from the true rewards and chances. 0 is realizable."""
    problem = Problem(hypotheses, truth, horizon)
    fields, true = ("reward", "arrival") if problem.members.has_models else ("q",), problem.task.predictions()
    gaps = np.array(
        [
            [
                max(abs(getattr(own, name) - getattr(real, name)).max() for name in fields)
                for own, real in zip(member, true, strict=True)
            ]
            for member in problem.predictions
        ]
    )
    nearest = int(gaps.max(axis=1).argmin())
    return Result(
        round(float(gaps[nearest].max()), _DECIMALS), "exact", Gap(nearest, int(gaps[nearest].argmax()))
    )


def bellman_completeness(hypotheses: Iterable[Any], truth: Model, horizon: int | None = None) -> Result[Gap]:
    """The inherent Bellman error: how far any member's backup is from every member. 0 is complete."""
    problem = Problem(hypotheses, truth, horizon)
    Budget("Completeness", _MOST_COMPARED, "operations").spend(
        problem.members.size * sum(q.size for q in problem.q)
    )
    gaps = np.array(
        [
            [abs(q - backup).max(axis=(1, 2)).min() for backup in q - residual]
            for q, residual in zip(problem.q, problem.residual, strict=True)
        ]
    )
    step, member = np.unravel_index(gaps.argmax(), gaps.shape)
    return Result(round(float(gaps.max()), _DECIMALS), "exact", Gap(int(member), int(step)))


def sufficient_tests(model: POMDP, length: int, horizon: int | None = None) -> Result[Weakest]:
    """For a latent MDP: the least singular value of `P(test | context, state)` (arXiv 2102.04939).

    The tests are all those of `length` actions and observations. They are sufficient if it is above 0.
    """
    if not isinstance(model, POMDP) or model.first_emission is None:
        raise MexError("A latent MDP is a POMDP that observes its first state.")
    horizon, length, shown = (
        model.check_horizon(horizon),
        whole_number("length", length),
        model.first_emission,
    )
    if not np.isin(shown, (0, 1)).all() or any(
        (model.emissions(step) != shown).any() for step in range(model.steps or 1)
    ):
        raise MexError("In a latent MDP, each hidden state always shows the same observation.")
    if length >= horizon:
        raise MexError(f"Tests of length {length} do not fit in a horizon of {horizon}.")
    cases = []
    for step in range(horizon - length if model.steps else 1):
        tests = continuations(model, step, length)
        cases += [
            Weakest(step, tests[:, states > 0], seen) for seen, states in enumerate(shown.T) if states.any()
        ]
    sizes = [
        np.linalg.svd(each.matrix, compute_uv=False)[-1] * (len(each.matrix) >= each.matrix.shape[1])
        for each in cases
    ]
    return Result(
        float(min(sizes)) * bool(min(sizes) > RANK_TOLERANCE), "exact", cases[int(np.argmin(sizes))]
    )


def regular_psr(model: Model, length: int = 1, horizon: int | None = None) -> Result[Weakest]:
    """The α of a regular PSR (arXiv 2207.05738): `1 / max_h ‖K_h†‖₁`, at the best core histories.

    K holds their predictions of all tests of `length` observations. It is 0 if those are not core tests.
    """
    check_model(model)
    horizon, length = model.check_horizon(horizon), whole_number("length", length)
    budget, found, is_exact = Budget("The regular PSR's alpha", _MOST_HISTORIES, "histories"), [], True
    arrivals = model.first[None]  # [histories that end in an action, observations, size]
    for step in range(horizon):
        tests = continuations(model, step, min(length, horizon - step) - 1)
        Budget("The regular PSR's alpha", MAX_NUMBERS, "numbers").spend(arrivals[..., 0].size * len(tests))
        predictions = np.unique((arrivals @ tests.T).reshape(len(arrivals), -1).round(12), axis=0)
        rank = _rank((arrivals @ _all_tests(model, step, horizon).T).reshape(len(arrivals), -1))
        alpha, matrix, is_best = _core_matrix(predictions, rank)
        found.append((alpha, Weakest(step, matrix)))
        is_exact &= is_best
        if step + 1 < horizon:
            states = arrivals.reshape(-1, arrivals.shape[-1])
            chances = states @ model.normaliser(step)
            states = states[chances > IMPOSSIBLE] / chances[chances > IMPOSSIBLE, None]
            states = states[np.unique(states.round(12), axis=0, return_index=True)[1]]
            budget.spend(len(states) * model.actions)
            Budget("The regular PSR's alpha", MAX_NUMBERS, "numbers").spend(
                states.size * model.actions * model.observations
            )
            arrivals = model.successors(step, states).reshape(
                len(states) * model.actions, model.observations, -1
            )
    alpha, weakest = min(found, key=lambda each: each[0])
    return Result(alpha, "exact" if is_exact or not alpha else "lower bound", weakest)


def _all_tests(model: Model, step: int, horizon: int) -> np.ndarray:
    """A basis for the predictions of every test that fits."""
    tests = span(model.normaliser(horizon - 1)[None])
    for later in reversed(range(step, horizon - 1)):
        tests = span(model.pull_back(later, tests))
    return tests


def _rank(vectors: np.ndarray) -> int:
    return len(span(vectors))


def _core_matrix(predictions: np.ndarray, rank: int) -> tuple[float, np.ndarray, bool]:
    """The best `rank` of the rows, as columns. With too many choices, a pivoted QR makes one."""
    if _rank(predictions) < rank:
        return 0.0, predictions.T, True
    if is_best := math.comb(len(predictions), rank) * rank * predictions.shape[1] <= _MOST_ENUMERATED:
        choices = np.array([*combinations(range(len(predictions)), rank)])
    else:
        choices = qr(predictions.T, mode="r", pivoting=True)[1][None, :rank]
    matrices = predictions[choices].swapaxes(1, 2)
    is_full = np.linalg.svd(matrices, compute_uv=False)[:, -1] > RANK_TOLERANCE
    alphas = is_full / abs(np.linalg.pinv(matrices)).sum(axis=1).max(axis=1)
    return float(alphas.max()), matrices[alphas.argmax()], is_best

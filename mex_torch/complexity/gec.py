"""A class's generalized eluder coefficient (Zhong et al., arXiv 2211.01962), by search over sequences."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, get_args

import numpy as np

from mex_torch.complexity.problem import Problem, one_of
from mex_torch.complexity.result import Result
from mex_torch.errors import MexError
from mex_torch.exact.limits import Budget
from mex_torch.exact.model import Model, finite_array, positive_number, whole_number
from mex_torch.measure.regret import EPSILON
from mex_torch.rules.exploration import Exploration
from mex_torch.rules.predictions import Predictions

_MOST_WORK = 2**24  # numbers in all the candidate sequences. The beam narrows to keep within it
_LENGTH_COST = 2**9


class WorstSequence(NamedTuple):
    """The sequence of hypotheses that needs the largest coefficient."""

    hypotheses: list[int]
    prediction_error: float
    training_error: float


def gec(
    hypotheses: Iterable[Any],
    truth: Model,
    episodes: int,
    horizon: int | None = None,
    exploration: Exploration = "q-type",
    discrepancy: Any = None,
    epsilon: float = EPSILON,
) -> Result[WorstSequence]:
    """The least d with `Σ prediction ≤ √(d·Σ training) + 2√(d·H·T) + ε·H·T`, for any T up to `episodes`.

    `discrepancy` is "bellman" for the squared residual, "hellinger", or a function from a hypothesis and a
    step to ℓ, [actions, observations]. By default it is the first for Q-tables, and the second for models.
    """
    one_of("exploration", exploration, get_args(Exploration))
    episodes, epsilon = (
        whole_number("episodes", episodes),
        positive_number("epsilon", epsilon, may_be_zero=True),
    )
    problem = Problem(hypotheses, truth, horizon, exploration)
    errors, training = _errors(problem, discrepancy)
    # A hypothesis with a smaller error could only lower the d that a sequence needs.
    useful = np.flatnonzero(errors > epsilon * problem.horizon + 1e-12)
    if not len(useful):
        return Result(0.0, "exact", WorstSequence([], 0.0, 0.0))
    result = _search(errors[useful], training[np.ix_(useful, useful)], problem.horizon, episodes, epsilon)
    return Result(
        result.value,
        result.kind,
        result.witness._replace(hypotheses=useful[result.witness.hypotheses].tolist()),
    )


def _errors(problem: Problem, discrepancy: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each member's prediction error, and [f, f′]: f's training error on what f′ explores."""
    if not callable(discrepancy) and discrepancy is not None:
        one_of("discrepancy", discrepancy, ("bellman", "hellinger"))
    if discrepancy == "hellinger" and not problem.members.has_models:
        raise MexError("The Hellinger distance needs models, and not Q-tables.")
    predictions = problem.predictions
    if discrepancy not in (None, "hellinger"):
        predictions = [[Predictions(each.q) for each in member] for member in predictions]
    assessed = [problem.ledger.assess(each) for each in predictions]
    losses = [each.discrepancy for each in assessed]
    if callable(discrepancy):
        losses = [_own_discrepancy(problem, discrepancy, each) for each in problem.hypotheses]
    training = np.array(losses) @ np.array([each.data for each in assessed]).T
    return np.array([each.value - each.policy_value for each in assessed]), training.clip(min=0)


def _own_discrepancy(problem: Problem, function: Any, hypothesis: Any) -> np.ndarray:
    shape, tables = (problem.task.actions, problem.observations), []
    for step, layer in enumerate(problem.task.layers):
        table = finite_array("The discrepancy", function(hypothesis, step), 2)
        if table.shape != shape or table.min() < 0:
            raise MexError(f"The discrepancy must be [actions, observations], {shape}, and never negative.")
        tables.append(table.T[layer.observation])
    return np.concatenate(tables, axis=None)


def _search(
    errors: np.ndarray, training: np.ndarray, horizon: int, episodes: int, epsilon: float
) -> Result[WorstSequence]:
    """What may follow a sequence depends only on its counts, so only the best order of each is kept."""
    size = len(errors)
    Budget("The GEC's search", _MOST_WORK, "numbers").spend(episodes * (size**2 + _LENGTH_COST))
    width, is_exact = _MOST_WORK // (episodes * size**2), True
    counts, totals, choices = np.zeros((1, size), np.int32), np.zeros(1), []
    best = 0.0, 0, 0.0, 0.0
    for length in range(1, episodes + 1):
        totals = (totals[:, None] + counts @ training.T).ravel()
        counts = (counts[:, None] + np.eye(size, dtype=np.int32)).reshape(-1, size)
        predicted, steps = counts @ errors, horizon * length
        roots = (predicted - epsilon * steps) / (np.sqrt(totals) + 2 * math.sqrt(steps))
        order = np.argsort(-roots, kind="stable")
        kept = order[np.sort(np.unique(counts[order].view(f"V{4 * size}")[:, 0], return_index=True)[1])]
        is_exact &= len(kept) <= width or length == episodes
        choices.append(kept := kept[:width])
        best = max(best, (float(roots[kept[0]]), length, float(predicted[kept[0]]), float(totals[kept[0]])))
        counts, totals = counts[kept], totals[kept]
    root, length, predicted_error, training_error = best
    sequence, place = list[int](), 0
    for chosen in reversed(choices[:length]):
        place, member = divmod(int(chosen[place]), size)
        sequence.insert(0, member)
    return Result(
        root**2,
        "exact" if is_exact else "lower bound",
        WorstSequence(sequence, predicted_error, training_error),
    )

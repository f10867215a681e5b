"""The distributional and Bellman eluder dimensions (Jin, Liu and Miryoosefi, arXiv 2102.00815)."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from mex_torch.complexity.problem import Problem, one_of
from mex_torch.complexity.result import Result
from mex_torch.exact.limits import Budget
from mex_torch.exact.model import Model, finite_array, positive_number

_MOST_WORK = 2**28
_LEAST_RESIDUAL = 1e-10  # of the class's scale. A smaller one is rounding error
_SET_COST, _CALL_COST = 64, 2**12  # of the bookkeeping, in the same unit
_ROUNDING = 1e-12  # a sum of squares this close to a threshold's square equals it


class Surprises(NamedTuple):
    """Each distribution is `epsilon`-independent of those before it, as its function shows."""

    distributions: list[int]
    functions: list[int]
    epsilon: float
    step: int | None = None  # for the Bellman eluder dimension


def eluder_dimension(values: Any, epsilon: float) -> Result[Surprises]:
    """`values[function, distribution]` is the function's mean under the distribution.

    The search is exponential at worst, and raises `TooLarge` past 2²⁸ operations, which is about a second.
    """
    sizes, epsilon = (
        abs(finite_array("values", values, 2)),
        positive_number("epsilon", epsilon, may_be_zero=True),
    )
    budget = Budget("The eluder dimension", _MOST_WORK, "operations")
    # A function or a distribution can serve only once, and so can copies of one.
    rows = np.unique(sizes, axis=0, return_index=True)[1]
    columns = np.unique(sizes, axis=1, return_index=True)[1]
    distinct, best, bar = sizes[np.ix_(rows, columns)], list[int](), np.inf
    # Whatever ε′ ≥ ε a sequence has, raising it to just under the least of its surprises keeps it valid.
    for threshold in np.unique(distinct[distinct > epsilon]):
        if len(longer := _longest(distinct / threshold, len(best), budget)) > len(best):
            best, bar = longer, threshold
        if len(best) == min(distinct.shape):
            break
    sequence, functions = columns[best].tolist(), []
    for place, column in enumerate(sequence):
        norms = np.linalg.norm(sizes[:, sequence[:place]], axis=1)
        functions.append(int(np.where(sizes[:, column] >= bar, norms, np.inf).argmin()))
        epsilon = max(epsilon, float(norms[functions[-1]]))
    return Result(len(sequence), "exact", Surprises(sequence, functions, epsilon))


def _longest(sizes: np.ndarray, known: int, budget: Budget) -> list[int]:
    """At the threshold 1, if it is longer than `known`. What may follow depends only on the set so far."""
    squares, is_large = np.square(sizes.T.clip(max=1)), (sizes >= 1).astype(np.float32)
    is_useful = is_large.any(axis=1)

    def options(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[sets, distributions]: which may come next; and [sets]: how many more could, at most."""
        budget.spend(len(sums) * (sizes.size / 16 + len(sizes)) + _CALL_COST)
        is_unseen = (sums < 1 - _ROUNDING) & is_useful
        following = is_unseen.astype(np.float32) @ is_large > 0
        return following, np.minimum(following.sum(axis=1), is_unseen.sum(axis=1))

    sums, best = np.zeros((1, len(sizes))), list[int]()
    following, room = options(sums)
    if room[0] <= known:
        return []
    while following.any():  # greedily at first, which often meets the bound and ends the search
        candidates = np.flatnonzero(following)
        after, left = options(sums + squares[candidates])
        best.append(int(candidates[left.argmax()]))
        sums, following = sums + squares[best[-1]], after[left.argmax()]

    sums, paths = np.zeros((1, len(sizes))), np.zeros((1, 0), np.int64)
    while len(paths):
        best = paths[0].tolist() if paths.shape[1] > len(best) else best
        following, room = options(sums)
        parent, added = np.nonzero(following & (paths.shape[1] + room > max(known, len(best)))[:, None])
        budget.spend(len(parent) * (_SET_COST + len(sizes)))
        paths = np.column_stack([paths[parent], added])
        sets = np.sort(paths, axis=1).astype(np.int32)
        kept = np.unique(sets.view(f"V{sets.shape[1] * 4}")[:, 0], return_index=True)[1]
        paths, sums = paths[kept], sums[parent[kept]] + squares[added[kept]]
    return best


def bellman_eluder_dimension(
    hypotheses: Iterable[Any],
    truth: Model,
    epsilon: float,
    horizon: int | None = None,
    kind: str = "q-type",
    distributions: str = "policies",
) -> Result[Surprises]:
    """The largest eluder dimension of the members' Bellman residuals at any step.

    The distributions are those of the members' "policies", or the "points" that the truth can reach.
    """
    one_of("distributions", distributions, ("policies", "points"))
    problem = Problem(hypotheses, truth, horizon)
    tables = problem.expected(problem.residual, kind)
    if distributions == "points":
        pairs = zip(problem.residual, problem.policy, strict=True)
        tables = [
            each.reshape(len(each), -1) if kind == "q-type" else (each * policy).sum(axis=2)
            for each, policy in pairs
        ]
    rounding = _LEAST_RESIDUAL * problem.members.scale
    results = [eluder_dimension(table.round(12) * (abs(table) > rounding), epsilon) for table in tables]
    step = int(np.argmax([each.value for each in results]))
    return Result(results[step].value, "exact", results[step].witness._replace(step=step))

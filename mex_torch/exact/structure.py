"""The properties that make a POMDP or PSR tractable (Zhong et al., arXiv 2211.01962).

As in the theory, an episode ends with its last action. What is observed after that does not count.
"""

import math
from itertools import count

import numpy as np

from mex_torch.exact.limits import MAX_NUMBERS, Budget
from mex_torch.exact.model import Model
from mex_torch.exact.pomdp import POMDP
from mex_torch.exact.psr import RANK_TOLERANCE

_MAX_WORK = 2**32
_STEP_OVERHEAD = 2**20


def rank_at_horizon(model: Model, horizon: int) -> int:
    """`max_h rank(D_h)`. `D_h` holds `P(test | history)`, for histories of `h` steps and tests that fit.

    A step is an observation and then an action. If nothing is seen at the start, it is the reverse.
    """
    size, ways = model.first.shape[1], model.actions * model.observations
    Budget("The rank", _MAX_WORK, "operations").spend(horizon * (ways * size**3 + _STEP_OVERHEAD))
    tests = [span(model.normaliser(horizon - 1)[None])]
    for step in reversed(range(horizon - 1)):
        tests.insert(0, span(model.pull_back(step, tests[0])))
    histories, rank = span(model.first), 1
    for step in range(horizon - 1):
        following = model.successors(step, histories)
        tests_by_history = (following @ tests[step + 1].T).reshape(len(histories), model.actions, -1)
        if len(model.first) > model.observations:
            tests_by_history = tests_by_history.reshape(len(histories), -1)
        rank = max(rank, len(span(tests_by_history)))
        histories = span(following)
    return rank


def span(vectors: np.ndarray) -> np.ndarray:
    """[..., size] → orthonormal rows."""
    _, sizes, rows = np.linalg.svd(vectors.reshape(-1, vectors.shape[-1]), full_matrices=False)
    return rows[sizes > RANK_TOLERANCE * sizes[0]]


def revealing_alpha(model: POMDP, horizon: int, length: int = 1) -> float:
    """The least S-th singular value of `P(length observations | state, the actions between them)`.

    The rows for all such actions are stacked (Liu et al., arXiv 2204.08967). The least is over the steps,
    and over the action that led to the state.
    """
    rows = model.observations * (model.actions * model.observations) ** (length - 1)
    last = horizon - length
    steps = range(1, (last if model.steps else min(last, 1)) + 1)
    Budget("The revealing alpha", MAX_NUMBERS, "numbers").spend(rows * model.states)
    Budget("The revealing alpha", _MAX_WORK, "operations").spend(
        (len(steps) + 1) * model.actions * rows * model.states**2
    )
    cases = [(step, emission) for step in steps for emission in model.emissions(step - 1)]
    if model.first_emission is not None and last >= 0:
        cases.append((0, model.first_emission))
    if rows < model.states or not cases:
        return 0.0
    least = math.inf
    for step, emission in cases:
        future = np.ones((1, model.states))
        for later in reversed(range(step, step + length - 1)):
            future = model.pull_back(later, future).reshape(-1, model.states)
        matrix = (emission.T[:, None] * future).reshape(-1, model.states)
        least = min(least, np.linalg.svd(matrix, compute_uv=False)[-1])
    return float(least) if least > RANK_TOLERANCE else 0.0


def decoding_length(model: POMDP, horizon: int) -> int | None:
    """The fewest latest observations that, with the actions between them, always give the state away
    (Efroni et al., arXiv 2202.03983). None if the whole history may not. A null observation need not."""
    budget = Budget("Decodability", _MAX_WORK // 8, "operations")
    cost = model.actions * model.states * (model.observations + model.states / 32)

    def follow(step: int, supports: np.ndarray) -> np.ndarray:
        """Sets of states → [sets, actions, observations, states]."""
        budget.spend(16 * len(supports) * cost + _STEP_OVERHEAD // 64)
        return model.successors(step, supports.astype(np.float64)) > 0

    def distinct(supports: np.ndarray) -> np.ndarray:
        packed = np.unique(np.packbits(supports.reshape(-1, model.states), axis=1), axis=0)
        return np.unpackbits(packed, axis=1, count=model.states)

    # For each step, the sets of states that the latest observations can leave open.
    candidates = [distinct(model.first > 0)]
    for step in range(horizon - 1):
        candidates.append(distinct(follow(step, candidates[-1].max(axis=0, keepdims=True)).max(axis=1)))
    for length in count(1):
        ambiguous = [sets.sum(axis=1).max() > 1 for sets in candidates]
        ambiguous[0] &= model.first_emission is not None
        if not any(ambiguous):
            break
        if any(ambiguous[:length]):  # those windows already reach back to the start
            return None
        candidates[1:] = [distinct(follow(step, candidates[step])) for step in range(horizon - 1)]
    return length

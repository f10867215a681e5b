"""The properties that make a POMDP or PSR tractable (Zhong et al., arXiv 2211.01962)."""

import math
from itertools import count

import numpy as np

from mex_torch.exact.limits import MAX_NUMBERS, Budget
from mex_torch.exact.model import Model
from mex_torch.exact.pomdp import POMDP
from mex_torch.exact.psr import RANK_TOLERANCE, to_psr_over

_MAX_WORK = 2**32
_STEP_OVERHEAD = 2**20


def rank_at_horizon(model: Model, horizon: int) -> int:
    """`max_h rank(D_h)`. `D_h` holds `P(test | history)`, for histories of `h` steps and tests that fit.

    A step is an observation and then an action. If nothing is seen at the start, it is the reverse.
    """
    size, ways = model.first.shape[1], model.actions * model.observations
    Budget("The rank", _MAX_WORK, "operations").spend(horizon * (ways * size**3 + _STEP_OVERHEAD))
    tests = [_span(model.normaliser(horizon)[None])]
    for step in reversed(range(horizon)):
        tests.insert(0, _span(model.pull_back(step, tests[0])))
    histories, rank = _span(model.first), 0
    for step in range(horizon):
        following = model.successors(step, histories)
        tests_by_history = (following @ tests[step + 1].T).reshape(len(histories), model.actions, -1)
        if len(model.first) > model.observations:
            tests_by_history = tests_by_history.reshape(len(histories), -1)
        rank = max(rank, len(_span(tests_by_history)))
        histories = _span(following)
    return rank


def _span(vectors: np.ndarray) -> np.ndarray:
    """[..., size] → orthonormal rows."""
    _, sizes, rows = np.linalg.svd(vectors.reshape(-1, vectors.shape[-1]), full_matrices=False)
    return rows[sizes > RANK_TOLERANCE * sizes[0]]


def revealing_alpha(model: POMDP, horizon: int, length: int = 1) -> float:
    """The least S-th singular value of `P(length observations | state, the actions between them)`.

    The rows for all such actions are stacked (Liu et al., arXiv 2204.08967). The least is over the steps,
    and over the action that led to the state.
    """
    rows = model.observations * (model.actions * model.observations) ** (length - 1)
    last = horizon - length + 1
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
    for step in range(horizon):
        candidates.append(distinct(follow(step, candidates[-1].max(axis=0, keepdims=True)).max(axis=1)))
    for length in count(1):
        ambiguous = [sets.sum(axis=1).max() > 1 for sets in candidates]
        ambiguous[0] &= model.first_emission is not None
        if not any(ambiguous):
            break
        if any(ambiguous[:length]):  # those windows already reach back to the start
            return None
        candidates[1:] = [distinct(follow(step, candidates[step])) for step in range(horizon)]
    return length


def regular_alpha(model: Model, horizon: int) -> float:
    """The largest α for which the PSR is α-generalized regular, with the better of two sets of core tests:
    `to_psr`'s and, in a revealing POMDP, the observations. Other sets may do better still.

    Both conditions are convex in x, so the unit vectors decide them.
    """
    ways, size = model.actions * model.observations, model.first.shape[1]
    # The exponent is capped only to keep the power small: 2⁶⁴ is past the limit too.
    leaves = horizon * size * max(size, model.observations**2) * ways ** min(horizon, 64)
    Budget("The generalized-regular alpha", MAX_NUMBERS, "numbers").spend(leaves)
    alpha = _alpha_of_core_tests(model, horizon)
    return max(alpha, _alpha_of_observations(model, horizon)) if isinstance(model, POMDP) else alpha


def _most_mass(model: Model, step: int, horizon: int, vectors: np.ndarray) -> np.ndarray:
    """For each vector x, `max_π Σ_τ |M(τ)·x|·π(τ)` over the trajectories τ from `step` on."""
    for later in range(step, horizon):
        vectors = model.successors(later, vectors)
        vectors = vectors.reshape(-1, vectors.shape[-1])
    mass = abs(vectors @ model.normaliser(horizon))
    for _ in range(step, horizon):
        mass = mass.reshape(-1, model.actions, model.observations).sum(axis=2).max(axis=1)
    return mass


def _alpha_of_observations(model: POMDP, horizon: int) -> float:
    """With `M(o,a) = O′·T_a·diag(O(o|·))·O†`. Zero if emissions depend on the action, or hide the state."""
    by_action = [model.emissions(step) for step in range(horizon)]
    if model.first_emission is None or any((each != each[0]).any() for each in by_action):
        return 0.0
    emissions, alpha = [model.first_emission, *(each[0] for each in by_action)], math.inf
    for step, emission in enumerate(emissions):
        if len(_span(emission)) < model.states:
            return 0.0
        # Of all the left inverses, this one is the decoder wherever there is one.
        scale = emission.sum(axis=0).clip(min=RANK_TOLERANCE) ** -0.5
        states = scale[:, None] * np.linalg.pinv(emission * scale)
        seen = states[:, None] * emission.T  # [unit vectors, observations, states]
        mass = _most_mass(model, step, horizon, seen.reshape(-1, model.states))
        alpha = min(alpha, 1 / mass.reshape(len(seen), -1).sum(axis=1).max())
        if step < horizon:
            moved = seen[:, :, None, None] @ (model.transitions(step) @ emissions[step + 1])
            alpha = min(alpha, 1 / abs(moved).sum(axis=(3, 4)).max(axis=2).sum(axis=1).max())
    return float(alpha)


def _alpha_of_core_tests(model: Model, horizon: int) -> float:
    psr, alpha = to_psr_over(model, horizon, rewards=False), math.inf
    assert psr.core_tests is not None
    for step in range(horizon):
        alpha = min(alpha, 1 / _most_mass(psr, step, horizon, np.eye(len(psr.core_tests[step]))).max())
        if step < horizon - 1:
            sequences = {tuple(action for action, _ in test.pairs) for test in psr.core_tests[step + 1]}
            alpha = min(alpha, len(sequences) / abs(psr.operators(step)).sum(axis=(1, 2)).max())
    return float(alpha)

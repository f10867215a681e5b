"""How regular a PSR is (Zhong et al., arXiv 2211.01962), with tests of a fixed number of observations.

A test at a step is `(o, a, o′, …)`: it starts with that step's observation, and ends by the last step's.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from mex_torch.exact import structure
from mex_torch.exact.limits import MAX_NUMBERS, Budget, TooLarge
from mex_torch.exact.model import IMPOSSIBLE, Model
from mex_torch.exact.pomdp import POMDP
from mex_torch.exact.psr import RANK_TOLERANCE, to_psr_over

_TASK = "The generalized-regular alpha"

Operators = list[np.ndarray]  # for each step: M(o, a), [observations, actions, next tests, tests]


def regular_alpha(model: Model, horizon: int) -> float:
    """The largest α for which the PSR is α-generalized regular, with the best of a few sets of core tests.

    Both conditions are convex in x, so the unit vectors decide them.
    """
    ways, size = model.actions * model.observations, model.first.shape[1]
    # The exponent is capped only to keep the power small: 2⁶⁴ is past the limit too.
    leaves = horizon * size * max(size, model.observations**2) * ways ** min(horizon - 1, 64)
    Budget(_TASK, MAX_NUMBERS, "numbers").spend(leaves)
    alphas = [_alpha_of_fewest_tests(model, horizon)]
    if isinstance(model, POMDP):
        alphas += [_alpha(operators, length) for operators, length in _by_families(model, horizon)]
    return max(alphas)


def _by_families(model: POMDP, horizon: int) -> Iterator[tuple[Operators, int]]:
    """The theory's operators for a decodable POMDP, or else for a revealing one, and their tests' length."""
    if length := structure.decoding_length(model, horizon):
        yield decoding_operators(model, horizon, length), length
        return
    by_action = [model.emissions(step) for step in range(horizon - 1)]
    if model.first_emission is None or any((each != each[0]).any() for each in by_action):
        return
    with suppress(TooLarge):
        length = next(
            (m for m in range(1, horizon + 1) if structure.revealing_alpha(model, horizon, m)), None
        )
    for is_weighted in (False, True) if length else ():
        yield revealing_operators(model, horizon, length or 1, is_weighted), length or 1


def continuations(model: Model, step: int, pairs: int) -> np.ndarray:
    """[sequences, size]: times the state at `step`, the chance of each sequence of that many (a, o) pairs."""
    size = (model.actions * model.observations) ** min(pairs, 64) * model.first.shape[1]
    Budget("Listing tests", MAX_NUMBERS, "numbers").spend(size)
    vectors = model.normaliser(step + pairs)[None]
    for later in reversed(range(step, step + pairs)):
        vectors = np.moveaxis(model.pull_back(later, vectors), 0, 2)
        vectors = vectors.reshape(-1, vectors.shape[-1])
    return vectors


def _shifts(model: Model, horizon: int, length: int) -> Operators:
    """Where a test runs to the end of the episode, the next step's tests are the rest of it.

    For each earlier step, `[..., u, u′]` marks that `u′` is `(o, a)` followed by `u`, of `length − 1`.
    """
    operators, actions = [], model.actions
    for step in range(horizon):
        seen, pairs = model.observations if step else len(model.first), min(length, horizon - step) - 1
        rest = (actions * model.observations) ** pairs // actions if pairs else 0
        Budget(_TASK, MAX_NUMBERS, "numbers").spend(
            (seen * actions * max(1, rest)) ** 2 * actions * model.observations
        )
        if pairs:
            operators.append(np.eye(seen * actions * rest).reshape(seen, actions, rest, -1))
        else:
            operators.append(np.repeat(np.eye(seen)[:, None, None], actions, axis=1))
    return operators


def decoding_operators(model: POMDP, horizon: int, length: int) -> Operators:
    """A test gives away the state at its end, and that predicts the observation that follows."""
    operators, arrivals = _shifts(model, horizon, length), model.first
    for step in range(horizon - length):
        states = arrivals
        for later in range(step, step + length - 1):
            states = model.successors(later, states).reshape(-1, model.states)
        states = states / states.sum(axis=1, keepdims=True).clip(min=IMPOSSIBLE**2)
        chances = model.successors(step + length - 1, states).sum(axis=-1)  # [tests, actions, observations]
        if length == 1:
            operators[step] = operators[step] * chances.transpose(1, 2, 0)
        else:
            extended = operators[step][:, :, :, None] * chances.reshape(len(chances), -1).T
            operators[step] = extended.reshape(*extended.shape[:2], -1, len(chances))
        arrivals = model.successors(step, arrivals.sum(axis=0)[None])[0].mean(axis=0)
    return operators


def revealing_operators(model: POMDP, horizon: int, length: int, is_weighted: bool) -> Operators:
    """`M(o,a) = K′·T_a·diag(O(o|·))·K†`, where K holds the chance of each test from each state.

    The pseudo-inverse has the theory's guarantee. One that is weighted towards rare tests is often better.
    """
    assert model.first_emission is not None
    operators = _shifts(model, horizon, length)
    emissions = [model.first_emission, *(model.emissions(step)[0] for step in range(horizon - length))]
    tests = [
        (emission.T[:, None] * continuations(model, step, length - 1)).reshape(-1, model.states)
        for step, emission in enumerate(emissions)
    ]
    for step in range(horizon - length):
        scale = tests[step].sum(axis=1).clip(min=RANK_TOLERANCE) ** (-0.5 * is_weighted)
        inverse = np.linalg.pinv(scale[:, None] * tests[step]) * scale
        moved = tests[step + 1] @ model.transitions(step).swapaxes(1, 2)  # [actions, next tests, states]
        operators[step] = moved @ (emissions[step].T[:, None, :, None] * inverse)
    return operators


def _alpha(operators: Operators, length: int) -> float:
    alpha, (_, actions, _, _) = math.inf, operators[0].shape
    for step, operator in enumerate(operators):
        vectors = np.eye(operator.shape[-1])
        for later in operators[step:-1]:
            Budget(_TASK, MAX_NUMBERS, "numbers").spend(len(vectors) * math.prod(later.shape[:3]))
            vectors = np.tensordot(vectors, later, axes=(1, 3)).reshape(-1, later.shape[2])
        mass = abs(vectors).sum(axis=1)  # the last step's tests are its observations
        for later in reversed(operators[step:-1]):
            mass = mass.reshape(-1, *later.shape[:2]).max(axis=2).sum(axis=1)
        alpha = min(alpha, 1 / mass.max())
        if step < len(operators) - 1:
            sequences = actions ** (min(length, len(operators) - step - 1) - 1)
            alpha = min(alpha, sequences / abs(operator).sum(axis=2).max(axis=1).sum(axis=0).max())
    return float(alpha)


def _alpha_of_fewest_tests(model: Model, horizon: int) -> float:
    """With `to_psr`'s, which are predicted once the step's observation has been made."""
    steps, alpha = horizon - 1, 1.0
    if not steps:
        return alpha
    psr = to_psr_over(model, steps, rewards=False)
    assert psr.core_tests is not None
    for step in range(steps):
        vectors = np.eye(len(psr.core_tests[step]))
        for later in range(step, steps):
            vectors = psr.successors(later, vectors)
            vectors = vectors.reshape(-1, vectors.shape[-1])
        mass = abs(vectors @ psr.normaliser(steps))
        for _ in range(step, steps):
            mass = mass.reshape(-1, model.actions, model.observations).sum(axis=2).max(axis=1)
        alpha = min(alpha, 1 / mass.max())
        if step < steps - 1:
            sequences = {tuple(action for action, _ in test.pairs) for test in psr.core_tests[step + 1]}
            alpha = min(alpha, len(sequences) / abs(psr.operators(step)).sum(axis=(1, 2)).max())
    return float(alpha)

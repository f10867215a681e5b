"""The decision-estimation coefficient (Foster et al., arXiv 2112.13487), and its optimistic form."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mex_torch.complexity.problem import one_of
from mex_torch.complexity.result import Result
from mex_torch.errors import MexError
from mex_torch.exact.limits import MAX_NUMBERS, Budget, TooLarge
from mex_torch.exact.mdp import shows_its_state
from mex_torch.exact.model import (
    IMPOSSIBLE,
    History,
    Model,
    check_model,
    distribution,
    finite_array,
    positive_number,
)
from mex_torch.exact.pomdp import POMDP
from mex_torch.finite.decisions import AllPolicies, GreedyPolicies, Policies
from mex_torch.finite.hypotheses import FiniteClass

HistoryPolicy = Callable[[History], np.ndarray]  # to each action's probability, as `exact.policy_value` takes


class Strategies(NamedTuple):
    """The learner draws from `policies` by their `weights`, and the adversary from `worst_case`."""

    policies: list[HistoryPolicy]
    weights: np.ndarray
    first_action: np.ndarray  # its distribution, which for a bandit is the whole strategy
    worst_case: np.ndarray  # [models]


def bernoulli_bandits(means: Any) -> list[POMDP]:
    """[models, arms] → one-step models. The observation after a pull is its reward, 0 or 1."""
    table = finite_array("means", means, 2)
    if table.min() < 0 or table.max() > 1:
        raise MexError("The means of Bernoulli arms must be from 0 to 1.")
    models = []
    for row in table:
        emissions = np.stack([1 - row, row], axis=1)[None, :, None]
        models.append(POMDP(np.ones((1, len(row), 1, 1)), emissions, row[None, :, None]))
        models[-1].payoff = _pay_the_observation
    return models


def _pay_the_observation(action: int, state: int, following: int, observation: int) -> float:
    return float(observation)


def dec(
    models: Iterable[Model], reference: Any, gamma: float, horizon: int | None = None, policies: str = "all"
) -> Result[Strategies]:
    """`min_p max_M E_{π∼p}[V*_M − V_M(π) − γ·D²_H(M(π), reference(π))]`, with `D²_H = 1 − Σ √(p·q)`.

    `reference` is a model, or weights on `models` over which the distance is averaged. With the `policies`
    "greedy", the learner has fewer, and the result is an upper bound that scales to longer tasks.
    The distance is over whole episodes, with the observation after the last action. Rewards count in it only
    if every model is an MDP that pays its mean rewards.
    """
    return _game(list(models), reference, gamma, horizon, policies, is_optimistic=False)


def optimistic_dec(
    models: Iterable[Model], reference: Any, gamma: float, horizon: int | None = None, policies: str = "all"
) -> Result[Strategies]:
    """As `dec`, with the reference's own optimal value in place of `V*_M` (arXiv 2211.14250)."""
    return _game(list(models), reference, gamma, horizon, policies, is_optimistic=True)


def _game(
    models: list[Model], reference: Any, gamma: float, horizon: int | None, policies: str, is_optimistic: bool
) -> Result[Strategies]:
    gamma, rivals = positive_number("gamma", gamma, may_be_zero=True), np.arange(len(models))
    one_of("policies", policies, ("all", "greedy"))
    if not models:
        raise MexError("The DEC needs one or more models.")
    if isinstance(reference, Model):
        models, shares = [*models, reference], np.append(np.zeros(len(models)), 1)
    else:
        shares = distribution("A reference that is not a model", reference, len(models))
    for model in models:
        check_model(model)
    if horizon is None and len(lengths := {model.steps for model in models} - {None}) > 1:
        raise MexError(f"The models differ in their steps, {sorted(map(str, lengths))}. Give a horizon.")
    horizon = next((each for each in models if each.steps), models[0]).check_horizon(horizon)
    try:
        members = FiniteClass(
            models, horizon, models[0].actions, len(models[0].first), None, policies == "all"
        )
        # An MDP's reward is a function of what is seen, so another reward gives the model away.
        noise = (
            0.0
            if all(shows_its_state(each) and not getattr(each, "payoff", None) for each in models)
            else math.inf
        )
        space = (AllPolicies if policies == "all" else GreedyPolicies)(
            members, noise, _last_chances(models, members)
        )
    except TooLarge as error:
        raise TooLarge(f'{error} Try policies="greedy".' if policies == "all" else str(error)) from None
    best = members.values(np.empty(0))
    overlaps = np.sum([shares[each] * space.overlaps(int(each)) for each in np.flatnonzero(shares)], axis=0)
    solution = space.solve(
        rivals, np.full_like(best, shares @ best) if is_optimistic else best, overlaps, gamma
    )
    listed, weights = _strategy(space, members, solution.weights)
    starts = shares @ members.chance[0][:, 0, 0]
    first = sum(
        weight * chance * each((seen,))
        for each, weight in zip(listed, weights, strict=True)
        for seen, chance in enumerate(starts)
    )
    witness = Strategies(listed, weights, np.asarray(first), solution.worst_case)
    return Result(solution.value, "exact" if policies == "all" else "upper bound", witness)


def _last_chances(models: Sequence[Model], members: FiniteClass) -> np.ndarray:
    """[members, situations, actions, observations]: what follows the last action."""
    last, tables = len(members.q) - 1, []
    size = members.q[last].size * models[0].observations
    Budget("The last observations", MAX_NUMBERS, "probabilities").spend(size)
    for model in models:
        states = model.first if members.by_history else np.eye(model.observations)
        for step in range(last * members.by_history):
            states = model.successors(step, states)
            states = states.reshape(-1, states.shape[-1])
            chances = (states @ model.normaliser(step + 1))[:, None]
            states = states / np.where(chances > IMPOSSIBLE, chances, np.inf)
        joint = np.tensordot(
            states, model.pull_back(last, model.normaliser(last + 1)[None])[0], axes=(1, 2)
        ).clip(min=0)
        tables.append(joint / joint.sum(axis=2, keepdims=True).clip(min=IMPOSSIBLE))
    return np.stack(tables)


def _strategy(
    space: Policies, members: FiniteClass, weights: np.ndarray
) -> tuple[list[HistoryPolicy], np.ndarray]:
    def as_function(tables: list[np.ndarray]) -> HistoryPolicy:
        def policy(history: History) -> np.ndarray:
            situation = history[0]
            for step, (action, seen) in enumerate(zip(history[1::2], history[2::2], strict=True), 1):
                situation = members.situation(step, situation, action, seen)
            return np.array(tables[len(history) // 2][situation])

        return policy

    if isinstance(space, GreedyPolicies):
        used = np.flatnonzero(weights)
        return [
            as_function([np.eye(members.actions)[each] for each in space.listed[at]]) for at in used
        ], weights[used]
    assert isinstance(space, AllPolicies)
    tables = [np.full(q.shape[1:], 1 / members.actions) for q in members.q]
    for table, histories, chances in zip(tables, space.histories, space.chances(weights), strict=True):
        table[histories] = chances
    return [as_function(tables)], np.ones(1)

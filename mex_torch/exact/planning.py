"""The optimal policy over a finite horizon, and the value of any other. Returns are undiscounted."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mex_torch.errors import MexError
from mex_torch.exact.limits import MAX_NUMBERS, Budget
from mex_torch.exact.model import IMPOSSIBLE, History, Model, check_chances, check_model

_MAX_WORK = 2**28  # numbers in all the successor states that are computed
_STEP_OVERHEAD = 2**13  # what a step with a single state costs, in the same unit
_CHUNK = 2**20
_DECIMALS = 12  # states that agree to this many are merged
_MAX_HISTORIES = 2**19


class Solution(NamedTuple):
    """An optimal value, and a policy that earns it."""

    value: float
    policy: Callable[[History], int]


class _Branches(NamedTuple):
    """The possible outcomes of every action, at each distinct state of one step."""

    origin: np.ndarray  # (state × actions + action) × observations + observation, ascending
    chance: np.ndarray
    destination: np.ndarray  # among the next step's states


def solve(model: Model, horizon: int | None = None) -> Solution:
    """The best that a policy can do which sees observations but not rewards.

    It is dynamic programming over the distinct states that can be reached. Raises `TooLarge` once their
    successors pass 2²⁸ numbers in all, or 2²⁵ at a step.
    """
    check_model(model)
    horizon = model.check_horizon(horizon)
    budget = Budget(f"Planning {horizon} steps ahead", _MAX_WORK, "numbers")
    budget.spend(horizon * _STEP_OVERHEAD)
    first_chance = model.first @ model.normaliser(0)
    first_seen = np.flatnonzero(first_chance > IMPOSSIBLE)
    states = [model.first[first_seen] / first_chance[first_seen, None]]
    tree = []
    for step in range(horizon - 2):
        branches, following = _branch(model, step, states[-1], budget)
        tree.append(branches)
        states.append(following)

    q = _last_action_values(model, horizon, states[-1], budget)
    choices = [q.argmax(axis=1)]
    for step in reversed(range(len(tree))):
        origin, chance, destination = tree[step]
        future = chance * q.max(axis=1)[destination]
        q = states[step] @ model.rewards(step).T
        q += np.bincount(origin // model.observations, future, q.size).reshape(q.shape)
        choices.insert(0, q.argmax(axis=1))

    def policy(history: History) -> int:
        state, step = model.filter(history), len(history) // 2
        if step >= horizon:
            raise MexError(f"The history has {step} actions, so the horizon of {horizon} is over.")
        if step == horizon - 1:
            return int((model.rewards(step) @ state).argmax())
        node = np.searchsorted(first_seen, history[0])
        for branches, action, observation in zip(tree, history[1::2], history[2::2], strict=False):
            origin = (node * model.actions + action) * model.observations + observation
            node = branches.destination[np.searchsorted(branches.origin, origin)]
        return int(choices[step][node])

    return Solution(float(first_chance[first_seen] @ q.max(axis=1)), policy)


def _branch(model: Model, step: int, states: np.ndarray, budget: Budget) -> tuple[_Branches, np.ndarray]:
    normaliser, ways = model.normaliser(step + 1), model.actions * model.observations
    budget.spend(len(states) * ways * len(normaliser))
    memory = Budget(f"Planning past step {step + 1}", MAX_NUMBERS, "numbers at once")
    size = max(1, _CHUNK // (ways * len(normaliser)))
    parts = []
    for start in range(0, len(states), size):
        scaled = model.successors(step, states[start : start + size]).reshape(-1, len(normaliser))
        chance = scaled @ normaliser
        check_chances(step + 1, chance.reshape(-1, model.observations))
        possible = np.flatnonzero(chance > IMPOSSIBLE)
        memory.spend(len(possible) * (len(normaliser) + 8))  # with their indices
        parts.append((start * ways + possible, chance[possible], scaled[possible] / chance[possible, None]))
    origin, chance, following = map(np.concatenate, zip(*parts, strict=True))
    parts.clear()
    keys = following.round(_DECIMALS) + 0  # adding zero turns −0.0 into 0.0
    _, kept, destination = np.unique(keys.view(f"V{keys[0].nbytes}")[:, 0], True, True)
    return _Branches(origin, chance, destination), following[kept]


def _last_action_values(model: Model, horizon: int, states: np.ndarray, budget: Budget) -> np.ndarray:
    """[states, actions], with two steps to go, or the only one. The last step's states are never listed."""
    step = max(0, horizon - 2)
    q = states @ model.rewards(step).T
    if horizon > 1:
        ways = model.actions**2 * model.observations
        Budget("Planning two steps ahead", MAX_NUMBERS, "numbers at once").spend(ways * states.shape[1])
        budget.spend(len(states) * ways * (1 + states.shape[1] / 32) / 4)  # products of matrices are cheap
        last_rewards = model.pull_back(step, model.rewards(step + 1))
        chances = model.pull_back(step, model.normaliser(step + 1)[None])[0]
        size = max(1, _CHUNK // ways)
        for start in range(0, len(states), size):
            check_chances(step + 1, np.tensordot(states[start : start + size], chances, axes=(1, 2)))
            rewards = np.tensordot(last_rewards, states[start : start + size], axes=(3, 1))
            q[start : start + size] += rewards.max(axis=0).sum(axis=1).T
    return q


def policy_value(model: Model, policy: Any, horizon: int | None = None) -> float:
    """The expected return of `policy`, summed over every history that it can meet.

    `policy` is one that `mex_torch.load` gave, or a function from a history to an action or to each action's
    probability. Raises `TooLarge` beyond 2¹⁹ histories.
    """
    check_model(model)
    horizon = model.check_horizon(horizon)
    budget = Budget(f"Following a policy for {horizon} steps", _MAX_HISTORIES, "histories")
    budget.spend(horizon)
    value = 0.0
    reach = model.first @ model.normaliser(0)
    histories = np.flatnonzero(reach > IMPOSSIBLE)[:, None]
    reach = reach[histories[:, 0]]
    states, memory = model.first[histories[:, 0]] / reach[:, None], None
    for step in range(horizon):
        if hasattr(policy, "predict"):
            chosen, memory = policy.predict(histories[:, -1], memory)
        else:
            chosen = [policy(tuple(history)) for history in histories.tolist()]
        taken = reach[:, None] * np.array([_action_chances(choice, model.actions) for choice in chosen])
        value += float((taken * (states @ model.rewards(step).T)).sum())
        if step == horizon - 1:
            break
        parts, normaliser = [], model.normaliser(step + 1)
        for action in np.flatnonzero(taken.any(axis=0)):
            rows = np.flatnonzero(taken[:, action])
            room = Budget(f"Following a policy past step {step + 1}", MAX_NUMBERS, "numbers at once")
            room.spend(len(rows) * (model.observations * len(normaliser) + histories.shape[1]))
            scaled = model.successors(step, states[rows], slice(action, action + 1))[:, 0]
            chance = scaled @ normaliser
            check_chances(step + 1, chance)
            row, seen = np.nonzero(chance > IMPOSSIBLE)
            budget.spend(len(row))
            parts.append((rows[row], np.full_like(seen, action), seen, chance[row, seen], scaled[row, seen]))
        parent, actions, seen, chance, scaled = map(np.concatenate, zip(*parts, strict=True))
        histories = np.column_stack([histories[parent], actions, seen])
        reach, states = taken[parent, actions] * chance, scaled / chance[:, None]
        memory = None if memory is None else memory[parent]
    return value


def _action_chances(choice: Any, actions: int) -> np.ndarray:
    chances = np.asarray(choice, np.float64) if np.ndim(choice) else np.arange(actions) == choice
    if chances.shape != (actions,) or not (chances.min() >= 0 and abs(chances.sum() - 1) < 1e-6):
        raise MexError(
            f"The policy gave {choice!r}: neither one of {actions} actions nor their probabilities."
        )
    return chances

"""Random POMDPs, and answers about them by sums over every path of hidden states."""

import itertools

import gymnasium
import numpy as np

from mex_torch.exact import POMDP


def random_pomdp(seed, states=3, actions=2, observations=2):
    """By the seed, it is stationary or has 4 steps, and does or does not observe its first state."""
    rng = np.random.default_rng(seed)
    steps = (4,) * (seed % 2)

    def rows(*shape):
        table = rng.random(shape) * (rng.random(shape) < 0.7)
        table[..., 0] += table.sum(axis=-1) == 0
        return table / table.sum(axis=-1, keepdims=True)

    return POMDP(
        rows(*steps, actions, states, states),
        rows(*steps, actions, states, observations),
        rng.normal(size=(*steps, actions, states)),
        rows(states),
        rows(states, observations) if seed // 2 % 2 else None,
    )


def histories(model, steps):
    return itertools.product(
        range(len(model.first)), *[range(model.actions), range(model.observations)] * steps
    )


def joint(model, history):
    """[states]: the chance of the observations and of each last state, given the actions."""
    result = np.zeros(model.states)
    for path in itertools.product(range(model.states), repeat=len(history) // 2 + 1):
        chance = model.start[path[0]]
        if model.first_emission is None:
            chance *= history[0] == model.observations
        else:
            chance *= model.first_emission[path[0], history[0]]
        for step, (action, seen) in enumerate(zip(history[1::2], history[2::2], strict=True)):
            chance *= model.transitions(step)[action, path[step], path[step + 1]]
            chance *= model.emissions(step)[action, path[step + 1], seen]
        result[path[-1]] += chance
    return result


def value(model, horizon, combine):
    """`combine(history, each action's value)` is a policy's mean, or the maximum."""

    def after(history):
        step = len(history) // 2
        if step == horizon:
            return 0
        later = [
            sum(after((*history, a, o)) for o in range(model.observations)) for a in range(model.actions)
        ]
        return combine(history, model.rewards(step) @ joint(model, history) + later)

    return sum(map(after, histories(model, 0)))


def optimum(model, horizon):
    return value(model, horizon, lambda history, values: values.max())


def env_of(model, horizon):
    return gymnasium.make("mex/POMDP-v0", model=model, horizon=horizon)


def q_table(model, horizon):
    tables = [np.zeros((model.actions, model.states))]
    for _ in range(horizon):
        tables.insert(0, model.rewards(0) + model.transitions(0) @ tables[0].max(axis=0))
    return np.array(tables[:-1])

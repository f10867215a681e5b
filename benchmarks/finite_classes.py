"""The finite classes of the regret benchmark. Each holds the truth, at a random place."""

from itertools import product

import gymnasium
import numpy as np

from mex_torch import exact
from mex_torch.exact.unrolled import Unrolled

SIZE = 100


def rivers(env: gymnasium.Env, rng: np.random.Generator) -> list[exact.MDP]:
    """Half say that the far bank pays nothing. Half have a decoy: a place where drifting may, by a chance
    of up to 0.2, end on the far bank. Each has a current of its own."""
    truth = env.unwrapped.model
    models = [truth]
    for _ in range(SIZE - 1):
        transitions, rewards = truth.transitions(0).copy(), truth.rewards(0).copy()
        for row in transitions[1]:
            row[row > 0] = rng.dirichlet(20 * row[row > 0])
        rewards[1, -1] = rng.random() < 0.5
        place, chance = rng.integers(truth.states - 2), rng.uniform(0, 0.2) * rng.integers(2)
        transitions[0, place] = (1 - chance) * transitions[0, place] + chance * np.eye(truth.states)[-1]
        models.append(exact.MDP(transitions, rewards, truth.start))
    return _shuffled(models, rng)


def revealing_pomdps(env: gymnasium.Env, rng: np.random.Generator) -> list[exact.POMDP]:
    """The env's emissions and rewards, with transitions from near the truth to wholly random."""
    truth = env.unwrapped.model
    models = [truth]
    for share in rng.random(SIZE - 1):
        random = rng.dirichlet(np.full(truth.states, 0.3), (truth.actions, truth.states))
        transitions = (1 - share) * truth.transitions(0) + share * random
        rest = truth.emissions(0), truth.rewards(0), truth.start, truth.first_emission
        models.append(exact.POMDP(transitions, *rest))
    return _shuffled(models, rng)


def linear_mdps(env: gymnasium.Env, rng: np.random.Generator) -> list[exact.MDP]:
    """The env's features and transitions. Each factor pays what it truly does, or 1 more."""
    truth, features = env.unwrapped.model, env.unwrapped.features
    extras = product([0, 1], repeat=features.shape[-1])
    return _shuffled([exact.MDP(truth.transitions(0), truth.rewards(0) + features @ x) for x in extras], rng)


def q_tables(models: list[exact.MDP], horizon: int) -> list[np.ndarray]:
    unrolled = (Unrolled(model, horizon, by_history=False, whole=True) for model in models)
    return [np.array([step.q.T for step in each.claims()]) for each in unrolled]


def _shuffled(models: list, rng: np.random.Generator) -> list:
    return [models[index] for index in rng.permutation(len(models))]

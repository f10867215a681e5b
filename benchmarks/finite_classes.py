"""The finite classes of the regret benchmark. Each holds the truth, at a random place.

A class whose members are all far from the truth is learned in a few episodes, which shows nothing.
So the sizes of their errors are spread evenly on a log scale.
"""

import gymnasium
import numpy as np

from mex_torch import exact
from mex_torch.exact.unrolled import Unrolled

SIZE, LINEAR_SIZE, _ARMS = 200, 64, 12


def rivers(env: gymnasium.Env, rng: np.random.Generator, size: int = SIZE) -> list[exact.MDP]:
    """Half say that the far bank pays nothing. The rest have a decoy: a place where drifting may end on
    the far bank. Each has a current of its own."""
    truth = env.unwrapped.model
    models = [truth]
    for index, error in enumerate(_errors(size - 1, least=0.01, most=0.5)):
        transitions, rewards = truth.transitions(0).copy(), truth.rewards(0).copy()
        for row in transitions[1]:
            row[row > 0] += error * (rng.dirichlet(5 * row[row > 0]) - row[row > 0])
        if index % 2:
            rewards[1, -1] = 0
        else:
            decoy = transitions[0, rng.integers(truth.states - 2)]
            decoy += error * (np.eye(truth.states)[-1] - decoy)
        models.append(exact.MDP(transitions, rewards, truth.start))
    return _shuffled(models, rng)


def river_q_tables(env: gymnasium.Env, rng: np.random.Generator) -> list[np.ndarray]:
    """The Q-tables of 10 wrong rivers, with their true Bellman backups, the backups of those, and so on.

    That makes the class complete, as the minimax loss needs, and the last backup of each is Q*.
    """
    truth, horizon = env.unwrapped.model, env.unwrapped.horizon
    tables = [_q_table(truth, horizon)]
    for model in rivers(env, rng, 1 + SIZE // horizon):
        table = _q_table(model, horizon)
        for _ in range(horizon * (model is not truth)):
            tables.append(table)
            next_values = np.vstack([table[1:].max(axis=1), np.zeros(truth.states)])
            table = truth.rewards(0) + np.einsum("ast,ht->has", truth.transitions(0), next_values)
    return _shuffled(tables, rng)


def revealing_pomdps(env: gymnasium.Env, rng: np.random.Generator) -> list[exact.POMDP]:
    """The env's emissions and rewards, with transitions from near the truth to wholly random."""
    truth = env.unwrapped.model
    models = [truth]
    for error in _errors(SIZE - 1, least=0.05, most=1):
        random = rng.dirichlet(np.full(truth.states, 0.3), (truth.actions, truth.states))
        transitions = (1 - error) * truth.transitions(0) + error * random
        rest = truth.emissions(0), truth.rewards(0), truth.start, truth.first_emission
        models.append(exact.POMDP(transitions, *rest))
    return _shuffled(models, rng)


def linear_q_tables(env: gymnasium.Env, rng: np.random.Generator) -> list[np.ndarray]:
    """Each is linear in the env's features, and has a few factors pay more than they do.

    None pays more than the range of the rewards, so that no prediction error passes the range of returns.
    There are as many tables whatever the dimension, so that their number explains nothing.
    """
    truth, features, horizon = env.unwrapped.model, env.unwrapped.features, env.unwrapped.horizon
    shares = rng.dirichlet(np.full(features.shape[-1], 1 / features.shape[-1]), LINEAR_SIZE - 1)
    extras = [np.ptp(truth.rewards(0)) * features @ each for each in shares]
    models = [truth, *(exact.MDP(truth.transitions(0), truth.rewards(0) + extra) for extra in extras)]
    return _shuffled([_q_table(model, horizon) for model in models], rng)


def _errors(count: int, least: float, most: float) -> np.ndarray:
    return np.geomspace(most, least, count)


def _q_table(model: exact.MDP, horizon: int) -> np.ndarray:
    return np.array(
        [step.q.T for step in Unrolled(model, horizon, by_history=False, whole=True).predictions()]
    )


def _shuffled(hypotheses: list, rng: np.random.Generator) -> list:
    return [hypotheses[index] for index in rng.permutation(len(hypotheses))]


def arms(has_clue: bool) -> list[exact.MDP]:
    """One arm wins 60% of the time, and the others 40%. A last action never wins, and may name that arm."""
    models = []
    for best in range(_ARMS):
        transitions, wins = (
            np.tile(np.eye(_ARMS + 3), (_ARMS + 1, 1, 1)),
            0.4 + 0.2 * (np.arange(_ARMS) == best),
        )
        transitions[:, 0] = 0
        transitions[:_ARMS, 0, 1:3] = np.column_stack([1 - wins, wins])
        transitions[_ARMS, 0, 3 + best * has_clue] = 1
        models.append(exact.MDP(transitions, [np.eye(_ARMS + 3)[2]] * (_ARMS + 1), np.eye(_ARMS + 3)[0]))
    return models

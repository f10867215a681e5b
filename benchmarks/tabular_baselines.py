"""UCBVI and PSRL, for the regret benchmark. Like a measured agent, each learns a model for every step.

They are told more than it is: the number of states, and that rewards lie in [0, 1].
"""

from collections.abc import Callable

import gymnasium
import numpy as np

from mex_torch.envs.known import known_model
from mex_torch.measure.regret import Ledger
from mex_torch.rules.predictions import Predictions

# From counts, [steps, states, actions, next states], and sums of rewards, to Q, [steps, states, actions].
Planner = Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]


def ucbvi(counts: np.ndarray, reward_sums: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Azar et al. (arXiv 1703.05449), with the bonus `1/√n + (H − h)/n` in place of their far larger one."""
    visits = counts.sum(axis=-1).clip(min=1)
    to_go = np.arange(len(counts), 0, -1)[:, None, None]
    bonus = visits**-0.5 + to_go / visits
    return backward_induction(counts / visits[..., None], reward_sums / visits + bonus, to_go)


def psrl(counts: np.ndarray, reward_sums: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Osband et al. (arXiv 1306.0940): Dirichlet(1/states) on transitions, Beta(1, 1) on mean rewards."""
    weights = rng.gamma(counts + 1 / counts.shape[-1]) + 1e-300
    rewards = rng.beta(1 + reward_sums, 1 + counts.sum(axis=-1) - reward_sums)
    return backward_induction(weights / weights.sum(-1, keepdims=True), rewards, np.full(len(counts), np.inf))


def backward_induction(transitions: np.ndarray, rewards: np.ndarray, most: np.ndarray) -> np.ndarray:
    q, values = np.zeros_like(rewards), np.zeros(rewards.shape[1])
    for step in reversed(range(len(q))):
        q[step] = np.minimum(rewards[step] + transitions[step] @ values, most[step])
        values = q[step].max(axis=1)
    return q


def regret(plan: Planner, env: gymnasium.Env, episodes: int, seed: int, pooled: bool = False) -> list[float]:
    """Exact, for each episode. With `pooled`, it is also told that all steps have the same model."""
    known, rng = known_model(env), np.random.default_rng(seed)
    ledger, states = Ledger(known, by_history=False, exploration="q-type"), len(known.model.first)
    counts = np.zeros((known.horizon, states, known.model.actions, states))
    reward_sums, regrets = np.zeros(counts.shape[:-1]), []
    env.reset(seed=seed)
    for _ in range(episodes):
        q = plan(counts, reward_sums, rng)
        predictions = [
            Predictions(q[step, layer.observation]) for step, layer in enumerate(ledger.task.layers)
        ]
        regrets.append(ledger.optimal_value - ledger.assess(predictions).policy_value)
        state, _ = env.reset()
        for step in range(known.horizon):
            action = rng.choice(np.flatnonzero(q[step, state] == q[step, state].max()))
            following, reward, *_ = env.step(action)
            steps = slice(None) if pooled else step
            counts[steps, state, action, following] += 1
            reward_sums[steps, state, action] += reward
            state = following
    return regrets

"""Playing a policy for its return."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

import gymnasium

from mex_torch.envs.spaces import checked_reward
from mex_torch.policy import Policy


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    cut_short: int  # episodes that were stopped at `max_steps`

    @property
    def mean(self) -> float:
        return fmean(self.returns)

    def __str__(self) -> str:
        count = len(self.returns)
        text = f"{self.mean:.4g} in 1 episode"
        if count > 1:
            error = stdev(self.returns) / math.sqrt(count)
            text = f"{self.mean:.4g} ± {error:.3g} (mean and standard error of {count} episodes)"
        return text + (f"; {self.cut_short} cut short by --eval-max-steps" if self.cut_short else "")


def evaluate(policy: Policy, env: gymnasium.Env, episodes: int, seed: int, max_steps: int) -> Evaluation:
    """Undiscounted returns of the deterministic policy. An env's own time limit overrides `max_steps`."""
    limit = (env.spec and env.spec.max_episode_steps) or max_steps
    returns, cut_short = [], 0
    for episode in range(episodes):
        observation, _ = env.reset(seed=None if episode else seed)
        total, state = 0.0, None
        for _ in range(limit):
            action, state = policy.predict(observation, state)
            observation, reward, terminated, truncated, _ = env.step(action)
            total += checked_reward(reward)
            if terminated or truncated:
                break
        else:
            cut_short += 1
        returns.append(total)
    return Evaluation(returns, cut_short)

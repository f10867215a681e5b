"""Playing a policy for its return."""

import math
from collections.abc import Callable
from statistics import fmean, stdev
from typing import NamedTuple

import gymnasium
from scipy.special import stdtrit

from mex_torch.envs import api
from mex_torch.envs.known import time_limit
from mex_torch.envs.randomness import seeded_globals
from mex_torch.errors import BadData
from mex_torch.policy import Policy
from mex_torch.settings import Settings


class Evaluation(NamedTuple):
    returns: list[float]
    cut_short: int  # episodes that were stopped at `eval_max_steps`

    @property
    def mean(self) -> float:
        return fmean(self.returns)

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% interval for the mean. It needs two episodes or more."""
        count = len(self.returns)
        margin = float(stdtrit(count - 1, 0.975)) * stdev(self.returns) / math.sqrt(count)
        return self.mean - margin, self.mean + margin

    def __str__(self) -> str:
        text = f"{self.mean:.5g} in 1 episode"
        if (count := len(self.returns)) > 1:
            low, high = self.interval
            text = f"{self.mean:.5g} (mean of {count} episodes, 95% interval {low:.5g} to {high:.5g})"
        return text + (f"; {self.cut_short} cut short by --eval-max-steps" if self.cut_short else "")


def evaluate(
    policy: Policy, env: gymnasium.Env, settings: Settings, seed: int, watch: Callable[[int], None]
) -> Evaluation:
    """Undiscounted returns of the deterministic policy.

    `watch` is called with the episode's index after its reset and after each of its steps.
    """
    limit = time_limit(env) or settings.eval_max_steps
    returns, cut_short = [], 0
    with seeded_globals(seed):
        for episode in range(settings.eval_episodes):
            total, steps, state, over = 0.0, 0, None, False
            try:
                observation, info = api.reset(env, None if episode else seed)
                watch(episode)
                while not over and steps < limit:
                    action, state = policy.predict(
                        observation, state, action_masks=api.action_mask(info, settings)
                    )
                    steps += 1
                    observation, reward, terminated, truncated, info = api.step(env, action)
                    total, over = total + reward, terminated or truncated
                    watch(episode)
            except BadData as error:
                raise api.blame_env(error, f"At step {steps} of evaluation episode {episode + 1}") from None
            returns.append(total)
            cut_short += not over
    return Evaluation(returns, cut_short)

"""Two MDPs on which regret is usually studied."""

from typing import Any

import numpy as np
from gymnasium import spaces

from mex_torch.envs.sampled import POMDPEnv
from mex_torch.envs.tasks.pomdps import check_size, generator, random_rows
from mex_torch.exact import MDP
from mex_torch.exact.model import whole_number


class RiverSwim(POMDPEnv):
    """A chain with a current (Strehl and Littman 2008), with the numbers of Osband et al. (arXiv 1306.0940).

    The swimmer starts on the left bank. Action 0 drifts left, and pays 0.005 on that bank. Action 1 swims
    right, gains a place 35% of the time and loses one 5% of the time, and pays 1 on the far bank. At the
    left bank it gains 60% of the time, and at the far one it loses 40% of the time.
    """

    def __init__(self, states: int = 6, horizon: int = 20) -> None:
        check_size(whole_number("states", states, least=2), states, actions=2)
        drift = np.eye(states)[np.arange(-1, states - 1).clip(min=0)]
        swim = 0.05 * np.eye(states, k=-1) + 0.6 * np.eye(states) + 0.35 * np.eye(states, k=1)
        swim[0, :2] = swim[-1, -2:] = 0.4, 0.6
        rewards = np.zeros((2, states))
        rewards[0, 0], rewards[1, -1] = 0.005, 1
        super().__init__(MDP([drift, swim], rewards, np.eye(states)[0]), horizon)


class LinearMDP(POMDPEnv):
    """`P(s′ | s, a) = φ(s, a)ᵀμ(s′)` and `r(s, a) = φ(s, a)ᵀθ` (Jin et al., arXiv 1907.05388).

    Each φ is a distribution over `dimension` factors. The observation is the state's φ, for every action.
    """

    def __init__(
        self, states: int = 20, actions: int = 3, dimension: int = 4, horizon: int = 5, model_seed: int = 0
    ) -> None:
        size = max(whole_number("states", states), whole_number("dimension", dimension))
        check_size(size, size, actions=actions)
        rng = generator(model_seed)
        # Each φ leans on a few factors. Even mixtures of many would all be alike, whatever the dimension.
        self.features = rng.dirichlet(np.full(dimension, 1 / dimension), (actions, states))
        transitions = self.features @ random_rows(rng, dimension, states)
        super().__init__(MDP(transitions, self.features @ rng.random(dimension)), horizon)
        self.observation_space = spaces.Box(0, 1, (actions, dimension), np.float32)

    def shown(self, observation: int) -> Any:
        return self.features[:, observation].astype(np.float32)

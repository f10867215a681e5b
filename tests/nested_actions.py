"""Tuple, Dict, mixed and factored action spaces, and an env for any of them."""

import gymnasium
import numpy as np
from gymnasium import spaces

MIXED = spaces.Dict(
    gear=spaces.Discrete(4, start=1), pedals=spaces.Tuple([spaces.Box(0, 10, (2,)), spaces.MultiBinary(1)])
)


DIALS = spaces.MultiDiscrete([11] * 4)


SPACES = {
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
    "boxes": spaces.Dict(a=spaces.Box(-1, 0, ()), b=spaces.Box(2, 3, (1, 2), np.float64)),
    "mixed": MIXED,
    "dials": DIALS,
    "switches": spaces.MultiBinary(16),
}


class Imitate(gymnasium.Env):
    """Each of two cues has its own answer, and each component costs as much as it misses that by."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, action_space, mask=None):
        self.action_space, self.info = action_space, {} if mask is None else {"action_mask": mask}
        action_space.seed(0)
        self.answers = [spaces.flatten(action_space, action_space.sample()) for _ in range(2)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), self.info

    def show(self):
        self.cue = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.cue

    def step(self, action):
        assert self.action_space.contains(action)
        flat = spaces.flatten_space(self.action_space)
        misses = abs(spaces.flatten(self.action_space, action) - self.answers[int(self.cue[0] > 0)]) / (
            flat.high - flat.low
        )
        self.steps += 1
        return self.show(), -float(misses.sum()), False, self.steps == 20, self.info

"""Wrappers that change how hard a control task is to explore."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from mex_torch.errors import MexError
from mex_torch.exact.model import whole_number


class RepeatAction(gymnasium.Wrapper, RecordConstructorArgs):
    """Each action is played `times` times, or until the episode ends, and earns the sum of their rewards."""

    def __init__(self, env: gymnasium.Env, times: int) -> None:
        RecordConstructorArgs.__init__(self, times=times)
        super().__init__(env)
        self.times = whole_number("times", times, 1)

    def step(self, action: Any) -> Any:
        total = 0.0
        for _ in range(self.times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class ActionCost(gymnasium.Wrapper, RecordConstructorArgs):
    """Each step costs `cost` times the action's Euclidean norm, so that keeping still is a local optimum."""

    def __init__(self, env: gymnasium.Env, cost: float) -> None:
        RecordConstructorArgs.__init__(self, cost=cost)
        super().__init__(env)
        if not isinstance(env.action_space, spaces.Box):
            raise MexError(f"ActionCost needs a Box of actions, not {env.action_space}.")
        if not (isinstance(cost, int | float) and 0 <= cost < math.inf):
            raise MexError(f"ActionCost needs a finite cost of at least 0, not {cost!r}.")
        self._cost = cost

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        return observation, float(reward) - self._cost * float(np.linalg.norm(action)), *rest


class AddIrrelevantFeatures(gymnasium.ObservationWrapper, RecordConstructorArgs):
    """Appends standard normal features that affect nothing, and that no action affects.

    `white` ones are drawn afresh at each step. `drifting` ones have the correlation `persistence` with the
    step before. A vector is extended, and any other observation becomes the first part of a Tuple.
    """

    def __init__(
        self, env: gymnasium.Env, white: int = 8, drifting: int = 8, persistence: float = 0.99
    ) -> None:
        RecordConstructorArgs.__init__(self, white=white, drifting=drifting, persistence=persistence)
        super().__init__(env)
        counts = whole_number("white", white, 0), whole_number("drifting", drifting, 0)
        if not sum(counts):
            raise MexError("AddIrrelevantFeatures would add nothing.")
        if not (isinstance(persistence, int | float) and 0 <= persistence <= 1):
            raise MexError(f"AddIrrelevantFeatures needs a persistence from 0 to 1, not {persistence!r}.")
        self._persistence, self._features = np.repeat([0.0, persistence], counts), np.zeros(sum(counts))
        space, unbounded = env.observation_space, np.full(sum(counts), np.inf)
        if isinstance(space, spaces.Box) and len(space.shape) == 1 and np.dtype(space.dtype).kind == "f":
            dtype: Any = space.dtype
            low, high = np.append(space.low, -unbounded), np.append(space.high, unbounded)
            self.observation_space = spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
        else:
            self.observation_space = spaces.Tuple([space, spaces.Box(-np.inf, np.inf, unbounded.shape)])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._features = self.np_random.standard_normal(len(self._features))
        return self.observation(observation), info

    def observation(self, observation: Any) -> Any:
        fresh = np.sqrt(1 - self._persistence**2) * self.np_random.standard_normal(len(self._features))
        self._features = self._persistence * self._features + fresh
        if isinstance(self.observation_space, spaces.Tuple):
            return observation, self._features.astype(np.float32)
        return np.append(observation, self._features).astype(self.observation_space.dtype)

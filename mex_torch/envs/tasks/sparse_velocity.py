"""The MEX paper's sparse tasks: Gymnasium's MuJoCo bodies, paid only near a target velocity."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator
from gymnasium.utils import RecordConstructorArgs

_FULL_PAY = 2.0


class TargetVelocity(gymnasium.Wrapper, RecordConstructorArgs):
    """Pays `2 − |v − velocity|` while that gap is at most `radius`, less `cost·‖action‖²`."""

    def __init__(self, env: gymnasium.Env, velocity: float, radius: float, cost: float) -> None:
        RecordConstructorArgs.__init__(self, velocity=velocity, radius=radius, cost=cost)
        super().__init__(env)
        self._velocity, self._radius, self._cost = float(velocity), float(radius), float(cost)

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        gap = abs(info["x_velocity"] - self._velocity)
        pay = _FULL_PAY - gap if gap <= self._radius else 0.0
        return observation, float(pay - self._cost * np.square(action).sum()), terminated, truncated, info


def make(body: str, velocity: float, radius: float, cost: float, **body_kwargs: Any) -> gymnasium.Env:
    """The body is built bare, so that the only time limit is that of our own id."""
    env: Any = load_env_creator(str(gymnasium.spec(body).entry_point))(**body_kwargs)
    return TargetVelocity(env, velocity, radius, cost)

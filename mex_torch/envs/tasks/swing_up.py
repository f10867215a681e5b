"""A pendulum that pays only near the top and charges for effort, so that doing nothing is a local optimum."""

import math
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.pendulum import PendulumEnv

_LEAST_PAID_HEIGHT = 0.95  # the cosine of the angle from upright
_COST_OF_FULL_TORQUE = 0.1
_START_SPREAD = 0.1  # of the angle and of its velocity


class SwingUp(PendulumEnv):
    """Gymnasium's pendulum, which starts hanging. The height and cost are those of bsuite's cart-pole."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed, options={"x_init": _START_SPREAD, "y_init": _START_SPREAD})
        self.state[0] += math.pi
        return self._get_obs(), {}

    def step(self, u: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, *_ = super().step(u)
        effort = min(abs(float(u[0])) / self.max_torque, 1) ** 2
        is_up = math.cos(self.state[0]) > _LEAST_PAID_HEIGHT
        return observation, is_up - _COST_OF_FULL_TORQUE * effort, False, False, {}

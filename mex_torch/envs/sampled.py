"""Gymnasium envs that sample a POMDP or a PSR for a fixed number of steps."""

from abc import abstractmethod
from os import PathLike
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from mex_torch.errors import MexError
from mex_torch.exact import POMDP, PSR, read_pomdp, to_psr
from mex_torch.exact.model import Model


class SampledEnv(gymnasium.Env[Any, Any]):
    """The episode terminates after `horizon` actions. Unless the model observes its first state, `reset`
    gives the null observation, which is the last of the space."""

    # An observation that ends the episode early. The model must pay nothing from then on.
    END: int | None = None

    def __init__(self, model: Model, horizon: int | None) -> None:
        self.model = model
        self.horizon = model.check_horizon(horizon)
        self.observation_space = spaces.Discrete(len(model.first))
        self.action_space = spaces.Discrete(model.actions)
        self._step = self.horizon

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._step = 0
        return self.shown(self._begin()), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._step == self.horizon:
            raise MexError("No episode is under way. Call reset().")
        if action not in range(self.model.actions):
            raise MexError(f"The action {action!r} is not in {self.action_space}.")
        observation, reward = self._move(int(action))
        self._step = self.horizon if observation == self.END else self._step + 1
        return self.shown(observation), reward, self._step == self.horizon, False, {}

    def shown(self, observation: int) -> Any:
        return observation

    @abstractmethod
    def _begin(self) -> int: ...

    @abstractmethod
    def _move(self, action: int) -> tuple[int, float]: ...

    def _draw(self, chances: np.ndarray) -> int:
        cumulative = chances.cumsum()
        return int(cumulative.searchsorted(self.np_random.random() * cumulative[-1], side="right"))


class POMDPEnv(SampledEnv):
    """`model` is a `POMDP`, or the path of a .POMDP file."""

    model: POMDP

    def __init__(self, model: POMDP | str | PathLike[str], horizon: int | None = None) -> None:
        if not isinstance(model, POMDP | str | PathLike):
            raise MexError(f"model must be a POMDP or a file's path, not {type(model).__name__}.")
        super().__init__(model if isinstance(model, POMDP) else read_pomdp(model), horizon)

    def _begin(self) -> int:
        observation, self._state = divmod(self._draw(self.model.first.ravel()), self.model.states)
        return observation

    def _move(self, action: int) -> tuple[int, float]:
        model, state = self.model, self._state
        self._state = self._draw(model.transitions(self._step)[action, state])
        observation = self._draw(model.emissions(self._step)[action, self._state])
        if model.payoff:
            return observation, model.payoff(action, state, self._state, observation)
        return observation, float(model.rewards(self._step)[action, state])


class PSREnv(SampledEnv):
    """`model` is a `PSR`, or a `POMDP` or a file to convert. With no hidden state, it pays the expected
    reward given the history."""

    model: PSR

    def __init__(self, model: Model | str | PathLike[str], horizon: int | None = None) -> None:
        if not isinstance(model, Model | str | PathLike):
            raise MexError(f"model must be a PSR, a POMDP or a file's path, not {type(model).__name__}.")
        model = model if isinstance(model, Model) else read_pomdp(model)
        super().__init__(model if isinstance(model, PSR) else to_psr(model), horizon)

    def _begin(self) -> int:
        return self._observe(0, self.model.first)

    def _move(self, action: int) -> tuple[int, float]:
        reward = float(self.model.rewards(self._step)[action] @ self._state)
        return self._observe(self._step + 1, self.model.operators(self._step)[action] @ self._state), reward

    def _observe(self, step: int, outcomes: np.ndarray) -> int:
        observation = self._draw(self.model.chances(step, outcomes))
        self._state: np.ndarray = outcomes[observation] / (
            outcomes[observation] @ self.model.normaliser(step)
        )
        return observation

"""The env's side of a run: the episode in progress, and enough about it to play it again."""

import math
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from mex_torch import storage
from mex_torch.data.replay import Transition
from mex_torch.envs import api, randomness
from mex_torch.envs.actions import Actions, DiscreteActions
from mex_torch.envs.observations import Observations
from mex_torch.settings import Settings

# Beyond this an episode's actions go to a temporary file, so that an endless one keeps memory flat.
_ACTION_BYTES_IN_MEMORY = 2**18
_TEMPORARY_FILE = Path("a temporary file")


class Player:
    def __init__(
        self, env: gymnasium.Env, observations: Observations, actions: Actions, settings: Settings
    ) -> None:
        self.env = env
        self._observations = observations
        self._actions = actions
        self._settings = settings
        self._played = tempfile.SpooledTemporaryFile(_ACTION_BYTES_IN_MEMORY)  # noqa: SIM115

    def reset(self, seed: int | None = None) -> None:
        self._randomness_at_reset = randomness.capture(self.env) if seed is None else None
        self._played.seek(0)
        self._played.truncate()
        self.length = 0
        self.total_reward = self.discounted_return = 0.0
        self._see(*api.reset(self.env, seed), episode_over=False)

    def step(self, action: np.ndarray) -> Transition:
        observation, forbidden = self.observation, self.forbidden
        seen, reward, terminated, truncated, info = api.step(self.env, self._actions.decode(action))
        self._see(seen, info, terminated or truncated)
        self.total_reward += reward
        self.discounted_return += self._settings.discount**self.length * reward
        self.length += 1
        with storage.writing(_TEMPORARY_FILE):
            self._played.write(action.astype(self._actions.dtype.base).tobytes())
        return Transition(
            observation, action, reward, self.observation, terminated, truncated, forbidden, self.forbidden
        )

    def _see(self, observation: Any, info: dict[str, Any], episode_over: bool) -> None:
        self.observation = self._observations.encode_one(observation)
        self.info = info
        self.forbidden = None
        mask = api.action_mask(info, self._settings)
        if mask is not None and isinstance(self._actions, DiscreteActions):
            self.forbidden = self._actions.forbidden(mask, may_forbid_all=episode_over)

    def state_dict(self) -> storage.State:
        with storage.writing(_TEMPORARY_FILE):
            self._played.seek(0)
        at_reset = self._randomness_at_reset
        return {
            "randomness_at_reset": at_reset and randomness.as_plain_data(at_reset),
            "actions": storage.bytes_as_tensor(self._played.read()),
            "observation": storage.bytes_as_tensor(self.observation.tobytes()),
            "total_reward": self.total_reward,
        }

    def retrace(self, state: storage.State) -> bool:
        """From the run's first reset, play up to `state`. Returns whether the env got there."""
        if state["randomness_at_reset"] is not None:
            randomness.restore(self.env, state["randomness_at_reset"])
            self.reset()
        for action in np.frombuffer(state["actions"].numpy().tobytes(), self._actions.dtype):
            if self.forbidden is not None and self.forbidden[action]:
                return False
            transition = self.step(np.asarray(action))
            if transition.terminated or transition.truncated:
                return False
        same_observation = self.observation.tobytes() == state["observation"].numpy().tobytes()
        return same_observation and math.isclose(self.total_reward, state["total_reward"])

    def close(self) -> None:
        with suppress(OSError):  # a write that failed has been reported, and would fail again here
            self._played.close()

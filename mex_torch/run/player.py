"""The env's side of a run: the episode in progress, and enough about it to play it again."""

import copy
import math
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mex_torch import storage
from mex_torch.envs import api, randomness
from mex_torch.envs.actions import Actions, DiscreteActions
from mex_torch.envs.masks import MaskReader
from mex_torch.envs.observations import Observations
from mex_torch.run.envs import Envs
from mex_torch.settings import Settings
from mex_torch.storage import State

# Beyond this an episode's actions go to a temporary file, so that an endless one keeps memory flat.
_ACTION_BYTES_IN_MEMORY = 2**18
_TEMPORARY_FILE = Path("a temporary file")

# An env with few items of state is copied at every reset. A larger one waits for enough steps to pay for it.
_FEW_ITEMS, _ITEMS_PER_STEP = 256, 8


class Player:
    """The env is restored from an anchor, which is its state before a recent reset, and the actions since."""

    def __init__(self, envs: Envs, observations: Observations, actions: Actions, settings: Settings) -> None:
        self.env = env = envs.training
        self._envs, self._carried = envs, envs.carried
        self._observations = observations
        self._actions = actions
        self._settings = settings
        self._masks = MaskReader(env, settings)
        self._anchor: State | None = None  # None stands for the run's first reset
        self._played = tempfile.SpooledTemporaryFile(_ACTION_BYTES_IN_MEMORY)  # noqa: SIM115
        self.is_over = False  # whether the episode has ended, and the next has not begun

    def start(self, seed: int) -> None:
        """The run's first reset."""
        self._reset(seed)
        self._carried.after_first_reset()

    def reset(self) -> None:
        steps = self._played.tell() // self._actions.raw_dtype.itemsize
        if is_due := self._carried.size <= _FEW_ITEMS + _ITEMS_PER_STEP * steps:
            self._set_anchor()
        self._reset(None)
        if is_due and self._envs.is_instance:
            self._carried.after_reset()

    def _reset(self, seed: int | None) -> None:
        self._see(*api.reset(self.env, seed), terminated=False, truncated=False)
        self.length = 0
        self.total_reward = self.discounted_return = 0.0

    def step(self, action: Any) -> tuple[float, bool, bool]:
        """Returns the reward, and whether the episode terminated or was truncated."""
        seen, reward, terminated, truncated, info = api.step(
            self.env, action.copy() if action.ndim else action
        )
        self._see(seen, info, terminated, truncated)
        self.total_reward += reward
        self.discounted_return += self._settings.discount**self.length * reward
        self.length += 1
        try:
            self._played.write(action.tobytes())
        except OSError:
            with storage.writing(_TEMPORARY_FILE):  # only now, since entering it takes as long as a step
                raise
        return reward, terminated, truncated

    def _see(self, observation: Any, info: dict[str, Any], terminated: bool, truncated: bool) -> None:
        """Nothing changes if the data are bad, so that the run can still be saved."""
        record, forbidden, is_over = self._observations.encode_one(observation), None, terminated or truncated
        mask = self._masks.read(observation, info, terminated)
        if mask is not None and isinstance(self._actions, DiscreteActions):
            forbidden = self._actions.forbidden(mask, may_forbid_all=is_over)
        self.observation, self.info, self.forbidden, self.is_over = record, info, forbidden, is_over
        self.mask = mask if mask is None else copy.deepcopy(mask)  # an env may reuse its array

    def _snapshot(self) -> State:
        return {"randomness": randomness.capture(self.env), "carried": self._carried.changes()}

    def _restore(self, snapshot: State, state: State) -> None:
        """An instance gets only what outlasts a reset: the rest may mirror a device."""
        is_limited = self._envs.is_instance and state["lasting"] is not None
        self._carried.lasting |= set(state["lasting"] or ())
        self._carried.restore(snapshot["carried"], only=self._carried.lasting if is_limited else None)
        randomness.restore(self.env, snapshot["randomness"])

    def _set_anchor(self) -> None:
        self._anchor = self._snapshot()
        self._played.seek(0)
        self._played.truncate()

    def state_dict(self) -> State:
        latest = self._anchor
        with suppress(Exception):  # an env that has crashed may not answer, and the agent must still be saved
            if self.is_over and self._played.tell():
                self._set_anchor()
            latest = self._snapshot()
        with storage.writing(_TEMPORARY_FILE):
            self._played.seek(0)
        return {
            "anchor": _storable(self._anchor),
            "latest": _storable(latest),
            "actions": storage.bytes_as_tensor(self._played.read()),
            "is_over": self.is_over,
            "lasting": list(self._carried.lasting) if self._envs.is_instance else None,
            "observation": storage.bytes_as_tensor(self.observation.tobytes()),
            "total_reward": self.total_reward,
        }

    def retrace(self, state: State) -> bool:
        """From the run's first reset, play up to `state`. Returns whether the env got there."""
        actions = np.frombuffer(state["actions"].numpy().tobytes(), self._actions.raw_dtype)
        if len(actions) and self._envs.is_instance:
            return False
        if state["anchor"] is not None:
            self._restore(state["anchor"], state)
            self._anchor, self.is_over = state["anchor"], True
        for action in actions:
            if self.is_over:
                self._reset(None)
            if self.forbidden is not None and self.forbidden[self._actions.encode(action)]:
                return False
            self.step(action.copy())
        if state["is_over"]:
            return self.is_over
        if self.is_over:
            self._reset(None)
        same_observation = self.observation.tobytes() == state["observation"].numpy().tobytes()
        return same_observation and math.isclose(self.total_reward, state["total_reward"])

    def skip_to_next_episode(self, state: State) -> None:
        """Where `retrace` fails."""
        if state["latest"]:
            self._restore(state["latest"], state)
        self.is_over = True
        self._set_anchor()

    def close(self) -> None:
        with suppress(OSError):  # a write that failed has been reported, and would fail again here
            self._played.close()


def _storable(snapshot: State | None) -> State | None:
    return snapshot and snapshot | {"randomness": randomness.as_plain_data(snapshot["randomness"])}

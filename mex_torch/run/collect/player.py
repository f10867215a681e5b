"""One copy's side of a run: the episode in progress, and enough about it to play it again."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from mex_torch import storage
from mex_torch.envs import randomness
from mex_torch.hypotheses.base import Spaces
from mex_torch.run.collect.action_log import ActionLog
from mex_torch.run.collect.driver import Driver, Seen
from mex_torch.run.collect.remote_driver import RemoteDriver
from mex_torch.storage import State


class Tally:
    """Where a copy's episode has got to."""

    def __init__(self, discount: float) -> None:
        self._discount = discount

    def begin(self, seen: Seen) -> None:
        self.observation, self.forbidden = seen.observation, seen.forbidden
        self.is_over = False  # whether the episode has ended, and the next has not begun
        self.length, self.total_reward, self.discounted_return = 0, 0.0, 0.0

    def add(self, seen: Seen) -> None:
        self.observation, self.forbidden = seen.observation, seen.forbidden
        self.is_over = seen.terminated or seen.truncated
        self.total_reward += seen.reward
        self.discounted_return += self._discount**self.length * seen.reward
        self.length += 1


class Player(Tally):
    """The env is restored from an anchor, which is its state before a recent reset, and the actions since.

    Both are kept here, so they outlast the env's process. A move is a raw action, or None for a reset.
    """

    def __init__(self, driver: Driver | RemoteDriver, spaces: Spaces, discount: float) -> None:
        super().__init__(discount)
        self.driver, self._actions = driver, spaces.actions
        self._anchor: State | None = None  # None stands for the run's first reset
        self.played = ActionLog(spaces.actions.raw_dtype)
        self._is_resetting = False

    def send(self, move: Any) -> None:
        if move is None:
            self._is_resetting = True
            self.driver.send("reset", len(self.played))
        else:
            self.driver.send("step", move)

    def receive(self, move: Any) -> Seen:
        """Nothing changes if the env fails, so that the run can still be saved."""
        if move is None:
            seen, snapshot = self.driver.receive()
            self._is_resetting = False
            if snapshot:
                self._set_anchor(snapshot)
            self.begin(seen)
        else:
            seen = self.driver.receive()
            self.played.append(move)
            self.add(seen)
        return seen

    def _call(self, method: str, *arguments: Any) -> Any:
        self.driver.send(method, *arguments)
        return self.driver.receive()

    def _set_anchor(self, snapshot: State) -> None:
        self._anchor = snapshot
        self.played.clear()

    def state_dict(self) -> State:
        latest, lasting = self._anchor, None
        with suppress(Exception):  # an env that has crashed may not answer, and the agent must still be saved
            lasting, latest = self._call("lasting"), self._call("snapshot")
            if self.is_over and len(self.played) and not self._is_resetting:
                self._set_anchor(latest)
        return {
            "anchor": _storable(self._anchor),
            "latest": _storable(latest),
            "actions": self.played.as_tensor(),
            "is_over": self.is_over,
            "lasting": lasting,
            "observation": storage.bytes_as_tensor(self.observation.tobytes()),
            "total_reward": self.total_reward,
        }

    def retrace(self, state: State, may_replay: bool) -> bool:
        """From the run's first reset, play up to `state`. Failing that, it goes to the next episode."""
        if self._replay(state, may_replay):
            return True
        if state["latest"]:
            self._call("restore", state["latest"], state["lasting"])
        self.is_over = True
        self._set_anchor(self._call("snapshot"))
        return False

    def _replay(self, state: State, may_replay: bool) -> bool:
        actions = np.frombuffer(state["actions"].numpy().tobytes(), self._actions.raw_dtype)
        if len(actions) and not may_replay:
            return False
        if state["anchor"] is not None:
            self._call("restore", state["anchor"], state["lasting"])
            self._anchor, self.is_over = state["anchor"], True
        for action in actions:
            if self.is_over:
                self.begin(self._call("reset", None)[0])
            if self.forbidden is not None and self._actions.is_among(
                self._actions.encode_raw(action), self.forbidden
            ):
                return False
            self.send(action)
            self.receive(action)
        if state["is_over"]:
            return self.is_over
        if self.is_over:
            self.begin(self._call("reset", None)[0])
        same_observation = self.observation.tobytes() == state["observation"].numpy().tobytes()
        return same_observation and math.isclose(self.total_reward, state["total_reward"])


def _storable(snapshot: State | None) -> State | None:
    return snapshot and snapshot | {"randomness": randomness.as_plain_data(snapshot["randomness"])}

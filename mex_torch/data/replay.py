"""The latest transitions, in a ring."""

from typing import NamedTuple

import numpy as np
import torch

from mex_torch.data.observation_table import ObservationTable
from mex_torch.storage import State


class Transition(NamedTuple):
    """One step, in the agent's own encoding of observations and actions."""

    observation: np.ndarray
    action: np.ndarray
    reward: float
    next_observation: np.ndarray
    terminated: bool
    truncated: bool


class Replay:
    """Columns indexed by slot. `state` and `next_state` hold rows of `observations`."""

    def __init__(self, capacity: int, observation_size: int, example_action: np.ndarray) -> None:
        self.capacity = capacity
        self.added = 0
        self.observations = ObservationTable(observation_size)
        self.state = np.zeros(capacity, np.int64)
        self.action = np.zeros((capacity, *example_action.shape), example_action.dtype)
        self.reward = np.zeros(capacity, np.float64)
        self.next_state = np.zeros(capacity, np.int64)
        self.terminated = np.zeros(capacity, np.bool_)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transition: Transition) -> int:
        """Store `transition` and return its slot."""
        slot = self.added % self.capacity
        if self.added >= self.capacity:
            self.observations.release(int(self.state[slot]))
            self.observations.release(int(self.next_state[slot]))
        self.state[slot] = self.observations.hold(transition.observation)
        self.action[slot] = transition.action
        self.reward[slot] = transition.reward
        self.next_state[slot] = self.observations.hold(transition.next_observation)
        self.terminated[slot] = transition.terminated
        self.added += 1
        return slot

    def slots(self, steps_back: np.ndarray) -> np.ndarray:
        """Where the transitions are that came `steps_back` before the latest."""
        return (self.added - 1 - steps_back) % self.capacity

    def _columns(self) -> dict[str, np.ndarray]:
        names = ("state", "action", "reward", "next_state", "terminated")
        return {name: getattr(self, name)[: len(self)] for name in names}

    def state_dict(self) -> State:
        columns = {name: torch.from_numpy(column) for name, column in self._columns().items()}
        return {"added": self.added, "observations": self.observations.state_dict(), **columns}

    def load_state_dict(self, state: State) -> None:
        self.added = state["added"]
        self.observations.load_state_dict(state["observations"])
        for name, column in self._columns().items():
            column[:] = state[name].numpy()

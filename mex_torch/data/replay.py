"""The latest transitions, in a ring."""

from typing import NamedTuple

import numpy as np
import torch

from mex_torch.data.observation_table import ObservationTable
from mex_torch.envs.actions import Actions
from mex_torch.envs.observations import Observations
from mex_torch.errors import MexError
from mex_torch.storage import State

# An episode has one more observation than it has steps.
_SPARE_ROWS = 0.125


class Transition(NamedTuple):
    """One step, in the agent's own encoding of observations and actions."""

    observation: np.ndarray
    action: np.ndarray
    reward: float
    next_observation: np.ndarray
    terminated: bool
    truncated: bool
    forbidden: np.ndarray | None = None  # by the env's action mask, if it gave one
    next_forbidden: np.ndarray | None = None


class Replay:
    """Columns indexed by slot. `state` and `next_state` hold rows of `observations`."""

    def __init__(self, capacity: int, observations: Observations, actions: Actions) -> None:
        self.capacity = capacity
        self.added = 0
        self.masked = False  # whether any action has ever been forbidden
        self._most_rows = min(observations.distinct, 2 * capacity)
        self.observations = ObservationTable(observations.dtype, self._rows_to_reserve(1))
        self.state = np.zeros(capacity, np.int64)
        self.action = np.zeros(capacity, actions.dtype)
        self.reward = np.zeros(capacity, np.float64)
        self.next_state = np.zeros(capacity, np.int64)
        self.terminated = np.zeros(capacity, np.bool_)
        self.actions = actions.size
        self._forbidden_bits = np.zeros((capacity, 2, (actions.size + 7) // 8), np.uint8)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def _rows_to_reserve(self, rows_per_transition: float) -> int:
        return int(min(self._most_rows, self.capacity * (rows_per_transition + _SPARE_ROWS) + 1))

    def reserve(self, rows_per_transition: float) -> None:
        """Early, while the table is small: growing it later would need room for two full copies."""
        if self.capacity * rows_per_transition > self.observations.capacity:
            self.observations.reserve(self._rows_to_reserve(rows_per_transition))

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
        for side, forbidden in enumerate((transition.forbidden, transition.next_forbidden)):
            self.masked |= forbidden is not None
            if self.masked:
                self._forbidden_bits[slot, side] = 0 if forbidden is None else np.packbits(forbidden)
        self.added += 1
        return slot

    def forbidden(self, slots: np.ndarray) -> np.ndarray:
        """[batch, 2, actions]: in the state, and in the next state."""
        return np.unpackbits(self._forbidden_bits[slots], axis=-1, count=self.actions).view(np.bool_)

    def slots(self, steps_back: np.ndarray) -> np.ndarray:
        """Where the transitions are that came `steps_back` before the latest."""
        return (self.added - 1 - steps_back) % self.capacity

    def numbers(self, slots: np.ndarray) -> np.ndarray:
        """How many transitions came before those in `slots`."""
        return self.added - 1 - (self.added - 1 - slots) % self.capacity

    def _columns(self) -> dict[str, np.ndarray]:
        names = ("state", "action", "reward", "next_state", "terminated")
        columns = {name: getattr(self, name) for name in names} | {"forbidden_bits": self._forbidden_bits}
        return {name: column[: len(self)] for name, column in columns.items()}

    def state_dict(self) -> State:
        return {
            "added": self.added,
            "masked": self.masked,
            "observations": self.observations.state_dict(),
            **{name: torch.from_numpy(column) for name, column in self._columns().items()},
        }

    def load_state_dict(self, state: State) -> None:
        stored = len(state["state"])
        has_dropped_some = state["added"] > stored
        if self.capacity < stored or (has_dropped_some and self.capacity != stored):
            limit = "" if has_dropped_some else "at least "
            raise MexError(
                f"This run's replay holds {stored:,} transitions. Use --replay-size {limit}{stored}."
            )
        self.added, self.masked = state["added"], state["masked"]
        self.observations.load_state_dict(state["observations"])
        for name, column in self._columns().items():
            column[:] = state[name].numpy()

"""A POMDP from arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mex_torch.errors import MexError
from mex_torch.exact.model import Model, check_shape, finite_array

ROW_TOLERANCE = 1e-5


class POMDP(Model):
    """An action moves the state, and then the new state is observed.

    `transitions` is [actions, states, next states], `emissions` is [actions, next states, observations]
    or [next states, observations], and `rewards` is [actions, states]. Any of the three may have a leading
    axis of steps, before its actions. `start` is uniform by default. With `first_emission`,
    [states, observations], the first state is observed too.
    """

    def __init__(
        self, transitions: Any, emissions: Any, rewards: Any, start: Any = None, first_emission: Any = None
    ) -> None:
        transitions = _distributions("transitions", transitions, 3, 4)
        emissions = _distributions("emissions", emissions, 2, 3, 4)
        rewards = finite_array("rewards", rewards, 2, 3)
        self.actions, self.states = transitions.shape[-3:-1]
        self.observations = emissions.shape[-1]
        tables = {
            "transitions": (transitions, (self.actions, self.states, self.states)),
            "emissions": (emissions, (self.actions, self.states, self.observations)),
            "rewards": (rewards, (self.actions, self.states)),
        }
        for name, (table, shape) in tables.items():
            check_shape(name, table, shape)
        lengths = {len(table) for table, shape in tables.values() if table.ndim > len(shape)}
        if len(lengths) > 1:
            raise MexError(f"The arrays disagree on the number of steps: {sorted(lengths)}.")
        self.steps = lengths.pop() if lengths else None
        self._transitions, self._emissions, self._rewards = (
            np.broadcast_to(table, (self.steps or 1, *shape)) for table, shape in tables.values()
        )

        uniform = np.full(self.states, 1 / self.states)
        self.start = _distributions("start", uniform if start is None else start, 1)
        check_shape("start", self.start, (self.states,))
        self.first_emission = None
        if first_emission is None:
            self.first = np.zeros((self.observations + 1, self.states))
            self.first[-1] = self.start
        else:
            self.first_emission = _distributions("first_emission", first_emission, 2)
            check_shape("first_emission", self.first_emission, (self.states, self.observations))
            self.first = self.first_emission.T * self.start
        # What an env pays for (action, state, next state, observation), where that is not just the mean.
        self.payoff: Callable[[int, int, int, int], float] | None = None

    def transitions(self, step: int) -> np.ndarray:
        return self._transitions[step if self.steps else 0]

    def emissions(self, step: int) -> np.ndarray:
        return self._emissions[step if self.steps else 0]

    def rewards(self, step: int) -> np.ndarray:
        return self._rewards[step if self.steps else 0]

    def payoffs(self) -> set[float]:
        """Every reward that `payoff` can pay."""
        return {
            self.payoff(action, state, following, observation)
            for transitions, emissions in zip(self._transitions, self._emissions, strict=True)
            if self.payoff
            for action, state, following in np.argwhere(transitions).tolist()
            for observation in np.flatnonzero(emissions[action, following]).tolist()
        }

    def normaliser(self, step: int) -> np.ndarray:
        return np.ones(self.states)

    def successors(self, step: int, states: np.ndarray, action: slice = slice(None)) -> np.ndarray:
        moved = (states @ self.transitions(step)[action]).swapaxes(0, 1)
        return moved[:, :, None] * self.emissions(step)[action].swapaxes(1, 2)

    def pull_back(self, step: int, predictions: np.ndarray) -> np.ndarray:
        emitted = predictions[:, None, None] * self.emissions(step).swapaxes(1, 2)
        return emitted @ self.transitions(step).swapaxes(1, 2)


def first_bad_row(table: np.ndarray) -> tuple[tuple[int, ...], str] | None:
    """Where `table` first fails to be a distribution over its last axis, and how."""
    sums, least = table.sum(axis=-1), table.min(axis=-1)
    # The margin keeps a row that is off by exactly the tolerance.
    bad = np.argwhere((abs(sums - 1) > ROW_TOLERANCE + 1e-12) | (least < 0))
    if not len(bad):
        return None
    row = tuple(bad[0].tolist())
    if least[row] < 0:
        return row, f"holds {least[row]:g}, a negative chance"
    return row, f"sums to {sums[row]:g}, not 1"


def _distributions(name: str, values: Any, *dimensions: int) -> np.ndarray:
    table = finite_array(name, values, *dimensions)
    if fault := first_bad_row(table):
        raise MexError(f"{name}{list(fault[0]) or ''} {fault[1]}.")
    table /= table.sum(axis=-1, keepdims=True)
    return table

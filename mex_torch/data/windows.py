"""Stretches of episodes in a replay, for hypotheses with memory.

An episode's first window scores `length` steps. Each later one scores half as many, after the other half as
context. So every transition is scored in one window, and drawing windows uniformly favours no outcome.
"""

from bisect import bisect
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.groups import GroupIndex
from mex_torch.data.replay import Replay
from mex_torch.storage import State

_RECENT_STEPS = 1_000
_FEWEST_WINDOWS = 4


class Windows(NamedTuple):
    """Rows are padded at the end, by repeating their last step."""

    records: np.ndarray  # [windows, steps + 1]: the observations as the env gave them
    observation: Tensor  # [windows, steps + 1, features]
    action: Tensor  # [windows, steps + 1(, action size)]: the one before each observation
    reward: np.ndarray  # [windows, steps], in the env's units
    terminated: np.ndarray  # [windows, steps]
    step: np.ndarray  # [windows, steps]: within the episode, from 0
    scored: Tensor  # [windows, steps]: neither context nor padding. These are the batch's transitions


class WindowIndex:
    def __init__(self, replay: Replay, length: int) -> None:
        self._replay = replay
        self._length, self._stride = length, length // 2
        self.step = np.zeros(replay.capacity, np.int64)  # by slot
        # For each window, the number of its first scored transition. One more row than can be in use.
        self._firsts = np.zeros(replay.capacity + 1, np.int64)
        self._oldest = self._count = 0

    def add(self, begins_episode: bool) -> None:
        """Follows each transition into the replay."""
        replay, rows = self._replay, len(self._firsts)
        number = replay.added - 1
        step = 0 if begins_episode else self.step[(number - 1) % replay.capacity] + 1
        self.step[number % replay.capacity] = step
        if step == 0 or (step >= self._length and (step - self._length) % self._stride == 0):
            self._firsts[self._count % rows] = number
            self._count += 1
        dropped = replay.added - len(replay)
        while self._oldest < self._count - 1 and self._firsts[self._oldest % rows] < dropped:
            self._oldest += 1

    def draw(
        self, transitions: int, rng: np.random.Generator, groups: GroupIndex | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Slots and which of them are scored, both [windows, steps]. About `transitions` are scored.

        A quarter of the windows are recent. With `groups`, each comes with its fellows from the same round.
        """
        stored = self._count - self._oldest
        per_transition = stored / len(self._replay)
        count = max(_FEWEST_WINDOWS, round(transitions * per_transition / (groups.size if groups else 1)))
        among = np.full(count, stored)
        among[: count // 4] = min(stored, 1 + int(_RECENT_STEPS * per_transition))
        chosen = self._count - 1 - rng.integers(among)
        if groups:
            firsts = self._firsts[chosen % len(self._firsts)].clip(min=self._replay.added - len(self._replay))
            chosen = np.unique([self._scoring(number) for number in groups.fellows(firsts)])
        return self._lay_out(chosen)

    def _scoring(self, number: int) -> int:
        """The window that scores a transition, or the oldest if that one has gone."""
        rows = len(self._firsts)
        return (
            bisect(range(self._count), number, self._oldest + 1, key=lambda each: self._firsts[each % rows])
            - 1
        )

    def spread(self, transitions: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """As `draw`, but uniformly and without replacement."""
        stored = self._count - self._oldest
        count = min(stored, max(_FEWEST_WINDOWS, round(transitions * stored / len(self._replay))))
        return self._lay_out(self._oldest + rng.choice(stored, count, replace=False))

    def _lay_out(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        replay, rows = self._replay, len(self._firsts)
        oldest = replay.added - len(replay)
        first = self._firsts[chosen % rows].clip(min=oldest)
        end = np.where(chosen == self._count - 1, replay.added, self._firsts[(chosen + 1) % rows])
        context = np.minimum(self.step[first % replay.capacity], self._length - self._stride)
        begin = (first - context).clip(min=oldest)
        numbers = begin[:, None] + np.arange((end - begin).max())
        scored = (numbers >= first[:, None]) & (numbers < end[:, None])
        return np.minimum(numbers, end[:, None] - 1) % replay.capacity, scored

    def state_dict(self) -> State:
        in_use = np.arange(self._oldest, self._count) % len(self._firsts)
        return {
            "step": torch.from_numpy(self.step[: len(self._replay)]),
            "firsts": torch.from_numpy(self._firsts[in_use]),
        }

    def load_state_dict(self, state: State) -> None:
        self._oldest, self._count = 0, len(state["firsts"])
        self.step[: len(state["step"])] = state["step"].numpy()
        self._firsts[: self._count] = state["firsts"].numpy()

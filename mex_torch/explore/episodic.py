"""Leverage within an episode, for worlds that are laid out afresh in each. See docs/exploration.md."""

import numpy as np
import torch

from mex_torch.data.replay import Replay
from mex_torch.settings import Settings
from mex_torch.storage import State

_LONGEST_STRETCH = 1_000  # steps. A longer episode counts as several
_LEVERAGE_PER_BONUS = 8  # times the horizon, at the default η and weight of V
_FEWEST_EPISODES = 3  # to compare. In the first, every observation is new
_CHANGING_SHARE = 0.05
_MOST_FIRST_VISITS = 0.75  # as a share of the steps. With more, there are no loops to avoid


class FirstVisits:
    """Marks each transition that reaches an observation for the first time in its episode."""

    def __init__(self, replay: Replay, settings: Settings) -> None:
        self._replay, self._config = replay, settings
        self._is_first_visit = np.zeros(replay.capacity, np.bool_)  # by slot, and kept up while it applies
        self.applies = False

    def judge(self) -> None:
        """It applies if observations recur within episodes, and yet each episode brings some never seen."""
        replay, applied, self.applies = self._replay, self.applies, False
        if replay.action.ndim > 1 or 2 * len(np.unique(replay.state[: len(replay)])) > len(replay):
            return
        _, slots = replay.in_order()
        if (replay.step[slots] % _LONGEST_STRETCH == 0).sum() < _FEWEST_EPISODES:
            return
        is_first = self._is_first_visit[slots] = self._first_visits(slots)
        episodes_by_row = np.bincount(replay.next_state[slots[is_first]])
        # Good and Turing's estimate of the chance that an episode's next first visit is new to all of them.
        keeps_changing = (episodes_by_row == 1).sum() > _CHANGING_SHARE * is_first.sum()
        self.applies = bool(keeps_changing and (applied or is_first.mean() <= _MOST_FIRST_VISITS))

    def count(self, added: int) -> None:
        """Takes in the latest `added` transitions."""
        if self.applies:
            slots = self._latest(added + self._reach)
            self._is_first_visit[slots[-added:]] = self._first_visits(slots)[-added:]

    @property
    def _reach(self) -> int:
        """How far back a stretch can have begun, if the streams take turns."""
        return _LONGEST_STRETCH * max(self._config.envs, len(self._replay.in_progress))

    def _latest(self, count: int) -> np.ndarray:
        return self._replay.slots(np.arange(min(count, len(self._replay)))[::-1])

    def _first_visits(self, slots: np.ndarray) -> np.ndarray:
        """`slots` are in order of arrival."""
        replay = self._replay
        keys = np.stack(
            [replay.episode[slots], replay.step[slots] // _LONGEST_STRETCH, replay.next_state[slots]]
        )
        order = np.lexsort(keys)
        is_first = np.ones(len(slots), np.bool_)
        is_first[order[1:]] = np.diff(keys[:, order]).any(axis=0)
        return is_first & (replay.next_state[slots] != replay.state[slots])

    def leverage(self, slots: np.ndarray, bins: np.ndarray | None, horizon: float) -> np.ndarray:
        """[batch, actions]: u at the transitions in `slots`, which is 0 for the actions not taken."""
        is_taken = self._replay.action[slots, None] == (
            np.arange(self._replay.actions) if bins is None else bins
        )
        size = _LEVERAGE_PER_BONUS * horizon * self._config.first_visit_bonus
        return np.float32(size) * (is_taken & self._is_first_visit[slots, None])

    def repeat_penalties(self, stream: int = 0) -> np.ndarray:
        """[actions]: for having taken each at the stream's current observation, earlier in its episode."""
        replay = self._replay
        repeats = np.zeros(replay.actions, np.int64)
        if episode := replay.in_progress.get(stream):
            slots, row = self._latest(self._reach), replay.next_state[episode.latest % replay.capacity]
            slots = slots[(replay.state[slots] == row) & (replay.episode[slots] == episode.number)]
            repeats = np.bincount(replay.action[slots], minlength=replay.actions)
        return (self._config.repeat_penalty * repeats).astype(np.float32)

    def state_dict(self) -> State:
        marks = self._is_first_visit[: len(self._replay) * self.applies]
        return {"applies": self.applies, "is_first_visit": torch.tensor(marks)}

    def load_state_dict(self, state: State) -> None:
        self.applies, marks = state["applies"], state["is_first_visit"].numpy()
        self._is_first_visit[: len(marks)] = marks

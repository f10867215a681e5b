"""Groups of transitions for the trajectory-average loss: the same step of each of a round's episodes."""

import numpy as np
import torch

from mex_torch.data.replay import Replay
from mex_torch.storage import State


class GroupIndex:
    """Transitions are numbered from the run's first. A round is `size` episodes in a row."""

    def __init__(self, replay: Replay, size: int) -> None:
        self._replay = replay
        self.size = size
        self._episode = np.zeros(replay.capacity, np.int64)  # by slot
        # A ring of each episode's first transition, with room for all the rounds that the replay touches.
        self._first = np.zeros(replay.capacity + 2 * size, np.int64)
        self._episodes = 0

    def add(self, begins_episode: bool) -> None:
        """Follows each transition into the replay."""
        number = self._replay.added - 1
        if begins_episode:
            self._first[self._episodes % len(self._first)] = number
            self._episodes += 1
        self._episode[number % self._replay.capacity] = self._episodes - 1

    def _start(self, episode: np.ndarray) -> np.ndarray:
        return np.where(episode < self._episodes, self._first[episode % len(self._first)], self._replay.added)

    def _step(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        episode = self._episode[numbers % self._replay.capacity]
        return episode, numbers - self._start(episode)

    def fellows(self, numbers: np.ndarray) -> np.ndarray:
        """The transitions in the groups of `numbers`, each once, as far as the replay still has them."""
        episode, step = self._step(numbers)
        episodes = (episode // self.size * self.size)[:, None] + np.arange(self.size)
        fellows = self._start(episodes) + step[:, None]
        oldest = self._replay.added - len(self._replay)
        return np.unique(fellows[(fellows < self._start(episodes + 1)) & (fellows >= oldest)])

    def labels(self, slots: np.ndarray) -> np.ndarray:
        """For each, its group's index among those present."""
        episode, step = self._step(self._replay.numbers(slots))
        return np.unique(episode // self.size * (step.max() + 1) + step, return_inverse=True)[1]

    def state_dict(self) -> State:
        arrays = {"episode": self._episode[: len(self._replay)], "first": self._first[: self._episodes]}
        return {"episodes": self._episodes} | {name: torch.tensor(each) for name, each in arrays.items()}

    def load_state_dict(self, state: State) -> None:
        self._episodes = state["episodes"]
        self._episode[: len(state["episode"])] = state["episode"].numpy()
        self._first[: len(state["first"])] = state["first"].numpy()

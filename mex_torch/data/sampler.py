"""Choosing what an update learns from: single steps, n steps in a row, or windows of episodes.

An episode's first window scores `sequence_length` steps. Each later one scores half as many, after the other
half as context. So every transition is scored in one window, and uniform windows favour no outcome.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mex_torch.data.chains import Chains
from mex_torch.data.replay import Replay
from mex_torch.settings import Settings


class Sequences(NamedTuple):
    """Steps in a row within episodes. Both are [sequences, steps]."""

    slots: np.ndarray  # padded at the end, by repeating the last
    scored: np.ndarray  # neither context nor padding


class Sampler:
    """Draws slots of a replay.

    For the trajectory-average loss, a transition comes with its group: the same step of a round's episodes.
    """

    def __init__(
        self,
        replay: Replay,
        visits: Callable[[np.ndarray], np.ndarray],
        settings: Settings,
        rng: np.random.Generator,
        in_windows: bool,
    ) -> None:
        self._replay, self._visits, self._settings, self._rng = replay, visits, settings, rng
        self._length, self._stride = settings.sequence_length, settings.sequence_length // 2
        self._window_starts = deque[int]() if in_windows else None  # each one's first scored transition
        self._groups = Chains(replay.capacity) if settings.bellman_loss == "average" else None
        self._group_size = settings.batch_episodes if self._groups else 1
        self._latest_in_group: dict[int, dict[int, int]] = {}  # by round and step

    def add(self) -> None:
        """Follows each transition into the replay."""
        replay = self._replay
        number, slot = replay.added - 1, (replay.added - 1) % replay.capacity
        if (starts := self._window_starts) is not None:
            if self._starts_window(replay.step[slot]):
                starts.append(number)
            while len(starts) > 1 and starts[0] < replay.oldest:
                starts.popleft()
        if self._groups:
            latest = self._latest_in_group.setdefault(int(replay.episode[slot]) // self._group_size, {})
            self._groups.append(number, after=latest.get(int(replay.step[slot]), -1))
            latest[int(replay.step[slot])] = number
            for finished in [each for each in self._latest_in_group if each < self._first_open_round()]:
                del self._latest_in_group[finished]

    def rebuild(self) -> None:
        """Once the replay has been loaded."""
        replay, (numbers, slots) = self._replay, self._replay.in_order()
        if self._window_starts is not None and len(replay):
            self._window_starts = deque(
                numbers[self._starts_window(replay.step[slots])].tolist() or [replay.oldest - 1]
            )
        if self._groups:
            self._groups.rebuild(numbers, keys=self._group_keys(slots))
            rounds = replay.episode[slots] // self._group_size
            for index in np.flatnonzero(rounds >= self._first_open_round()):
                self._latest_in_group.setdefault(int(rounds[index]), {})[int(replay.step[slots[index]])] = (
                    int(numbers[index])
                )

    @property
    def has_fixed_shapes(self) -> bool:
        """Groups come in varying numbers."""
        return self._groups is None

    def steps(self, size: int, length: int = 1, batches: int = 1, rarity: float = 1.0) -> Sequences:
        """`size` transitions for each batch in turn, with those that follow, up to `length` in all.

        `rarity` multiplies the share of those with few visits.
        """
        slots = self._with_groups(self._choose(math.ceil(size / self._group_size), batches, rarity).ravel())
        if length == 1:
            return Sequences(slots[:, None], np.ones((len(slots), 1), np.bool_))
        return Sequences(*self._replay.episodes.walk(slots, length, width=length))

    def windows(self, size: int, uniformly: bool = False, padded: bool = False) -> Sequences:
        """About `size` transitions are scored. If `uniformly`, none repeats and none is favoured.

        If `padded`, their number and length are round, so that the same shapes recur.
        """
        starts, settings, replay = self._window_starts, self._settings, self._replay
        assert starts is not None
        per_transition = len(starts) / len(replay)
        count = max(
            settings.fewest_windows, round(size * per_transition / (1 if uniformly else self._group_size))
        )
        count = round(2 ** (round(2 * math.log2(count)) / 2)) if padded else count
        if uniformly:
            chosen = self._rng.choice(len(starts), min(count, len(starts)), replace=False)
        else:
            among = np.full(count, len(starts))
            among[: int(count * settings.recent_share)] = min(
                len(starts), 1 + int(settings.recent_steps * per_transition)
            )
            chosen = len(starts) - 1 - self._rng.integers(among)
        firsts = (
            np.array([starts[index] for index in chosen.tolist()]).clip(min=replay.oldest) % replay.capacity
        )
        firsts = firsts if uniformly else self._with_groups(firsts)
        steps = replay.step[firsts]
        begins, context = replay.episodes.back(firsts, np.minimum(steps, self._length - self._stride))
        to_score = np.where(
            steps < self._length, self._length - steps, self._stride - (steps - self._length) % self._stride
        )
        longest = replay.longest_episode
        width = min(self._length, longest + -longest % 2 ** max(0, longest.bit_length() - 2)) if padded else 0
        slots, is_real = replay.episodes.walk(begins, context + to_score, width)
        return Sequences(slots, is_real & (np.arange(slots.shape[1]) >= context[:, None]))

    def group_labels(self, slots: np.ndarray) -> np.ndarray | None:
        """For each, its group's index among those present."""
        return np.unique(self._group_keys(slots), return_inverse=True)[1] if self._groups else None

    def _choose(self, size: int, batches: int, rarity: float) -> np.ndarray:
        """[batches, size]. Some are recent or rare, since uniform batches are slow to notice news."""
        settings, stored, draw = self._settings, len(self._replay), self._rng.integers
        recent_count = int(size * settings.recent_share)
        recent = self._replay.slots(draw(min(stored, settings.recent_steps), size=(batches, recent_count)))
        rare_count = int(int(size * settings.rare_share) * rarity)
        candidates = draw(stored, size=(batches * rare_count, settings.rare_candidates))
        rare = candidates[np.arange(len(candidates)), self._visits(candidates).argmin(axis=1)]
        uniform = draw(stored, size=(batches, size - recent_count - rare_count))
        return np.concatenate([recent, rare.reshape(batches, rare_count), uniform], axis=1)

    def _starts_window(self, step: np.ndarray) -> np.ndarray:
        return (step == 0) | ((step >= self._length) & ((step - self._length) % self._stride == 0))

    def _with_groups(self, slots: np.ndarray) -> np.ndarray:
        if not self._groups:
            return slots
        return np.unique(
            self._groups.walk(self._groups.back(slots, self._group_size)[0], self._group_size)[0]
        )

    def _group_keys(self, slots: np.ndarray) -> np.ndarray:
        replay = self._replay
        return replay.episode[slots] // self._group_size * (replay.longest_episode + 1) + replay.step[slots]

    def _first_open_round(self) -> int:
        replay = self._replay
        return (
            min([replay.episodes_begun, *(each.number for each in replay.in_progress.values())])
            // self._group_size
        )

"""Hindsight replay (Andrychowicz et al. 2017): steps replayed as if their goal had been what they led to."""

import math
import warnings

import numpy as np

from mex_torch.data.goal_reward import BadRewardFunction, RewardFunction, agree, at_once, one_by_one
from mex_torch.data.replay import Replay
from mex_torch.saving import Saved
from mex_torch.spaces.observations import Observations

OWN_GOAL = -1  # in place of a row of the replay's observations
_FURTHEST_STEPS = 100  # ahead, from which a goal is taken
_CHECKED_AT_ONCE = 1_024
_MOST_MISMATCHES = 0.01  # of the steps, since rounding to float32 can cross a threshold


class Hindsight(Saved):
    """A *goal* is the row of the replay's observations whose achieved goal stands in for the desired one."""

    saved = ("_checked", "_mismatches", "_is_refuted", "_takes_batches", "_best_ongoing", "_least_ending")

    def __init__(self, replay: Replay, observations: Observations, share: float) -> None:
        self._replay, self._observations, self._share = replay, observations, share
        self._parts = observations.goal_parts if share else None
        self.compute_reward: RewardFunction | None = None  # code, and so not saved
        self._checked = self._mismatches = 0  # counts of transitions
        self._is_refuted, self._takes_batches = False, True
        # By `compute_reward`: the most that a step got and went on, and the least above that of an ending.
        self._best_ongoing, self._least_ending = -math.inf, math.inf

    @property
    def wants_function(self) -> bool:
        return self._parts is not None and not self._is_refuted

    @property
    def is_on(self) -> bool:
        return self.wants_function and self.compute_reward is not None and self._checked > 0

    def check(self) -> None:
        """Compares `compute_reward` with the rewards that have come, and stops relabelling if they differ."""
        if not self.wants_function:
            return
        if self.compute_reward is None:
            warnings.warn(
                "The observations have goals, but hindsight replay is off for want of compute_reward. "
                "Give the env that method, or an Agent that argument; or set hindsight_share to 0.",
                stacklevel=2,
            )
            return
        replay = self._replay
        try:
            for first in range(max(self._checked, replay.oldest), replay.added, _CHECKED_AT_ONCE):
                self._checked = min(first + _CHECKED_AT_ONCE, replay.added)
                self._check(self.compute_reward, np.arange(first, self._checked) % replay.capacity)
        except BadRewardFunction as reason:
            self._is_refuted = True
            warnings.warn(f"Hindsight replay is off from here, since {reason}.", stacklevel=2)

    def _check(self, function: RewardFunction, slots: np.ndarray) -> None:
        replay = self._replay
        before, after = (replay.observations.take(rows[slots]) for rows in (replay.state, replay.next_state))
        achieved, desired = self._goals(after)
        seen, ended, computed = (
            replay.reward[slots],
            replay.terminated[slots],
            one_by_one(function, achieved, desired),
        )
        # Against other goals too, or a function that ignores all rows but one would pass on equal rewards.
        pairs = np.concatenate([achieved, achieved]), np.concatenate([desired, achieved])
        expected = np.append(computed, one_by_one(function, achieved, achieved))
        self._takes_batches = self._takes_batches and agree(at_once(function, *pairs), expected).all().item()
        has_one_goal = (self._goals(before)[1] == desired).reshape(len(slots), -1).all(axis=1)
        # An ending may bring a penalty or a bonus of its own.
        is_wrong = has_one_goal & ~ended & ~agree(computed, seen)
        self._mismatches += int(is_wrong.sum())
        if self._mismatches > 1 + _MOST_MISMATCHES * self._checked:
            raise BadRewardFunction(
                f"compute_reward gave {computed[is_wrong][0]:g} for a step that paid {seen[is_wrong][0]:g}"
            )
        self._best_ongoing = float(computed.max(where=~ended & ~is_wrong, initial=self._best_ongoing))
        endings = np.append(computed[ended], self._least_ending)
        self._least_ending = float(endings.min(where=endings > self._best_ongoing, initial=math.inf))

    def draw(self, slots: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A goal for each: from later in its episode, or `OWN_GOAL`."""
        replay, (chances, shares) = self._replay, rng.random((2, len(slots)))
        ahead, is_real = replay.episodes.walk(slots, min(_FURTHEST_STEPS, replay.longest_episode))
        later = ahead[np.arange(len(slots)), (shares * is_real.sum(axis=1)).astype(int)]
        return np.where(chances < self._share, replay.next_state[later], OWN_GOAL)

    def records(self, rows: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """The observations in `rows`, [sequences, steps], with each sequence's goal. They come flat."""
        assert self._parts
        table, goals = self._replay.observations, np.repeat(goals, rows.shape[1])
        records, is_new = table.take(rows.ravel()), goals != OWN_GOAL
        self._observations.copy_part(table.take(goals[is_new]), *self._parts, records, is_new)
        return records

    def outcomes(self, path: np.ndarray, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards along `path`, [sequences, steps], with each sequence's goal; and which terminate."""
        replay, is_new = self._replay, goals != OWN_GOAL
        rewards, terminated, slots = replay.reward[path], replay.terminated[path], path[is_new].ravel()
        if len(slots):
            achieved, desired = self._goals(replay.observations.take(replay.next_state[slots]))
            wanted = self._goals(replay.observations.take(np.repeat(goals[is_new], path.shape[1])))[0]
            computed, ended = self._rewards(achieved, wanted), replay.terminated[slots]
            attained = self._would_end(computed)
            if ended.any():  # a crash ends the episode, and costs the same, whatever the goal
                own, seen = self._rewards(achieved[ended], desired[ended]), replay.reward[slots[ended]]
                crashed = (own < self._least_ending) | ((seen < own) & ~agree(seen, own))
                computed[ended] += crashed * (seen - own)
                attained[ended] |= crashed
            rewards[is_new], terminated[is_new] = (
                each.reshape(-1, path.shape[1]) for each in (computed, attained)
            )
        return rewards, terminated

    def _would_end(self, rewards: np.ndarray) -> np.ndarray:
        """Before any goal has been attained, doing so is taken to end the episode, if that is a gain."""
        best, discount = self._best_ongoing, self._replay.discount
        return (rewards >= self._least_ending) | ((rewards > best) & ((1 - discount) * rewards > best))

    def _goals(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The achieved and the desired, as the env gives them."""
        assert self._parts
        achieved, desired = (self._observations.decode_part(records, each) for each in self._parts)
        return achieved, desired

    def _rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        assert self.compute_reward
        if (
            self._takes_batches
            and np.isfinite(rewards := at_once(self.compute_reward, achieved, desired)).all()
        ):
            return rewards
        return one_by_one(self.compute_reward, achieved, desired)

    def measurements(self) -> dict[str, float]:
        if self._parts is None:
            return {}
        return {
            "goals/hindsight": float(self.is_on),
            "goals/end_episodes": float(self._least_ending < math.inf),
        }

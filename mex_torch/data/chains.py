"""Linked lists through a replay's ring. They join an episode's transitions, however streams interleave."""

import numpy as np


class Chains:
    """Each slot holds the distance to its neighbours in its chain, or 0 where it has none."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._ahead, self._behind = np.zeros((2, capacity), np.int64)

    def append(self, number: int, after: int) -> bool:
        """`after` is the chain's latest transition, or −1. Returns whether that is still there to join."""
        gap, slot = number - after, number % self._capacity
        if self._ahead[slot]:  # the transition that is being dropped no longer precedes another
            self._behind[(slot + self._ahead[slot]) % self._capacity] = 0
        joins = after >= 0 and gap < self._capacity
        self._ahead[slot], self._behind[slot] = 0, gap if joins else 0
        if joins:
            self._ahead[after % self._capacity] = gap
        return joins

    def rebuild(self, numbers: np.ndarray, keys: np.ndarray) -> None:
        """Joins those of `numbers`, which ascend, that have the same key."""
        order = np.argsort(keys, kind="stable")
        numbers, keys = numbers[order], keys[order]
        gaps = np.diff(numbers) * (keys[1:] == keys[:-1])
        self._ahead[numbers[:-1] % self._capacity] = self._behind[numbers[1:] % self._capacity] = gaps

    def back(self, slots: np.ndarray, steps: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """The slots up to `steps` before `slots`, and how many steps before they are."""
        walked, is_real = self._follow(self._behind, -1, slots, steps + 1)
        return walked[:, -1], is_real.sum(axis=1) - 1

    def walk(
        self, slots: np.ndarray, lengths: np.ndarray | int, width: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """[slots, steps]: up to `lengths` in a row from each, padded with its last; and which are real.

        There are `width` steps, or as many as the longest has.
        """
        walked, is_real = self._follow(self._ahead, 1, slots, lengths, width)
        steps = width or is_real.any(axis=0).sum()
        return walked[:, :steps], is_real[:, :steps]

    def _follow(
        self, gaps: np.ndarray, direction: int, slots: np.ndarray, lengths: np.ndarray | int, width: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        # Steps are the first axis until the end, since NumPy is slow along a short last one.
        steps = np.arange(width or np.max(lengths))[:, None]
        walked, is_real = slots + direction * steps, steps < np.broadcast_to(lengths, slots.shape)
        moves = gaps.take(walked[:-1], mode="wrap") * is_real[1:]
        if (moves > 1).any():
            for step in range(len(moves)):
                moves[step] = gaps.take(walked[step], mode="wrap") * is_real[step + 1]
                walked[step + 1] = walked[step] + direction * moves[step]
            is_real[1:] = moves > 0
        else:  # as with one stream, so all steps were taken at once
            is_real[1:] = moves > 0
            is_real = steps < np.where(is_real, len(steps), steps).min(axis=0)
            walked = slots + direction * np.minimum(steps, is_real.sum(axis=0) - 1)
        has_wrapped = walked.min(initial=0) < 0 or walked.max(initial=0) >= self._capacity  # dividing is slow
        return (walked % self._capacity if has_wrapped else walked).T, is_real.T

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
        steps = np.arange(1, width or np.max(lengths))
        goes_on = steps < np.reshape(lengths, (-1, 1))
        # With one stream every gap is 1 or 0, so all steps can be taken at once.
        moves = gaps.take(slots[:, None] + direction * (steps - 1), mode="wrap") * goes_on
        if (moves > 1).any():
            places = slots
            for step in steps - 1:
                moves[:, step] = gaps.take(places, mode="wrap") * goes_on[:, step]
                places = places + direction * moves[:, step]
        else:
            moves = np.minimum.accumulate(moves, axis=1)
        distances = np.column_stack([np.zeros_like(slots), moves.cumsum(axis=1)])
        is_real = np.column_stack([np.ones(len(slots), np.bool_), moves > 0])
        return (slots[:, None] + direction * distances) % self._capacity, is_real

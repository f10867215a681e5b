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
        taken = np.zeros(len(slots), np.int64)
        while (gaps := self._behind[slots] * (taken < steps)).any():
            slots, taken = (slots - gaps) % self._capacity, taken + (gaps > 0)
        return slots, taken

    def walk(self, slots: np.ndarray, lengths: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """[slots, steps]: up to `lengths` in a row from each, padded with its last; and which are real."""
        columns = [slots]
        while (gaps := self._ahead[columns[-1]] * (len(columns) < lengths)).any():
            columns.append((columns[-1] + gaps) % self._capacity)
        walked = np.stack(columns, axis=1)
        return walked, np.diff(walked, prepend=-1) != 0

"""The rewards of a .POMDP file: R(a, s, s′, o), which is often too large to hold as an array."""

from collections import defaultdict

import numpy as np

from mex_torch.exact.limits import Budget

Index = int | slice  # a slice is `*`

_MAX_WORK = 2**31


class RewardTable:
    """Statements are kept, in order, and the table is built for one state at a time."""

    def __init__(self, actions: int, states: int, observations: int) -> None:
        self._shape = actions, states, observations
        self._statements: list[tuple[Index, tuple[Index, Index, Index], np.ndarray]] = []

    def assign(self, index: tuple[Index, ...], values: np.ndarray) -> None:
        action, state, following, observation = (*index, slice(None), slice(None))[:4]
        self._statements.append((state, (action, following, observation), values))

    def finish(self, transitions: np.ndarray, emissions: np.ndarray) -> np.ndarray:
        """[actions, states]: the expected rewards. After this, the table can be called."""
        actions, states, observations = self._shape
        # An axis that no statement tells apart needs only one entry.
        by_next = any(isinstance(at[1], int) or values.ndim == 2 for _, at, values in self._statements)
        by_seen = any(isinstance(at[2], int) or values.ndim for _, at, values in self._statements)
        shape = actions, states if by_next else 1, observations if by_seen else 1
        self._shared, self._shared_order = np.zeros(shape), np.full(shape, -1)
        self._own: dict[int, list[int]] = defaultdict(list)
        budget = Budget("Working out the rewards", _MAX_WORK, "operations")
        for order, (state, at, values) in enumerate(self._statements):
            budget.spend(4 * self._shared[at].size)
            if isinstance(state, int):
                self._own[state].append(order)
            else:
                self._shared[at], self._shared_order[at] = values, order
        budget.spend(4 * len(self._own) * self._shared.size)

        weights = emissions if by_seen else np.ones((1, 1, 1))
        expected = (transitions * (self._shared * weights).sum(axis=2)[:, None]).sum(axis=2)
        for state, orders in self._own.items():
            table = self._shared.copy()
            for order in orders:
                _, at, values = self._statements[order]
                table[at] = np.where(self._shared_order[at] < order, values, table[at])
            expected[:, state] = (transitions[:, state] * (table * weights).sum(axis=2)).sum(axis=1)
        return expected

    def __call__(self, action: int, state: int, following: int, observation: int) -> float:
        asked = action, following, observation
        cell = tuple(index % size for index, size in zip(asked, self._shared.shape, strict=True))
        for order in reversed(self._own.get(state, ())):
            if order < self._shared_order[cell]:
                break
            _, at, values = self._statements[order]
            if all(isinstance(index, slice) or index == own for index, own in zip(at, asked, strict=True)):
                return float(values[cell[3 - values.ndim :]])
        return float(self._shared[cell])

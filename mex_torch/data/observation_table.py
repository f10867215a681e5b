"""Each distinct observation, stored once."""

from hashlib import blake2b

import numpy as np
import torch

from mex_torch.storage import State


def _digest(observation: np.ndarray) -> bytes:
    return blake2b(observation.tobytes(), digest_size=12).digest()


class ObservationTable:
    """Hands out a row for each distinct observation, and reuses it once nothing refers to it.

    One step's next observation is the following step's observation, and tabular tasks repeat
    theirs endlessly, so a replay of row numbers is far smaller than a replay of arrays.
    """

    def __init__(self, width: int) -> None:
        self._storage = np.empty((64, width), np.float32)
        self._references: list[int] = []
        self._free_rows: list[int] = []
        self._row_of: dict[bytes, int] = {}

    @property
    def rows(self) -> np.ndarray:
        return self._storage[: len(self._references)]

    def hold(self, observation: np.ndarray) -> int:
        key = _digest(observation)
        row = self._row_of.get(key)
        if row is None:
            row = self._row_of[key] = self._free_rows.pop() if self._free_rows else self._append_row()
            self._storage[row] = observation
        self._references[row] += 1
        return row

    def release(self, row: int) -> None:
        self._references[row] -= 1
        if not self._references[row]:
            del self._row_of[_digest(self._storage[row])]
            self._free_rows.append(row)

    def _append_row(self) -> int:
        row = len(self._references)
        if row == len(self._storage):
            grown = np.empty((2 * row + 1, self._storage.shape[1]), np.float32)
            grown[:row] = self._storage
            self._storage = grown
        self._references.append(0)
        return row

    def state_dict(self) -> State:
        return {
            "rows": torch.from_numpy(self.rows),
            "references": torch.tensor(self._references),
            "free_rows": list(self._free_rows),
        }

    def load_state_dict(self, state: State) -> None:
        self._storage = state["rows"].numpy().copy()
        self._references = state["references"].tolist()
        self._free_rows = list(state["free_rows"])
        self._row_of = {_digest(self._storage[row]): row for row, held in enumerate(self._references) if held}

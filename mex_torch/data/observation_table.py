"""Each distinct observation, stored once."""

from hashlib import blake2b

import numpy as np
import torch

from mex_torch.storage import State

_GROWTH = 1.25
_BYTES_LOADED_AT_ONCE = 2**25  # so that resuming needs no room for a second copy
_LONGEST_KEY = 32  # bytes. Up to this, an observation is its own key


def _digest(raw: bytes) -> bytes:
    return raw if len(raw) <= _LONGEST_KEY else blake2b(raw, digest_size=12).digest()


class ObservationTable:
    """Hands out a row for each distinct observation, and reuses it once nothing refers to it.

    One step's next observation is the following step's observation, and tabular tasks repeat
    theirs endlessly, so a replay of row numbers is far smaller than a replay of arrays.
    """

    def __init__(self, dtype: np.dtype, reserved_rows: int) -> None:
        self._dtype = dtype
        # Reserved rows cost no memory until they are written, whereas growing needs room for two copies.
        self._bytes = np.empty((reserved_rows, dtype.itemsize), np.uint8)
        self._references: list[int] = []
        self._free_rows: list[int] = []
        self._row_of: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._references)

    @property
    def capacity(self) -> int:
        return len(self._bytes)

    @property
    def bytes_per_row(self) -> float:
        return self._dtype.itemsize

    def take(self, rows: np.ndarray) -> np.ndarray:
        return np.frombuffer(self._bytes.take(rows, axis=0), self._dtype)

    def holds(self, row: int, observation: np.ndarray) -> bool:
        return self._bytes[row].tobytes() == observation.tobytes()

    def hold(self, observation: np.ndarray, likely_row: int | None = None) -> int:
        """`likely_row` must be in use. If it is right, it saves hashing the observation."""
        raw = observation.tobytes()
        if likely_row is not None and self._bytes[likely_row].tobytes() == raw:
            row = likely_row
        elif (row := self._row_of.get(key := _digest(raw), -1)) < 0:
            row = self._row_of[key] = self._free_rows.pop() if self._free_rows else self._append_row()
            self._bytes[row].data[:] = raw
        self._references[row] += 1
        return row

    def release(self, row: int) -> None:
        self._references[row] -= 1
        if not self._references[row]:
            del self._row_of[_digest(self._bytes[row].tobytes())]
            self._free_rows.append(row)

    def _append_row(self) -> int:
        self._make_room(len(self) + 1)
        self._references.append(0)
        return len(self) - 1

    def _make_room(self, rows: int) -> None:
        if rows > self.capacity:
            self.reserve(int(_GROWTH * rows))

    def reserve(self, rows: int) -> None:
        if rows > self.capacity:
            grown = np.empty((rows, self._dtype.itemsize), np.uint8)
            grown[: len(self)] = self._bytes[: len(self)]
            self._bytes = grown

    def state_dict(self) -> State:
        return {
            "rows": torch.from_numpy(self._bytes[: len(self)]),
            "references": torch.from_numpy(np.array(self._references, np.int64)),
            "free_rows": list(self._free_rows),
        }

    def load_state_dict(self, state: State) -> None:
        self._make_room(len(state["rows"]))
        at_once = max(1, _BYTES_LOADED_AT_ONCE // self._dtype.itemsize)
        for first in range(0, len(state["rows"]), at_once):
            rows = state["rows"][first : first + at_once].numpy()
            self._bytes[first : first + len(rows)] = rows
        self._references = state["references"].tolist()
        self._free_rows = list(state["free_rows"])
        self._row_of = {
            _digest(self._bytes[row].tobytes()): row for row, held in enumerate(self._references) if held
        }

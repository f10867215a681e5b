"""Where the 1 is in each of the replay's one-hot observations, so that a batch need not hold the zeros."""

import numpy as np

from mex_torch.data.frame_table import FrameTable
from mex_torch.data.observation_table import ObservationTable
from mex_torch.spaces.observations import Observations

_FEWEST_FEATURES = 64  # with fewer, the zeros cost next to nothing
_NUMBERS_AT_ONCE = 2**20


class OneHotRows:
    """The index of each row's 1. `is_usable` turns false at a row that is neither one-hot nor zero."""

    def __init__(
        self, table: ObservationTable | FrameTable, observations: Observations, most_rows: int
    ) -> None:
        self._table, self._features = table, observations.features
        self.is_usable = self._features >= _FEWEST_FEATURES and not (
            observations.pixels or observations.indices
        )
        self.places = np.zeros(most_rows * self.is_usable, np.int64)  # by row of the table; −1 for all zeros

    def store(self, rows: np.ndarray) -> None:
        for chunk in np.array_split(rows, 1 + len(rows) * self._features // _NUMBERS_AT_ONCE):
            if not self.is_usable:
                return
            features = self._table.take(chunk)["features"]
            is_one = features == 1
            has_one = is_one.any(axis=1)
            self.is_usable = bool(np.count_nonzero(features) == has_one.sum())
            self.places[chunk] = np.where(has_one, is_one.argmax(axis=1), -1)

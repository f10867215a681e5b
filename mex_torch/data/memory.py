"""Whether a replay and networks fit in memory, which is worked out before the replay is filled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mex_torch.data.frame_table import least_bytes_per_row
from mex_torch.errors import MexError
from mex_torch.settings import Settings, machine
from mex_torch.spaces.actions import Actions
from mex_torch.spaces.observations import Observations

# Beside the data themselves: indices and counts, the table's dictionary, and the arrays of a recount.
_BYTES_PER_TRANSITION = 140
_BYTES_PER_OBSERVATION = 550
_BYTES_PER_COUNT = 12  # a float, held up to three times over while the counts grow or are saved
# The leverage projects observations in chunks, as floats.
_PROJECTION_FACTOR, _MOST_PROJECTION_BYTES = 12, 2**24
_BYTES_PER_NEIGHBOUR, _MOST_NEIGHBOURS = 3_200, 2_048  # of the search for a gap in the states' distances
# Measured with 10,000 actions: the floats that an update keeps for each action, by row of the batch and by
# unit of the last hidden layer.
_FLOATS_PER_ROW, _FLOATS_PER_UNIT = 40, 12

_BYTES_PER_EMBEDDED_WEIGHT = 16  # with Adam's moments, and a saved copy

_USABLE_SHARE = 0.85  # torch, the env and the system need the rest

# Observations stored for each transition. An episode has one more observation than it has steps.
_LONG_EPISODES, _ONE_STEP_EPISODES = 1.0, 2.0


class MemoryEstimate:
    """The memory that a run will need, if observations recur only where their space forces them to."""

    def __init__(self, observations: Observations, actions: Actions, settings: Settings) -> None:
        self._observations, self._actions, self._bins = observations, actions, actions.bins
        floats = _FLOATS_PER_ROW * settings.batch_size + _FLOATS_PER_UNIT * settings.hidden[-1]
        self._update_bytes = 4 * settings.members * actions.size * floats
        self._update_bytes += _BYTES_PER_EMBEDDED_WEIGHT * observations.categories * settings.hidden[0]
        self.bytes_per_row = least_bytes_per_row(observations)  # until a replay has shown it
        self._runs = machine.runs_at_once()
        self._limit = machine.memory() / self._runs

    def total_bytes(self, capacity: int, rows_per_transition: float, cells: int = 0) -> float:
        """With a full replay. `cells` is the least that the leverage will have."""
        distinct = self._observations.distinct
        likely_cells = distinct if 2 * distinct <= capacity else min(capacity, 4 * math.sqrt(capacity) + 256)
        per_transition = _BYTES_PER_TRANSITION + self._actions.dtype.itemsize + self._actions.size / 4
        per_observation = _BYTES_PER_OBSERVATION + self.bytes_per_row
        return (
            capacity * per_transition
            + min(capacity * rows_per_transition, distinct) * per_observation
            + max(cells, likely_cells) * self._bins * _BYTES_PER_COUNT
            + min(capacity * self._observations.dtype.itemsize * _PROJECTION_FACTOR, _MOST_PROJECTION_BYTES)
            + min(capacity, _MOST_NEIGHBOURS) * _BYTES_PER_NEIGHBOUR
            + self._update_bytes
        )

    def fitting(self, most: int, rows_per_transition: float = _ONE_STEP_EPISODES, cells: int = 0) -> int:
        """The largest round capacity up to `most` that fits, or 0."""
        sizes = (digit * 10**power for power in range(len(str(most))) for digit in range(1, 10))
        usable = _USABLE_SHARE * self._limit
        return max(
            (
                size
                for size in sizes
                if size <= most and self.total_bytes(size, rows_per_transition, cells) <= usable
            ),
            default=0,
        )

    def check(self, capacity: int, rows_per_transition: float | None = None, cells: int = 0) -> None:
        """Before any episode is played, it refuses only what cannot fit, and advises for the worst case."""
        usable = _USABLE_SHARE * self._limit
        if self.total_bytes(capacity, rows_per_transition or _LONG_EPISODES, cells) <= usable:
            return
        rate = rows_per_transition or _ONE_STEP_EPISODES
        fitting = self.fitting(capacity, rate, cells)
        fixes = [f"--replay-size {fitting}"] if fitting else ["a smaller --batch-size"]
        fixes += ["fewer --workers"] if self._runs > 1 else []
        owner = f"each of the {self._runs:,} runs at once" if self._runs > 1 else "this machine"
        raise MexError(
            f"With its updates, a replay of {capacity:,} transitions could take "
            f"{self.total_bytes(capacity, rate, cells) / 2**30:,.1f} GiB, and {owner} has "
            f"{self._limit / 2**30:,.1f} GiB of memory. Use {', '.join(fixes)}, or smaller spaces."
        )


@contextmanager
def fitting_in_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch says that it is out of memory with a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise MexError(
                "The networks and replay do not fit in memory. Lower --hidden or --replay-size."
            ) from error
        raise

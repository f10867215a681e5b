"""Observations whose images are stacks of frames, with each distinct frame stored once."""

import math

import numpy as np

from mex_torch.data.observation_table import ObservationTable
from mex_torch.spaces.observations import Layout, Observations
from mex_torch.storage import State

_SMALLEST_FRAME = 512  # bytes. A smaller one would save little beside its bookkeeping
_BYTES_PER_FRAME = 200  # of that bookkeeping
_COLOURS = 3


def frames_in(part: Layout) -> int:
    """A grey stack looks like any image with channels, so those count as frames unless they are RGB, last."""
    shape, axes = part["shape"], part.get("axes", ())
    if len(axes) < 3 or (axes == [0, 1, 2] and shape[2] == _COLOURS):
        return 1
    return shape[axes[2]] if math.prod(shape) >= _SMALLEST_FRAME * shape[axes[2]] else 1


def has_stacks(observations: Observations) -> bool:
    return any(frames_in(part) > 1 for part in observations.parts)


def least_bytes_per_row(observations: Observations) -> float:
    """If each observation brings one new frame to each stack. Three may be colours, so all of them count."""
    if not has_stacks(observations):
        return observations.dtype.itemsize
    size: float = observations.dtype.itemsize - observations.pixels
    for part in (each for each in observations.parts if each["kind"] == "image"):
        frames = frames_in(part)
        new = frames if frames == _COLOURS == len(part["shape"]) else 1
        size += new * (math.prod(part["shape"]) / frames + _BYTES_PER_FRAME)
    return size


class FrameTable:
    """An `ObservationTable` for stacks: a row holds the features, and the index of each frame."""

    def __init__(self, observations: Observations, reserved_rows: int) -> None:
        self._dtype = observations.dtype
        # For each image: its place among the pixels, their shape, its columns in a row, and its frames.
        self._images: list[tuple[slice, tuple[int, int, int], slice, ObservationTable]] = []
        frames = 0
        for part, (field, place) in zip(observations.parts, observations.places, strict=True):
            if field == "pixels":
                count, area = frames_in(part), math.prod(part["shape"][axis] for axis in part["axes"][:2])
                depth = (place.stop - place.start) // (area * count)
                table = ObservationTable(np.dtype((np.uint8, (area, depth))), reserved_rows)
                self._images.append(
                    (place, (area, count, depth), slice(frames, frames := frames + count), table)
                )
        self.row_dtype = np.dtype([("features", self._dtype["features"]), ("frames", "<i4", (frames,))])
        self._rows = ObservationTable(self.row_dtype, reserved_rows)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def capacity(self) -> int:
        return self._rows.capacity

    @property
    def bytes_per_row(self) -> float:
        frames = sum(len(table) * (table.bytes_per_row + _BYTES_PER_FRAME) for *_, table in self._images)
        return self._rows.bytes_per_row + frames / max(1, len(self))

    def take(self, rows: np.ndarray) -> np.ndarray:
        stored = self._rows.take(rows)
        records = np.zeros(len(stored), self._dtype)
        records["features"] = stored["features"]
        for place, shape, columns, table in self._images:
            image = records["pixels"][:, place].reshape(len(stored), *shape)
            for frame, frame_rows in enumerate(stored["frames"][:, columns].T):
                image[:, :, frame] = table.take(frame_rows)
        return records

    def holds(self, row: int, observation: np.ndarray) -> bool:
        return self.take(np.array([row])).tobytes() == observation.tobytes()

    def hold(self, observation: np.ndarray, likely_row: int | None = None) -> int:
        return self._rows.hold(self.hold_frames(observation, likely_row), likely_row)

    def hold_frames(self, observation: np.ndarray, likely_row: int | None) -> np.ndarray:
        """Returns the row that refers to them."""
        row = np.zeros(1, self.row_dtype)
        row["features"] = observation["features"]
        likely = None if likely_row is None else self._rows.take(np.array([likely_row]))["frames"][0].tolist()
        for place, shape, columns, table in self._images:
            image = observation["pixels"][0, place].reshape(shape)
            for frame, column in enumerate(range(columns.start, columns.stop)):
                row["frames"][0, column] = table.hold(image[:, frame], likely and likely[column])
        return row

    def release(self, row: int) -> None:
        frames = self._rows.take(np.array([row]))["frames"][0]
        for _, _, columns, table in self._images:
            for frame_row in frames[columns].tolist():
                table.release(frame_row)
        self._rows.release(row)

    def reserve(self, rows: int) -> None:
        for *_, table in self._images:
            # Only for a clear shortfall, since each growth needs room for two copies.
            if (needed := len(table) / max(1, len(self)) * rows) > 1.1 * table.capacity:
                table.reserve(int(needed))
        self._rows.reserve(rows)

    def state_dict(self) -> State:
        return self._rows.state_dict() | {"frames": [table.state_dict() for *_, table in self._images]}

    def load_state_dict(self, state: State) -> None:
        self._rows.load_state_dict(state)
        for (*_, table), stored in zip(self._images, state["frames"], strict=True):
            table.load_state_dict(stored)

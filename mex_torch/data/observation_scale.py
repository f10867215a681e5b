"""Units for observations, taken from the data so that one set of defaults fits any task."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mex_torch.data.tensors import to_tensor
from mex_torch.saving import Saved
from mex_torch.spaces.observations import Observations
from mex_torch.storage import State

_NEGLIGIBLE = 1e-20
_ROWS_AT_ONCE = 32
_CLIP = 1e15  # deviations. Features are clipped there first, so that nothing overflows


class ObservationScale(Saved):
    """Turns observation records into a network's inputs: features, indices as they are, and pixels."""

    saved = ("features", "_images")

    def __init__(self, observations: Observations) -> None:
        self._size, self._has_indices = observations.features, bool(observations.indices)
        self.features = _FeatureScale(
            self._size, observations.dtype["features"].base, _goal_columns(observations)
        )
        self._images = tuple(map(_ImageScale, observations.images))
        self._image_starts = np.cumsum([math.prod(shape) for shape in observations.images])[:-1]

    def update(self, observations: np.ndarray) -> bool:
        """Returns whether `measure` is due, since a feature is no longer 0 or 1."""
        for image, pixels in self._split(observations):
            image.update(pixels)
        return self.features.update(observations["features"][:, : self._size])

    def measure(self, observations: np.ndarray) -> None:
        self.features.measure(observations["features"][:, : self._size])

    def normalise(self, observations: np.ndarray) -> np.ndarray:
        """[batch] records → [batch, features + indices + pixels] in float32."""
        features = observations["features"]
        if self._has_indices:
            scaled = self.features.normalise(features[:, : self._size])
            features = np.concatenate([scaled, features[:, self._size :]], axis=1)
        else:
            features = self.features.normalise(features)
        features = features.astype(np.float32, copy=False)
        if not self._images:
            return features
        parts = [features, *(image.normalise(pixels) for image, pixels in self._split(observations))]
        parts = [part for part in parts if part.shape[1]]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def image_affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and factor by which `normalise` treats the pixels."""
        centres, factors = zip(*(image.affine() for image in self._images), strict=True)
        return np.concatenate(centres), np.concatenate(factors)

    def _split(self, observations: np.ndarray) -> list[tuple["_ImageScale", np.ndarray]]:
        if not self._images:
            return []
        return list(
            zip(self._images, np.split(observations["pixels"], self._image_starts, axis=1), strict=True)
        )


def _goal_columns(observations: Observations) -> list[int] | None:
    """Where the achieved goal starts among the features, where the desired one does, and their size."""
    parts = observations.goal_parts
    if not parts or observations.parts[parts[0]]["kind"] != "numbers":
        return None
    achieved, desired = (observations.places[each][1] for each in parts)
    return [achieved.start, desired.start, desired.stop - desired.start]


class _FeatureScale(Saved):
    """`asinh((x − centre) / deviation)`, so that no value is too large to be told from its neighbours.

    Features that have only ever been 0 or 1 are not centred or scaled, so one-hot inputs stay sparse.
    A desired goal is first taken relative to the achieved one, since what to do depends mostly on that.
    """

    saved = ("binary", "statistics", "_goal", "limit", "_goal_columns")

    def __init__(self, size: int, precision: np.dtype, goal_columns: list[int] | None) -> None:
        self._goal_columns = goal_columns
        self._precision, self.binary = precision, np.ones(size, np.bool_)
        self._goal = np.zeros((2, size))
        self.limit: float | None = None  # some stored networks read `z / √(1 + (z/limit)²)` instead
        self._set(self._goal.copy())

    def _relative(self, features: Any, join: Callable[..., Any] = np.concatenate) -> Any:
        """Of an array, or with torch's `join` of a tensor."""
        if not self._goal_columns:
            return features
        achieved, desired, size = self._goal_columns
        difference = features[:, desired : desired + size] - features[:, achieved : achieved + size]
        return join([features[:, :desired], difference, features[:, desired + size :]], 1)

    def update(self, features: np.ndarray) -> bool:
        if not self.binary.any():
            return False
        features = self._relative(features)
        changed = self.binary & ((features != 0) & (features != 1)).any(axis=0)
        self.binary ^= changed
        return bool(changed.any())

    def measure(self, features: np.ndarray) -> None:
        columns = np.sort(self._relative(features).T[~self.binary]).astype(np.float64)
        median = columns[:, len(features) // 2]
        distances = np.sort(abs(columns - median[:, None]))
        # Among those that are off the median, since a feature such as a contact force is mostly at it.
        moved = np.count_nonzero(distances > _NEGLIGIBLE, axis=1)
        deviation = distances[np.arange(len(moved)), len(features) - 1 - moved // 4]
        self._goal[:, ~self.binary] = median, np.where(moved, deviation, self._goal[1, ~self.binary])

    def glide(self, rate: float) -> None:
        """A feature that has had no deviation yet goes to its first at once."""
        if self.binary.all():
            return
        now = np.where(self.statistics[1] > 0, self.statistics, self._goal)
        centre = now[0] + rate * (self._goal[0] - now[0])
        self._set(np.array([centre, now[1] ** (1 - rate) * self._goal[1] ** rate]))

    def _set(self, statistics: np.ndarray) -> None:
        """Its rows are the centre and the deviation."""
        self.statistics, self.is_identity = statistics, bool(self.binary.all() and not self._goal_columns)
        centre, deviation = statistics[0], np.where(statistics[1] > 0, statistics[1], 1)
        largest = np.finfo(self._precision).max
        reach = np.minimum(deviation, largest / 2 / _CLIP) * _CLIP
        ends = (centre + np.array([[-1], [1]]) * reach).clip(-largest, largest)
        # As rows, since NumPy is quickest on arrays of one shape.
        self.rows = np.array([*ends, centre, 1 / deviation], self._precision)[:, None]
        self._each_row = tuple(self.rows)

    def normalise(self, features: np.ndarray) -> np.ndarray:
        if self.is_identity:
            return features
        z, (lowest, highest, centre, factor) = self._relative(features), self._each_row
        if (
            len(z) >= _ROWS_AT_ONCE**2 and len(z) % _ROWS_AT_ONCE == 0
        ):  # NumPy is slow along a short last axis
            z, (lowest, highest, centre, factor) = (
                z.reshape(len(z) // _ROWS_AT_ONCE, -1),
                np.tile(self.rows, _ROWS_AT_ONCE),
            )
        z = np.minimum(z, highest)
        np.maximum(z, lowest, out=z)
        z -= centre
        z *= factor
        z = np.arcsinh(z, out=z) if self.limit is None else z / np.sqrt(1 + (z / self.limit) ** 2)
        return z.reshape(features.shape)

    def normalise_tensor(self, features: torch.Tensor) -> torch.Tensor:
        """The same in torch, for a GPU or an exported policy."""
        lowest, highest, centre, factor = to_tensor(self.rows, features.device)
        z = (self._relative(features, torch.cat).maximum(lowest).minimum(highest) - centre) * factor
        return z.float().asinh() if self.limit is None else z / (1 + (z / self.limit) ** 2).sqrt()

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._set(self.statistics)


class _ImageScale(Saved):
    """Subtracts the mean image, which removes the background, and divides each channel by its peak.

    Dividing by 255 would leave next to nothing of a grid of small codes, such as MiniGrid's.
    """

    saved = ("_count", "_mean", "_peaks")

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self._count = 0
        self._mean = np.zeros(math.prod(shape))
        self._peaks = np.ones(shape[-1], np.uint8)

    def update(self, pixels: np.ndarray) -> None:
        self._count += len(pixels)
        self._mean += (pixels.mean(axis=0) - self._mean) * (len(pixels) / self._count)
        np.maximum(self._peaks, pixels.reshape(-1, len(self._peaks)).max(axis=0), out=self._peaks)

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        centre, factor = self.affine()
        inputs: np.ndarray = pixels - centre
        inputs *= factor
        return inputs

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        factor = np.tile(1 / self._peaks.astype(np.float32), len(self._mean) // len(self._peaks))
        return self._mean.astype(np.float32), factor

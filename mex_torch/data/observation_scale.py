"""Units for observations, taken from the data so that one set of defaults fits any task."""

import math

import numpy as np
import torch

from mex_torch.envs.observations import Observations
from mex_torch.storage import State

_NEGLIGIBLE_RANGE = 1e-20
# An episode's last observation, or one that a saved policy meets, can lie far outside the range.
INPUT_LIMIT = 1e4


class ObservationScale:
    """Turns observation records into a network's inputs: features, indices as they are, and pixels."""

    def __init__(self, observations: Observations, feature_range: float) -> None:
        self._size, self._has_indices = observations.features, bool(observations.indices)
        self.feature_range = feature_range
        self._features = _FeatureScale(self._size, observations.dtype["features"].base, feature_range)
        self._images = [_ImageScale(shape) for shape in observations.images]
        self._image_starts = np.cumsum([math.prod(shape) for shape in observations.images])[:-1]

    def update(self, observations: np.ndarray) -> None:
        self._features.update(observations["features"][:, : self._size])
        for image, pixels in self._split(observations):
            image.update(pixels)

    def normalise(self, observations: np.ndarray) -> np.ndarray:
        """[batch] records → [batch, features + indices + pixels] in float32."""
        features = observations["features"]
        if self._has_indices:
            scaled = self._features.normalise(features[:, : self._size])
            features = np.concatenate([scaled, features[:, self._size :]], axis=1)
        else:
            features = self._features.normalise(features)
        features = features.astype(np.float32, copy=False)
        if not self._images:
            return features
        parts = [features, *(image.normalise(pixels) for image, pixels in self._split(observations))]
        parts = [part for part in parts if part.shape[1]]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def affine(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        """The centre and factor by which `normalise` treats "features" or "pixels"."""
        if field == "features":
            return self._features.affine()
        centres, factors = zip(*(image.affine() for image in self._images), strict=True)
        return np.concatenate(centres), np.concatenate(factors)

    def _split(self, observations: np.ndarray) -> list[tuple["_ImageScale", np.ndarray]]:
        if not self._images:
            return []
        return list(
            zip(self._images, np.split(observations["pixels"], self._image_starts, axis=1), strict=True)
        )

    def state_dict(self) -> State:
        return {
            "features": self._features.state_dict(),
            "images": [each.state_dict() for each in self._images],
        }

    def load_state_dict(self, state: State) -> None:
        self._features.load_state_dict(state["features"])
        for image, stored in zip(self._images, state["images"], strict=True):
            image.load_state_dict(stored)


class _FeatureScale:
    """Centres each feature and scales it by its range so far.

    Features that have only ever been 0 or 1 are left alone, so one-hot inputs stay sparse.
    """

    def __init__(self, size: int, precision: np.dtype, scaled_range: float) -> None:
        self._precision, self._range = precision, scaled_range
        self._count = 0
        self._mean = np.zeros(size)
        self._low, self._high = np.full(size, np.inf), np.full(size, -np.inf)
        self._binary = np.ones(size, np.bool_)
        self._refresh()

    def update(self, features: np.ndarray) -> None:
        """[batch, size]."""
        self._count += len(features)
        self._mean += (features.mean(axis=0, dtype=np.float64) - self._mean) * (len(features) / self._count)
        if self._binary.any():
            self._binary &= ((features == 0) | (features == 1)).all(axis=0)
        np.minimum(self._low, features.min(axis=0), out=self._low)
        np.maximum(self._high, features.max(axis=0), out=self._high)
        self._refresh()

    def normalise(self, features: np.ndarray) -> np.ndarray:
        if self._all_binary:
            return features
        # Clipped first, so that nothing overflows.
        inputs = np.maximum(np.minimum(features, self._highest), self._lowest)
        inputs -= self._centre
        inputs *= self._factor
        return inputs

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        if self._all_binary:
            return np.zeros_like(self._mean, self._precision), np.ones_like(self._mean, self._precision)
        return self._centre[0], self._factor[0]

    def _refresh(self) -> None:
        self._all_binary = bool(self._binary.all())
        if not self._all_binary:
            extent = self._high - self._low
            extent[self._binary | (extent < _NEGLIGIBLE_RANGE)] = self._range
            centre, factor = np.where(self._binary, 0, self._mean), self._range / extent
            largest = np.finfo(self._precision).max
            reach = np.minimum(INPUT_LIMIT * extent / self._range, largest / 2)
            limits = (centre + np.array([[-1], [1]]) * reach).clip(-largest, largest)
            # As rows, since NumPy is quickest on arrays of one shape.
            rows = np.array([centre, factor, *limits], self._precision)[:, None]
            self._centre, self._factor, self._lowest, self._highest = rows

    def _statistics(self) -> dict[str, np.ndarray]:
        return {"mean": self._mean, "low": self._low, "high": self._high, "binary": self._binary}

    def state_dict(self) -> State:
        return {"count": self._count} | {
            name: torch.tensor(array) for name, array in self._statistics().items()
        }

    def load_state_dict(self, state: State) -> None:
        self._count = state["count"]
        for name, array in self._statistics().items():
            array[:] = state[name].numpy()
        self._refresh()


class _ImageScale:
    """Subtracts the mean image, which removes the background, and divides each channel by its peak.

    Dividing by 255 would leave next to nothing of a grid of small codes, such as MiniGrid's.
    """

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self._count = 0
        self._mean = np.zeros(math.prod(shape))
        self._peaks = np.ones(shape[-1], np.uint8)

    def update(self, pixels: np.ndarray) -> None:
        self._count += len(pixels)
        self._mean += (pixels.mean(axis=0) - self._mean) * (len(pixels) / self._count)
        np.maximum(self._peaks, pixels.reshape(-1, len(self._peaks)).max(axis=0), out=self._peaks)

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        inputs, (centre, factor) = pixels.astype(np.float32), self.affine()
        inputs -= centre
        inputs *= factor
        return inputs

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        factor = np.tile(1 / self._peaks.astype(np.float32), len(self._mean) // len(self._peaks))
        return self._mean.astype(np.float32), factor

    def state_dict(self) -> State:
        return {"count": self._count, "mean": torch.tensor(self._mean), "peaks": torch.tensor(self._peaks)}

    def load_state_dict(self, state: State) -> None:
        self._count = state["count"]
        self._mean[:], self._peaks[:] = state["mean"].numpy(), state["peaks"].numpy()

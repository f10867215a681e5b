"""Units for observations, taken from the data so that one set of defaults fits any task."""

import math

import numpy as np
import torch

from mex_torch.data.tensors import to_tensor
from mex_torch.envs.observations import Observations
from mex_torch.settings.constants import DataConfig
from mex_torch.storage import State

_NEGLIGIBLE = 1e-20
_MOST_FOLLOWED = 4.0  # deviations
_HIDDEN, _OF_INPUTS = 3, [0, 1, 3]  # rows of the statistics
_CLIP = 1e15  # deviations. Features are clipped there first, so that nothing overflows


class ObservationScale:
    """Turns observation records into a network's inputs: features, indices as they are, and pixels."""

    def __init__(self, observations: Observations) -> None:
        self._size, self._has_indices = observations.features, bool(observations.indices)
        self.features = _FeatureScale(self._size, observations.dtype["features"].base)
        self._images = [_ImageScale(shape) for shape in observations.images]
        self._image_starts = np.cumsum([math.prod(shape) for shape in observations.images])[:-1]

    def update(self, observations: np.ndarray) -> bool:
        """Returns whether `calibrate` is due, since a feature is no longer 0 or 1."""
        for image, pixels in self._split(observations):
            image.update(pixels)
        return self.features.update(observations["features"][:, : self._size])

    def calibrate(self, observations: np.ndarray, config: DataConfig, afresh: bool) -> None:
        """Refits the features' scale to `observations`, which are a fair sample of all the data."""
        self.features.calibrate(observations["features"][:, : self._size], config, afresh)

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

    def state_dict(self) -> State:
        return {
            "features": self.features.state_dict(),
            "images": [each.state_dict() for each in self._images],
        }

    def load_state_dict(self, state: State) -> None:
        self.features.load_state_dict(state["features"])
        for image, stored in zip(self._images, state["images"], strict=True):
            image.load_state_dict(stored)


def _deviations(statistics: np.ndarray) -> np.ndarray:
    return np.where(statistics[1] > _NEGLIGIBLE, statistics[1], 1)


class _FeatureScale:
    """Standardises by statistics that leave outliers out, and squashes `z` to `z / √(1 + (z/limit)²)`.

    Features that have only ever been 0 or 1 are not centred or scaled, so one-hot inputs stay sparse.
    """

    def __init__(self, size: int, precision: np.dtype) -> None:
        self._precision, self.binary = precision, np.ones(size, np.bool_)
        self._set(np.zeros((4, size)), limit=1.0)

    def update(self, features: np.ndarray) -> bool:
        if not self.binary.any():
            return False
        changed = self.binary & ((features != 0) & (features != 1)).any(axis=0)
        self.binary ^= changed
        return bool(changed.any())

    def calibrate(self, features: np.ndarray, config: DataConfig, afresh: bool) -> None:
        columns = features.T[~self.binary].astype(np.float64)
        distances = abs(columns - np.quantile(columns, 0.5, axis=1, method="lower", keepdims=True))
        # Among those that are off the median, since a feature such as a contact force is mostly at it.
        moved = np.count_nonzero(distances, axis=1, keepdims=True)
        spread = np.take_along_axis(np.sort(distances), len(features) - 1 - moved // 4, axis=1)
        # A policy that holds a feature still must not make its other values outliers. So the spread and
        # the deviation only grow, unless they prove to have been an outlier's.
        old = self.statistics[:_HIDDEN, ~self.binary]
        _, deviation, before = old
        lasts = (before < config.feature_outlier**3 * spread[:, 0]) & (not afresh)
        spread = np.maximum(spread[:, 0], before * lasts)
        is_usual = distances <= config.feature_outlier * spread[:, None]
        deviation = np.max(
            [columns.std(axis=1, where=is_usual), spread / config.feature_spread, deviation * lasts],
            axis=0,
        )
        new = np.array([columns.mean(axis=1, where=is_usual), deviation, spread])
        # Any change shifts what the networks have learned, so a feature's scale stays until it is well out.
        stays = lasts & (abs(new[:2] - old[:2]) <= config.feature_slack * old[1]).all(axis=0)
        statistics = self.statistics.copy()
        statistics[:_HIDDEN, ~self.binary] = np.where(stays, old, new)
        self._set(statistics, config.feature_limit)

    def hide(self, hidden: np.ndarray) -> None:
        """Those features are scaled to 0."""
        if np.count_nonzero(hidden != self.statistics[_HIDDEN]):
            self._set(np.vstack([self.statistics[:_HIDDEN], hidden]), self.limit)

    def _set(self, statistics: np.ndarray, limit: float) -> None:
        """Its rows are the centre, the deviation, the typical distance from the median, and 1 if hidden."""
        self.statistics, self.limit = statistics, limit
        centre, deviation = statistics[0], _deviations(statistics)
        self.is_identity, largest = bool(self.binary.all()), np.finfo(self._precision).max
        reach = np.minimum(deviation, largest / 2 / _CLIP) * _CLIP
        ends = (centre + np.array([[-1], [1]]) * reach).clip(-largest, largest)
        # As rows, since NumPy is quickest on arrays of one shape.
        factor = (1 - statistics[_HIDDEN]) / (limit * deviation)
        self.rows = np.array([*ends, centre, factor], self._precision)[:, None]
        self._lowest, self._highest, self._centre, self._factor = self.rows
        self._one, self._limit = np.ones_like(self._centre), np.full_like(self._centre, limit)

    def change_since(self, earlier: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Given earlier `statistics`: `factor·z + shift` is what a scaled feature `z` was then.

        None if nothing has changed. A feature that has far outgrown its scale was squashed, and is left out.
        """
        if earlier is self.statistics or np.array_equal(earlier[_OF_INPUTS], self.statistics[_OF_INPUTS]):
            return None
        old, new = _deviations(earlier), _deviations(self.statistics)
        factor, shift = new / old, (self.statistics[0] - earlier[0]) / old
        was_linear = (factor <= _MOST_FOLLOWED) & (abs(shift) <= _MOST_FOLLOWED)
        was_shown = 1 - earlier[_HIDDEN]
        return np.where(was_linear, factor, 1) * was_shown, np.where(was_linear, shift, 0) * was_shown

    def normalise(self, features: np.ndarray) -> np.ndarray:
        if self.is_identity:
            return features
        inputs = np.maximum(np.minimum(features, self._highest), self._lowest)
        inputs -= self._centre
        inputs *= self._factor
        inputs /= np.sqrt(inputs * inputs + self._one)
        inputs *= self._limit
        return inputs

    def normalise_tensor(self, features: torch.Tensor) -> torch.Tensor:
        """The same in torch, for a GPU or an exported policy."""
        lowest, highest, centre, factor = to_tensor(self.rows, features.device)
        scaled = (features.maximum(lowest).minimum(highest) - centre) * factor
        return scaled / (scaled * scaled + 1).sqrt() * self.limit

    def state_dict(self) -> State:
        return {
            "binary": torch.tensor(self.binary),
            "statistics": torch.tensor(self.statistics),
            "limit": self.limit,
        }

    def load_state_dict(self, state: State) -> None:
        self.binary[:] = state["binary"].numpy()
        self._set(state["statistics"].numpy().copy(), state["limit"])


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

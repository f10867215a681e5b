"""The balls of states whose visits are counted, and the choice of their radius."""

from typing import Self

import numpy as np
import torch

from mex_torch.storage import State

_FINEST = 1e-6  # of the points' spread. Distances that are smaller are lost in rounding
_DISTANCES_AT_ONCE = 2**17
_PROBES, _NEIGHBOURS = 128, 2_048  # between which distances are measured in search of a gap
_RADIUS_STEP = 1.15
_GAP_DIMENSION = 0.15  # as a share of the noise's dimension, or of a curve's


def spread_of(points: np.ndarray) -> float:
    """Their root mean square distance from their mean, or at least more than their rounding."""
    return float(max(np.sqrt(points.var(axis=0).sum()), _FINEST * abs(points).max())) or 1.0


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squares: np.ndarray = -2 * first @ second.T
    squares += np.vecdot(second, second)
    squares += np.vecdot(first, first)[:, None]
    return squares


def gap_radius(points: np.ndarray, visits: np.ndarray) -> float | None:
    """A radius that takes in each state's noise and no other state, if most recur in other `visits`.

    The neighbours within a radius grow as its power, whose exponent is the data's dimension at that scale
    (Grassberger and Procaccia 1983). In such a gap they do not grow.
    """
    points = (points[:_NEIGHBOURS] - points.mean(axis=0)) / (spread := spread_of(points))
    squares = _squared_distances(points[:_PROBES], points).clip(min=_FINEST**2)
    usual = np.sqrt(np.median(squares))
    squares[visits[:_PROBES, None] == visits[:_NEIGHBOURS]] = np.inf
    distances = np.sqrt(np.sort(squares))
    nearest = np.sort(distances[:, 0])[len(distances) // 2]
    if nearest > usual:  # the visits are far apart, as the first few are
        return None
    least, step = np.log(nearest * _RADIUS_STEP), np.log(_RADIUS_STEP)
    radii = np.exp(np.arange(least, max(np.log(usual), least + step) + step / 2, step))
    neighbours = 1 + np.array([np.searchsorted(row, radii) for row in distances])
    dimension = np.diff(np.log(neighbours).mean(axis=0)) / step
    dimension /= np.maximum.accumulate(dimension).clip(min=1)
    lowest = np.flatnonzero(dimension == dimension.min())
    middle = lowest[len(lowest) // 2]
    return float(spread * radii[middle + 1]) if dimension[middle] < _GAP_DIMENSION else None


class Balls:
    """A point joins the nearest centre within `radius`, or else becomes a centre, until there are `most`.

    The balls lie where the data are, so their number follows the data's own dimension, not the features'.
    """

    def __init__(self, centres: np.ndarray, radius: float, most: int) -> None:
        self._centres, self.radius, self._most = centres, radius, most

    @classmethod
    def covering(cls, points: np.ndarray, count: int, least_radius: float, most: int) -> Self:
        """At most `count`, each centred on the point furthest from those before (Gonzalez 1985)."""
        lengths, chosen = np.square(points).sum(axis=1), [0]
        squares = np.full(len(points), np.inf)
        while True:
            np.minimum(squares, lengths - 2 * points @ points[chosen[-1]] + lengths[chosen[-1]], out=squares)
            if len(chosen) >= count or squares.max() <= least_radius**2:
                break
            chosen.append(int(squares.argmax()))
        return cls(points[chosen], max(float(squares.max()), least_radius**2) ** 0.5, most)

    def __len__(self) -> int:
        return len(self._centres)

    def assign(self, points: np.ndarray) -> np.ndarray:
        cells, first = np.zeros(len(points), np.int64), 0
        while first < len(points):
            chunk = slice(first, first := first + max(64, _DISTANCES_AT_ONCE // (len(self) + 256)))
            cells[chunk] = self._assign(points[chunk])
        return cells

    def find(self, points: np.ndarray) -> np.ndarray:
        """As `assign`, but with −1 in place of a new ball."""
        cells, squares = self._nearest(points)
        return np.where(squares > (1 + _FINEST) * self.radius**2, -1, cells)

    def _nearest(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centres, and the squared distances to them."""
        by_centre = np.vecdot(self._centres, self._centres) - 2 * points @ self._centres.T
        cells: np.ndarray = by_centre.argmin(axis=1)
        return cells, np.square(points - self._centres[cells]).sum(axis=1)

    def _assign(self, points: np.ndarray) -> np.ndarray:
        cells, squares = self._nearest(points)
        added: list[int] = []
        while squares.max() > self.radius**2 and len(self) + len(added) < self._most:
            to_centre = np.square(points - points[furthest := int(squares.argmax())]).sum(axis=1)
            cells[to_centre < squares] = len(self) + len(added)
            squares = np.minimum(squares, to_centre)
            added.append(furthest)
        if added:
            self._centres = np.vstack([self._centres, points[added]])
        return cells

    def state_dict(self) -> State:
        return {"centres": torch.tensor(self._centres), "radius": self.radius, "most": self._most}

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        return cls(state["centres"].numpy().copy(), state["radius"], state["most"])

"""Two ways to sort points into the cells whose visits are counted. Both add cells as new points come."""

from typing import Self

import numpy as np
import torch

from mex_torch.storage import State

_EXACT_WIDTH = 1e-6  # of the points' spread
_EXACT_DIRECTIONS = 4  # enough that distinct points all but never agree in each
_DISTANCES_AT_ONCE = 2**15
_MOST_GROWTH = 4  # times the first balls. Past that a point joins the nearest, so that time stays bounded


class ExactCells:
    """A cell for each distinct point."""

    def __init__(self, spread: float) -> None:
        self._width = _EXACT_WIDTH * spread
        self._cell_of: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._cell_of)

    def _corners(self, points: np.ndarray) -> np.ndarray:
        return np.rint(points[:, :_EXACT_DIRECTIONS] / self._width).clip(-(2.0**62), 2.0**62).astype(np.int64)

    def assign(self, points: np.ndarray) -> np.ndarray:
        cells = self._cell_of
        return np.array([cells.setdefault(each.tobytes(), len(cells)) for each in self._corners(points)])

    def find(self, points: np.ndarray) -> np.ndarray:
        """As `assign`, but with −1 in place of a new cell."""
        return np.array([self._cell_of.get(each.tobytes(), -1) for each in self._corners(points)])

    def state_dict(self) -> State:
        corners = np.frombuffer(b"".join(self._cell_of), np.int64).reshape(len(self), -1 if len(self) else 0)
        return {"width": self._width, "corners": torch.tensor(corners)}

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        cells = cls(1.0)
        cells._width = state["width"]
        cells._cell_of = {corner.tobytes(): cell for cell, corner in enumerate(state["corners"].numpy())}
        return cells


class Balls:
    """A point joins the nearest centre within `radius`, or else becomes a centre.

    The balls lie where the data are, so their radius follows the data's own dimension, not the features'.
    """

    def __init__(self, centres: np.ndarray, radius: float, most: int) -> None:
        self._centres, self.radius, self._most = centres, radius, most

    @classmethod
    def covering(cls, points: np.ndarray, count: int, least_radius: float = 0.0) -> Self:
        """At most `count`, each centred on the point furthest from those before (Gonzalez 1985)."""
        lengths, chosen = np.square(points).sum(axis=1), [0]
        squares = np.full(len(points), np.inf)
        least = max(least_radius**2, _EXACT_WIDTH**2 * (float(lengths.max()) or 1.0))
        while True:
            np.minimum(squares, lengths - 2 * points @ points[chosen[-1]] + lengths[chosen[-1]], out=squares)
            if len(chosen) >= count or squares.max() <= least:
                break
            chosen.append(int(squares.argmax()))
        return cls(points[chosen], max(float(squares.max()), least) ** 0.5, _MOST_GROWTH * count)

    def __len__(self) -> int:
        return len(self._centres)

    def assign(self, points: np.ndarray) -> np.ndarray:
        chunks = np.array_split(points, min(len(points), 1 + len(points) * len(self) // _DISTANCES_AT_ONCE))
        return np.concatenate([self._assign(chunk) for chunk in chunks])

    def find(self, points: np.ndarray) -> np.ndarray:
        """As `assign`, but with −1 in place of a new cell."""
        cells, squares = self._nearest(points)
        return np.where(squares > (1 + _EXACT_WIDTH) * self.radius**2, -1, cells)

    def _nearest(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centres, and the squared distances to them."""
        by_centre = np.square(self._centres).sum(axis=1) - 2 * points @ self._centres.T
        cells: np.ndarray = by_centre.argmin(axis=1)
        return cells, by_centre[np.arange(len(points)), cells] + np.square(points).sum(axis=1)

    def _assign(self, points: np.ndarray) -> np.ndarray:
        cells, squares = self._nearest(points)
        while squares.max() > self.radius**2 and len(self) < self._most:
            centre = points[squares.argmax()]
            to_centre = np.square(points - centre).sum(axis=1)
            cells[to_centre < squares] = len(self)
            squares, self._centres = np.minimum(squares, to_centre), np.vstack([self._centres, centre])
        return cells

    def state_dict(self) -> State:
        return {"centres": torch.tensor(self._centres), "radius": self.radius, "most": self._most}

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        return cls(state["centres"].numpy().copy(), state["radius"], state["most"])

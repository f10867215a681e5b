"""The adapter from what agents choose, an index or a vector in [−1, 1], to Gymnasium's action spaces.

Each adapter is defined by a `layout` of plain data, so a saved policy carries its own.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from mex_torch.envs.observations import Layout, as_array
from mex_torch.errors import BadData, BadMask, MexError

# Each combination is an output of the network, and optimism tries them all.
MAX_COMBINATIONS = 1_024
_ROUNDING = 1e-5  # how far past its bounds a continuous action may be, as a share of half its range


class DiscreteActions:
    """Actions 0 … size − 1: every combination of the space's components."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        counts = np.array(layout["counts"])
        self.size: int = math.prod(layout["counts"])
        self.bins = self.size  # that leverage counts
        self.dtype = np.dtype(np.int64)
        self.raw_dtype = np.dtype((layout["dtype"], tuple(layout["shape"])))
        choices = np.stack(np.unravel_index(np.arange(self.size), counts), axis=1)
        self._values = (choices + layout["starts"]).astype(layout["dtype"]).reshape(-1, *layout["shape"])
        self._mask_size = int(counts.sum())
        self._mask_entries = choices + counts.cumsum() - counts

    def decode(self, action: np.ndarray) -> Any:
        value = self._values[int(action)]
        return value.copy() if value.ndim else value

    def encode(self, action: Any) -> np.ndarray:
        counts, starts = self.layout["counts"], self.layout["starts"]
        if (
            isinstance(action, int | np.integer)
            and len(counts) == 1
            and 0 <= (offset := int(action) - starts[0]) < self.size
        ):
            return np.array(offset)  # the commonest kind, quickly
        index = 0
        for value, count, start in zip(
            _numbers(action, self.raw_dtype).tolist(), counts, starts, strict=True
        ):
            if not (start <= value < start + count and value == int(value)):
                raise BadData(f"action is {action}, outside its space")
            index = index * count + int(value) - start
        return np.array(index)

    def forbidden(self, mask: Any, may_forbid_all: bool = False) -> np.ndarray | None:
        """[size]: the actions that `mask` rules out. It has an entry for each value of each component.

        A mask may rule out everything only once an episode is over. It then says nothing, and gives None.
        """
        try:
            entries = np.hstack(mask) if isinstance(mask, tuple) else as_array(mask).ravel()
            allowed = entries.astype(np.float64)
        except (TypeError, ValueError):
            allowed = np.array([])
        if len(allowed) != self._mask_size or not ((allowed == 0) | (allowed == 1)).all():
            raise BadMask(
                f"action_mask is not {self._mask_size} zeros and ones, with a one for what is allowed"
            )
        forbidden = (allowed == 0)[self._mask_entries].any(axis=1)
        if not forbidden.all():
            return forbidden
        if not may_forbid_all:
            raise BadMask("action_mask allows no action")
        return None

    def sample(self, rng: np.random.Generator, forbidden: np.ndarray | None = None) -> np.ndarray:
        return np.array(
            rng.integers(self.size) if forbidden is None else rng.choice(np.flatnonzero(~forbidden))
        )

    def dither(
        self, action: np.ndarray, amount: float, rng: np.random.Generator, forbidden: np.ndarray | None = None
    ) -> np.ndarray:
        """ε-greedy, with ε = `amount`."""
        return self.sample(rng, forbidden) if rng.random() < amount else action


class ContinuousActions:
    """Actions in [−1, 1]^size, stretched over the env's bounds. None is ever forbidden."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._low, self._high = np.array(layout["low"]), np.array(layout["high"])
        self.size: int = self._low.size
        self.bins = 2 * self.size + 1
        self.dtype = np.dtype((np.float32, (self.size,)))
        self.raw_dtype = np.dtype((layout["dtype"], self._low.shape))
        self._centre, radius = (self._low + self._high).ravel() / 2, (self._high - self._low).ravel() / 2
        self._radius = np.where(radius > 0, radius, 1)

    def encode(self, action: Any) -> np.ndarray:
        scaled = (_numbers(action, self.raw_dtype) - self._centre) / self._radius
        if np.count_nonzero(abs(scaled) <= 1 + _ROUNDING) < self.size:
            raise BadData(f"action is {action}, outside its space")
        return scaled.astype(np.float32)

    def decode(self, action: np.ndarray) -> Any:
        stretched = (action * self._radius + self._centre).reshape(self._low.shape)
        return np.asarray(np.minimum(np.maximum(stretched, self._low), self._high), self.raw_dtype.base)

    def sample(self, rng: np.random.Generator, forbidden: np.ndarray | None = None) -> np.ndarray:
        return rng.uniform(-1, 1, self.size).astype(np.float32)

    def dither(
        self, action: np.ndarray, amount: float, rng: np.random.Generator, forbidden: np.ndarray | None = None
    ) -> np.ndarray:
        """Gaussian noise of deviation `amount`."""
        return (action + amount * rng.standard_normal(self.size, np.float32)).clip(-1, 1)


Actions = DiscreteActions | ContinuousActions


def _numbers(action: Any, dtype: np.dtype) -> np.ndarray:
    """Flat."""
    if type(action) is np.ndarray and action.dtype == dtype.base and action.shape == dtype.shape:
        return action.ravel()
    with suppress(TypeError, ValueError):
        values = as_array(action)
        if values.dtype.kind in "biuf" and (
            values.shape == dtype.shape or values.size == math.prod(dtype.shape) == 1
        ):
            return values.ravel()
    raise BadData(f"action is {action!r}, but its space has numbers of shape {dtype.shape}")


def actions_from_layout(layout: Layout) -> Actions:
    return DiscreteActions(layout) if layout["kind"] == "discrete" else ContinuousActions(layout)


def actions_of(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return _continuous(space)
    if isinstance(space, spaces.Discrete):
        return _discrete(space, space.n, space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return _discrete(space, space.nvec, space.start)
    if isinstance(space, spaces.MultiBinary):
        return _discrete(space, np.full(space.shape, 2), np.zeros(space.shape, int))
    if isinstance(space, spaces.Box):
        return _discrete(space, space.high.astype(object) - space.low.astype(object) + 1, space.low)
    raise MexError(
        f"The action space is {type(space).__name__}, which is not supported. Wrap the env "
        "(see --wrappers) to take a Discrete, MultiDiscrete, MultiBinary or Box."
    )


def _continuous(space: spaces.Box) -> ContinuousActions:
    with np.errstate(over="ignore", invalid="ignore"):
        unbounded = np.flatnonzero(~np.isfinite(space.high - space.low))
    if len(unbounded):
        index = unbounded[0]
        raise MexError(
            f"The action space's bounds at index {index} are {space.low.flat[index]:g} and "
            f"{space.high.flat[index]:g}, so its range is infinite or overflows {space.dtype}. "
            "Give it the finite bounds that the env really uses."
        )
    bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
    return ContinuousActions({"kind": "continuous", "dtype": str(space.dtype), **bounds})


def _discrete(space: spaces.Space, counts: Any, starts: Any) -> DiscreteActions:
    layout: Layout = {
        "kind": "discrete",
        "dtype": str(space.dtype),
        "shape": list(np.shape(counts)),
        "counts": [int(count) for count in np.ravel(counts)],
        "starts": [int(start) for start in np.ravel(starts)],
    }
    if not isinstance(space, spaces.Discrete) and math.prod(layout["counts"]) > MAX_COMBINATIONS:
        raise MexError(
            f"The {type(space).__name__} action space has more than {MAX_COMBINATIONS:,} combinations, the "
            "most that are supported. Wrap the env to take a Discrete of the useful ones, or a Box of floats."
        )
    return DiscreteActions(layout)

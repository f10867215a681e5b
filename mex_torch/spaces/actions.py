"""The adapter from what agents choose, an index or a vector, to Gymnasium's action spaces.

Each adapter is defined by a `layout` of plain data, so a saved policy carries its own. An action has three
forms: *encoded* for the agent, *raw* as one array of the env's numbers, and as the env takes it. The last two
differ only for a Tuple or Dict.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from mex_torch.errors import BadData, BadMask
from mex_torch.spaces import nesting
from mex_torch.spaces.action_layouts import layout_of
from mex_torch.spaces.observations import Layout, as_array

_ROUNDING = 1e-5  # how far past its bounds a continuous action may be, as a share of half its range


class Actions(ABC):
    """`forbidden` has an entry for each of a policy network's `size` outputs."""

    size: int
    bins: int  # that leverage counts
    dtype: np.dtype  # of an encoded action
    raw_dtype: np.dtype
    takes_masks = True

    def __init__(self, layout: Layout) -> None:
        self.layout, self._nesting = layout, layout.get("nesting")

    @abstractmethod
    def raw(self, action: np.ndarray) -> Any: ...

    @abstractmethod
    def encode_raw(self, raw: Any) -> np.ndarray: ...

    @abstractmethod
    def choose(self, outputs: np.ndarray, forbidden: np.ndarray | None) -> np.ndarray:
        """A policy network's outputs, [batch, size] → encoded actions."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, forbidden: np.ndarray | None = None) -> np.ndarray: ...

    @abstractmethod
    def dither(
        self, action: np.ndarray, amount: float, rng: np.random.Generator, forbidden: np.ndarray | None = None
    ) -> np.ndarray: ...

    @property
    def reads_masks(self) -> bool:
        """Ordered levels take none. But an env may mean one for them, so it is refused and not ignored."""
        return self.takes_masks or "whole" in self.layout

    def for_env(self, raw: Any) -> Any:
        """A copy, which the env may change. `raw` may be a batch."""
        if self._nesting:
            return nesting.nest(self._nesting, raw)
        return raw.copy() if raw.ndim else raw

    def raw_of(self, action: Any) -> Any:
        """The inverse of `for_env`."""
        return nesting.flatten(self._nesting, action).astype(self.raw_dtype.base) if self._nesting else action

    def decode(self, action: np.ndarray) -> Any:
        return self.for_env(self.raw(action))

    def decode_batch(self, actions: np.ndarray) -> Any:
        return self.for_env(np.array([self.raw(each) for each in actions]))

    def encode(self, action: Any) -> np.ndarray:
        return self.encode_raw(nesting.flatten(self._nesting, action) if self._nesting else action)

    def forbidden(self, mask: Any) -> np.ndarray | None:
        """[size]: what `mask` rules out. It has an entry for each value of each discrete component.

        A mask that rules out everything says nothing, and gives None.
        """
        entries = sum(self.layout.get("counts", ()))
        try:
            allowed = _mask_entries(mask, self._nesting).astype(np.float64)
        except (TypeError, ValueError):
            allowed = np.array([])
        if len(allowed) != entries or not ((allowed == 0) | (allowed == 1)).all():
            if "whole" in self.layout:
                raise BadMask(
                    "action_mask does not fit: a Box of integers takes none, but a MultiDiscrete does"
                )
            raise BadMask(f"action_mask is not {entries} zeros and ones, with a one for what is allowed")
        return self._ruled_out(allowed == 0)

    def _ruled_out(self, entries: np.ndarray) -> np.ndarray | None:
        """None if no action is left."""
        raise NotImplementedError

    def is_among(self, action: np.ndarray, forbidden: np.ndarray) -> bool:
        return bool(forbidden[action > 0].any() if action.ndim else forbidden[action])


class DiscreteActions(Actions):
    """Actions 0 … size − 1: every combination of the space's components."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        counts = np.array(layout["counts"])
        self.size = self.bins = math.prod(layout["counts"])
        self.dtype = np.dtype(np.int64)
        self.raw_dtype = np.dtype((layout["dtype"], tuple(layout["shape"])))
        choices = np.stack(np.unravel_index(np.arange(self.size), counts), axis=1)
        self.values = (choices + layout["starts"]).astype(layout["dtype"]).reshape(-1, *layout["shape"])
        self.mask_entries = choices + counts.cumsum() - counts  # [size, components]

    def raw(self, action: np.ndarray) -> Any:
        return self.values[int(action)]

    def encode_raw(self, raw: Any) -> np.ndarray:
        counts, starts = self.layout["counts"], self.layout["starts"]
        if (
            isinstance(raw, int | np.integer)
            and len(counts) == 1
            and 0 <= (offset := int(raw) - starts[0]) < self.size
        ):
            return np.array(offset)  # the commonest kind, quickly
        index = 0
        for value, count, start in zip(_numbers(raw, self.raw_dtype).tolist(), counts, starts, strict=True):
            if not (start <= value < start + count and value == int(value)):
                raise _outside(raw)
            index = index * count + int(value) - start
        return np.array(index)

    def _ruled_out(self, entries: np.ndarray) -> np.ndarray | None:
        forbidden = entries[self.mask_entries].any(axis=1)
        return None if forbidden.all() else forbidden

    def choose(self, outputs: np.ndarray, forbidden: np.ndarray | None) -> np.ndarray:
        return (outputs if forbidden is None else np.where(forbidden, -np.inf, outputs)).argmax(axis=1)

    def sample(self, rng: np.random.Generator, forbidden: np.ndarray | None = None) -> np.ndarray:
        return np.array(
            rng.integers(self.size) if forbidden is None else rng.choice(np.flatnonzero(~forbidden))
        )

    def dither(
        self, action: np.ndarray, amount: float, rng: np.random.Generator, forbidden: np.ndarray | None = None
    ) -> np.ndarray:
        """ε-greedy, with ε = `amount`."""
        return self.sample(rng, forbidden) if rng.random() < amount else action


class ContinuousActions(Actions):
    """Actions in [−1, 1]^size, stretched over the env's bounds, and rounded where those are of integers."""

    takes_masks = False

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.low, self.high = np.array(layout["low"]), np.array(layout["high"])
        self.size, self.bins = self.low.size, 2 * self.low.size + 1
        self.dtype = np.dtype((np.float32, (self.size,)))
        self.raw_dtype = np.dtype((layout["dtype"], self.low.shape))
        self.centre, radius = (self.low + self.high).ravel() / 2, (self.high - self.low).ravel() / 2
        self.radius = np.where(radius > 0, radius, 1)
        self.is_whole = np.array(layout.get("whole") or [False] * self.size, np.bool_)
        self._rounds = bool(self.is_whole.any())

    def encode_raw(self, raw: Any) -> np.ndarray:
        values = _numbers(raw, self.raw_dtype)
        scaled, is_between = (
            (values - self.centre) / self.radius,
            self._rounds and (values % 1)[self.is_whole].any(),
        )
        if is_between or np.count_nonzero(abs(scaled) <= 1 + _ROUNDING) < self.size:
            raise _outside(raw)
        return scaled.astype(np.float32)

    def raw(self, action: np.ndarray) -> Any:
        stretched = action * self.radius + self.centre
        stretched = np.where(self.is_whole, stretched.round(), stretched) if self._rounds else stretched
        stretched = stretched.reshape(self.low.shape)
        return np.asarray(np.minimum(np.maximum(stretched, self.low), self.high), self.raw_dtype.base)

    def choose(self, outputs: np.ndarray, forbidden: np.ndarray | None) -> np.ndarray:
        return np.tanh(outputs)

    def sample(self, rng: np.random.Generator, forbidden: np.ndarray | None = None) -> np.ndarray:
        return rng.uniform(-1, 1, self.size).astype(np.float32)

    def dither(
        self, action: np.ndarray, amount: float, rng: np.random.Generator, forbidden: np.ndarray | None = None
    ) -> np.ndarray:
        """Gaussian noise of deviation `amount`."""
        return (action + amount * rng.standard_normal(self.size, np.float32)).clip(-1, 1)


class FactoredActions(Actions):
    """Any continuous components, in [−1, 1], and then a one-hot vector for each discrete one."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        counts = np.array(layout["counts"])
        self.is_discrete = counts > 0  # by component
        self.counts, self.starts = counts[self.is_discrete], np.array(layout["starts"])[self.is_discrete]
        self.continuous = ContinuousActions(
            {
                "dtype": "float64",
                "low": layout.get("low", []),
                "high": layout.get("high", []),
                "whole": layout.get("whole"),
            }
        )
        self._firsts = self.continuous.size + self.counts.cumsum() - self.counts
        self.size = self.continuous.size + int(self.counts.sum())
        self.bins, self.dtype = 2 * self.size + 1, np.dtype((np.float32, (self.size,)))
        self.raw_dtype = np.dtype((layout["dtype"], tuple(layout["shape"])))

    def _choices(self, outputs: np.ndarray) -> np.ndarray:
        return np.stack([each.argmax(axis=-1) for each in np.split(outputs, self._firsts, axis=-1)[1:]], -1)

    def _joined(self, continuous: np.ndarray, choices: np.ndarray) -> np.ndarray:
        action = np.zeros((*choices.shape[:-1], self.size), np.float32)
        action[..., : self.continuous.size] = continuous
        np.put_along_axis(action, self._firsts + choices, 1, axis=-1)
        return action

    def raw(self, action: np.ndarray) -> Any:
        raw = np.empty(len(self.is_discrete), self.raw_dtype.base)
        raw[self.is_discrete] = self._choices(action) + self.starts
        raw[~self.is_discrete] = self.continuous.raw(action[: self.continuous.size])
        return raw.reshape(self.raw_dtype.shape)

    def encode_raw(self, raw: Any) -> np.ndarray:
        values = _numbers(raw, self.raw_dtype)
        choices = values[self.is_discrete] - self.starts
        if not ((choices >= 0) & (choices < self.counts) & (choices == choices.round())).all():
            raise _outside(raw)
        return self._joined(self.continuous.encode_raw(values[~self.is_discrete]), choices.astype(np.int64))

    def _ruled_out(self, entries: np.ndarray) -> np.ndarray | None:
        forbidden = np.pad(entries, (self.continuous.size, 0))
        return None if np.logical_and.reduceat(forbidden, self._firsts).any() else forbidden

    def choose(self, outputs: np.ndarray, forbidden: np.ndarray | None) -> np.ndarray:
        allowed = outputs if forbidden is None else np.where(forbidden, -np.inf, outputs)
        return self._joined(np.tanh(outputs[..., : self.continuous.size]), self._choices(allowed))

    def sample(self, rng: np.random.Generator, forbidden: np.ndarray | None = None) -> np.ndarray:
        draws = rng.random(self.size) - (0 if forbidden is None else forbidden)
        return self._joined(self.continuous.sample(rng), self._choices(draws))

    def dither(
        self, action: np.ndarray, amount: float, rng: np.random.Generator, forbidden: np.ndarray | None = None
    ) -> np.ndarray:
        """Each component is dithered as it would be alone."""
        is_random = rng.random(len(self.counts)) < amount
        choices = np.where(is_random, self._choices(self.sample(rng, forbidden)), self._choices(action))
        return self._joined(self.continuous.dither(action[: self.continuous.size], amount, rng), choices)


def _numbers(raw: Any, dtype: np.dtype) -> np.ndarray:
    if type(raw) is np.ndarray and raw.dtype == dtype.base and raw.shape == dtype.shape:
        return raw.ravel()
    return nesting.numbers(raw, dtype.shape)


def _outside(raw: Any) -> BadData:
    return BadData(f"action is {raw}, outside its space")


def _mask_entries(mask: Any, tree: Layout | None = None) -> np.ndarray:
    """It may be nested as Gymnasium's masks for `sample` are, with None for a Box of floats."""
    if tree and isinstance(mask, tuple | Mapping):
        with suppress(BadData):
            mask = tuple(value for _, _, value in nesting.named_leaves(tree, mask))
    if isinstance(mask, tuple):
        return np.concatenate([_mask_entries(part) for part in mask if part is not None])
    return as_array(mask).ravel()


def actions_from_layout(layout: Layout) -> Actions:
    kinds = {"discrete": DiscreteActions, "continuous": ContinuousActions, "factored": FactoredActions}
    return kinds[layout["kind"]](layout)  # type: ignore[abstract]


def actions_of(space: spaces.Space, like: Layout | None = None) -> Actions:
    return actions_from_layout(layout_of(space, like))

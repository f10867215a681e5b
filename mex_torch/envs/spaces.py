"""The one adapter between Gymnasium's spaces and what agents see.

An agent sees a flat float32 observation, and gives an action index or a vector in [−1, 1].
Each adapter is defined by a `layout` of plain data, so a saved policy carries its own.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from mex_torch.errors import MexError

Layout = dict[str, Any]


class Observations:
    """Flattens observations: numbers as they are, categories as one-hot vectors."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._parts = layout["parts"]
        self.size = sum(sum(part.get("counts", [math.prod(part["shape"])])) for part in self._parts)

    @staticmethod
    def of(space: spaces.Space) -> "Observations":
        return Observations({"parts": list(_observation_parts(space, []))})

    def is_batch(self, observation: Any) -> bool:
        first = self._parts[0]
        return _pick(observation, first).ndim > len(first["shape"])

    def encode(self, observation: Any) -> np.ndarray:
        """One observation or a batch → a new array of [batch, size]."""
        columns = [_encode_part(_pick(observation, part), part) for part in self._parts]
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def encode_one(self, observation: Any) -> np.ndarray:
        rows = self.encode(observation)
        if len(rows) != 1:
            raise MexError(f"observation has an axis of length {len(rows)} that its space lacks")
        return rows[0]


def _observation_parts(space: spaces.Space, path: list[str | int]) -> Iterator[Layout]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from _observation_parts(child, [*path, key])
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield {"path": path, "shape": list(space.shape)}
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        yield {
            "path": path,
            "shape": list(np.shape(counts)),
            "counts": np.ravel(counts).tolist(),
            "starts": np.ravel(space.start).tolist(),
        }
    else:
        raise MexError(
            f"Observation space {space} is not supported. Wrap the env to give a Box, Discrete, "
            "MultiDiscrete or MultiBinary, or a Tuple or Dict of those."
        )


def _field_name(part: Layout) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in part["path"])


def _pick(observation: Any, part: Layout) -> np.ndarray:
    try:
        for key in part["path"]:
            observation = observation[key]
        return np.asarray(observation, dtype=np.float64 if "counts" in part else np.float32)
    except (LookupError, TypeError, ValueError) as error:
        raise MexError(f"{_field_name(part)} is missing or is not an array of numbers") from error


def _encode_part(values: np.ndarray, part: Layout) -> np.ndarray:
    shape = tuple(part["shape"])
    if shape not in (values.shape, values.shape[1:]):
        raise MexError(f"{_field_name(part)} has shape {values.shape}, but its space has {shape}")
    if not np.isfinite(values).all():
        raise MexError(f"{_field_name(part)} holds NaN or infinity")
    rows = values.reshape(-1, math.prod(shape))
    if "counts" not in part:
        return rows
    counts = np.array(part["counts"])
    categories = rows.astype(np.int64) - part["starts"]
    if (categories < 0).any() or (categories >= counts).any():
        raise MexError(f"{_field_name(part)} is {values.astype(np.int64).tolist()}, outside its space")
    one_hot = np.zeros((len(rows), counts.sum()), np.float32)
    np.put_along_axis(one_hot, categories + counts.cumsum() - counts, 1.0, axis=1)
    return one_hot


def checked_reward(reward: Any) -> float:
    values = np.asarray(reward, np.float64)
    if values.size != 1 or not math.isfinite(values.item()):
        raise MexError(f"reward is {reward}, not one finite number")
    return values.item()


class DiscreteActions:
    """Actions 0 … size − 1."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.size: int = layout["count"]

    def decode(self, action: np.ndarray) -> Any:
        return np.int64(int(action) + self.layout["start"])

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return np.array(rng.integers(self.size))

    def dither(self, action: np.ndarray, amount: float, rng: np.random.Generator) -> np.ndarray:
        """ε-greedy, with ε = `amount`."""
        return self.sample(rng) if rng.random() < amount else action


class ContinuousActions:
    """Actions in [−1, 1]^size, stretched over the env's bounds."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._low, self._high = np.array(layout["low"]), np.array(layout["high"])
        self.size: int = self._low.size

    def decode(self, action: np.ndarray) -> Any:
        share = (action.astype(np.float64).reshape(self._low.shape) + 1) / 2
        stretched = self._low + share * (self._high - self._low)
        return np.asarray(stretched.clip(self._low, self._high), dtype=self.layout["dtype"])

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1, 1, self.size).astype(np.float32)

    def dither(self, action: np.ndarray, amount: float, rng: np.random.Generator) -> np.ndarray:
        """Gaussian noise of deviation `amount`."""
        return (action + amount * rng.standard_normal(self.size, np.float32)).clip(-1, 1)


Actions = DiscreteActions | ContinuousActions


def actions_from_layout(layout: Layout) -> Actions:
    return DiscreteActions(layout) if layout["kind"] == "discrete" else ContinuousActions(layout)


def actions_of(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions({"kind": "discrete", "count": int(space.n), "start": int(space.start)})
    if not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)):
        raise MexError(
            f"Action space {space} is not supported. Wrap the env to take a Discrete or a Box of floats."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        if not np.isfinite(space.high - space.low).all():
            raise MexError(f"Action space {space} has no finite range. Give it real bounds.")
    return ContinuousActions(
        {
            "kind": "continuous",
            "low": space.low.tolist(),
            "high": space.high.tolist(),
            "dtype": str(space.dtype),
        }
    )

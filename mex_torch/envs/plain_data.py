"""Copies of plain Python and NumPy values, in a form that a checkpoint can hold and `==` can compare.

None, numbers and text stand for themselves. Anything else becomes a list that starts with its kind.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from enum import Enum
from types import NoneType
from typing import Any

import numpy as np
import torch

SCALARS = {NoneType, bool, int, float, str}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}
_BYTES_PER_ITEM = 256  # copying this much of an array takes about as long as copying one number of a list
_DEEPEST = 16  # this also ends a cycle


class NotPlain(Exception):
    """The value holds something other than plain data."""


class TooBig(Exception):
    """The value is over the encoder's limit."""


class Encoder:
    """Encodes plain values. `items` counts the work done, over all of them."""

    def __init__(self) -> None:
        self.items = 0
        self._stop = math.inf

    def encode(self, value: Any, limit: float = math.inf) -> Any:
        self._stop = self.items + limit
        return self._encode(value, 0)

    def _encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self.items += 1
        if kind in SCALARS:
            return value
        if depth > _DEEPEST:
            raise NotPlain
        if kind is np.ndarray or isinstance(value, np.generic):
            return ["array" if kind is np.ndarray else "scalar", *self._array(value)]
        if isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16 and not value.is_sparse:
            return ["tensor", str(value.device), *self._array(value.detach().cpu().numpy())]
        if kind is bytes:
            return ["bytes", *self._array(np.frombuffer(value, np.uint8))]
        if isinstance(value, Enum) and value.name in kind.__members__:
            return ["enum", _full_name(kind), value.name]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", _full_name(kind), self._each(value, depth)]
        if kind is deque:
            return ["deque", value.maxlen, self._each(value, depth)]
        if kind in _SEQUENCES.values():
            return [kind.__name__, self._each(value, depth)]
        if kind in _MAPPINGS.values():
            return [kind.__name__, self._each(value, depth), self._each(value.values(), depth)]
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return ["defaultdict", value.default_factory.__name__, self._encode(dict(value), depth)]
        raise NotPlain

    def _each(self, values: Any, depth: int) -> list[Any]:
        if self.items + len(values) > self._stop:
            raise TooBig
        return [self._encode(each, depth + 1) for each in values]

    def _array(self, array: Any) -> tuple[str, list[int], str]:
        if array.dtype.kind not in "biufcSU":
            raise NotPlain
        if self.items + array.nbytes // _BYTES_PER_ITEM > self._stop:
            raise TooBig
        self.items += array.nbytes // _BYTES_PER_ITEM
        return array.dtype.str, list(array.shape), array.tobytes().decode("latin-1")


def decode(encoded: Any) -> Any:
    match encoded:
        case ["array", *array]:
            return _array(*array)
        case ["scalar", *array]:
            return _array(*array)[()]
        case ["tensor", device, *array]:
            return torch.from_numpy(_array(*array)).to(device)
        case ["bytes", *array]:
            return _array(*array).tobytes()
        case ["enum", kind, name]:
            return _subclass(Enum, kind)[name]
        case ["namedtuple", kind, items]:
            return tuple.__new__(_subclass(tuple, kind), map(decode, items))
        case ["deque", maxlen, items]:
            return deque(map(decode, items), maxlen)
        case ["defaultdict", factory, items]:
            return defaultdict(_FACTORIES[factory], decode(items))
        case [kind, items]:
            return _SEQUENCES[kind](map(decode, items))
        case [kind, keys, values]:
            return _MAPPINGS[kind](dict(zip(map(decode, keys), map(decode, values), strict=True)))
    return encoded


def _array(dtype: str, shape: list[int], data: str) -> np.ndarray:
    return np.frombuffer(data.encode("latin-1"), dtype).reshape(shape).copy()


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclass(base: type, name: str) -> Any:
    """Looking among those that exist, and not importing by name, keeps a stored file from running code."""
    return [each for each in _subclasses(base) if _full_name(each) == name][-1]


def _subclasses(kind: Any) -> Iterator[Any]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)

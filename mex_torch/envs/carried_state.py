"""What an env and its wrappers carry from one episode to the next, such as a curriculum's level.

It is their `state_dict` where they have one, and otherwise their attributes that are plain data.
Only what has changed since the first reset is saved, so that handles and ports stay those of this process.
"""

import copy
import warnings
from collections import Counter, defaultdict, deque
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from mex_torch.envs.layers import layers
from mex_torch.envs.normalisers import NORMALISERS
from mex_torch.envs.plain_data import Encoder, NotPlain, TooBig, decode
from mex_torch.envs.randomness import GENERATORS

# By holder and attribute: whether it is still the object that it was at first, and its encoded value.
Changes = dict[str, dict[str, tuple[bool, Any]]]

_STATE_DICT = "state_dict()"  # stands for an attribute's name
_MOST_ITEMS = 2**17  # in one attribute; as an array, 32 MiB
_DEEPEST_HELPER = 3
_MOST_HELPERS = 16  # in one list or dict
_NOT_STATE = (gymnasium.Env, gymnasium.Space, EnvSpec, *GENERATORS)
_NORMALISER_PATHS = tuple(f"{kind.__name__} " for kind in NORMALISERS)


class _Holder(NamedTuple):
    """An env, a wrapper, or a helper object of theirs."""

    owner: Any
    encoded: dict[str, Any]  # by attribute


class CarriedState:
    """Make it just after the env's first reset."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env
        reader = _Reader(env)
        self.size = reader.encoder.items  # of the latest reading, as a measure of its cost
        self._first = {path: holder.encoded for path, holder in reader.holders.items()}
        self._originals = {
            (path, name): vars(holder.owner)[name]
            for path, holder in reader.holders.items()
            for name in holder.encoded.keys() - {_STATE_DICT}
        }

    def changes(self) -> Changes:
        reader, changes = _Reader(self._env), Changes()
        self.size = reader.encoder.items
        for path, (owner, encoded) in reader.holders.items():
            first = self._first.get(path, {})
            for name, value in encoded.items():
                if name == _STATE_DICT:
                    changes[path] = {name: (False, value)}
                elif name not in first or value != first[name]:
                    is_original = vars(owner)[name] is self._originals.get((path, name))
                    changes.setdefault(path, {})[name] = is_original, value
        return changes

    def restore(self, changes: Changes) -> None:
        for path, (owner, encoded) in _Reader(self._env).holders.items():
            unchanged = {name: (False, value) for name, value in self._first.get(path, {}).items()}
            for name, (is_original, value) in (unchanged | changes.get(path, {})).items():
                if name in encoded and encoded[name] == value:
                    continue
                if name == _STATE_DICT:
                    if name in encoded:
                        owner.load_state_dict(decode(value))
                elif name in encoded or not (
                    name in vars(owner) or callable(getattr(type(owner), name, None))
                ):
                    original = self._originals.get((path, name))
                    in_place = is_original or (
                        name not in changes.get(path, {}) and vars(owner).get(name) is original
                    )
                    vars(owner)[name] = _restored(decode(value), original, in_place)

    def is_as_at_first(self, env: gymnasium.Env) -> bool:
        """Whether `env`, just after the same reset, is as this one was. Normalisers do not count."""

        def compared(encoded: dict[str, Any]) -> dict[str, Any]:
            return {path: each for path, each in encoded.items() if not path.startswith(_NORMALISER_PATHS)}

        now = {path: holder.encoded for path, holder in _Reader(env).holders.items()}
        return compared(now) == compared(self._first)


def declared_only(changes: Changes) -> Changes:
    """The part that is known to outlast an episode: `state_dict`s and the normalisers' statistics."""
    return {
        path: each
        for path, each in changes.items()
        if _STATE_DICT in each or path.startswith(_NORMALISER_PATHS)
    }


def _restored(value: Any, original: Any, in_place: bool) -> Any:
    """What the env changed in place is filled in place, since other objects may refer to it."""
    if isinstance(original, np.ndarray | torch.Tensor):
        is_writable = isinstance(original, torch.Tensor) or original.flags.writeable
        if not (in_place and is_writable and type(value) is not list and original.shape == np.shape(value)):
            return value
        with torch.no_grad():
            original[...] = value
        return original
    is_mapping = isinstance(original, dict) and isinstance(value, dict)
    if not (is_mapping or (in_place and type(original) is type(value) and type(value) in (list, set, deque))):
        return value
    container = original if in_place else copy.copy(original)  # a defaultdict keeps its factory
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(value)
    return container


class _Reader:
    def __init__(self, env: gymnasium.Env) -> None:
        self.encoder = Encoder()
        self._seen: set[int] = set()
        self.holders: dict[str, _Holder] = {}
        # Named by class, so that a path does not change when a wrapper is added or dropped.
        namesakes = Counter[str]()
        for layer in layers(env):
            name = type(layer).__name__ if isinstance(layer, gymnasium.Wrapper) else "env"
            namesakes[name] += 1
            self.holders |= self._read(layer, f"{name} {namesakes[name]}", depth=0)

    def _read(self, owner: Any, path: str, depth: int) -> dict[str, _Holder]:
        """A helper that holds anything else, such as a connection, raises `NotPlain`, and is left alone."""
        if all(callable(getattr(type(owner), name, None)) for name in ("state_dict", "load_state_dict")):
            try:
                return {path: _Holder(owner, {_STATE_DICT: self.encoder.encode(owner.state_dict())})}
            except NotPlain:
                warnings.warn(
                    f"{type(owner).__name__}.state_dict() cannot be saved, so its attributes are. "
                    "Have it give only numbers, text, arrays, and lists and dicts of those.",
                    stacklevel=1,
                )
        found = {path: _Holder(owner, {})}
        for name, value in list(vars(owner).items()):
            try:
                plain = dict(value) if type(value) is defaultdict else value
                found[path].encoded[name] = self.encoder.encode(plain, _MOST_ITEMS)
            except TooBig:
                continue
            except NotPlain:
                try:
                    found |= self._helpers(value, f"{path}.{name}", depth + 1)
                except NotPlain:
                    if depth:
                        raise
        return found

    def _helpers(self, value: Any, path: str, depth: int) -> dict[str, _Holder]:
        is_code = callable(value) and not hasattr(type(value), "state_dict")
        if value is None or is_code or isinstance(value, _NOT_STATE) or id(value) in self._seen:
            return {}
        if depth > _DEEPEST_HELPER:
            raise NotPlain
        found: dict[str, _Holder] = {}
        if isinstance(value, list | tuple | dict) and len(value) <= _MOST_HELPERS:
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                found |= self._helpers(each, f"{path}.{key}", depth)
            return found
        has_native_state = type(value).__new__ is not object.__new__ and type(value) is not SimpleNamespace
        if has_native_state or not hasattr(value, "__dict__"):
            raise NotPlain
        self._seen.add(id(value))
        return self._read(value, path, depth)

"""Reading the plain state of an env, its wrappers, and the helper objects that they hold."""

import io
import logging
import socket
import threading
import warnings
from collections import Counter, defaultdict
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec

from mex_torch.envs.layers import layers
from mex_torch.envs.plain_data import SCALARS, Encoder, NotPlain, TooBig
from mex_torch.envs.randomness import GENERATORS

STATE_DICT = "state_dict()"  # stands for an attribute's name
ITEM = "item"  # the kind of an attribute that is an item of another, as `self.stage = self.stages[2]`

MOST_ITEMS = 2**17  # in one attribute; as an array, 32 MiB
_DEEPEST_HELPER = 4
_MOST_HELPERS = 1_024  # in one list or dict
_NOT_STATE = (gymnasium.Env, gymnasium.Space, EnvSpec, logging.Logger, ModuleType, *GENERATORS)
_CHECKERS = (gymnasium.wrappers.PassiveEnvChecker, gymnasium.wrappers.OrderEnforcing)
# An object that holds one of these talks to something outside, and its state must stay in step with that.
_LIVE = (io.IOBase, socket.socket, Connection, type(threading.Lock()), type(threading.RLock()))


class Holder(NamedTuple):
    """An env, a wrapper, or a helper of theirs: an object, or a list or dict that is only partly plain."""

    owner: Any
    encoded: dict[Any, Any]  # by attribute


class _IsLive(Exception):
    """Raised on meeting a file, socket or lock."""


def attributes(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, list | tuple | dict):
        pairs = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return {key: value for key, value in pairs if type(key) in (str, int)}
    slots = (name for kind in type(owner).__mro__ for name in vars(kind).get("__slots__", ()))
    found = {
        name: getattr(owner, name) for name in slots if not name.startswith("__") and hasattr(owner, name)
    }
    return found | getattr(owner, "__dict__", {})


def set_attribute(owner: Any, name: Any, value: Any) -> None:
    """Past any property or frozen dataclass, since `attributes` reads past them too."""
    if isinstance(owner, dict) or (isinstance(owner, list) and name < len(owner)):
        owner[name] = value
    elif hasattr(owner, "__dict__"):
        vars(owner)[name] = value
    elif hasattr(type(owner), str(name)) and not isinstance(owner, list | tuple):
        object.__setattr__(owner, name, value)


class Reader:
    """Finds an env's `holders` of state, by paths that stay the same if it is made again or wrapped."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.encoder = Encoder()
        self.holders: dict[str, Holder] = {}
        self._seen: set[int] = set()
        namesakes = Counter[str]()
        for layer in (each for each in layers(env) if not isinstance(each, _CHECKERS)):
            name = type(layer).__name__ if isinstance(layer, gymnasium.Wrapper) else "env"
            namesakes[name] += 1
            self.holders |= self._read(layer, f"{name} {namesakes[name]}", depth=0)

    def _read(self, owner: Any, path: str, depth: int) -> dict[str, Holder]:
        if all(callable(getattr(type(owner), name, None)) for name in ("state_dict", "load_state_dict")):
            try:
                return {path: Holder(owner, {STATE_DICT: self.encoder.encode(owner.state_dict())})}
            except NotPlain:
                warnings.warn(
                    f"{type(owner).__name__}.state_dict() cannot be saved, so its attributes are. "
                    "Have it give only numbers, text, arrays, and lists and dicts of those.",
                    stacklevel=1,
                )
        found, values = {path: Holder(owner, {})}, attributes(owner)
        if depth and any(isinstance(value, _LIVE) for value in values.values()):
            raise _IsLive
        items = _items_among(values)
        for name, value in values.items():
            try:
                plain = dict(value) if type(value) is defaultdict else value
                found[path].encoded[name] = items.get(id(value)) or self.encoder.encode(plain, MOST_ITEMS)
            except TooBig:
                continue
            except NotPlain:
                try:
                    found |= self._helper(value, f"{path}.{name}", depth + 1)
                except _IsLive:
                    if depth:
                        raise
        return found

    def _helper(self, value: Any, path: str, depth: int) -> dict[str, Holder]:
        is_code = callable(value) and not hasattr(type(value), "state_dict")
        is_bulk = isinstance(value, list | tuple | dict) and len(value) > _MOST_HELPERS
        if (
            is_code
            or is_bulk
            or isinstance(value, _NOT_STATE)
            or id(value) in self._seen
            or depth > _DEEPEST_HELPER
        ):
            return {}
        self._seen.add(id(value))
        return self._read(value, path, depth)


def _items_among(values: dict[Any, Any]) -> dict[int, list[Any]]:
    """The items of the lists and dicts in `values`, by id, where it matters which object each is."""
    return {
        id(item): [ITEM, name, key]
        for name, container in values.items()
        if isinstance(container, list | tuple | dict) and len(container) <= _MOST_HELPERS
        for key, item in attributes(container).items()
        if type(item) not in SCALARS and not isinstance(item, tuple)
    }

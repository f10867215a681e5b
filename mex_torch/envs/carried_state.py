"""What an env and its wrappers carry from one episode to the next, such as a curriculum's level.

It is their `state_dict` where they have one, and otherwise their attributes that are plain data.
Only what has changed since the first reset is saved, so that handles and ports stay those of this process.
"""

import copy
import warnings
from collections import deque
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
import torch

from mex_torch.envs import randomness
from mex_torch.envs.attributes import ITEM, STATE_DICT, Holder, Reader, attributes, set_attribute
from mex_torch.envs.normalisers import NORMALISERS
from mex_torch.envs.plain_data import decode

# By holder and attribute: whether it is still the object that it was at first, and its encoded value.
Changes = dict[str, dict[Any, tuple[bool, Any]]]
Names = set[tuple[str, Any]]  # holders and their attributes

_NORMALISER_PATHS = tuple(f"{kind.__name__} " for kind in NORMALISERS)


class CarriedState:
    """Saves and restores that state. Make it when the env is constructed, and call `after_first_reset`."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env
        self._constructed, self._constructed_randomness = self._encoded(), randomness.capture(env)
        self._first: dict[str, dict[Any, Any]] = {}
        self._originals: dict[tuple[str, Any], Any] = {}
        self.lasting: Names = set()  # those that `after_reset` has seen a reset leave changed

    @property
    def has_been_reset(self) -> bool:
        return bool(self._first)

    def after_first_reset(self) -> None:
        for path, (owner, encoded) in self._read().items():
            self._first[path] = encoded
            self._originals |= {
                (path, name): value for name, value in attributes(owner).items() if name in encoded
            }

    def after_reset(self) -> None:
        self.lasting |= {(path, name) for path, changed in self.changes().items() for name in changed}

    def _read(self) -> dict[str, Holder]:
        reader = Reader(self._env)
        self.size = reader.encoder.items  # of the latest reading, as a measure of its cost
        return reader.holders

    def _encoded(self) -> dict[str, dict[Any, Any]]:
        return {path: holder.encoded for path, holder in self._read().items()}

    def changes(self) -> Changes:
        changes = Changes()
        for path, (owner, encoded) in self._read().items():
            first = self._first.get(path, {})
            # Something was set up after the first reset. A flag that says so must not reach another process.
            has_set_up = not first.keys() <= encoded.keys()
            for name, value in encoded.items():
                if name == STATE_DICT:
                    changes[path] = {name: (False, value)}
                elif (name not in first or value != first[name]) and not (has_set_up and value is True):
                    is_original = attributes(owner)[name] is self._originals.get((path, name))
                    changes.setdefault(path, {})[name] = is_original, value
        return changes

    def restore(self, changes: Changes, only: Names | None = None) -> None:
        """With `only`, other attributes may mirror a device and are left alone, except a normaliser's."""
        for path, holder in self._read().items():
            now = attributes(holder.owner)
            unchanged = {
                name: (now.get(name) is self._originals.get((path, name)), value)
                for name, value in self._first.get(path, {}).items()
            }
            wanted = {
                name: entry
                for name, entry in (unchanged | changes.get(path, {})).items()
                if only is None
                or (path, name) in only
                or name == STATE_DICT
                or path.startswith(_NORMALISER_PATHS)
            }
            self._write(path, holder, wanted)

    def warn_of_missing(self, changes: Changes) -> None:
        """Of objects that the env had made in the process that saved `changes`."""
        holders = self._read()
        for path in changes.keys() - holders.keys():
            parent, _, name = path.rpartition(".")
            if parent in holders and holders[parent].encoded.get(name, True) is None:
                warnings.warn(
                    f"The env's {name} was made after its first reset, and cannot be restored. "
                    "Give the env state_dict and load_state_dict.",
                    stacklevel=2,
                )

    def rewind(self) -> None:
        """Generators, and what has changed since the first reset, go back to how they were constructed."""
        holders = self._read()
        for path, changed in self.changes().items() if self.has_been_reset else ():
            owner, earlier = holders[path].owner, self._first.get(path, {}) | self._constructed.get(path, {})
            wanted = {name: (changed[name][0], earlier[name]) for name in changed.keys() & earlier.keys()}
            for name in changed.keys() - self._constructed.get(path, {}).keys():
                if (
                    isinstance(name, str)
                    and hasattr(type(owner), name)
                    and name in getattr(owner, "__dict__", {})
                ):
                    wanted.pop(name, None)
                    del vars(owner)[name]  # the class's default shows again
            self._write(path, holders[path], wanted)
        randomness.restore(self._env, self._constructed_randomness, with_globals=False)

    def _write(self, path: str, holder: Holder, wanted: dict[Any, tuple[bool, Any]]) -> None:
        (owner, encoded), now, items = holder, attributes(holder.owner), {}
        for name, (in_place, value) in wanted.items():
            is_plain_now = name in encoded or not (
                name in now or callable(getattr(type(owner), str(name), None))
            )
            if isinstance(value, list) and value[0] == ITEM:
                items[name] = in_place, *value[1:]
            elif name in encoded and encoded[name] == value:
                continue
            elif name == STATE_DICT:
                if name in encoded:
                    owner.load_state_dict(decode(value))
            elif is_plain_now:
                set_attribute(
                    owner, name, _restored(decode(value), self._originals.get((path, name)), in_place)
                )
        # Last, since restoring a container makes new items.
        for name, (in_place, container, key) in items.items():
            with suppress(LookupError, TypeError):
                item, original = attributes(owner)[container][key], self._originals.get((path, name))
                if in_place and item is not original:
                    item = _restored(item, original, in_place)
                    set_attribute(attributes(owner)[container], key, item)
                set_attribute(owner, name, item)


def _restored(value: Any, original: Any, in_place: bool) -> Any:
    """What the env changed in place is filled in place, since other objects may refer to it."""
    if isinstance(original, np.ndarray | torch.Tensor):
        is_writable = isinstance(original, torch.Tensor) or original.flags.writeable
        if not (in_place and is_writable and original.shape == getattr(value, "shape", None)):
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

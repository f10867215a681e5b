"""The random generators that an env may draw from: those it holds, and the global ones.

An env cannot be pickled reliably. But their states at a reset, and the actions since, rebuild it.
"""

import json
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import FunctionType, ModuleType, NoneType
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.utils import seeding

from mex_torch import process
from mex_torch.envs.layers import layers

States = dict[str, Any]

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBALS = {"numpy": np.random, "random": random, "torch": torch.default_generator}
_SEARCH_DEPTH = 3  # as far as `env.game.physics.rng`
# The search runs at every reset, so it skips what cannot hold a generator, and bulk data.
_LEAVES = {NoneType, bool, int, float, str, np.ndarray, FunctionType, property}
_LARGEST_SEARCHED_CONTAINER = 16

_SEEDED = process.Loans()
_is_seeded = ContextVar("is_seeded", default=False)  # in this thread


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seeds the global generators for a while, and then puts them back as they were.

    Meanwhile they seed any generator that Gymnasium makes without a seed, as when a new space is sampled.
    """
    token = _is_seeded.set(True)
    try:
        with _SEEDED.during(partial(_seed_globals, seed)):
            yield
    finally:
        _is_seeded.reset(token)


def _seed_globals(seed: int) -> process.Undo:
    unseeded, before = seeding.np_random, _global_states()

    def np_random(seed: int | None = None) -> Any:
        return unseeded(int(np.random.randint(2**31)) if seed is None and _is_seeded.get() else seed)

    def undo() -> None:
        seeding.np_random = unseeded
        _set_global_states(before)

    np.random.seed(seed)
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    seeding.np_random = np_random
    return undo


class PrivateGlobals:
    """While it is entered, the global generators follow a sequence of its own."""

    def __init__(self, seed: int) -> None:
        with seeded_globals(seed):
            self._other = _global_states()

    def __enter__(self, *_: object) -> None:
        other, self._other = self._other, _global_states()
        _set_global_states(other)

    __exit__ = __enter__


def _global_states() -> States:
    return {name: _state(generator) for name, generator in _GLOBALS.items()}


def _set_global_states(states: States) -> None:
    for name, generator in _GLOBALS.items():
        _set_state(generator, states[name])


def seed_spaces(env: gymnasium.Env, seed: int) -> None:
    """`reset(seed=...)` leaves them unseeded. Each gets a stream of its own."""
    spaces = [each for each in _sources(env).values() if isinstance(each, gymnasium.Space)]
    for space, own_seed in zip(spaces, np.random.SeedSequence(seed).generate_state(len(spaces)), strict=True):
        gymnasium.Space.seed(space, int(own_seed))  # its parts are in the list themselves


def capture(env: gymnasium.Env) -> States:
    return {name: _state(generator) for name, generator in _sources(env).items()}


def restore(env: gymnasium.Env, states: States, with_globals: bool = True) -> None:
    for name, generator in _sources(env).items():
        if name in states and (with_globals or name not in _GLOBALS):
            _set_state(generator, states[name])


def as_plain_data(states: States) -> States:
    """Some states hold NumPy arrays, which a checkpoint may not."""
    return json.loads(json.dumps(states, default=lambda array: array.tolist()))


def _sources(env: gymnasium.Env) -> dict[str, Any]:
    """Generators and spaces, by names that stay the same when the env is made again."""
    found: dict[str, Any] = dict(_GLOBALS)
    # Numbered from the inside, so that a name does not depend on the wrappers further out.
    holders: list[tuple[str, Any]] = [(str(index), layer) for index, layer in enumerate(layers(env))]
    seen = {id(layer) for _, layer in holders}
    holders += [
        (f"{path}.class{index or ''}", kind)
        for path, layer in holders
        for index, kind in enumerate(type(layer).__mro__)
        if kind not in gymnasium.Wrapper.__mro__ and not kind.__module__.startswith("gymnasium.")
    ]
    for _ in range(_SEARCH_DEPTH):
        parents, holders = holders, []
        for path, parent in parents:
            for name, value in _contents(parent):
                if type(value) in _LEAVES or id(value) in seen:
                    continue
                seen.add(id(value))
                if isinstance(value, gymnasium.Space):
                    found.update(_with_parts(f"{path}.{name}", value))
                elif _is_generator(value):
                    found[f"{path}.{name}"] = value
                elif not isinstance(value, type | ModuleType):
                    holders.append((f"{path}.{name}", value))
    return found


def _is_generator(value: Any) -> bool:
    return (
        not isinstance(value, random.SystemRandom) if isinstance(value, GENERATORS) else _is_emulator(value)
    )


def _is_emulator(value: Any) -> bool:
    """ALE's. Its sticky actions have a generator, which can be read only with the rest of its state."""
    return hasattr(type(value), "cloneState")


def _with_parts(path: str, space: gymnasium.Space) -> Iterator[tuple[str, gymnasium.Space]]:
    yield f"{path}._np_random", space
    parts = getattr(space, "spaces", ())
    for name, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        yield from _with_parts(f"{path}.{name}", part)


def _contents(holder: Any) -> Iterable[tuple[Any, Any]]:
    if not isinstance(holder, list | tuple | dict):
        return vars(holder).items() if type(holder).__dictoffset__ else ()
    if len(holder) > _LARGEST_SEARCHED_CONTAINER:
        return ()
    return holder.items() if isinstance(holder, dict) else enumerate(holder)


def _state(generator: Any) -> Any:
    if isinstance(generator, gymnasium.Space):
        return generator._np_random and _state(generator._np_random)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if _is_emulator(generator):
        return generator.cloneState(include_rng=True).serialize().hex()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, gymnasium.Space):
        generator._np_random = state and (generator._np_random or np.random.default_rng())
        if state:
            _set_state(generator._np_random, state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.as_tensor(state, dtype=torch.uint8, device="cpu"))
    elif _is_emulator(generator):
        generator.restoreState(type(generator.cloneState())(bytes.fromhex(state)))
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        version, words, spare_normal = state
        generator.setstate((version, tuple(words), spare_normal))

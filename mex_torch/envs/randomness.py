"""The random generators that an env may draw from: those it holds, and Python's and NumPy's global ones.

An env cannot be pickled reliably. But their states at a reset, and the actions since, rebuild it.
"""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

States = dict[str, Any]

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_GLOBALS = {"numpy": np.random, "random": random}
_SEARCH_DEPTH = 3  # as far as `env.game.physics.rng`


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seeds the global generators for a while, and then puts them back as they were."""
    before = {name: _state(generator) for name, generator in _GLOBALS.items()}
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        for name, generator in _GLOBALS.items():
            _set_state(generator, before[name])


def capture(env: gymnasium.Env) -> States:
    return {name: _state(generator) for name, generator in _generators(env).items()}


def restore(env: gymnasium.Env, states: States) -> None:
    for name, generator in _generators(env).items():
        if name in states:
            _set_state(generator, states[name])


def as_plain_data(states: States) -> States:
    """Some states hold NumPy arrays, which a checkpoint may not."""
    return json.loads(json.dumps(states, default=lambda array: array.tolist()))


def _generators(env: gymnasium.Env) -> dict[str, Any]:
    """By names that stay the same when the env is made again."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    found: dict[str, Any] = dict(_GLOBALS)
    seen = {id(layer) for layer in layers}
    # Numbered from the inside, so that a name does not depend on the wrappers further out.
    holders: list[tuple[str, Any]] = [(str(index), layer) for index, layer in enumerate(reversed(layers))]
    for _ in range(_SEARCH_DEPTH):
        parents, holders = holders, []
        for path, parent in parents:
            for name, value in vars(parent).items():
                if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                    found[f"{path}.{name}"] = value
                elif type(value).__dictoffset__ and _is_new_object(value, seen):
                    holders.append((f"{path}.{name}", value))
    return found


def _is_new_object(value: Any, seen: set[int]) -> bool:
    if id(value) in seen or isinstance(value, type | ModuleType):
        return False
    seen.add(id(value))
    return True


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        version, words, spare_normal = state
        generator.setstate((version, tuple(words), spare_normal))

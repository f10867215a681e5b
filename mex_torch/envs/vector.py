"""Reading a Gymnasium vector env one copy at a time."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from gymnasium.wrappers import TimeLimit
from gymnasium.wrappers import vector as vector_wrappers

from mex_torch.errors import MexError

# The arguments of its own that make_vec puts in a spec.
_OF_THE_VECTOR = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")
_SEEDS = 2**31  # a native vector env, such as ALE's, takes a C int for each copy
_PASSIVE_WRAPPERS = (vector_wrappers.RecordEpisodeStatistics, vector_wrappers.DictInfoToList)


def autoreset_mode(vector: VectorEnv) -> AutoresetMode:
    try:
        return AutoresetMode(
            getattr(vector.unwrapped, "autoreset_mode", vector.metadata.get("autoreset_mode"))
        )
    except ValueError:
        raise MexError(
            'The vector env does not say when it resets. Set its metadata["autoreset_mode"].'
        ) from None


def step(vector: VectorEnv, actions: Sequence[Any]) -> list[tuple[Any, Any, Any, Any, dict[str, Any]]]:
    space = vector.single_action_space
    empty: Any = create_empty_array(space, len(actions))
    with _naming_deaths(vector):
        observations, *rest, info = vector.step(concatenate(space, actions, empty))
    by_copy = (_info_of(info, index) for index in range(vector.num_envs))
    return list(zip(iterate(vector.observation_space, observations), *rest, by_copy, strict=True))


def reset(vector: VectorEnv, seed: int | None, only: Sequence[bool] = ()) -> list[tuple[Any, dict[str, Any]]]:
    if seed is not None and not type(vector.unwrapped).__module__.startswith("gymnasium."):
        seed %= _SEEDS - vector.num_envs
    with _naming_deaths(vector):
        observations, info = vector.reset(seed=seed, options={"reset_mask": np.array(only)} if only else None)
    return [
        (each, _info_of(info, index))
        for index, each in enumerate(iterate(vector.observation_space, observations))
    ]


def _info_of(info: dict[str, Any] | list[dict[str, Any]], index: int) -> dict[str, Any]:
    """The entry `_key` says which copies have given `key`."""
    if isinstance(info, list):  # from DictInfoToList
        return info[index]
    own = {}
    for key, values in info.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_mask or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        if isinstance(values, dict):
            own[key] = _info_of(values, index)
        elif isinstance(values, list | tuple) or np.ndim(values):
            own[key] = values[index]
    return own


@contextmanager
def _naming_deaths(vector: VectorEnv) -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        if not isinstance(vector.unwrapped, AsyncVectorEnv):
            raise
        raise MexError(
            "A process of the vector env has died. Resume the run with a new vector env."
        ) from error


class VectorView(gymnasium.Env):
    """The first copy, as a single env. The others are given the same actions."""

    def __init__(self, vector: VectorEnv, closes: bool) -> None:
        # Behind a function, so that it is not searched for state to save.
        self.vector, self._closes = lambda: vector, closes
        self.observation_space, self.action_space = (
            vector.single_observation_space,
            vector.single_action_space,
        )
        if spec := copy.copy(vector.unwrapped.spec):
            spec.kwargs = {name: each for name, each in spec.kwargs.items() if name not in _OF_THE_VECTOR}
        self.spec = spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return reset(self.vector(), seed)[0]

    def step(self, action: Any) -> Any:
        vector = self.vector()
        results = step(vector, [action] * vector.num_envs)
        ended = [bool(terminated or truncated) for _, _, terminated, truncated, _ in results]
        if any(ended) and autoreset_mode(vector) == AutoresetMode.DISABLED:
            reset(vector, None, only=ended)
        observation, *rest, info = results[0]
        return info.get("final_obs", observation), *rest, info.get("final_info", info)

    def close(self) -> None:
        if self._closes:
            self.vector().close()


def as_single(vector: VectorEnv, closes: bool = False) -> gymnasium.Env:
    autoreset_mode(vector)
    if getattr(vector.unwrapped, "batch_size", vector.num_envs) != vector.num_envs:
        raise MexError("The vector env steps only some of its copies at a time. Drop its batch_size.")
    for layer in _wrappers(vector):
        if isinstance(layer, vector_wrappers.NormalizeObservation | vector_wrappers.NormalizeReward):
            raise MexError(
                f"The vector env's {type(layer).__name__} cannot be saved with a policy. Drop it: the agent "
                "scales observations and rewards itself."
            )
    view = VectorView(vector, closes)
    limit = view.spec and view.spec.kwargs.get("max_episode_steps", view.spec.max_episode_steps)
    return TimeLimit(view, limit) if limit else view


def maker_of_one(vector: VectorEnv) -> Callable[[], gymnasium.Env] | None:
    """A function that makes one more copy, if there is a way to."""
    core = vector.unwrapped
    if any(type(layer) not in _PASSIVE_WRAPPERS for layer in _wrappers(vector)):
        return None
    if functions := getattr(core, "env_fns", None):
        return functions[0]
    if not isinstance(spec := copy.copy(core.spec), EnvSpec):
        return None
    spec.kwargs = spec.kwargs | {"num_envs": 1}
    return lambda: as_single(gymnasium.make_vec(spec), closes=True)


def _wrappers(vector: VectorEnv) -> Iterator[VectorWrapper]:
    while isinstance(vector, VectorWrapper):
        yield vector
        vector = vector.env

"""Turning what the user gave as an env into a Gymnasium env."""

import re
import sys
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from mex_torch.envs import arguments
from mex_torch.envs.api import traceback_modules
from mex_torch.envs.identity import TIME_LIMIT, Identity
from mex_torch.envs.importing import find_callable, game_maker, import_module, wrapper_arguments
from mex_torch.envs.known import FiniteHorizon, time_limit
from mex_torch.envs.layers import layers
from mex_torch.envs.masks import expose_hidden_mask
from mex_torch.envs.randomness import seeded_globals
from mex_torch.envs.registry import find_spec, is_model_file, takes_horizon
from mex_torch.envs.sampled import SampledEnv
from mex_torch.envs.self_play import adapted, is_game_class
from mex_torch.envs.vector import as_single
from mex_torch.errors import MexError
from mex_torch.process import ignoring_warnings
from mex_torch.settings import PYTHON_OBJECT, Settings

EnvSource = str | gymnasium.Env | VectorEnv | Callable[..., gymnasium.Env | VectorEnv]

_OLD_API = (
    "The env uses the old Gym API. Subclass gymnasium.Env, with reset(seed=None, options=None) returning "
    "(observation, info) and step(action) returning (observation, reward, terminated, truncated, info)."
)
_NAMING_A_GAME = (
    "A PettingZoo env is named by its module, as in --env pettingzoo.classic.tictactoe.tictactoe:env"
)
_VECTOR_ENV = (
    "The env is a vector env of a kind that cannot be used. Give a single env with --envs, "
    "or pass a gymnasium.vector.VectorEnv from Python."
)

# Gymnasium's extras, by the module whose absence shows that one is missing.
_EXTRAS = {"mujoco": "mujoco", "imageio": "mujoco", "glfw": "mujoco", "Box2D": "box2d", "jax": "jax"}
_PACKAGES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}

_NOT_THE_USERS = ("gymnasium", "importlib", "mex_torch")


def make_env(
    source: EnvSource, settings: Settings, seed: int, stored: Identity | None = None, shows_step: bool = True
) -> gymnasium.Env:
    """An id or a factory gives a new env; an instance is used as it is. Then the wrappers are applied.

    With `seed`, an env that draws its task when it is constructed is the same task each time it is made.
    `stored` is the task of an earlier run that the env is for. `shows_step` is for measuring regret.
    """
    with seeded_globals(seed):
        env = _from_source(source, settings, is_new=stored is None)
        least = _least_time_limit(settings, stored)
        _raise_time_limits(env, least)
        if settings.horizon not in ("auto", time_limit(env)):
            env = TimeLimit(env, int(settings.horizon))
        for name in settings.wrappers:
            env = _checked(_wrap(env, name, is_new=stored is None))
        _raise_time_limits(env, least)
    expose_hidden_mask(env)
    return FiniteHorizon(env, shows_step) if settings.measure == "regret" else env


def _least_time_limit(settings: Settings, stored: Identity | None) -> int:
    """A stored run keeps the limit that it was trained with."""
    if settings.horizon == "auto":
        return 0
    return settings.horizon if stored is None else stored.get(TIME_LIMIT) or 0


def _raise_time_limits(env: gymnasium.Env, steps: int) -> None:
    for layer in layers(env):
        if isinstance(layer, TimeLimit):
            layer._max_episode_steps = max(layer._max_episode_steps, steps)
        elif isinstance(layer, SampledEnv) and layer.horizon < steps:
            layer.horizon = layer.model.check_horizon(steps)


def _from_source(source: EnvSource, settings: Settings, is_new: bool) -> gymnasium.Env:
    env: Any = source
    source = (isinstance(source, str) and game_maker(source)) or source
    if isinstance(source, str):
        env = _make_registered(*_id_and_kwargs(source, settings), is_new)
    elif callable(source) and not isinstance(source, gymnasium.Env):
        env = source(**arguments.prepared(settings.env_kwargs, source, is_new))
    elif settings.env_kwargs:
        raise MexError("env_kwargs cannot be applied to an env instance. Pass an id or a factory.")
    if isinstance(env, VectorEnv):
        if settings.wrappers or settings.horizon != "auto" or settings.measure != "off":
            raise MexError(
                "A vector env takes no wrappers, horizon or measure. Pass a single env, with envs=."
            )
        return as_single(env)
    return _checked(adapted(env))


def _id_and_kwargs(name: str, settings: Settings) -> tuple[str, dict[str, Any]]:
    """Our finite-horizon envs are built for the horizon, where any other is given a time limit."""
    kwargs = settings.env_kwargs
    if is_model_file(name):
        name, kwargs = "mex/POMDP-v0", kwargs | {"model": name}
    if settings.horizon != "auto" and takes_horizon(name.rpartition(":")[2]):
        kwargs = kwargs | {"horizon": settings.horizon}
    return name, kwargs


def _checked(env: Any) -> gymnasium.Env:
    if not isinstance(env, gymnasium.Env):
        if hasattr(env, "num_envs"):
            raise MexError(_VECTOR_ENV)
        if hasattr(env, "step"):
            raise MexError(_OLD_API)
        raise MexError(f"Expected a gymnasium.Env, but got {type(env).__name__}.")
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if not isinstance(space, gymnasium.Space):
            raise MexError(f"The env's {name} is {type(space)}. Set it to one of gymnasium.spaces.")
    return env


def _make_registered(env_id: str, kwargs: dict[str, Any], is_new: bool) -> gymnasium.Env:
    if env_id == PYTHON_OBJECT:
        raise MexError(
            "This run's env was a Python object, so it cannot be rebuilt from an id. "
            "Pass it again: mex_torch.train(env=..., resume=...), or give --env to eval."
        )
    module, colon, name = env_id.rpartition(":")
    if colon:
        import_module(module, f"Cannot make env {env_id!r}")
    try:
        # Where these matter, an error follows that says so.
        with ignoring_warnings(".*(is out of date|not in the possible render_modes)"):
            kwargs = arguments.prepared(kwargs, _entry_point(name), is_new)
            # Gymnasium's checker would bury our own messages under its warnings and assertions.
            return gymnasium.make(name, **{"disable_env_checker": True} | kwargs)
    except gymnasium.error.UnregisteredEnv as error:
        raise _unknown_env(name, module) from error
    except MexError:
        raise
    except gymnasium.error.Error as error:
        raise MexError(f"Cannot make env {env_id!r}: {error}") from error
    except Exception as error:
        # Gymnasium raises a constructor's TypeError again, with a longer message.
        cause = error.__cause__ or error
        if all(module.partition(".")[0] in _NOT_THE_USERS for module in traceback_modules(cause)):
            raise _explain(cause, env_id) from error
        raise


def _entry_point(name: str) -> Callable[..., Any] | None:
    entry_point = spec.entry_point if (spec := find_spec(name)) else None
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _unknown_env(name: str, module: str) -> MexError:
    for prefix, package in _PACKAGES.items():
        if name.startswith(prefix) and package not in sys.modules:
            return MexError(
                f"Unknown env {name!r}. Run: pip install {package}, and use --env {package}:{name}"
            )
    if "pettingzoo" in module + name or re.search(r"_v\d+$", name):
        return MexError(f"Unknown env {name!r}. {_NAMING_A_GAME}")
    if name.endswith(".py"):
        return MexError(
            f"{name} is a file, and an env is named by its id. Have it call "
            f"gymnasium.register('YourEnv-v0', YourEnvClass), and give --env {Path(name).stem}:YourEnv-v0"
        )
    nearest = get_close_matches(name, gymnasium.registry, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    if module:
        return MexError(
            f"Unknown env {name!r}: importing {module} did not register it. {hint}"
            f"A module does that with: gymnasium.register({name!r}, entry_point=YourEnvClass)"
        )
    return MexError(
        f"Unknown env {name!r}. {hint}If a module registers it, name that first: --env MODULE:{name}"
    )


def _explain(error: BaseException, env_id: str) -> MexError:
    text, name = str(error), env_id.rpartition(":")[2]
    if re.search("Gym is incompatible|must inherit from the gymnasium.Env", text):
        if "pettingzoo" in text or is_game_class(_entry_point(name)):
            return MexError(f"Gymnasium cannot make {env_id!r}. {_NAMING_A_GAME}")
        return MexError(_VECTOR_ENV if re.search("Vec(tor)?Env|vector", text) else _OLD_API)
    if "unexpected keyword argument 'render_mode'" in text:
        return MexError(f"Env {env_id!r} cannot be drawn: it takes no render_mode argument.")
    if "unexpected keyword argument" in text and (known := arguments.names(_entry_point(name))):
        return MexError(f"Cannot make env {env_id!r}: {text.rstrip('.')}. It takes: {', '.join(known)}.")
    extra = _EXTRAS.get(error.name or "") if isinstance(error, ImportError) else None
    fix = (
        f'Run: pip install "gymnasium[{extra}]"' if extra else "Check --env-kwargs, and how it is registered."
    )
    return MexError(f"Cannot make env {env_id!r}: {type(error).__name__}: {text.rstrip('.')}. {fix}")


def _wrap(env: gymnasium.Env, name: str, is_new: bool) -> gymnasium.Env:
    (positional, keywords), wrapper = wrapper_arguments(name), find_callable(name)
    keywords = arguments.prepared(keywords, wrapper, is_new, positional)
    try:
        return wrapper(env, *positional, **keywords)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # raised inside the wrapper, not by the call
            raise
        raise MexError(f"Cannot apply {name}: {error}. Write what follows the env in brackets.") from error

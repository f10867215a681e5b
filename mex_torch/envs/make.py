"""Turning what the user gave as an env into a Gymnasium env."""

from collections.abc import Callable
from typing import Any

import gymnasium

from mex_torch.errors import MexError

EnvSource = str | gymnasium.Env | Callable[..., gymnasium.Env]

# Stands in config.toml for an env that was passed from Python, and so has no id to rebuild it from.
PYTHON_OBJECT = "<python object>"


def make_env(source: EnvSource, kwargs: dict[str, Any]) -> gymnasium.Env:
    """An id or a factory gives a new env; an instance is handed back as it is."""
    if isinstance(source, str):
        env = _make_registered(source, kwargs)
    elif callable(source):
        env = source(**kwargs)
    elif kwargs:
        raise MexError("env_kwargs cannot be applied to an env instance. Pass an id or a factory.")
    else:
        env = source
    if not isinstance(env, gymnasium.Env):
        raise MexError(f"Expected a single gymnasium.Env, but got {type(env).__name__}.")
    return env


def _make_registered(env_id: str, kwargs: dict[str, Any]) -> gymnasium.Env:
    if env_id == PYTHON_OBJECT:
        raise MexError(
            "This run's env was a Python object, so it cannot be rebuilt from an id. "
            "Pass it again: mex_torch.train(env=..., resume=...), or give --env to eval."
        )
    try:
        return gymnasium.make(env_id, **kwargs)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise MexError(f"Cannot make env {env_id!r}: {error}") from error
    except TypeError as error:
        if any(f"unexpected keyword argument {name!r}" in str(error) for name in kwargs):
            cause = str(error).partition(" was raised from")[0]
            raise MexError(f"Cannot make env {env_id!r}: {cause}. Check --env-kwargs.") from error
        raise

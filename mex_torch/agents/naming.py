"""Telling runs apart by their settings: which task each is of, and by which method."""

import json
from collections.abc import Iterable
from typing import Any

from mex_torch.agents.defaults import by_spaces
from mex_torch.agents.table import agent_defaults
from mex_torch.hypotheses.base import Spaces
from mex_torch.settings import RUNNING, Settings
from mex_torch.settings.text import as_text, printable

TASK = ("env_kwargs", "horizon", "wrappers", "action_mask", "measure")
METHOD = tuple(
    name for name in Settings.model_fields if name not in {"env", "agent", "seed", "steps", *TASK, *RUNNING}
)


def is_default(settings: Settings, name: str) -> bool:
    defaults = agent_defaults(settings)
    if name in defaults and name not in settings.model_fields_set:
        return True
    return getattr(settings, name) == defaults.get(name, Settings.model_fields[name].default)


def not_set_by(spaces: Spaces, settings: Settings) -> list[str]:
    """The method's settings, less those that have the default for these spaces."""
    defaults = by_spaces(spaces)
    return [name for name in METHOD if name not in defaults or getattr(settings, name) != defaults[name]]


def task_name(settings: Settings) -> str:
    return printable(" ".join([settings.env, *changes(settings, TASK)]))


def method_name(settings: Settings, shown: Iterable[str] = METHOD) -> str:
    return printable(" ".join([settings.agent, *changes(settings, shown)]))


def changes(settings: Settings, names: Iterable[str]) -> list[str]:
    """`name=value` for each of `names` that is not the agent's default, and for each argument of the env."""
    pairs = [(name, getattr(settings, name)) for name in names if not is_default(settings, name)]
    arguments: dict[str, Any] = next((value for name, value in pairs if name == "env_kwargs"), {})
    others = [f"{name}={as_text(value)}" for name, value in pairs if name != "env_kwargs"]
    return sorted(f"{name}={_as_json(value)}" for name, value in arguments.items()) + others


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, default=repr)
    except TypeError:  # a key that JSON lacks
        return repr(value)

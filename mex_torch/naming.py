"""Telling runs apart by their settings: which task each is of, and by which method."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from mex_torch.settings import RUNNING, Settings

TASK = ("env_kwargs", "horizon", "wrappers", "action_mask", "measure")
METHOD = tuple(
    name for name in Settings.model_fields if name not in {"env", "agent", "seed", "steps", *TASK, *RUNNING}
)

_LONGEST_FILE_NAME = 100


def is_default(settings: Settings, name: str) -> bool:
    defaults = settings.agent_defaults()
    if name in defaults and name not in settings.model_fields_set:
        return True
    return getattr(settings, name) == defaults.get(name, Settings.model_fields[name].default)


def task_name(settings: Settings) -> str:
    return printable(" ".join([settings.env, *changes(settings, TASK)]))


def method_name(settings: Settings, shown: Iterable[str] = METHOD) -> str:
    return printable(" ".join([settings.agent, *changes(settings, shown)]))


def changes(settings: Settings, names: Iterable[str]) -> list[str]:
    """`name=value` for each of `names` that is not the agent's default, and for each argument of the env."""
    pairs = [(name, getattr(settings, name)) for name in names if not is_default(settings, name)]
    arguments: dict[str, Any] = next((value for name, value in pairs if name == "env_kwargs"), {})
    others = [f"{name}={text(value)}" for name, value in pairs if name != "env_kwargs"]
    return sorted(f"{name}={_as_json(value)}" for name, value in arguments.items()) + others


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, default=repr)
    except TypeError:  # a key that JSON lacks
        return repr(value)


def text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(text, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def printable(name: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def sort_key(name: str) -> list[str | float]:
    """Numbers go by their size, so that size=5 comes before size=10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?|inf\b)", name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def file_name(name: str) -> str:
    """Safe on any system, and never a path. Where it drops something of `name`, a hash stands for that."""
    plain = re.sub("[/:]", "-", name.replace(" ", "_"))
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]+", "-", plain)[:_LONGEST_FILE_NAME].strip(".-")
    return safe if safe == plain != "" else f"{safe}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"

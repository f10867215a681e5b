"""What identifies a task, beyond a run's settings: its time limit, and the files and arguments behind it.

The env's code is no part of it, so that a run can go on once a bug in that is fixed.
"""

import hashlib
import inspect
import math
import os
import sys
from abc import ABC
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any

import gymnasium
import numpy as np

from mex_torch.envs.attributes import MOST_ITEMS, attributes
from mex_torch.envs.importing import wrapper_arguments
from mex_torch.envs.known import time_limit
from mex_torch.envs.plain_data import Encoder, NotPlain, TooBig
from mex_torch.envs.registry import MODEL_FILES, find_spec, is_model_file, takes_horizon
from mex_torch.envs.sampled import POMDPEnv
from mex_torch.envs.self_play import SelfPlay
from mex_torch.errors import MexError
from mex_torch.exact.pomdp_file import MAX_BYTES
from mex_torch.exact.pomdp_syntax import decode
from mex_torch.settings import Settings

Identity = dict[str, Any]  # each key is a phrase for messages

TIME_LIMIT, CLASSES = "time limit", "class"
ARGUMENT = "argument "  # its name follows

_DIGEST_LENGTH = 16
_NOT_OF_THE_TASK = {"render_mode", "disable_env_checker", "max_episode_steps"}
# An argument with one of these in its name says where or how the env runs, and not what the task is.
_NON_TASK_WORDS = {
    *("seed", "rank", "worker", "device", "host", "port", "address", "url"),
    *("render", "verbose", "debug", "log", "save", "output"),
}
_ALWAYS_INPUTS = (*MODEL_FILES, ".xml")  # MuJoCo reads its models in native code
_WATCHED: dict[Path, set[str]] = {}  # how each file has been opened


class TaskFiles:
    """The files that the settings name, as they were before the env was made."""

    def __init__(self, settings: Settings) -> None:
        models = [settings.env] if is_model_file(settings.env) else []
        named = _texts([models, settings.env_kwargs, [*map(wrapper_arguments, settings.wrappers)]])
        self._files = {name: digest for name in named if (digest := _file_digest(name))}
        self.digests = {f"file {name}": digest for name, digest in self._files.items()}
        self._uses = {name: {"read"} for name in self._files if name.lower().endswith(_ALWAYS_INPUTS)}

    def watch(self) -> None:
        """From now on, note how this process opens them, which tells an env's inputs from its logs."""
        for name in self._files.keys() - self._uses.keys():
            _install_open_hook()
            self._uses[name] = _WATCHED[Path(name).absolute()] = set()

    def inputs(self) -> Identity:
        return {f"file {name}": self._files[name] for name, uses in self._uses.items() if uses == {"read"}}


@cache
def _install_open_hook() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            uses = _WATCHED.get(Path(arguments[0]).absolute(), set())
            uses.add("write" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "read")

    sys.addaudithook(note)


def registered_identity(settings: Settings) -> Identity:
    """What an env from Python must have, to stand in for the one that `settings` name."""
    spec = find_spec(settings.env.rpartition(":")[2])
    is_built_for_horizon = settings.horizon != "auto" and spec and takes_horizon(spec.id)
    return (
        _spec_identity(spec.id, spec.kwargs | settings.env_kwargs)
        if spec and not is_built_for_horizon
        else {}
    )


def _spec_identity(env_id: str, kwargs: dict[str, Any]) -> Identity:
    arguments = {name: each for name, each in sorted(kwargs.items()) if name not in _NOT_OF_THE_TASK}
    with suppress(NotPlain):
        return {"id or arguments": _digest(repr(Encoder().encode([env_id, arguments])).encode())}
    return {}


def env_identity(env: gymnasium.Env, from_python: bool) -> Identity:
    identity: Identity = {TIME_LIMIT: time_limit(env)}
    if not from_python:
        return identity
    core = env.unwrapped
    identity[CLASSES] = [
        each.__name__ for each in type(core).__mro__ if each not in (*gymnasium.Env.__mro__, ABC)
    ]
    if core.spec:
        identity |= _spec_identity(core.spec.id, core.spec.kwargs)
    if isinstance(core, POMDPEnv):
        model, steps = core.model, range(core.model.steps or 1)
        tables = [
            table(step) for step in steps for table in (model.transitions, model.emissions, model.rewards)
        ]
        # In single precision, so that another machine's rounding does not show.
        identity["model"] = _digest(*(each.astype(np.float32).tobytes() for each in (model.first, *tables)))
    return identity


def kept_arguments(env: gymnasium.Env) -> Identity:
    """Those of its constructor that an env with no id keeps as plain attributes, under the same names."""
    core: Any = env.unwrapped
    kept = Identity()
    if core.spec and core.spec.entry_point:
        return kept
    if isinstance(core, SelfPlay):
        core = getattr(core.game, "unwrapped", core.game)
    values = {str(name).lstrip("_"): value for name, value in attributes(core).items()}
    for name in inspect.signature(type(core).__init__).parameters:
        if name in values and _NON_TASK_WORDS.isdisjoint(name.split("_")):
            with suppress(NotPlain, TooBig):
                kept[ARGUMENT + name] = _number_or_digest(Encoder().encode(values[name], MOST_ITEMS))
    return kept


def _number_or_digest(encoded: Any) -> Any:
    """Text is hashed too, since it may be a password."""
    is_number = type(encoded) in (NoneType, bool, int) or (type(encoded) is float and math.isfinite(encoded))
    return encoded if is_number else _digest(repr(encoded).encode())[:8]


def difference(stored: Identity, now: Identity) -> str | None:
    """The first part that both have, and that differs. Classes that share a base count as one."""
    for part in sorted(stored.keys() & now.keys(), key=lambda part: part == CLASSES):
        if set(stored[part]).isdisjoint(now[part]) if part == CLASSES else stored[part] != now[part]:
            return part
    return None


def check_same_task(stored: Identity, now: Identity, fix: str) -> None:
    if part := difference(stored, now):
        is_hash = isinstance(stored[part], str) or isinstance(now[part], str)
        values = "" if is_hash else f" ({stored[part]} then, {now[part]} now)"
        raise MexError(f"This run was trained on another task: the env's {part} has changed{values}. {fix}")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)


def _file_digest(name: str) -> str | None:
    """None if `name` is no file. A model's comments, spacing and line ends do not count."""
    with suppress(OSError, ValueError):
        if (path := Path(name)).is_file():
            if not is_model_file(name):
                with path.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
            if path.stat().st_size <= MAX_BYTES:  # the reader refuses any other
                return _digest(" ".join(decode(path.read_bytes()).replace(":", " : ").split()).encode())
    return None


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:_DIGEST_LENGTH]

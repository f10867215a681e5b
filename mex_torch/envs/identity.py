"""What identifies a task, beyond a run's settings: its time limit, and the files and arguments behind it.

The env's code is no part of it, so that a run can go on once a bug in that is fixed.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from mex_torch.envs.importing import wrapper_arguments
from mex_torch.envs.known import time_limit
from mex_torch.envs.plain_data import Encoder, NotPlain
from mex_torch.envs.registry import MODEL_FILES
from mex_torch.envs.sampled import POMDPEnv
from mex_torch.errors import MexError
from mex_torch.exact.pomdp_file import MAX_BYTES
from mex_torch.exact.pomdp_syntax import decode
from mex_torch.settings import PYTHON_OBJECT, Settings

Identity = dict[str, Any]  # each key is a phrase for messages

TIME_LIMIT = "time limit"

_DIGEST_LENGTH = 16
_ONLY_FOR_SHOW = {"render_mode", "disable_env_checker"}


class TaskFiles:
    """The files that the settings name. Make it before the env, which may write to some of them."""

    def __init__(self, settings: Settings) -> None:
        models = [settings.env] if settings.env.lower().endswith(MODEL_FILES) else []
        named = _texts([models, settings.env_kwargs, [*map(wrapper_arguments, settings.wrappers)]])
        self._files = {name: (_stamp(name), digest) for name in named if (digest := _file_digest(name))}

    def identity(self) -> Identity:
        """A file that has changed while the run went on is taken for an output, unless it is a model."""
        return {
            f"file {name}": digest
            for name, (stamp, digest) in self._files.items()
            if name.lower().endswith(MODEL_FILES) or _stamp(name) == stamp
        }


def env_identity(env: gymnasium.Env, settings: Settings) -> Identity:
    identity: Identity = {TIME_LIMIT: time_limit(env)}
    if settings.env != PYTHON_OBJECT:
        return identity
    core = env.unwrapped
    if core.spec:
        arguments = {
            name: each for name, each in sorted(core.spec.kwargs.items()) if name not in _ONLY_FOR_SHOW
        }
        with suppress(NotPlain):
            identity["id or arguments"] = _digest(repr(Encoder().encode([core.spec.id, arguments])).encode())
    if isinstance(core, POMDPEnv):
        model, steps = core.model, range(core.model.steps or 1)
        tables = [
            table(step) for step in steps for table in (model.transitions, model.emissions, model.rewards)
        ]
        # In single precision, so that another machine's rounding does not show.
        identity["model"] = _digest(*(each.astype(np.float32).tobytes() for each in (model.first, *tables)))
    return identity


def difference(stored: Identity, now: Identity) -> str | None:
    """The first part that both have, and that differs."""
    return next((part for part in stored if now.get(part, stored[part]) != stored[part]), None)


def check_same_task(stored: Identity, now: Identity, fix: str) -> None:
    if part := difference(stored, now):
        values = f" ({stored[part]} then, {now[part]} now)" if part == TIME_LIMIT else ""
        raise MexError(f"This run was trained on another task: the env's {part} has changed{values}. {fix}")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)


def _stamp(name: str) -> tuple[int, int] | None:
    with suppress(OSError):
        stat = os.stat(name)  # noqa: PTH116
        return stat.st_mtime_ns, stat.st_size
    return None


def _file_digest(name: str) -> str | None:
    """None if `name` is no file. A model's comments, spacing and line ends do not count."""
    with suppress(OSError, ValueError):
        if (path := Path(name)).is_file():
            if not name.lower().endswith(MODEL_FILES):
                with path.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
            if path.stat().st_size <= MAX_BYTES:  # the reader refuses any other
                return _digest(" ".join(decode(path.read_bytes()).replace(":", " : ").split()).encode())
    return None


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:_DIGEST_LENGTH]

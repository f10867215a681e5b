"""Whether a replay and networks fit in memory. For a replay, that is known before it is filled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from mex_torch.envs.actions import Actions
from mex_torch.envs.observations import Observations
from mex_torch.errors import MexError

# Beside the data themselves: indices and counts, the table's dictionary, and the arrays of a recount.
_BYTES_PER_TRANSITION = 100
_BYTES_PER_OBSERVATION = 550

_USABLE_SHARE = 0.85  # torch, the env and the system need the rest

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def replay_bytes(capacity: int, observations: Observations, actions: Actions) -> float:
    """The size of a full replay, if no observation recurs that its space does not force to."""
    per_transition = _BYTES_PER_TRANSITION + actions.dtype.itemsize + actions.size / 4
    per_observation = _BYTES_PER_OBSERVATION + observations.dtype.itemsize
    return capacity * per_transition + min(capacity, observations.distinct) * per_observation


def memory_limit() -> int:
    """The machine's memory, or a container's or a scheduler's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in _cgroup_limit_files():
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _cgroup_limit_files() -> Iterator[Path]:
    """Of this process's group and every group above it, under cgroups 2 and 1."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                own, name = Path(group.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
                yield from (_CGROUP_ROOT / controllers / folder / name for folder in (own, *own.parents))


def check_replay_fits(capacity: int, observations: Observations, actions: Actions) -> None:
    needed, limit = replay_bytes(capacity, observations, actions), memory_limit()
    if needed <= _USABLE_SHARE * limit:
        return
    fitting = int(_USABLE_SHARE * limit / replay_bytes(1, observations, actions))
    rounded = fitting - fitting % 10 ** int(math.log10(fitting or 1))
    fix = f"Use --replay-size {rounded}, or" if fitting else "Use"
    raise MexError(
        f"A replay of {capacity:,} transitions could take {needed / 2**30:,.1f} GiB, and this machine has "
        f"{limit / 2**30:,.1f} GiB of memory in all. {fix} smaller observations."
    )


@contextmanager
def fitting_in_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch says that it is out of memory with a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise MexError(
                "The networks and replay do not fit in memory. Lower --hidden or --replay-size."
            ) from error
        raise

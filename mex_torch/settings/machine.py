"""The cores and memory that this process may use: the machine's, or less under a container or a scheduler."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# A sweep sets this for its workers: how many runs share the machine at once.
SHARING_VARIABLE = "MEX_TORCH_RUNS_AT_ONCE"

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def memory() -> int:
    limits = [psutil.virtual_memory().total]
    for group in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((group / name).read_text()))
    return min(limits)


def runs_at_once() -> int:
    return int(os.environ.get(SHARING_VARIABLE, 1))


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's group and every group above it, under cgroups 2 and 1."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                yield from (_CGROUP_ROOT / controllers / folder for folder in (own, *own.parents))

"""Reading what earlier releases stored, as the current format.

Each module takes its format to the next, and changes nothing on disk. A few old behaviours live on elsewhere,
as state: a scale's `limit`, a schedule's `extra_updates`, a guarded policy, and unordered Boxes of integers.
"""

from pathlib import Path

from mex_torch import storage
from mex_torch.migrate import format1, format2
from mex_torch.migrate.format1 import evaluations, summary
from mex_torch.migrate.format2 import config
from mex_torch.storage import State

__all__ = ["config", "evaluations", "read", "summary"]


def read(path: Path, kind: str) -> State:
    version, state = storage.read(path, kind)
    with storage.blaming(path, kind):
        if version <= 1:
            state = format1.checkpoint(state, path.parent) if kind == "checkpoint" else format1.policy(state)
        if version <= 2:
            state = {"checkpoint": format2.checkpoint, "policy": format2.policy, "agent": format2.agent}[
                kind
            ](state)
        return state

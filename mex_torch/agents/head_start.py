"""What a new run takes from the stored state of another's networks."""

from typing import Any

import torch

from mex_torch.storage import State

# Optimism is of the old data, and so are an optimiser's moments.
_AFRESH = (
    "optimism",
    "optimism_target",
    "optimistic_actor",
    "members",
    "reference",
    "actor_optimiser",
    "planner_optimiser",
)


def inherited(state: State) -> State:
    """A part that is None starts afresh. An average forgets its age, so that it follows the new task."""

    def kept(name: Any, value: Any) -> Any:
        if isinstance(value, dict):
            return inherited(value)
        is_age = isinstance(value, torch.Tensor) and str(name).rpartition(".")[2] == "updates"
        return torch.zeros_like(value) if is_age else value

    parts = {name: None if name in _AFRESH else kept(name, value) for name, value in state.items()}
    if "online" not in state:
        return parts
    saved = {
        name.removeprefix("network."): each for name, each in state["average"].items() if name != "updates"
    }
    # It is a Q-function, which may have had no optimism.
    return parts | dict.fromkeys(_AFRESH) | {"anchor": saved, "anchor_critics": state["online"]}

"""What a callback of `mex_torch.train` is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mex_torch.agents.policy import Policy
from mex_torch.errors import MexError


@dataclass(frozen=True)
class Event:
    """One environment step, after it has been learned from."""

    step: int  # environment steps so far
    episodes: int  # training episodes finished so far
    info: dict[str, Any]  # the env's, from this step
    episode_return: float | None  # if this step ended an episode
    eval_return: float | None  # if an evaluation followed this step
    run_dir: Path
    policy: Callable[[], Policy] = field(repr=False)  # makes a snapshot of the policy that would be saved
    stop: Callable[[], None] = field(repr=False)  # finishes the run after this step


Callback = Callable[[Event], object]


def callback_list(given: Callback | Iterable[Callback]) -> list[Callback]:
    callbacks = list(given) if isinstance(given, Iterable) and not callable(given) else [given]
    for callback in callbacks:
        if not callable(callback):
            raise MexError(f"A callback must be a function of one event, but {callback!r} is not callable.")
    return callbacks

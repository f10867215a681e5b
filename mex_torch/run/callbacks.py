"""What a callback of `mex_torch.train` is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mex_torch.agents.policy import Policy
from mex_torch.data import replay
from mex_torch.envs.api import numbers_in
from mex_torch.errors import MexError
from mex_torch.hypotheses.base import Spaces
from mex_torch.run.logs import figure_log
from mex_torch.run.logs.board import Board


class Transition(NamedTuple):
    """One step, in the env's own spaces."""

    observation: Any
    action: Any
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool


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
    log: Callable[[str, float], None] = field(repr=False)  # a scalar, for TensorBoard and figures.csv
    env_index: int  # the copy that took this step
    _decode: Callable[[], Transition] = field(repr=False)

    @property
    def transition(self) -> Transition:
        return self._decode()


def decoded(encoded: replay.Transition, spaces: Spaces) -> Transition:
    observation, following = map(spaces.observations.decode, (encoded.observation, encoded.next_observation))
    action = spaces.actions.for_env(encoded.action)
    return Transition(observation, action, encoded.reward, following, encoded.terminated, encoded.truncated)


def log_scalar(board: Board, step: int, name: str, value: float) -> None:
    if not (figures := numbers_in({name: value})):
        raise MexError(f"event.log takes a name and one finite number, not {name!r} and {value!r}.")
    board.record_figures(step, figure_log.CUSTOM, figures)


Callback = Callable[[Event], object]


def callback_list(given: Callback | Iterable[Callback]) -> list[Callback]:
    callbacks = list(given) if isinstance(given, Iterable) and not callable(given) else [given]
    for callback in callbacks:
        if not callable(callback):
            raise MexError(f"A callback must be a function of one event, but {callback!r} is not callable.")
    return callbacks

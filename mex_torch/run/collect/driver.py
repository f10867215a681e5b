"""One copy of the env, in whichever process holds it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from mex_torch.envs import api, randomness
from mex_torch.envs.carried_state import CarriedState
from mex_torch.envs.masks import MaskReader
from mex_torch.hypotheses.base import Spaces
from mex_torch.settings import Settings
from mex_torch.storage import State

# An env with few items of state is copied at every reset. A larger one waits for enough steps to pay for it.
_FEW_ITEMS, _ITEMS_PER_STEP = 256, 8


class Seen(NamedTuple):
    """What a reset or a step gave, checked and encoded."""

    observation: np.ndarray
    forbidden: np.ndarray | None
    info: dict[str, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


def seen(spaces: Spaces, observation: Any, mask: Any, info: dict[str, Any], *outcome: Any) -> Seen:
    """`outcome` is a step's reward, and whether it terminated or was truncated."""
    record, forbidden = spaces.observations.encode_one(observation), None
    if mask is not None and spaces.actions.reads_masks:
        forbidden = spaces.actions.forbidden(mask)
    return Seen(record, forbidden, dict(info), *outcome)  # an env may reuse its info


class Driver:
    """Steps and resets one env. Its arguments and results are plain data, to cross between processes.

    A call is sent and then received, so that drivers in several processes can work at once.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        carried: CarriedState,
        spaces: Spaces,
        settings: Settings,
        is_instance: bool = False,
        generators: AbstractContextManager[None] | None = None,
    ) -> None:
        """With global `generators` of its own, a copy plays the same in any process."""
        self._env, self._carried, self._spaces, self._is_instance = env, carried, spaces, is_instance
        self._masks, self._generators = MaskReader(env, settings), generators or nullcontext()

    def send(self, method: str, *arguments: Any) -> None:
        self._request = method, arguments

    def receive(self) -> Any:
        method, arguments = self._request
        with self._generators:
            return getattr(self, method)(*arguments)

    def close(self) -> None:
        self._env.close()

    def start(self, seed: int) -> Seen:
        """The run's first reset."""
        first = self._reset(seed)
        self._carried.after_first_reset()
        return first

    def reset(self, steps_since_snapshot: int | None) -> tuple[Seen, State | None]:
        """Also a snapshot from before it, if one is due."""
        steps = steps_since_snapshot
        is_due = steps is not None and self._carried.size <= _FEW_ITEMS + _ITEMS_PER_STEP * steps
        snapshot = self.snapshot() if is_due else None
        first = self._reset(None)
        if is_due and self._is_instance:
            self._carried.after_reset()
        return first, snapshot

    def _reset(self, seed: int | None) -> Seen:
        observation, info = api.reset(self._env, seed)
        return seen(self._spaces, observation, self._masks.read(observation, info), info)

    def step(self, action: Any) -> Seen:
        """`action` is raw."""
        observation, reward, terminated, truncated, info = api.step(
            self._env, self._spaces.actions.for_env(action)
        )
        mask = self._masks.read(observation, info, terminated)
        return seen(self._spaces, observation, mask, info, reward, terminated, truncated)

    def snapshot(self) -> State:
        return {"randomness": randomness.capture(self._env), "carried": self._carried.changes()}

    def lasting(self) -> list[Any] | None:
        return list(self._carried.lasting) if self._is_instance else None

    def restore(self, snapshot: State, lasting: list[Any] | None) -> None:
        """An instance gets only what outlasts a reset: the rest may mirror a device."""
        is_limited = self._is_instance and lasting is not None
        self._carried.lasting |= set(lasting or ())
        self._carried.warn_of_missing(snapshot["carried"])
        self._carried.restore(snapshot["carried"], only=self._carried.lasting if is_limited else None)
        randomness.restore(self._env, snapshot["randomness"])

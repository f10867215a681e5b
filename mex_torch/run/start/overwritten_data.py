"""Recognising a log of an env that reuses its array, whose observations were kept without being copied."""

from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np

from mex_torch.data.replay import Transition
from mex_torch.envs import api
from mex_torch.envs.randomness import seeded_globals
from mex_torch.errors import MexError
from mex_torch.hypotheses.base import Spaces
from mex_torch.run.envs import Envs
from mex_torch.spaces.observations import Observations

_TRIAL_STEPS = 20


class OverwrittenCheck:
    """No step of such a log changes the observation. Nor does a bandit's, so more evidence is needed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._constant: bytes | None = None  # the log's observation, if it has several rows and only one
        self._has_long_episodes = False

    def watching(self, transitions: Iterator[Transition], observations: Observations) -> Iterator[Transition]:
        """Passes them on. It raises if a part changes between an episode's rows, and never within a row."""

        def changed(first: np.ndarray, second: np.ndarray) -> set[int]:
            places = enumerate(observations.places)
            return {at for at, (field, place) in places if (first[field] != second[field])[0, place].any()}

        still, jumping = set(range(len(observations.parts))), set[int]()
        last, rows, varies = None, 0, False
        for transition in transitions:
            if still:
                still -= changed(transition.observation, transition.next_observation)
            if still and last:
                jumps = changed(last.next_observation, transition.observation)
                varies |= bool(jumps)
                jumping |= set() if last.is_last else jumps
            self._has_long_episodes |= not transition.is_last
            last, rows = transition, rows + 1
            yield transition
        if not last:
            raise MexError(f"{self._name} holds no transitions whose next observation is known.")
        # If parts that do move jump too, the rows are only out of order.
        if jumping and jumping <= still:
            part = "".join(f"/{key}" for key in observations.parts[min(jumping)]["path"])
            raise self._error(part, "the rows of one episode differ")
        if len(still) == len(observations.parts) and rows > 1 and not varies:
            self._constant = last.observation.tobytes()

    def against_env(self, first: np.ndarray, envs: Envs, spaces: Spaces) -> None:
        """`first` is the run's first observation. A log with only one must be of an env with only one."""
        if self._constant is None:
            return
        shown = {self._constant, first.tobytes()}
        if len(shown) == 1 and self._has_long_episodes and not envs.is_instance:
            shown |= _observations_of_a_copy(envs, spaces)
        if len(shown) > 1:
            raise self._error("", "the env shows others")

    def _error(self, part: str, evidence: str) -> MexError:
        return MexError(
            f"In {self._name}, next_observations{part} equals observations{part} in every row, though "
            f"{evidence}. If the env reuses its array, copy each observation before the next step."
        )


def _observations_of_a_copy(envs: Envs, spaces: Spaces) -> set[bytes]:
    """Within an episode of random actions."""
    shown, rng = set[bytes](), np.random.default_rng(0)
    # The env may allow no second copy, or not every action.
    with suppress(Exception), seeded_globals(0), closing(envs.make()) as env:
        api.reset(env, 0)
        for _ in range(_TRIAL_STEPS):
            observation, _, *ends, _ = api.step(env, spaces.actions.decode(spaces.actions.sample(rng)))
            if any(ends):
                break
            shown.add(spaces.observations.encode_one(observation).tobytes())
    return shown

"""Playing a finite class's policies in the env."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from mex_torch.envs.known import KnownModel
from mex_torch.errors import MexError
from mex_torch.exact.model import Model
from mex_torch.exact.psr import to_psr_over
from mex_torch.finite.hypotheses import FiniteClass
from mex_torch.finite.losses import Sample
from mex_torch.rules.exploration import UNIFORM, CoreActions


class Player:
    """Plays episodes. It reads the known model only to number observations and to see an episode end."""

    def __init__(
        self, env: gymnasium.Env, known: KnownModel, members: FiniteClass, rng: np.random.Generator
    ) -> None:
        self._env, self._members, self._rng = env, members, rng
        self._horizon, self._end = known.horizon, known.end
        self.starts = np.zeros(len(known.model.first))  # how many episodes began with each observation
        self._number_of = {_key(known.shown(number)): number for number in range(len(self.starts))}

    def play(
        self, best: Callable[[int, int], Sequence[int]], overrides: Sequence[dict[int, int]]
    ) -> list[Sample]:
        """`best` gives the policy's actions, which tie, at a step and a situation."""
        members, episode, replaced = self._members, [], self._any(overrides)
        situation = self._number_of[_key(self._env.reset()[0])]
        self.starts[situation] += 1
        for step in range(self._horizon):
            action = replaced.get(step)
            if action in (None, UNIFORM):
                action = self._any(range(members.actions) if action == UNIFORM else best(step, situation))
            shown, reward, terminated, truncated, _ = self._env.step(action)
            observation = self._end if terminated and self._end is not None else self._number_of[_key(shown)]
            ended = terminated or truncated
            episode.append(Sample(step, situation, action, float(reward), observation, ended))
            if ended:
                break
            situation = members.situation(step + 1, situation, action, observation)
        return episode

    def _any(self, options: Sequence[Any]) -> Any:
        return options[int(self._rng.integers(len(options))) if len(options) > 1 else 0]


def _key(shown: Any) -> Any:
    return shown.tobytes() if isinstance(shown, np.ndarray) else shown


def core_actions(given: Any, models: Sequence[Model], horizon: int) -> CoreActions:
    """`given` sequences at each step, or else those of the class's own core tests. None begins another."""
    if given is None:
        found: list[set[tuple[int, ...]]] = [set() for _ in range(horizon)]
        for model in models:
            for sequences, tests in zip(
                found, to_psr_over(model, horizon, rewards=True).core_tests or (), strict=False
            ):
                sequences |= {
                    (*(a for a, _ in pairs), *([] if then is None else [then])) for pairs, then in tests
                }
    else:
        actions = range(models[0].actions)
        is_nested = isinstance(given, Sequence) and all(isinstance(each, Sequence) for each in given)
        if not (is_nested and given and all(action in actions for each in given for action in each)):
            raise MexError(f"core_actions must be a list of sequences of actions, each below {len(actions)}.")
        found = [{tuple(map(int, each[: horizon - step])) for each in given} for step in range(horizon)]
    return [sorted(each - {one[:end] for one in each for end in range(len(one))}) for each in found]

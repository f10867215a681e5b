"""The exact model behind an env, for measurement. No learner can import it."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from mex_torch.envs.layers import layers
from mex_torch.envs.sampled import SampledEnv
from mex_torch.envs.tasks.deep_sea import DeepSea
from mex_torch.errors import MexError
from mex_torch.exact import MDP
from mex_torch.exact.limits import MAX_NUMBERS, Budget
from mex_torch.exact.model import Model

_HARMLESS = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
)


class KnownModel(NamedTuple):
    """An env's exact model, for measuring and never for learning."""

    model: Model
    horizon: int
    shown: Callable[[int], Any]  # from an observation's number to what the env gives
    end: int | None  # the observation that ends an episode
    return_range: float | None = None  # where the model's mean rewards would overstate it


def time_limit(env: gymnasium.Env) -> int | None:
    """The most steps that `env` says an episode can take."""
    limits = [env.unwrapped.horizon] if isinstance(env.unwrapped, SampledEnv) else []
    # A wrapper's spec has its limit only if the env is registered.
    limits += [layer._max_episode_steps for layer in layers(env) if isinstance(layer, wrappers.TimeLimit)]
    return min(limits, default=None)


def known_model(env: gymnasium.Env) -> KnownModel:
    core, limit = env, time_limit(env)
    while isinstance(core, gymnasium.Wrapper):
        if type(core) not in _HARMLESS:
            raise MexError(f"The env's model is not known once {type(core).__name__} wraps it. Drop that.")
        core = core.env
    if isinstance(core, SampledEnv):
        return KnownModel(core.model, limit or core.horizon, core.shown, core.END)
    if isinstance(core, DeepSea):
        return KnownModel(core.model, min(limit or core.size, core.size), core.shown, core.size**2)
    if not (hasattr(core, "P") and hasattr(core, "initial_state_distrib")):
        raise MexError(
            f"{type(core).__name__} has no known model. Use a mex/ env, a .POMDP file, or an env that has "
            "P and initial_state_distrib, as FrozenLake does."
        )
    if getattr(core, "fickle_passenger", False):
        raise MexError("Taxi's P leaves out the fickle passenger, so its model is not known. Drop that.")
    if limit is None:
        raise MexError("The env has no time limit. Give a horizon, such as --horizon 50.")
    return _from_table(core, limit)


def _from_table(env: Any, horizon: int) -> KnownModel:
    """`env.P[state][action]` lists (chance, next state, reward, terminated), and may repeat a next state."""
    end = len(env.initial_state_distrib)  # a state is added, since a terminal one need not be absorbing
    try:
        actions = operator.index(env.action_space.n)
        outcomes = [
            (action, state, end if terminated else operator.index(following), chance, reward)
            for state in range(end)
            for action in range(actions)
            for chance, following, reward, terminated in env.P[state][action]
            if chance
        ]
        Budget("This env's model", MAX_NUMBERS, "probabilities").spend(actions * (end + 1) ** 2)
        action, state, following, chance, reward = map(np.array, zip(*outcomes, strict=True))
        transitions, rewards = np.zeros((actions, end + 1, end + 1)), np.zeros((actions, end + 1))
        np.add.at(transitions, (action, state, following), chance)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise MexError(
            "The env's P[state][action] must list (chance, next state, reward, terminated), with states "
            f"and actions numbered from 0 ({type(error).__name__}: {error})."
        ) from error
    transitions[:, end, end] = 1
    np.add.at(rewards, (action, state), chance * reward)
    model = MDP(transitions, rewards, [*env.initial_state_distrib, 0])

    def best_sum(rewards: np.ndarray) -> float:
        best = np.zeros(end + 1)
        for _ in range(horizon):
            after, best = best[following], np.append(np.full(end, -np.inf), 0)
            np.maximum.at(best, state, rewards + after)
        return float(best[model.start > 0].max())

    return KnownModel(model, horizon, int, end, best_sum(reward) + best_sum(-reward))


class FiniteHorizon(gymnasium.Wrapper):
    """The task as the theory poses it: it terminates at the horizon, and its masks are not read.

    With `shows_step`, an observation is a pair of the env's own and the number of steps taken.
    """

    def __init__(self, env: gymnasium.Env, shows_step: bool) -> None:
        super().__init__(env)
        self.known = known_model(env)
        self._shows_step = shows_step and not isinstance(env.unwrapped, DeepSea)  # whose row is the step
        if self._shows_step:
            steps = spaces.Discrete(self.known.horizon + 1)
            self.observation_space = spaces.Tuple((env.observation_space, steps))

    def batch(self, observations: np.ndarray, step: int) -> Any:
        """What would be shown at `step`, for each of the model's `observations`."""
        shown = np.array([self.known.shown(each) for each in observations])
        return (shown, np.full(len(shown), step)) if self._shows_step else shown

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self._step = 0
        observation, info = self.env.reset(seed=seed, options=options)
        return self._show(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._step += 1
        return self._show(observation), reward, terminated or truncated, False, info

    def _show(self, observation: Any) -> Any:
        return (observation, self._step) if self._shows_step else observation

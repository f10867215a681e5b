"""The one loop between an agent and an env. It yields what happened; others log, evaluate and save."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import gymnasium
import numpy as np
import torch

from mex_torch.agents.agent import Agent
from mex_torch.data.replay import Transition
from mex_torch.envs.spaces import checked_reward
from mex_torch.errors import MexError
from mex_torch.hypotheses.base import StartValues
from mex_torch.objective import Terms
from mex_torch.storage import State

_T = TypeVar("_T")


class Episode(NamedTuple):
    number: int  # from 1
    total_reward: float
    length: int
    discounted_return: float
    predicted: StartValues  # at its first observation, before it was played


class Step(NamedTuple):
    number: int  # environment steps so far
    terms: Terms | None  # of the last update in this step, if there was one
    episode: Episode | None  # if this step ended one


class Loop:
    def __init__(self, agent: Agent, env: gymnasium.Env, seed: int, discount: float) -> None:
        self.agent = agent
        self.steps = 0
        self.episodes = 0
        self.env = env
        self._discount = discount
        self._begin_episode(seed)

    def run(self, until: int) -> Iterator[Step]:
        while self.steps < until:
            action = self.agent.act(self._observation)
            self.steps += 1
            transition = self._step_env(action)
            if self._discount == 1 and transition.truncated and not transition.terminated:
                warnings.warn(
                    "Values run on past a time limit, so at discount 1 they may never settle. "
                    "Lower --discount, or have the env terminate.",
                    stacklevel=2,
                )
            terms = self.agent.observe(transition)
            episode = self._end_episode() if transition.terminated or transition.truncated else None
            yield Step(self.steps, terms, episode)

    def _begin_episode(self, seed: int | None = None) -> None:
        # An env cannot be pickled reliably, but this and the actions since are enough to rebuild it.
        self._rng_at_reset = self.env.np_random.bit_generator.state if seed is None else None
        self._actions: list[np.ndarray] = []
        self._total_reward = self._discounted_return = 0.0
        self._observation = self._encode(self.env.reset(seed=seed)[0])
        self._predicted = self.agent.start_values(self._observation)

    def _step_env(self, action: np.ndarray) -> Transition:
        if not np.isfinite(action).all():
            self.agent.check_finite()
        observation, reward, terminated, truncated, _ = self.env.step(self.agent.actions.decode(action))
        transition = Transition(
            self._observation,
            action,
            self._convert(checked_reward, reward),
            self._encode(observation),
            bool(terminated),
            bool(truncated),
        )
        self._observation = transition.next_observation
        self._total_reward += transition.reward
        self._discounted_return += self._discount ** len(self._actions) * transition.reward
        self._actions.append(action)
        return transition

    def _end_episode(self) -> Episode:
        self.episodes += 1
        episode = Episode(
            self.episodes, self._total_reward, len(self._actions), self._discounted_return, self._predicted
        )
        self._begin_episode()
        return episode

    def _encode(self, observation: Any) -> np.ndarray:
        return self._convert(self.agent.observations.encode_one, observation)

    def _convert(self, converter: Callable[[Any], _T], env_output: Any) -> _T:
        try:
            return converter(env_output)
        except MexError as error:
            raise MexError(f"At step {self.steps}, the env's {error}. Fix the env.") from None

    def state_dict(self) -> State:
        return {
            "agent": self.agent.state_dict(),
            "steps": self.steps,
            "episodes": self.episodes,
            "rng_at_reset": self._rng_at_reset,
            "actions": torch.from_numpy(np.array(self._actions)),
            "observation": torch.tensor(self._observation),
            "predicted": list(self._predicted),
        }

    def load_state_dict(self, state: State) -> None:
        """Restore the agent, and bring a newly built loop's env back to where it was by replaying."""
        self.agent.load_state_dict(state["agent"])
        self.steps, self.episodes = state["steps"], state["episodes"]
        if state["rng_at_reset"] is not None:
            self.env.np_random.bit_generator.state = state["rng_at_reset"]
            self._begin_episode()
        self._predicted = StartValues(*state["predicted"])
        replayed = (self._step_env(np.asarray(action)) for action in state["actions"].numpy())
        ended_early = any(transition.terminated or transition.truncated for transition in replayed)
        if ended_early or not np.array_equal(self._observation, state["observation"].numpy()):
            warnings.warn(
                "The env did not retrace its steps, so it has state beyond its np_random. "
                "The run goes on from a new episode, and will differ from an unbroken one.",
                stacklevel=2,
            )
            self.agent.experience.end_episode(bootstrapped=False)
            self._begin_episode()

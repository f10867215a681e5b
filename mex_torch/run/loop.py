"""The one loop between an agent and an env. It yields what happened; others log, evaluate and save."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mex_torch.agents.agent import Agent
from mex_torch.envs.api import blame_env
from mex_torch.envs.known import FiniteHorizon, time_limit
from mex_torch.errors import BadData
from mex_torch.hypotheses.base import StartValues
from mex_torch.measure.regret import Measurement
from mex_torch.objective import Terms
from mex_torch.run.player import Player
from mex_torch.run.regret_probe import RegretProbe
from mex_torch.storage import State, bytes_as_tensor


class Episode(NamedTuple):
    """One that has just ended."""

    number: int  # from 1
    total_reward: float
    length: int
    discounted_return: float
    predicted: StartValues  # at its first observation, before it was played
    measured: Measurement | None


class Step(NamedTuple):
    """One step of the env, after it has been learned from."""

    number: int  # environment steps so far
    reward: float
    info: dict[str, Any]
    terms: Terms | None  # of the latest update
    episode: Episode | None  # if this step ended one
    measurements: Callable[[], dict[str, float]]  # the agent's own


class Loop:
    """Steps an agent and its env, and keeps count."""

    def __init__(self, agent: Agent, player: Player, seed: int) -> None:
        self.agent = agent
        self.player = player
        self.steps = 0
        self.episodes = 0
        self.longest_episode = 0  # of those that have ended
        self.is_whole = True  # false while a step is half done, and the loop may not be saved
        self._unplayed_action: Any = None  # chosen, but the env did not answer it
        self._to_retrace: State | None = None
        self._probe = RegretProbe(agent, player.env) if isinstance(player.env, FiniteHorizon) else None
        self._begin_episode(seed)

    def run(self, until: int) -> Iterator[Step]:
        agent, player = self.agent, self.player
        while self.steps < until:
            if player.is_over:  # only now, so that the env can be evaluated on between episodes
                self._begin_episode()
            observation, mask = player.observation, player.mask
            if self._unplayed_action is None:
                self._unplayed_action = agent.act(observation, mask)
            try:
                reward, terminated, truncated = player.step(action := self._unplayed_action)
            except BadData as error:
                raise blame_env(error, f"At step {self.steps + 1}") from None
            self.is_whole, self._unplayed_action = False, None
            self.steps += 1
            if truncated and not terminated:
                self._check_truncation()
            agent.observe(
                observation, action, reward, player.observation, terminated, truncated, mask, player.mask
            )
            info = dict(player.info)  # an env may reuse it, and a callback may keep it
            episode = self._end_episode() if player.is_over else None
            self.is_whole = True
            yield Step(self.steps, reward, info, agent.learner.terms, episode, agent.learner.measurements)

    def _check_truncation(self) -> None:
        settings = self.agent.settings
        if settings.discount == 1 and self.agent.learner.hypothesis.bootstraps:
            warnings.warn(
                "Values run on past a time limit, so at discount 1 they may never settle. "
                "Lower --discount, or have the env terminate.",
                stacklevel=2,
            )
        if settings.horizon != "auto" and self.player.length < (time_limit(self.player.env) or 0):
            warnings.warn(
                "The env truncates episodes before --horizon, by a rule of its own. Look for that limit "
                "among its arguments, and raise it with --env-kwargs.",
                stacklevel=2,
            )

    def _begin_episode(self, seed: int | None = None) -> None:
        try:
            self.player.reset() if seed is None else self.player.start(seed)
        except BadData as error:
            raise blame_env(error, f"At the reset after step {self.steps}") from None
        self._predicted = self.agent.learner.start_values(self.player.observation, self.player.forbidden)
        self._measured = self._probe.measure() if self._probe else None

    def _end_episode(self) -> Episode:
        self.episodes += 1
        player = self.player
        played = player.total_reward, player.length, player.discounted_return
        self.longest_episode = max(self.longest_episode, player.length)
        return Episode(self.episodes, *played, self._predicted, self._measured)

    def state_dict(self) -> State:
        return {
            "agent": self.agent.state_dict(),
            "player": self.player.state_dict(),
            "steps": self.steps,
            "episodes": self.episodes,
            "longest_episode": self.longest_episode,
            "unplayed_action": None
            if self._unplayed_action is None
            else bytes_as_tensor(self._unplayed_action.tobytes()),
            "predicted": list(self._predicted),
            "probe": self._probe.state_dict() if self._probe else None,
            "measured": self._measured._asdict() if self._measured else None,
        }

    def load_state_dict(self, state: State) -> None:
        """`retrace` must follow. It is apart so that an env's error is not blamed on the checkpoint."""
        self.agent.load_state_dict(state["agent"])
        self.steps, self.episodes = state["steps"], state["episodes"]
        self.longest_episode = state["longest_episode"]
        self._predicted = StartValues(*state["predicted"])
        if self._probe:
            self._probe.load_state_dict(state["probe"])
            self._measured = Measurement(**state["measured"])
        if state["unplayed_action"] is not None:
            self._unplayed_action = np.frombuffer(
                state["unplayed_action"].numpy().tobytes(), self.agent.spaces.actions.raw_dtype
            )[0]
        self._to_retrace = copy.deepcopy(state["player"])

    def retrace(self, may_replay: bool) -> None:
        """Bring the env back to where it was at the checkpoint, or failing that, to its next episode."""
        state, self._to_retrace = self._to_retrace, None
        try:
            if state is None or self.player.retrace(state):
                return
        except BadData as error:
            raise blame_env(error, f"On the way back to step {self.steps}") from None
        if may_replay:
            warnings.warn(
                "The env did not retrace its steps, so it has state that cannot be restored. "
                "The run goes on from a new episode, and will differ from an unbroken one.",
                stacklevel=2,
            )
        self.player.skip_to_next_episode(state)
        self._unplayed_action = None
        self.agent.learner.abandon_episode()

"""The one loop between an `Agent` and its envs. It yields what happened; others log, evaluate and save."""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from mex_torch.agents.agent import Agent
from mex_torch.agents.reused_arrays import Shown
from mex_torch.agents.torch_state import plain_modes
from mex_torch.agents.values import start_values
from mex_torch.data.replay import Transition
from mex_torch.envs.api import blame_env, numbers_in
from mex_torch.envs.known import FiniteHorizon
from mex_torch.errors import BadData, MexError
from mex_torch.hypotheses.base import StartValues
from mex_torch.measure.regret import Measurement
from mex_torch.objective import Terms
from mex_torch.run.collect.copies import Copies, Moves
from mex_torch.run.collect.overlap import Overlap
from mex_torch.run.collect.regret_probe import RegretProbe
from mex_torch.run.collect.vector_copies import VectorCopies
from mex_torch.run.envs import Envs
from mex_torch.storage import State, bytes_as_tensor


class Episode(NamedTuple):
    """An episode that has just ended."""

    number: int  # from 1
    total_reward: float
    length: int
    achieved: float  # the discounted return, and after a time limit the value of where it was cut
    predicted: StartValues  # at its first observation, before it was played
    measured: Measurement | None


class Step(NamedTuple):
    """One step of an env, after it has been learned from."""

    number: int  # environment steps so far
    copy: int
    transition: Transition  # its action is raw
    info: dict[str, Any]
    terms: Terms | None  # of the latest update
    episode: Episode | None  # if this step ended one
    measurements: Callable[[], dict[str, float]]  # the agent's own


class _Played(NamedTuple):
    """A step that its copy has taken, and that is yet to be learned from."""

    copy: int
    transition: Transition
    info: dict[str, Any]
    totals: tuple[float, int, float]  # of its episode: the reward, the length and the discounted return


class Collector:
    """In a round, each copy steps or resets. Then the steps are learned from, one by one.

    It can be saved after any of them, so a run does not depend on where it was stopped.
    """

    def __init__(self, agent: Agent, envs: Envs, resources: ExitStack) -> None:
        self.agent, self.steps, self.episodes = agent, 0, 0
        self.longest_episode = 0  # of those that have ended
        self._is_whole = True
        if agent.settings.envs > 1 and agent.learner.schedule.holds_policy:
            raise MexError("This run learns only between episodes, so it needs one env. Drop --envs.")
        self._overlap = Overlap(agent, resources)
        self._moves: Moves = {}  # of the round in progress, which the envs have not answered
        self._played: deque[_Played] = deque()
        self._predicted: dict[int, StartValues] = {}  # by copy
        self._measured: Measurement | None = None
        self._to_retrace: State | None = None
        self._probe = RegretProbe(agent, envs.training) if isinstance(envs.training, FiniteHorizon) else None
        try:
            self.copies = (VectorCopies if envs.vector else Copies)(
                envs, agent.spaces, agent.settings, resources
            )
        except BadData as error:
            raise blame_env(error, "At the first reset") from None

    @property
    def is_whole(self) -> bool:
        """False while a step or a burst is half done, and so may not be saved."""
        return self._is_whole and not self._overlap.is_learning

    def learn_from_log(self) -> Iterator[int]:
        """It comes before the first step, and yields how many updates are left after each burst."""
        learner = self.agent.learner
        while not self.steps and learner.logged_updates_left:
            self._is_whole = False
            with plain_modes():
                learner.learn_from_log()
            self._is_whole = True
            yield learner.logged_updates_left

    def run(self, until: int) -> Iterator[Step]:
        while self.steps < until:
            if self._played:
                yield self._learn_from(self._played.popleft())
                continue
            try:
                self._play(until - self.steps)
            except BadData as error:
                taken, is_reset = (
                    self.steps + len(self._played),
                    next(iter(self._moves.values()), None) is None,
                )
                when = f"At the reset after step {taken}" if is_reset else f"At step {taken + 1}"
                raise blame_env(error, when) from None

    def _play(self, most_steps: int) -> None:
        """A copy is reset only now, so that it can be evaluated on between episodes."""
        if is_new_round := not self._moves:
            self._moves = {index: self._choose(index) for index in self.copies.due()}
        if is_new_round and self.agent.learner.has_deferred_burst:
            with self._overlap.during_round():
                self._move(most_steps)
        else:
            self._move(most_steps)

    def _move(self, most_steps: int) -> None:
        players = self.copies.players
        before = [(each.observation, each.forbidden) for each in players]
        for index, seen in self.copies.play(self._moves, most_steps):
            if (move := self._moves.pop(index)) is not None:
                (observation, forbidden), player = before[index], players[index]
                outcome = seen.reward, seen.observation, seen.terminated, seen.truncated
                transition = Transition(observation, move, *outcome, forbidden, seen.forbidden)
                totals = player.total_reward, player.length, player.discounted_return
                self._played.append(_Played(index, transition, seen.info, totals))

    def _choose(self, index: int) -> Any:
        player, learner = self.copies.players[index], self.agent.learner
        if player.is_over:
            self._predicted.pop(index, None)
            return None
        if index not in self._predicted:
            self._predicted[index] = start_values(learner, player.observation, player.forbidden)
            self._measured = self._probe.measure() if self._probe else None
        action = self.agent.act(Shown(player.observation, player.forbidden), env_index=index)
        return self.agent.spaces.actions.raw_of(action)

    def _learn_from(self, played: _Played) -> Step:
        learner, (index, transition, info, _) = self.agent.learner, played
        self._is_whole, self.steps = False, self.steps + 1
        observation, move, reward, following, terminated, truncated, forbidden, next_forbidden = transition
        before, after = Shown(observation, forbidden), Shown(following, next_forbidden)
        action = self.agent.spaces.actions.for_env(move)
        self.agent.observe(before, action, reward, after, terminated, truncated, env_index=index)
        episode = self._end_episode(played) if transition.is_last else None
        self._is_whole = True
        return Step(self.steps, index, transition, info, learner.terms, episode, learner.measurements)

    def _end_episode(self, played: _Played) -> Episode:
        learner, (index, transition, _, (total_reward, length, achieved)) = self.agent.learner, played
        self.episodes, self.longest_episode = self.episodes + 1, max(self.longest_episode, length)
        if not transition.terminated:
            self._check_truncation(length)
            if learner.runs_past_time_limits:  # so its prediction was of more than the episode
                rest = start_values(
                    learner, transition.next_observation, transition.next_forbidden, length, index
                )
                achieved += self.agent.settings.discount**length * rest.plain
        return Episode(self.episodes, total_reward, length, achieved, self._predicted[index], self._measured)

    def _check_truncation(self, length: int) -> None:
        settings = self.agent.settings
        if settings.discount == 1 and self.agent.learner.runs_past_time_limits:
            warnings.warn(
                "Values run on past a time limit, so at discount 1 they may never settle. "
                "Lower --discount, or have the env terminate.",
                stacklevel=2,
            )
        if settings.horizon != "auto" and length < (self.agent.spaces.time_limit or 0):
            warnings.warn(
                "The env truncates episodes before --horizon, by a rule of its own. Look for that limit "
                "among its arguments, and raise it with --env-kwargs.",
                stacklevel=2,
            )

    def state_dict(self) -> State:
        return {
            "agent": self.agent.state_dict(),
            "copies": self.copies.state_dict(),
            "steps": self.steps,
            "episodes": self.episodes,
            "longest_episode": self.longest_episode,
            "moves": {index: _stored(move) for index, move in self._moves.items()},
            "played": [
                [index, [*map(_stored, transition)], numbers_in(info), list(totals)]
                for index, transition, info, totals in self._played
            ],
            "predicted": {index: list(each) for index, each in self._predicted.items()},
            "probe": self._probe.state_dict() if self._probe else None,
            "measured": self._measured._asdict() if self._measured else None,
        }

    def load_state_dict(self, state: State) -> None:
        """`retrace` must follow. It is apart so that an env's error is not blamed on the checkpoint."""
        self.agent.load_state_dict(state["agent"])
        self.steps, self.episodes = state["steps"], state["episodes"]
        self.longest_episode = state["longest_episode"]
        self._predicted = {index: StartValues(*each) for index, each in state["predicted"].items()}
        if self._probe:
            self._probe.load_state_dict(state["probe"])
            self._measured = state["measured"] and Measurement(**state["measured"])
        observations, actions = self.agent.spaces.observations.dtype, self.agent.spaces.actions
        self._moves = {
            index: None if move is None else _loaded(move, actions.raw_dtype)[0]
            for index, move in state["moves"].items()
        }
        dtypes = observations, actions.raw_dtype, None, observations, None, None, np.bool_, np.bool_
        for index, fields, info, totals in state["played"]:
            transition = Transition(*map(_loaded, fields, dtypes))
            transition = transition._replace(action=transition.action[0])
            self._played.append(_Played(index, transition, dict(info), tuple(totals)))
        self._to_retrace = copy.deepcopy(state["copies"])

    def retrace(self) -> None:
        """Bring the envs back to where they were at the checkpoint, or failing that, to new episodes."""
        state, self._to_retrace = self._to_retrace, None
        try:
            lost = [] if state is None else self.copies.retrace(state)
        except BadData as error:
            raise blame_env(error, f"On the way back to step {self.steps}") from None
        waiting = {each.copy for each in self._played}
        for index in lost:
            self._moves.pop(index, None)
            if index not in waiting:
                self._predicted.pop(index, None)
                self.agent.learner.abandon_episode(index)


def _stored(value: Any) -> Any:
    return bytes_as_tensor(value.tobytes()) if isinstance(value, np.ndarray | np.generic) else value


def _loaded(stored: Any, dtype: Any) -> Any:
    return stored if stored is None or dtype is None else np.frombuffer(bytearray(stored.numpy()), dtype)

"""`mex_torch.Agent`: a learner for a loop of your own, on Gymnasium's own observations and actions."""

import copy
import io
import math
import tomllib
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space

from mex_torch import migrate, storage
from mex_torch.agents.learner import Learner
from mex_torch.agents.own_encoder import encoder_setting, make_encoder
from mex_torch.agents.policy import Policy
from mex_torch.agents.replay_size import fitting_replay_size, restored_replay_size
from mex_torch.agents.reused_arrays import ReusedArrays, Shown
from mex_torch.agents.table import agent_defaults, check_agent_name, check_plays_games
from mex_torch.agents.torch_state import check_device, plain_modes, torch_for
from mex_torch.agents.unused import unused_by_agent, warn_of_unused
from mex_torch.agents.values import ActionValues, leverage_of, usual_actions, values_of
from mex_torch.data.goal_reward import RewardFunction
from mex_torch.data.memory import fitting_in_memory
from mex_torch.data.replay import Transition
from mex_torch.errors import BadData, MexError
from mex_torch.hypotheses.base import Spaces
from mex_torch.settings import Settings, resolve
from mex_torch.settings.seeds import split_seed
from mex_torch.spaces.action_layouts import structure
from mex_torch.spaces.actions import actions_from_layout, actions_of
from mex_torch.spaces.observations import Observations
from mex_torch.spaces.outcomes import checked_flag, checked_reward
from mex_torch.spaces.seats import Seats
from mex_torch.storage import State

# The rest of the settings are the agent's own.
_OF_A_RUN = (
    *("env", "env_kwargs", "wrappers", "steps", "measure", "goal", "envs", "data", "init"),
    *("eval_every", "eval_episodes", "eval_max_steps", "checkpoint_every", "map_features"),
)
_OWN_ATTRIBUTES = {"settings", "spaces", "learner", "_reused"}


class Agent:
    """An agent that you drive: `act`, step your env, and `observe`. It needs no env and no step budget.

    `name` and `settings` are as for `mex_torch.train`. `horizon` tells it the env's time limit.
    A call that raises `MexError` for bad input changes nothing. A copy or a pickle of it is independent.
    """

    def __init__(
        self,
        name: str,
        observation_space: Space,
        action_space: Space,
        seed: int = 0,
        *,
        compute_reward: RewardFunction | None = None,
        **settings: Any,
    ) -> None:
        if of_a_run := [each for each in ("agent", *_OF_A_RUN) if each in settings]:
            raise MexError(f"{of_a_run[0]} is a setting of mex_torch.train, and not of an Agent. Drop it.")
        encoder = settings.get("encoder")
        resolved = resolve(settings | {"agent": name, "seed": seed, "encoder": encoder_setting(encoder)})
        spaces = spaces_of(observation_space, action_space, resolved, encoder)
        if "replay_size" not in settings:  # with no budget to go by, the default is what is sure to fit
            resolved = resolved.model_copy(update={"replay_size": fitting_replay_size(resolved, spaces)})
        self._set_up(resolved.model_copy(update={"steps": resolved.replay_size}), spaces)
        self.compute_reward = compute_reward
        warn_of_unused(self.settings, settings, unused_by_agent(self.learner))

    @classmethod
    def from_settings(cls, settings: Settings, spaces: Spaces, logged: int = 0) -> Self:
        """For a run, whose `steps` and `logged` transitions limit the size of the replay."""
        agent = cls.__new__(cls)
        agent._set_up(settings, spaces, budget=settings.steps + logged)
        return agent

    def _set_up(self, settings: Settings, spaces: Spaces, budget: int = 0) -> None:
        check_agent_name(settings.agent)
        check_device(settings.device)
        if Seats.of(spaces.actions):
            check_plays_games(settings)
        self.settings = settings.with_defaults(agent_defaults(settings, spaces))
        self.spaces = spaces
        with torch_for(settings), fitting_in_memory():
            sized = self.settings.model_copy(update={"steps": budget or settings.steps})
            self.learner = Learner(spaces, sized, split_seed(settings.seed).agent, budget)
        self._reused = ReusedArrays(spaces.observations, spaces.actions)

    @property
    def compute_reward(self) -> RewardFunction | None:
        """The env's, for hindsight replay. No code is saved, so set it again on an agent that was loaded."""
        return self.learner.experience.hindsight.compute_reward

    @compute_reward.setter
    def compute_reward(self, function: RewardFunction | None) -> None:
        if not (function is None or callable(function)):
            raise MexError(f"compute_reward is {type(function).__name__}. Give env.unwrapped.compute_reward.")
        self.learner.experience.hindsight.compute_reward = function

    def act(self, observation: Any, action_mask: Any = None, env_index: int = 0) -> Any:
        """The action to try, which explores. `action_mask` has a 1 for each action that is allowed.

        With several copies of the env, `env_index` says which one this is.
        """
        shown, stream = self._with_forbidden(self._shown(observation, action_mask)), self._stream(env_index)
        with torch_for(self.settings):
            action = self.learner.act(shown.record, shown.forbidden, stream)
        if shown is not observation:
            self._reused.note_action(stream, shown, action)
        return self.spaces.actions.decode(action)

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        action_mask: Any = None,
        next_action_mask: Any = None,
        env_index: int = 0,
    ) -> None:
        """Learn from one step, whoever chose its action, and make the updates that are due.

        An observation that is not that env's previous `next_observation` begins a new episode. Without
        `action_mask`, the one that `act` was given for this observation is used. If the env has since
        written over either, it learns from what `act` saw.
        """
        stream, ends = self._stream(env_index), _checked_ends(terminated, truncated)
        given = self._shown(observation, action_mask)
        following = self._with_forbidden(self._shown(next_observation, next_action_mask))
        is_copy = given is observation  # as a run's collector gives, which no env can write over
        before = given if is_copy else self._reused.before_step(stream, given, action, following, any(ends))
        before = self._with_forbidden(before)
        transition = self._transition(before, action, reward, following, ends)
        with torch_for(self.settings):
            if not is_copy:
                self._reused.note_step(stream, given, before, following, any(ends))
            self.learner.observe(transition, stream)

    def transition(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        action_mask: Any = None,
        next_action_mask: Any = None,
    ) -> Transition:
        """One logged step in the env's own terms, checked and encoded."""
        ends = _checked_ends(terminated, truncated)
        before = self._with_forbidden(self._shown(observation, action_mask))
        following = self._with_forbidden(self._shown(next_observation, next_action_mask))
        return self._transition(before, action, reward, following, ends)

    def _transition(
        self, before: Shown, action: Any, reward: Any, following: Shown, ends: tuple[bool, bool]
    ) -> Transition:
        encoded = self.spaces.actions.encode(action)
        if before.forbidden is not None and self.spaces.actions.is_among(encoded, before.forbidden):
            raise BadData(f"The action {action} is one that action_mask forbids.")
        outcome = checked_reward(reward), following.record, *ends
        return Transition(before.record, encoded, *outcome, before.forbidden, following.forbidden)

    def _shown(self, observation: Any, mask: Any) -> Shown:
        """The mask is not read yet, since the env may have written over it."""
        if type(observation) is Shown:
            return observation
        observations = self.spaces.observations
        record = observations.encode_one(observation)
        if self.settings.action_mask != "honour" or not self.spaces.actions.reads_masks:
            mask = None
        elif mask is None and not isinstance(observation, np.ndarray) and (key := observations.mask_key):
            mask = observation[key]
        return Shown(record, None, observation, mask)

    def _with_forbidden(self, shown: Shown) -> Shown:
        if shown.mask is None or shown.forbidden is not None:
            return shown
        return shown._replace(forbidden=self.spaces.actions.forbidden(shown.mask))

    def _stream(self, env_index: Any) -> int:
        if not (isinstance(env_index, int | np.integer) and env_index >= 0):
            raise MexError(f"env_index is {env_index!r}, not a whole number from 0.")
        if env_index and self.learner.schedule.holds_policy:
            raise MexError("This agent learns only between episodes, so it can follow only one env.")
        return int(env_index)

    def values(self, observation: Any, actions: Iterable[Any] | None = None) -> ActionValues:
        """The plain value, the optimism and the leverage of each action, at one observation or a batch.

        By default the actions are all the discrete ones, or a Box's centre and the ends of each of its axes.
        """
        observations, space = self.spaces.observations, self.spaces.actions
        is_batch = observations.is_batch(observation)
        records = observations.encode(observation) if is_batch else observations.encode_one(observation)
        encoded = usual_actions(space) if actions is None else np.array([*map(space.encode, actions)])
        if not (len(records) and len(encoded)):
            raise MexError("Give at least one observation and one action.")
        with torch_for(self.settings):
            arrays = *values_of(self.learner, records, encoded), leverage_of(self.learner, records, encoded)
        return ActionValues(space.decode_batch(encoded), *(each if is_batch else each[0] for each in arrays))

    def policy(self) -> Policy:
        """A snapshot of the policy without its optimism, as `mex_torch.load` gives."""
        with torch_for(self.settings):
            return self.learner.policy()

    def save(self, path: str | PathLike[str]) -> None:
        """Everything that it has learned, the replay included, in one file."""
        self.learner.check_health()
        storage.write(Path(path), "agent", self.state_dict() | {"settings": self.settings.to_toml()})

    @classmethod
    def load(cls, path: str | PathLike[str], device: str | None = None, encoder: Any = None) -> Self:
        """It goes on exactly as the saved one would have. No stored code is run, so pass any `encoder`."""
        if Path(path).is_dir():
            raise MexError(f"{path} is a folder. For the agent of a run, use mex_torch.load_agent.")
        state = migrate.read(Path(path), "agent")
        with storage.blaming(Path(path), "agent"):
            return cls.from_state_dict(state, state["settings"], device, encoder)

    @classmethod
    def from_state_dict(cls, state: State, settings_text: str, device: str | None, encoder: Any) -> Self:
        agent = cls.__new__(cls)
        agent._restore(state, settings_text, device, encoder)
        return agent

    def _restore(self, state: State, settings_text: str, device: str | None, encoder: Any) -> None:
        settings = resolve(tomllib.loads(settings_text) | ({"device": device} if device else {}))
        if bool(settings.encoder) != (encoder is not None):
            fix = "Pass its encoder again, with encoder=" if settings.encoder else "Drop encoder="
            raise MexError(f"This agent has {'an' if settings.encoder else 'no'} encoder of your own. {fix}.")
        observations, actions = Observations(state["observations"]), actions_from_layout(state["actions"])
        observations.countable = state["countable"]
        observations.dtypes = state["observation_dtypes"] or observations.dtypes
        spaces = Spaces(observations, 0, actions, state["time_limit"], make_encoder(encoder))
        size = restored_replay_size(settings, spaces, state["experience"]["replay"])
        self._set_up(settings.model_copy(update={"steps": size, "replay_size": size}), spaces)
        self.load_state_dict(state)

    def __getstate__(self) -> State:
        encoder = self.spaces.encoder
        if encoder is not None and any(
            isinstance(each, torch.jit.ScriptModule) for each in encoder.modules()
        ):
            raise MexError("torch cannot pickle this agent's TorchScript encoder. Use save and load instead.")
        return self._frozen()

    def _frozen(self) -> State:
        """The learner goes as `save` writes it, since its compiled functions point into its own memory."""
        torch.save(self.state_dict(), learned := io.BytesIO())
        return {
            "learned": learned.getvalue(),
            "settings": self.settings.to_toml(),
            "encoder": self.spaces.encoder,  # only a pattern: the learner trains a copy of it
            "compute_reward": self.compute_reward,
            "added": {name: each for name, each in vars(self).items() if name not in _OWN_ATTRIBUTES},
        }

    def __setstate__(self, frozen: State) -> None:
        with plain_modes():
            state = torch.load(io.BytesIO(frozen["learned"]), map_location="cpu", weights_only=True)
        self._restore(state, frozen["settings"], None, frozen["encoder"])
        self.compute_reward = frozen["compute_reward"]
        vars(self).update(frozen["added"])

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__setstate__(self._frozen())
        twin._reused = copy.copy(self._reused)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        for name in vars(self).keys() - _OWN_ATTRIBUTES:
            setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
        return twin

    def state_dict(self) -> State:
        with plain_modes():
            spaces, learned, acted = self.spaces, self.learner.state_dict(), self._reused.state_dict()
        return learned | {
            "observations": spaces.observations.layout,
            "observation_dtypes": spaces.observations.dtypes,
            "actions": spaces.actions.layout,
            "countable": spaces.observations.countable,
            "time_limit": spaces.time_limit,
            "acted_under": acted,
        }

    def load_state_dict(self, state: State) -> None:
        own = self.spaces.observations.layout, self.spaces.actions.layout
        if (state["observations"], state["actions"]) != own:
            raise MexError("The env's spaces differ from those this run was trained on. Use the same env.")
        with torch_for(self.settings):
            self.learner.load_state_dict(state)
        self._reused.load_state_dict(state["acted_under"])

    def can_start_from(self, state: State) -> bool:
        """The bounds of continuous actions may differ, as when a motor is made weaker."""
        is_alike = structure(state["actions"]) == structure(self.spaces.actions.layout)
        return is_alike and state["observations"] == self.spaces.observations.layout


def spaces_of(
    observation_space: Space, action_space: Space, settings: Settings, encoder: Any = None
) -> Spaces:
    """`features` is left for the learner to fill in."""
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        if not isinstance(space, Space):
            raise MexError(f"{name} is {type(space).__name__}. Give one of gymnasium.spaces.")
    observations = Observations.of(
        observation_space, math.inf if settings.encoder else settings.one_hot_limit
    )
    module = make_encoder(settings.encoder if encoder is None else encoder, split_seed(settings.seed).agent)
    time_limit = None if settings.horizon == "auto" else settings.horizon
    return Spaces(observations, 0, actions_of(action_space), time_limit, module)


def _checked_ends(terminated: Any, truncated: Any) -> tuple[bool, bool]:
    return checked_flag("terminated", terminated), checked_flag("truncated", truncated)

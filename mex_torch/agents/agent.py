"""`mex_torch.Agent`: a learner for a loop of your own, on Gymnasium's own observations and actions."""

import tomllib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space

from mex_torch import storage
from mex_torch.agents.accelerate import can_compile
from mex_torch.agents.learner import Learner
from mex_torch.agents.policy import Policy
from mex_torch.agents.table import agent_defaults, check_agent_name
from mex_torch.agents.unused import unused_by_agent, warn_of_unused
from mex_torch.data.memory import MemoryEstimate, fitting_in_memory
from mex_torch.data.replay import Transition
from mex_torch.envs.actions import DiscreteActions, actions_from_layout, actions_of
from mex_torch.envs.api import checked_flag, checked_reward
from mex_torch.envs.observations import Observations
from mex_torch.errors import MexError
from mex_torch.hypotheses.base import Spaces
from mex_torch.settings import Settings, resolve
from mex_torch.settings.seeds import split_seed
from mex_torch.storage import State

_UNCHANGED = nullcontext()

# The rest of the settings are the agent's own.
_OF_A_RUN = (
    *("env", "env_kwargs", "wrappers", "steps", "measure", "goal"),
    *("eval_every", "eval_episodes", "eval_max_steps", "checkpoint_every"),
)


class Agent:
    """An agent that you drive: `act`, step your env, and `observe`. It needs no env and no step budget.

    `name` and `settings` are as for `mex_torch.train`. `horizon` tells it the env's time limit.
    A call that raises `MexError` for bad input changes nothing.
    """

    def __init__(
        self, name: str, observation_space: Space, action_space: Space, seed: int = 0, **settings: Any
    ) -> None:
        if of_a_run := [each for each in ("agent", *_OF_A_RUN) if each in settings]:
            raise MexError(f"{of_a_run[0]} is a setting of mex_torch.train, and not of an Agent. Drop it.")
        resolved = resolve(settings | {"agent": name, "seed": seed})
        spaces = spaces_of(observation_space, action_space, resolved)
        if "replay_size" not in settings:  # with no budget to go by, the default is what is sure to fit
            size = MemoryEstimate(spaces.observations, spaces.actions, resolved).fitting(resolved.replay_size)
            resolved = resolved.model_copy(update={"replay_size": size or 1})
        self._set_up(resolved.model_copy(update={"steps": resolved.replay_size}), spaces)
        warn_of_unused(self.settings, settings, unused_by_agent(self.learner))

    @classmethod
    def from_settings(cls, settings: Settings, spaces: Spaces) -> Self:
        """For a run, whose `steps` limit the size of the replay."""
        agent = cls.__new__(cls)
        agent._set_up(settings, spaces)
        return agent

    def _set_up(self, settings: Settings, spaces: Spaces) -> None:
        check_agent_name(settings.agent)
        _check_device(settings.device)
        if settings.compile == "auto" and not can_compile(torch.device(settings.device)):
            settings = settings.model_copy(update={"compile": False})  # saved, so that resuming stays exact
        self.settings = settings.with_defaults(agent_defaults(settings, spaces))
        self.spaces = spaces
        with fitting_in_memory():
            self.learner = Learner(spaces, self.settings, split_seed(settings.seed).agent)
        self._honours_masks = settings.action_mask == "honour" and isinstance(spaces.actions, DiscreteActions)
        self._mask_key = spaces.observations.mask_key
        self._acted_under: tuple[bytes, np.ndarray] | None = None  # an observation, and its mask

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """The action to try, which explores. `action_mask` has a 1 for each action that is allowed."""
        record = self.spaces.observations.encode_one(observation)
        forbidden = self._forbidden(observation, action_mask)
        self._acted_under = None if forbidden is None else (record.tobytes(), forbidden)
        with torch_threads(self.settings.threads):
            return self.spaces.actions.decode(self.learner.act(record, forbidden))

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
    ) -> None:
        """Learn from one step, whoever chose its action, and make the updates that are due.

        An observation that is not the previous call's `next_observation` begins a new episode. Without
        `action_mask`, the one that `act` was given for this observation is used.
        """
        observations, actions = self.spaces.observations, self.spaces.actions
        record, following = observations.encode_one(observation), observations.encode_one(next_observation)
        ends = checked_flag("terminated", terminated), checked_flag("truncated", truncated)
        index, forbidden = actions.encode(action), self._forbidden(observation, action_mask)
        if forbidden is None and self._acted_under and self._acted_under[0] == record.tobytes():
            forbidden = self._acted_under[1]
        if forbidden is not None and forbidden[index]:
            raise MexError(f"The action {action} is one that action_mask forbids.")
        next_forbidden = self._forbidden(next_observation, next_action_mask, may_forbid_all=any(ends))
        transition = Transition(
            record, index, checked_reward(reward), following, *ends, forbidden, next_forbidden
        )
        self._acted_under = None
        with torch_threads(self.settings.threads):
            self.learner.observe(transition)

    def _forbidden(self, observation: Any, mask: Any, may_forbid_all: bool = False) -> np.ndarray | None:
        if mask is None and self._mask_key and not isinstance(observation, np.ndarray):
            mask = observation[self._mask_key]
        if mask is None or not self._honours_masks:
            return None
        assert isinstance(self.spaces.actions, DiscreteActions)
        return self.spaces.actions.forbidden(mask, may_forbid_all)

    def policy(self) -> Policy:
        """A snapshot of the policy without its optimism, as `mex_torch.load` gives."""
        with torch_threads(self.settings.threads):
            return self.learner.policy()

    def save(self, path: str | PathLike[str]) -> None:
        """Everything that it has learned, the replay included, in one file."""
        self.learner.check_health()
        storage.write(Path(path), "agent", self.state_dict() | {"settings": self.settings.to_toml()})

    @classmethod
    def load(cls, path: str | PathLike[str], device: str | None = None) -> Self:
        """It goes on exactly as the saved one would have. No stored code is run."""
        _, state = storage.read(Path(path), "agent")
        with storage.blaming(Path(path), "agent"):
            settings = resolve(tomllib.loads(state["settings"]) | ({"device": device} if device else {}))
            observations, actions = Observations(state["observations"]), actions_from_layout(state["actions"])
            observations.countable = state["countable"]
            agent = cls.from_settings(settings, Spaces(observations, 0, actions, state["time_limit"]))
            agent.load_state_dict(state)
            return agent

    def state_dict(self) -> State:
        spaces, acted = self.spaces, self._acted_under
        return self.learner.state_dict() | {
            "observations": spaces.observations.layout,
            "actions": spaces.actions.layout,
            "countable": spaces.observations.countable,
            "time_limit": spaces.time_limit,
            "acted_under": acted and [storage.bytes_as_tensor(acted[0]), torch.tensor(acted[1])],
        }

    def load_state_dict(self, state: State) -> None:
        if (state["observations"], state["actions"]) != (
            self.spaces.observations.layout,
            self.spaces.actions.layout,
        ):
            raise MexError("The env's spaces differ from those this run was trained on. Use the same env.")
        self.learner.load_state_dict(state)
        if acted := state["acted_under"]:
            self._acted_under = acted[0].numpy().tobytes(), acted[1].numpy().copy()


def spaces_of(observation_space: Space, action_space: Space, settings: Settings) -> Spaces:
    """`features` is left for the learner to fill in."""
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        if not isinstance(space, Space):
            raise MexError(f"{name} is {type(space).__name__}. Give one of gymnasium.spaces.")
    observations = Observations.of(observation_space, settings.one_hot_limit)
    return Spaces(
        observations, 0, actions_of(action_space), None if settings.horizon == "auto" else settings.horizon
    )


def torch_threads(count: int) -> AbstractContextManager[None]:
    """It is entered twice a step, so it does nothing where it can."""
    return _UNCHANGED if torch.get_num_threads() == count else _changing_threads(count)


@contextmanager
def _changing_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    # What torch raises depends on the backend, and on how torch was built.
    except Exception as error:
        reason = str(error).splitlines()[0]
        raise MexError(f"Device {device!r} is not available ({reason}). Use --device cpu.") from error

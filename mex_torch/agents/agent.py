"""`mex_torch.Agent`: a learner for a loop of your own, on Gymnasium's own observations and actions."""

import math
import tomllib
from collections.abc import Iterable, Iterator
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
from mex_torch.agents.own_encoder import encoder_setting, make_encoder
from mex_torch.agents.policy import Policy
from mex_torch.agents.table import agent_defaults, check_agent_name
from mex_torch.agents.unused import unused_by_agent, warn_of_unused
from mex_torch.agents.values import ActionValues, leverage_of, usual_actions, values_of
from mex_torch.data.memory import MemoryEstimate, fitting_in_memory
from mex_torch.data.replay import Transition
from mex_torch.envs.actions import actions_from_layout, actions_of
from mex_torch.envs.api import checked_flag, checked_reward
from mex_torch.envs.observations import Observations
from mex_torch.errors import BadData, MexError
from mex_torch.hypotheses.base import Spaces
from mex_torch.settings import Settings, resolve
from mex_torch.settings.seeds import split_seed
from mex_torch.storage import State

_UNCHANGED = nullcontext()

# The rest of the settings are the agent's own.
_OF_A_RUN = (
    *("env", "env_kwargs", "wrappers", "steps", "measure", "goal", "envs", "data", "init"),
    *("eval_every", "eval_episodes", "eval_max_steps", "checkpoint_every", "map_features"),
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
        encoder = settings.get("encoder")
        resolved = resolve(settings | {"agent": name, "seed": seed, "encoder": encoder_setting(encoder)})
        spaces = spaces_of(observation_space, action_space, resolved, encoder)
        if "replay_size" not in settings:  # with no budget to go by, the default is what is sure to fit
            estimate = MemoryEstimate(spaces.observations, spaces.actions, resolved)
            estimate.bytes_per_row = max(estimate.bytes_per_row, spaces.observations.dtype.itemsize)
            size = estimate.fitting(resolved.replay_size)
            resolved = resolved.model_copy(update={"replay_size": size or 1})
        self._set_up(resolved.model_copy(update={"steps": resolved.replay_size}), spaces)
        warn_of_unused(self.settings, settings, unused_by_agent(self.learner))

    @classmethod
    def from_settings(cls, settings: Settings, spaces: Spaces, logged: int = 0) -> Self:
        """For a run, whose `steps` and `logged` transitions limit the size of the replay."""
        agent = cls.__new__(cls)
        agent._set_up(settings, spaces, logged)
        return agent

    def _set_up(self, settings: Settings, spaces: Spaces, logged: int = 0) -> None:
        check_agent_name(settings.agent)
        _check_device(settings.device)
        if settings.device.startswith("cuda"):
            torch.backends.cudnn.deterministic = True  # or a run on images would not resume exactly
        if settings.compile == "auto" and not can_compile(torch.device(settings.device)):
            settings = settings.model_copy(update={"compile": False})  # saved, so that resuming stays exact
        self.settings = settings.with_defaults(agent_defaults(settings, spaces))
        self.spaces = spaces
        with fitting_in_memory():
            self.learner = Learner(
                spaces,
                self.settings.model_copy(update={"steps": settings.steps + logged}),
                split_seed(settings.seed).agent,
            )
        self._honours_masks = settings.action_mask == "honour" and spaces.actions.takes_masks
        self._mask_key = spaces.observations.mask_key
        self._acted_under: dict[int, tuple[bytes, np.ndarray]] = {}  # by stream: an observation, and its mask

    def act(self, observation: Any, action_mask: Any = None, env_index: int = 0) -> Any:
        """The action to try, which explores. `action_mask` has a 1 for each action that is allowed.

        With several copies of the env, `env_index` says which one this is.
        """
        record, stream = self.spaces.observations.encode_one(observation), self._stream(env_index)
        if (forbidden := self._forbidden(observation, action_mask)) is None:
            self._acted_under.pop(stream, None)
        else:
            self._acted_under[stream] = record.tobytes(), forbidden
        with torch_threads(self.settings.threads):
            return self.spaces.actions.decode(self.learner.act(record, forbidden, stream))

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
        `action_mask`, the one that `act` was given for this observation is used.
        """
        step = observation, action, reward, next_observation, terminated, truncated
        stream = self._stream(env_index)
        transition = self.transition(*step, action_mask, next_action_mask, self._acted_under.get(stream))
        self._acted_under.pop(stream, None)
        with torch_threads(self.settings.threads):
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
        acted_under: tuple[bytes, np.ndarray] | None = None,
    ) -> Transition:
        """One step in the env's own terms, checked and encoded."""
        observations, actions = self.spaces.observations, self.spaces.actions
        record, following = observations.encode_one(observation), observations.encode_one(next_observation)
        ends = checked_flag("terminated", terminated), checked_flag("truncated", truncated)
        encoded, forbidden = actions.encode(action), self._forbidden(observation, action_mask)
        if forbidden is None and acted_under and acted_under[0] == record.tobytes():
            forbidden = acted_under[1]
        if forbidden is not None and actions.is_among(encoded, forbidden):
            raise BadData(f"The action {action} is one that action_mask forbids.")
        next_forbidden = self._forbidden(next_observation, next_action_mask, may_forbid_all=any(ends))
        return Transition(
            record, encoded, checked_reward(reward), following, *ends, forbidden, next_forbidden
        )

    def _stream(self, env_index: Any) -> int:
        if not (isinstance(env_index, int | np.integer) and env_index >= 0):
            raise MexError(f"env_index is {env_index!r}, not a whole number from 0.")
        if env_index and self.learner.rounds.holds_policy:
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
        with torch_threads(self.settings.threads):
            arrays = *values_of(self.learner, records, encoded), leverage_of(self.learner, records, encoded)
        return ActionValues(space.decode_batch(encoded), *(each if is_batch else each[0] for each in arrays))

    def _forbidden(self, observation: Any, mask: Any, may_forbid_all: bool = False) -> np.ndarray | None:
        if mask is None and self._mask_key and not isinstance(observation, np.ndarray):
            mask = observation[self._mask_key]
        if mask is None or not self._honours_masks:
            return None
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
    def load(cls, path: str | PathLike[str], device: str | None = None, encoder: Any = None) -> Self:
        """It goes on exactly as the saved one would have. No stored code is run, so pass any `encoder`."""
        if Path(path).is_dir():
            raise MexError(f"{path} is a folder. For the agent of a run, use mex_torch.load_agent.")
        _, state = storage.read(Path(path), "agent")
        with storage.blaming(Path(path), "agent"):
            return cls.from_state_dict(state, state["settings"], device, encoder)

    @classmethod
    def from_state_dict(cls, state: State, settings_text: str, device: str | None, encoder: Any) -> Self:
        settings = resolve(tomllib.loads(settings_text) | ({"device": device} if device else {}))
        if bool(settings.encoder) != (encoder is not None):
            fix = "Pass its encoder again, with encoder=" if settings.encoder else "Drop encoder="
            raise MexError(f"This agent has {'an' if settings.encoder else 'no'} encoder of your own. {fix}.")
        observations, actions = Observations(state["observations"]), actions_from_layout(state["actions"])
        observations.countable = state["countable"]
        observations.dtypes = state["observation_dtypes"] or observations.dtypes
        spaces = Spaces(observations, 0, actions, state["time_limit"], make_encoder(encoder))
        agent = cls.from_settings(settings, spaces, logged=state["experience"]["logged"])
        agent.load_state_dict(state)
        return agent

    def state_dict(self) -> State:
        spaces, acted = self.spaces, self._acted_under.items()
        return self.learner.state_dict() | {
            "observations": spaces.observations.layout,
            "observation_dtypes": spaces.observations.dtypes,
            "actions": spaces.actions.layout,
            "countable": spaces.observations.countable,
            "time_limit": spaces.time_limit,
            "acted_under": {
                stream: [storage.bytes_as_tensor(record), torch.tensor(mask)]
                for stream, (record, mask) in acted
            },
        }

    def load_state_dict(self, state: State) -> None:
        own = self.spaces.observations.layout, self.spaces.actions.layout
        if (state["observations"], state["actions"]) != own:
            raise MexError("The env's spaces differ from those this run was trained on. Use the same env.")
        self.learner.load_state_dict(state)
        for stream, (record, mask) in state["acted_under"].items():
            self._acted_under[stream] = record.numpy().tobytes(), mask.numpy().copy()

    def can_start_from(self, state: State) -> bool:
        """The bounds of continuous actions may differ, as when a motor is made weaker."""
        stored, own = actions_from_layout(state["actions"]), self.spaces.actions
        is_alike = type(stored) is type(own) and stored.size == own.size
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

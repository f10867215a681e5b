"""All the data an agent has, served as batches in the networks' units."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.device_rows import DeviceRows
from mex_torch.data.groups import GroupIndex
from mex_torch.data.leverage import Leverage
from mex_torch.data.memory import MemoryEstimate
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Replay, Transition
from mex_torch.data.value_scale import ValueScale
from mex_torch.data.windows import WindowIndex, Windows
from mex_torch.envs.actions import Actions, DiscreteActions
from mex_torch.envs.observations import Observations
from mex_torch.settings import Settings
from mex_torch.storage import State, bytes_as_tensor
from mex_torch.tape.recording import fresh, to_device

_RECENT_STEPS = 1_000
_RARITY_CANDIDATES = 8
_REMEMBERED_STARTS = 16


class Batch(NamedTuple):
    """Observations are normalised, and rewards and `bound` are in value units.

    In an imagined batch, `reward`, `next_observation` and `discount` have an axis for heads after the first.
    """

    observation: Tensor  # [batch, features]
    action: Tensor  # [batch] indices, or [batch, action size] in [−1, 1]
    reward: Tensor  # [batch]
    next_observation: Tensor  # [batch, features]
    discount: Tensor  # [batch]; zero where the episode terminated
    leverage: Tensor  # [batch, action bins]: u(s, ·), and zero for forbidden actions
    starts: Callable[[], tuple[Tensor, Tensor | None]]  # recent first observations, and what they forbade
    data_size: int  # transitions in the replay
    horizon: float
    bound: float
    unit: float  # one value unit, in the env's rewards
    forbidden: Tensor | None = None  # [batch, actions], if the env masks actions
    next_forbidden: Tensor | None = None
    pixels: Tensor | None = None  # [batch, pixels]: the images behind `observation`, once it is encoded
    windows: Windows | None = None  # for a hypothesis with memory: the stretches that these steps are from
    more_windows: Callable[[int], Windows] | None = None  # about that many steps, none of them twice
    slot: Tensor | None = None  # [batch]: a number that stays with each transition
    group: Tensor | None = None  # [batch], for the trajectory average: the same for a round's same step
    pairs: int = 1  # the cells that the data have met, times the action bins


_FRESH_FIELDS = (
    *("observation", "action", "reward", "next_observation", "discount", "leverage"),
    *("forbidden", "next_forbidden", "slot"),
    *("data_size", "horizon", "bound", "unit", "pairs"),
)


def _is_remote(device: torch.device) -> bool:
    """Apple's GPUs share the CPU's memory, and could not scale observations that are float64."""
    return device.type not in ("cpu", "mps")


class Experience:
    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        settings: Settings,
        rng: np.random.Generator,
        in_windows: bool = False,
    ) -> None:
        self._rng = rng
        self._discounts = np.array([settings.discount, 0], np.float32)
        self.device = torch.device(settings.device)
        self._observation_dtype = observations.dtype
        self._nothing_forbidden = np.zeros(actions.size, np.bool_)
        capacity = min(settings.replay_size, settings.steps)
        bins = actions.size if isinstance(actions, DiscreteActions) else 2 * actions.size + 1
        self.memory = MemoryEstimate(observations, actions, bins, settings)
        self.memory.check(capacity)
        self.replay = Replay(capacity, observations, actions)
        self._device_rows = (
            DeviceRows(self.replay.observations, self.device) if _is_remote(self.device) else None
        )
        self._windows = WindowIndex(self.replay, settings.sequence_length) if in_windows else None
        is_averaged = settings.bellman_loss == "average"
        self._groups = GroupIndex(self.replay, settings.batch_episodes) if is_averaged else None
        self.leverage = Leverage(self.replay, observations, bins)
        self.observation_scale = ObservationScale(observations)
        self.value_scale = ValueScale(settings.discount)
        self._starts: deque[tuple[bytes, np.ndarray]] = deque(maxlen=_REMEMBERED_STARTS)
        self._episode_over = True
        self._next_redraw = 1

    def add(self, transition: Transition) -> None:
        if begins_episode := self._episode_over:
            forbidden = self._nothing_forbidden if transition.forbidden is None else transition.forbidden
            self._starts.append((transition.observation.tobytes(), forbidden))
        self._episode_over = False
        self.observation_scale.update(transition.observation)
        self.value_scale.update(transition.reward)
        if transition.terminated or transition.truncated:
            self.end_episode(bootstrapped=not transition.terminated)
        slot = self.replay.add(transition)
        if self._device_rows:
            self._device_rows.store(np.array([self.replay.state[slot], self.replay.next_state[slot]]))
        for index in (self._windows, self._groups):
            if index:
                index.add(begins_episode)
        if self.replay.added < self._next_redraw:
            self.leverage.count(slot)
        else:
            self.leverage.redraw(self.observation_scale, self._rng)
            # Each time the data grow by half, which spreads a redraw's cost evenly over the steps.
            self._next_redraw = self.replay.added + len(self.replay) // 2 + 1

    def check_memory(self) -> None:
        """The episodes so far show how many observations a full replay will hold."""
        replay = self.replay
        if replay.added < replay.capacity:
            rate = max(1.0, len(replay.observations) / len(replay))
            self.memory.check(replay.capacity, rate, self.leverage.cells)
            replay.reserve(rate)

    def end_episode(self, bootstrapped: bool) -> None:
        self._episode_over = True
        self.value_scale.end_episode(bootstrapped)

    def inputs(self, observations: np.ndarray) -> Tensor:
        """Observation records → a network's inputs."""
        return self._tensor(self.observation_scale.normalise(observations))

    @property
    def form(self) -> Hashable:
        """It changes when `sample` starts to use other tensors, and a tape of it is out of date."""
        return self.replay.masked, self._device_rows and self._device_rows.capacity

    def sample(self, size: int) -> Batch:
        index, groups = self._windows, self._groups
        if index:
            padded, scored = index.draw(size, self._rng, groups)
            slots = padded[scored]
            batch = self._batch(lambda: slots)._replace(
                windows=self._gather(index, padded, scored),
                more_windows=lambda transitions: self._gather(index, *index.spread(transitions, self._rng)),
            )
        elif groups:
            chosen = self._choose_slots(math.ceil(size / groups.size))
            slots = groups.fellows(self.replay.numbers(chosen)) % self.replay.capacity
            batch = self._batch(lambda: slots)
        else:
            return self._batch(lambda: self._choose_slots(size))
        return batch._replace(group=self._tensor(groups.labels(slots))) if groups else batch

    def _gather(self, index: WindowIndex, slots: np.ndarray, scored: np.ndarray) -> Windows:
        replay = self.replay
        rows = np.column_stack([replay.state[slots[:, 0]], replay.next_state[slots]])
        records = replay.observations.take(rows.ravel())
        if self._device_rows:
            inputs = self._device_rows.inputs(self._tensor(rows.ravel()), self.observation_scale)
        else:
            inputs = self.inputs(records)
        return Windows(
            records=records.reshape(rows.shape),
            observation=inputs.unflatten(0, rows.shape),
            action=self._tensor(replay.action[np.column_stack([(slots[:, 0] - 1) % len(replay), slots])]),
            reward=replay.reward[slots],
            terminated=replay.terminated[slots],
            step=index.step[slots],
            scored=self._tensor(scored),
        )

    def latest(self) -> Batch:
        """The newest transition alone."""
        return self._batch(lambda: self.replay.slots(np.zeros(1, np.int64)))

    def _batch(self, choose_slots: Callable[[], np.ndarray]) -> Batch:
        fields = fresh(lambda: self._fields(choose_slots()), self.device)
        batch = Batch(**dict(zip(_FRESH_FIELDS, fields, strict=True)), starts=self._start_tensors)
        if not self._device_rows:
            return batch
        rows = torch.cat([batch.observation, batch.next_observation])
        now, following = self._device_rows.inputs(rows, self.observation_scale).chunk(2)
        return batch._replace(observation=now, next_observation=following)

    def _fields(self, slots: np.ndarray) -> tuple[Any, ...]:
        """In the order of `_FRESH_FIELDS`. Observations that are on the device already go by their rows."""
        replay, values, size = self.replay, self.value_scale, len(slots)
        rows = np.concatenate([replay.state[slots], replay.next_state[slots]])
        inputs = (
            rows if self._device_rows else self.observation_scale.normalise(replay.observations.take(rows))
        )
        leverage, forbidden, next_forbidden = self.leverage.of_all_actions(slots), None, None
        if replay.masked:
            forbidden, next_forbidden = replay.forbidden(slots).swapaxes(0, 1)
            leverage[forbidden] = 0
        # A truncated episode could have gone on, so only termination stops the bootstrap.
        discount = self._discounts.take(replay.terminated[slots])
        reward = (replay.reward[slots] / values.unit).astype(np.float32)
        return (
            *(inputs[:size], replay.action[slots], reward, inputs[size:], discount, leverage),
            *(forbidden, next_forbidden, slots),
            *(len(replay), values.horizon, values.bound, values.unit, self.leverage.pairs),
        )

    def _start_tensors(self) -> tuple[Tensor, Tensor | None]:
        records, forbidden = zip(*self._starts, strict=True)
        inputs = self.inputs(np.frombuffer(bytearray().join(records), self._observation_dtype))
        return inputs, self._tensor(np.array(forbidden)) if self.replay.masked else None

    def _choose_slots(self, size: int) -> np.ndarray:
        """A quarter recent, up to a quarter rare, and the rest uniform, which is slow to notice news."""
        stored, quarter = len(self.replay), size // 4
        recent = self.replay.slots(self._rng.integers(min(stored, _RECENT_STEPS), size=quarter))
        rare_count = int(quarter * self.leverage.resolution)
        tried = rare_count * _RARITY_CANDIDATES
        uniform = self._rng.integers(stored, size=tried + size - quarter - rare_count)
        candidates = uniform[:tried].reshape(rare_count, _RARITY_CANDIDATES)
        rare = candidates[np.arange(rare_count), self.leverage.visits(candidates).argmin(axis=1)]
        return np.concatenate([recent, rare, uniform[tried:]])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)

    def state_dict(self) -> State:
        return {
            "replay": self.replay.state_dict(),
            "leverage": self.leverage.state_dict(),
            "observation_scale": self.observation_scale.state_dict(),
            "value_scale": self.value_scale.state_dict(),
            "starts": [
                [bytes_as_tensor(record), torch.tensor(forbidden)] for record, forbidden in self._starts
            ],
            "episode_over": self._episode_over,
            "next_redraw": self._next_redraw,
            "windows": self._windows.state_dict() if self._windows else None,
            "groups": self._groups.state_dict() if self._groups else None,
        }

    def load_state_dict(self, state: State) -> None:
        self.replay.load_state_dict(state["replay"])
        if self._device_rows:
            self._device_rows.reload()
        self.leverage.load_state_dict(state["leverage"])
        self.observation_scale.load_state_dict(state["observation_scale"])
        self.value_scale.load_state_dict(state["value_scale"])
        self._starts.clear()
        self._starts.extend(
            (record.numpy().tobytes(), mask.numpy().copy()) for record, mask in state["starts"]
        )
        self._episode_over = state["episode_over"]
        self._next_redraw = state["next_redraw"]
        if self._windows:
            self._windows.load_state_dict(state["windows"])
        if self._groups:
            self._groups.load_state_dict(state["groups"])

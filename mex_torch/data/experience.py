"""All the data an agent has, served as batches in the networks' units."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.device_rows import DeviceRows
from mex_torch.data.leverage import Leverage
from mex_torch.data.memory import MemoryEstimate
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Replay, Transition
from mex_torch.data.sampler import Sampler, Sequences
from mex_torch.data.value_scale import ValueScale
from mex_torch.envs.actions import Actions
from mex_torch.envs.observations import Observations
from mex_torch.settings import Settings
from mex_torch.storage import State, bytes_as_tensor

_STEPS_BETWEEN_RESERVATIONS = 100


class Windows(NamedTuple):
    """The stretches of episodes that a batch's transitions are from, padded by repeating their last step."""

    slot: Tensor  # [windows, steps]
    observation: Tensor  # [windows, steps + 1, features]
    action: Tensor  # [windows, steps + 1(, action size)]: the one before each observation
    is_first: Tensor  # [windows]: whether it begins its episode, and so has no action before it
    scored: Tensor  # [windows, steps]: neither context nor padding. These are the batch's transitions


class Batch(NamedTuple):
    """Observations are normalised, and rewards and `bound` are in value units.

    It is sampled as arrays, and an update gets it as tensors. In an imagined batch, `reward`,
    `next_observation` and `discount` have an axis for heads after the first.
    """

    observation: Tensor  # [batch, features]
    action: Tensor  # [batch] indices, or [batch, action size] in [−1, 1]
    reward: Tensor  # [batch]
    next_observation: Tensor  # [batch, features]
    discount: Tensor  # [batch]; zero where the episode terminated
    leverage: Tensor  # [batch, action bins]: u(s, ·), and zero for forbidden actions
    data_size: Tensor  # []: transitions in the replay
    horizon: Tensor  # []
    bound: Tensor  # []
    unit: Tensor  # []: one value unit, in the env's rewards
    slot: Tensor | None = None  # [batch]: a number that stays with each transition
    forbidden: Tensor | None = None  # [batch, actions], if the env masks actions
    next_forbidden: Tensor | None = None
    start_observation: Tensor | None = None  # [starts, features]: recent ones, for the literal value term
    start_forbidden: Tensor | None = None
    group: Tensor | None = None  # [batch], for the trajectory average: the same for a round's same step
    windows: Windows | None = None  # for a hypothesis with memory
    unencoded: Tensor | None = None  # [batch, ·]: the indices and pixels behind `observation`, once encoded
    extras: Any = None  # tuples of tensors that the hypothesis drew for this update, such as noise


def _is_remote(device: torch.device) -> bool:
    """Apple's GPUs share the CPU's memory, and could not scale observations that are float64."""
    return device.type not in ("cpu", "mps")


class Experience:
    """A replay, with the counts and scales that are kept up with it."""

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        settings: Settings,
        rng: np.random.Generator,
        in_windows: bool = False,
    ) -> None:
        self._settings, self._rng, self._in_windows = settings, rng, in_windows
        self._discounts = np.array([settings.discount, 0], np.float32)
        self._observation_dtype = observations.dtype
        capacity, device = min(settings.replay_size, settings.steps), torch.device(settings.device)
        self.memory = MemoryEstimate(observations, actions, settings)
        self.memory.check(capacity)
        self.replay = Replay(capacity, observations, actions, settings.discount)
        self.leverage = Leverage(self.replay, observations, actions.bins, settings)
        self.sampler = Sampler(self.replay, self.leverage, settings, rng, in_windows)
        is_on_device = _is_remote(device) and not observations.indices
        self._device_rows = DeviceRows(self.replay.observations, device) if is_on_device else None
        self.observation_scale = ObservationScale(observations, settings.feature_range)
        self.value_scale = ValueScale(settings.discount, settings.value_headroom)
        self._starts: deque[tuple[bytes, np.ndarray]] = deque(maxlen=settings.remembered_starts)
        self._next_redraw = 1

    def add(self, transition: Transition, stream: int = 0) -> None:
        replay, slot = self.replay, self.replay.added % self.replay.capacity
        episode = replay.add(transition, stream)
        if episode.steps == 1:
            forbidden = (
                np.zeros(replay.actions, np.bool_) if transition.forbidden is None else transition.forbidden
            )
            self._starts.append((transition.observation.tobytes(), forbidden))
        self.observation_scale.update(transition.observation)
        self.value_scale.update(transition, episode)
        self.sampler.add()
        if replay.added % _STEPS_BETWEEN_RESERVATIONS == 0:
            replay.reserve(self._rows_per_transition)
        if self._device_rows:
            self._device_rows.store(np.array([replay.state[slot], replay.next_state[slot]]))
        if replay.added < self._next_redraw:
            self.leverage.count(slot)
        else:
            self.leverage.redraw(self.observation_scale, self._rng)
            # Each time the data grow by half, which spreads a redraw's cost evenly over the steps.
            self._next_redraw = replay.added + len(replay) // 2 + 1

    @property
    def _rows_per_transition(self) -> float:
        return max(1.0, len(self.replay.observations) / len(self.replay))

    def check_memory(self) -> None:
        """The episodes so far show how many observations a full replay will hold."""
        if self.replay.added < self.replay.capacity:
            self.memory.check(self.replay.capacity, self._rows_per_transition, self.leverage.cells)

    def sample(self, return_steps: int = 1) -> Batch:
        """Each reward is the discounted sum of up to `return_steps`, and the next observation follows it."""
        size = self._settings.batch_size
        if not self._in_windows:
            return self._batch(self.sampler.steps(size, return_steps))
        windows = self.sampler.windows(size)
        scored = windows.slots[windows.scored][:, None]
        return self._batch(Sequences(scored, scored >= 0))._replace(windows=self._windows(windows))

    def latest(self) -> Batch:
        """The newest transition alone."""
        return self._batch(
            Sequences(self.replay.slots(np.zeros((1, 1), np.int64)), np.ones((1, 1), np.bool_))
        )

    def rows_of(self, slots: np.ndarray) -> np.ndarray:
        """[sequences, steps] → [sequences, steps + 1]: their observations' rows in the replay's table."""
        return np.column_stack([self.replay.state[slots[:, 0]], self.replay.next_state[slots]])

    def _inputs(self, rows: np.ndarray) -> Any:
        if self._device_rows:
            return self._device_rows.inputs(rows, self.observation_scale)
        return self.observation_scale.normalise(self.replay.observations.take(rows))

    def _batch(self, sequences: Sequences) -> Batch:
        replay, values = self.replay, self.value_scale
        slots, last = sequences.slots[:, 0], sequences.slots[:, -1]
        inputs = self._inputs(np.concatenate([replay.state[slots], replay.next_state[last]]))
        # A truncated episode could have gone on, so only termination stops the bootstrap.
        reward, discount = replay.reward[slots], self._discounts.take(replay.terminated[last])
        if sequences.slots.shape[1] > 1:
            weights = replay.discount ** np.arange(sequences.slots.shape[1])
            reward = (replay.reward[sequences.slots] * sequences.scored) @ weights
            discount = discount * weights[sequences.scored.sum(axis=1) - 1].astype(np.float32)
        fields: dict[str, Any] = {
            "observation": inputs[: len(slots)],
            "action": replay.action[slots],
            "reward": (reward / values.unit).astype(np.float32),
            "next_observation": inputs[len(slots) :],
            "discount": discount,
            "leverage": self.leverage.of_all_actions(slots),
            "data_size": np.float64(len(replay)),
            "horizon": np.float64(values.horizon),
            "bound": np.float64(values.bound),
            "unit": np.float64(values.unit),
            "slot": slots,
            "group": self.sampler.group_labels(slots),
        }
        if replay.masked:
            fields |= {"forbidden": replay.forbidden(slots, 0), "next_forbidden": replay.forbidden(last, 1)}
            fields["leverage"][fields["forbidden"]] = 0
        if self._settings.value_term == "literal":
            fields |= self._start_fields()
        return Batch(**fields)

    def _start_fields(self) -> dict[str, Any]:
        """Until there are enough, they repeat, so that the shape is fixed."""
        starts = [
            self._starts[index % len(self._starts)] for index in range(self._settings.remembered_starts)
        ]
        records = np.frombuffer(bytearray().join(record for record, _ in starts), self._observation_dtype)
        forbidden = np.array([mask for _, mask in starts]) if self.replay.masked else None
        return {"start_observation": self.observation_scale.normalise(records), "start_forbidden": forbidden}

    def _windows(self, windows: Sequences) -> Windows:
        replay, slots, rows = self.replay, windows.slots, self.rows_of(windows.slots)
        before, _ = replay.episodes.back(slots[:, 0], 1)
        fields: tuple[Any, ...] = (
            slots,
            self._inputs(rows.ravel()).reshape(*rows.shape, -1),
            replay.action[np.column_stack([before, slots])],
            replay.step[slots[:, 0]] == 0,
            windows.scored,
        )
        return Windows(*fields)

    def state_dict(self) -> State:
        return {
            "replay": self.replay.state_dict(),
            "leverage": self.leverage.state_dict(),
            "observation_scale": self.observation_scale.state_dict(),
            "value_scale": self.value_scale.state_dict(),
            "starts": [
                [bytes_as_tensor(record), torch.tensor(forbidden)] for record, forbidden in self._starts
            ],
            "next_redraw": self._next_redraw,
        }

    def load_state_dict(self, state: State) -> None:
        self.replay.load_state_dict(state["replay"])
        self.sampler.rebuild()
        if self._device_rows:
            self._device_rows.reload()
        self.leverage.load_state_dict(state["leverage"])
        self.observation_scale.load_state_dict(state["observation_scale"])
        self.value_scale.load_state_dict(state["value_scale"])
        self._starts.extend(
            (record.numpy().tobytes(), mask.numpy().copy()) for record, mask in state["starts"]
        )
        self._next_redraw = state["next_redraw"]

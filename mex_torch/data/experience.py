"""All the data an agent has, served as batches in the networks' units."""

from collections import deque
from collections.abc import Iterator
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
_NUMBERS_DRAWN_AT_ONCE = 2**17  # more would not stay in the processor's cache


class Windows(NamedTuple):
    """The stretches of episodes that a batch's transitions are from, padded by repeating their last step."""

    slot: Tensor  # [windows, steps]
    observation: Tensor  # [windows, steps + 1, features]
    action: Tensor  # [windows, steps + 1(, action size)]: the one before each observation
    is_first: Tensor  # [windows]: whether it begins its episode, and so has no action before it
    scored: Tensor  # [windows, steps]: neither context nor padding
    places: Tensor  # [batch]: where each of the batch's transitions is, as window × steps + step

    def pick(self, by_step: Tensor) -> Tensor:
        """[windows, steps, ·] → [batch, ·]."""
        return by_step.flatten(end_dim=1).index_select(0, self.places)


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
    pairs: Tensor | None = None  # []: the states and actions that leverage tells apart
    slot: Tensor | None = None  # [batch]: a number that stays with each transition
    forbidden: Tensor | None = None  # [batch, actions], if the env masks actions
    next_forbidden: Tensor | None = None
    start_observation: Tensor | None = None  # [starts, features]: recent ones, for the literal value term
    start_forbidden: Tensor | None = None
    group: Tensor | None = None  # [batch], for the trajectory average: the same for a round's same step
    windows: Windows | None = None  # for a hypothesis with memory
    unencoded: Tensor | None = None  # [batch, ·]: the indices and pixels behind `observation`, once encoded
    extras: Any = None  # tuples of tensors that the hypothesis drew for this update, such as noise


# The fields that have no axis for the batch.
_SHARED = {"data_size", "horizon", "bound", "unit", "pairs", "start_observation", "start_forbidden"}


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
        self._settings, self.rng, self._in_windows = settings, rng, in_windows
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
        self.counted = 0  # the transitions that the observation scale and the leverage have taken in
        numbers = settings.batch_size * (observations.features + observations.pixels + actions.bins)
        self._batches_at_once = max(1, _NUMBERS_DRAWN_AT_ONCE // numbers)

    def add(self, transition: Transition, stream: int = 0) -> None:
        """`catch_up` must follow before any batch is drawn, and before the replay has gone round once."""
        replay = self.replay
        episode = replay.add(transition, stream)
        if episode.steps == 1:
            forbidden = (
                np.zeros(replay.actions, np.bool_) if transition.forbidden is None else transition.forbidden
            )
            self._starts.append((transition.observation.tobytes(), forbidden))
        self.value_scale.update(transition, episode)
        self.sampler.add()
        if replay.added % _STEPS_BETWEEN_RESERVATIONS == 0:
            replay.reserve(self._rows_per_transition)

    def catch_up(self) -> None:
        """Takes the new transitions into the scale and the counts. Many cost little more than one."""
        replay = self.replay
        if self.counted == replay.added:
            return
        numbers, self.counted = np.arange(self.counted, replay.added), replay.added
        slots = numbers % replay.capacity
        self.observation_scale.update(replay.observations.take(replay.state[slots]))
        if self._device_rows:
            self._device_rows.store(np.union1d(replay.state[slots], replay.next_state[slots]))
        if replay.added < self._next_redraw:
            self.leverage.count(numbers)
        else:
            self.leverage.redraw(self.observation_scale, self.rng)
            # Each time the data grow by half, which spreads a redraw's cost evenly over the steps.
            self._next_redraw = replay.added + len(replay) // 2 + 1

    @property
    def _rows_per_transition(self) -> float:
        return max(1.0, len(self.replay.observations) / len(self.replay))

    def check_memory(self) -> None:
        """The episodes so far show how many observations a full replay will hold."""
        if self.replay.added < self.replay.capacity:
            self.memory.check(self.replay.capacity, self._rows_per_transition, self.leverage.cells)

    def batches(self, count: int, return_steps: int = 1, padded: bool = False) -> Iterator[Batch]:
        """Each reward is the discounted sum of up to `return_steps`, and the next observation follows it.

        With `padded`, a batch of windows has `batch_size` of their scored transitions, and a recurring shape.
        """
        size, sampler = self._settings.batch_size, self.sampler
        if self._in_windows:
            yield from (self._window_batch(padded and sampler.has_fixed_shapes) for _ in range(count))
        elif not sampler.has_fixed_shapes:
            yield from (self._batch(sampler.steps(size, return_steps)) for _ in range(count))
        else:
            for first in range(0, count, self._batches_at_once):
                together = min(count - first, self._batches_at_once)
                joined = self._batch(sampler.steps(size, return_steps, together))
                columns = (
                    [each] * together
                    if name in _SHARED or each is None
                    else each.reshape(together, size, *each.shape[1:])
                    for name, each in joined._asdict().items()
                )
                yield from map(Batch._make, zip(*columns, strict=True))

    def _window_batch(self, padded: bool) -> Batch:
        size = self._settings.batch_size
        windows = self.sampler.windows(size, padded=padded)
        index = np.flatnonzero(windows.scored)
        if padded:  # evenly spaced from a random start, so that each is as likely as the next
            index = index[(np.arange(size) * len(index) + self.rng.integers(len(index))) // size]
        slots = windows.slots.ravel()[index, None]
        return self._batch(Sequences(slots, slots >= 0))._replace(windows=self._windows(windows, index))

    def latest(self) -> Batch:
        """The newest transition alone, with no leverage."""
        slots = self.replay.slots(np.zeros((1, 1), np.int64))
        return self._batch(Sequences(slots, slots >= 0), is_counted=False)

    def rows_of(self, slots: np.ndarray) -> np.ndarray:
        """[sequences, steps] → [sequences, steps + 1]: their observations' rows in the replay's table."""
        return np.column_stack([self.replay.state[slots[:, 0]], self.replay.next_state[slots]])

    def _inputs(self, rows: np.ndarray, is_counted: bool = True) -> Any:
        if self._device_rows and is_counted:
            return self._device_rows.inputs(rows, self.observation_scale)
        return self.observation_scale.normalise(self.replay.observations.take(rows))

    def _batch(self, sequences: Sequences, is_counted: bool = True) -> Batch:
        replay, values = self.replay, self.value_scale
        slots, last = sequences.slots[:, 0], sequences.slots[:, -1]
        inputs = self._inputs(np.concatenate([replay.state[slots], replay.next_state[last]]), is_counted)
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
            "leverage": self.leverage.of_all_actions(slots)
            if is_counted
            else np.zeros((1, replay.actions), np.float32),
            "data_size": np.float64(len(replay)),
            "horizon": np.float64(values.horizon),
            "bound": np.float64(values.bound),
            "unit": np.float64(values.unit),
            "pairs": np.float64(self.leverage.pairs),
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

    def _windows(self, windows: Sequences, index: np.ndarray) -> Windows:
        replay, slots, rows = self.replay, windows.slots, self.rows_of(windows.slots)
        before, _ = replay.episodes.back(slots[:, 0], 1)
        fields: tuple[Any, ...] = (
            slots,
            self._inputs(rows.ravel()).reshape(*rows.shape, -1),
            replay.action[np.column_stack([before, slots])],
            replay.step[slots[:, 0]] == 0,
            windows.scored,
            index,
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
            "counted": self.counted,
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
        self._next_redraw, self.counted = state["next_redraw"], state["counted"]

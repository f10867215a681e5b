"""All the data an agent has, served as batches in the networks' units."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mex_torch.data.batch import Batch, Later, Windows
from mex_torch.data.counted_replay import CountedReplay
from mex_torch.data.device_rows import DeviceRows
from mex_torch.data.observation_table import ObservationTable
from mex_torch.data.one_hot_rows import OneHotRows
from mex_torch.data.replay import Episode, Transition
from mex_torch.data.sampler import Sampler, Sequences
from mex_torch.envs.actions import Actions
from mex_torch.envs.observations import Observations
from mex_torch.settings import Settings
from mex_torch.storage import State, bytes_as_tensor

_NUMBERS_DRAWN_AT_ONCE = 2**17  # more would not stay in the processor's cache


# The fields that have no axis for the batch.
_SHARED = {
    "data_size",
    "horizon",
    "bound",
    "unit",
    "knee",
    "ceiling",
    "worst",
    "has_terminated",
    "pairs",
    "annealing",
    "optimism_discount",
    "is_noiseless",
    "start_observation",
    "start_forbidden",
}


def _split(joined: Any, count: int) -> Iterator[Any]:
    """A batch, or its later steps, into `count` equal ones."""

    def parts(name: str, field: Any) -> Any:
        if field is None or name in _SHARED:
            return [field] * count
        return _split(field, count) if name == "later" else field.reshape(count, -1, *field.shape[1:])

    return map(joined._make, zip(*map(parts, joined._fields, joined), strict=True))


def _is_remote(device: torch.device) -> bool:
    """Apple's GPUs share the CPU's memory, and could not scale observations that are float64."""
    return device.type not in ("cpu", "mps")


class Experience(CountedReplay):
    """A counted replay that batches are drawn from."""

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        settings: Settings,
        rng: np.random.Generator,
        in_windows: bool = False,
    ) -> None:
        super().__init__(observations, actions, settings, rng, has_memory=in_windows)
        self._in_windows, self._observation_dtype = in_windows, observations.dtype
        self._discounts = np.array([settings.discount, 0], np.float32)
        self.sampler = Sampler(self.replay, self.leverage, self.guidance, settings, rng, in_windows)
        device = torch.device(settings.device)
        table, self._device_rows = self.replay.observations, None
        if _is_remote(device) and not observations.indices and isinstance(table, ObservationTable):
            self._device_rows = DeviceRows(table, device)
        self._one_hot = OneHotRows(self.replay.observations, observations, self.replay.most_rows)
        self._one_hot.is_usable &= not settings.encoder
        self._starts: deque[tuple[bytes, np.ndarray]] = deque(maxlen=settings.remembered_starts)
        self._width = observations.features + observations.pixels + actions.bins  # of a batch's row

    def add(self, transition: Transition, stream: int = 0) -> Episode:
        episode = super().add(transition, stream)
        if episode.steps == 1:
            forbidden = transition.forbidden
            forbidden = np.zeros(self.replay.actions, np.bool_) if forbidden is None else forbidden
            self._starts.append((transition.observation.tobytes(), forbidden))
        self.sampler.add()
        return episode

    def catch_up(self) -> None:
        if self._device_rows:
            self._device_rows.store(self._rows_between(self.counted, self.replay.added))
        if self._one_hot.is_usable:
            self._one_hot.store(self._rows_between(self.counted, self.replay.added))
        super().catch_up()

    def _rows_between(self, first: int, end: int) -> np.ndarray:
        """Of the observations of the transitions with those numbers."""
        slots = np.arange(first, end) % self.replay.capacity
        return np.union1d(self.replay.state[slots], self.replay.next_state[slots])

    def batches(
        self, count: int, return_steps: int = 1, padded: bool = False, sparse: bool = False
    ) -> Iterator[Batch]:
        """Each transition comes with up to `return_steps − 1` later ones, unless the loss is by groups.

        With `padded`, a batch of windows has `batch_size` of their scored transitions, and a recurring shape.
        With `sparse`, wide one-hot observations may come as the places of their ones, which an `MLP` takes.
        """
        size, sampler = self._settings.batch_size, self.sampler
        return_steps = return_steps if sampler.has_fixed_shapes else 1
        if self._in_windows:
            yield from (
                self._window_batch(return_steps, padded and sampler.has_fixed_shapes) for _ in range(count)
            )
        elif not sampler.has_fixed_shapes:
            yield from (self._batch(sampler.steps(size)) for _ in range(count))
        else:
            sparse = sparse and self._one_hot.is_usable
            at_once = max(
                1, _NUMBERS_DRAWN_AT_ONCE // (size * (self.replay.actions if sparse else self._width))
            )
            for first in range(0, count, at_once):
                together = min(count - first, at_once)
                yield from _split(
                    self._batch(sampler.steps(size, return_steps, together), sparse=sparse), together
                )

    def _window_batch(self, return_steps: int, padded: bool) -> Batch:
        size = self._settings.batch_size
        windows = self.sampler.windows(size, padded=padded)
        is_first = self.replay.step[windows.slots[:, 0]] == 0
        if not self.replay.episodes_ended:
            # A saved policy begins with an empty memory, which an endless env would show only once.
            is_first[-1] = True
            windows.scored[-1, : windows.scored[-1].argmax()] = True
        places, width = np.flatnonzero(windows.scored), windows.slots.shape[1]
        if padded:  # evenly spaced from a random start, so that each is as likely as the next
            places = places[(np.arange(size) * len(places) + self.rng.integers(len(places))) // size]
        window, step = np.divmod(places[:, None], width)
        steps = step + np.arange(return_steps)
        within = window, steps.clip(max=width - 1)
        batch = self._batch(Sequences(windows.slots[within], windows.scored[within] & (steps < width)))
        return batch._replace(windows=self._windows(windows, is_first, window * width + within[1]))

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

    def _batch(self, sequences: Sequences, is_counted: bool = True, sparse: bool = False) -> Batch:
        replay, values, path, slots = self.replay, self.value_scale, sequences.slots, sequences.slots[:, 0]
        rows = self.rows_of(path)
        inputs = self._one_hot.places[rows] if sparse else self._inputs(rows.ravel(), is_counted)
        inputs = inputs.reshape(*rows.shape, -1)
        # A truncated episode could have gone on, so only termination stops the bootstrap.
        actions, terminated = replay.action.take(path, axis=0), replay.terminated.take(path)
        discounts, forbidden = (
            self._discounts.take(terminated),
            replay.forbidden(path, 1) if replay.masked else None,
        )
        rewards = values.centred(replay.reward.take(path), terminated)
        if self.uses_leverage and values is self.robust_scale:
            rewards = self.guidance.with_cheaper_effort(rewards, terminated)
        rewards = (np.maximum(rewards, values.reward_floor) / values.unit).astype(np.float32)
        fields: dict[str, Any] = {
            "observation": inputs[:, 0],
            "action": actions[:, 0],
            "reward": rewards[:, 0],
            "next_observation": inputs[:, 1],
            "discount": discounts[:, 0],
            "leverage": self._leverage_at(slots) if is_counted else np.zeros((1, replay.actions), np.float32),
            "data_size": np.float64(len(replay)),
            "horizon": np.float64(values.horizon),
            "bound": np.float64(values.bound),
            "unit": np.float64(values.unit),
            "knee": np.float64(self.robust_scale.knee),
            "ceiling": np.float64(self.robust_scale.ceiling),
            "worst": np.float64(self.robust_scale.worst),
            "has_terminated": np.bool_(self.robust_scale.has_terminated),
            "pairs": np.float64(self.leverage.pairs),
            "annealing": np.float32(self._annealing),
            "slot": slots,
            "group": self.sampler.group_labels(slots),
        }
        if self.counts_within_episodes:
            fields["optimism_discount"] = np.float32(self._settings.episodic_discount)
        if self.noise_is_costly:
            fields["is_noiseless"] = np.True_
        if self.follows_demonstrations:
            fields["is_imitated"] = slots < self.logged
        if path.shape[1] > 1:
            columns: tuple[Any, ...] = actions, rewards, inputs[:, 1:], discounts, sequences.scored, forbidden
            fields["later"] = Later._make(each if each is None else each[:, 1:] for each in columns)
        if forbidden is not None:
            fields |= {"forbidden": replay.forbidden(slots, 0), "next_forbidden": forbidden[:, 0]}
            if actions.ndim == 2:  # each is a bin
                fields["leverage"][fields["forbidden"]] = 0
        if self._settings.value_term == "literal":
            fields |= self._start_fields()
        return Batch(**fields)

    def _leverage_at(self, slots: np.ndarray) -> np.ndarray:
        return (self.episodic if self.counts_within_episodes else self.leverage).of_all_actions(slots)

    @property
    def _annealing(self) -> float:
        """Adam's noise must fall as evidence grows, or it topples a good policy."""
        if self.value_scale is not self.robust_scale:  # these classes keep changing what they fit
            return 1.0
        return float((1 + self.guidance.steps / self._settings.annealing_steps) ** -0.5)

    def _start_fields(self) -> dict[str, Any]:
        """Until there are enough, they repeat, so that the shape is fixed."""
        starts = [
            self._starts[index % len(self._starts)] for index in range(self._settings.remembered_starts)
        ]
        records = np.frombuffer(bytearray().join(record for record, _ in starts), self._observation_dtype)
        forbidden = np.array([mask for _, mask in starts]) if self.replay.masked else None
        return {"start_observation": self.observation_scale.normalise(records), "start_forbidden": forbidden}

    def _windows(self, windows: Sequences, is_first: np.ndarray, places: np.ndarray) -> Windows:
        replay, slots, rows = self.replay, windows.slots, self.rows_of(windows.slots)
        before, _ = replay.episodes.back(slots[:, 0], 1)
        fields: tuple[Any, ...] = (
            slots,
            self._inputs(rows.ravel()).reshape(*rows.shape, -1),
            replay.action[np.column_stack([before, slots])],
            is_first,
            windows.scored,
            places,
        )
        return Windows(*fields)

    def state_dict(self) -> State:
        starts = [[bytes_as_tensor(record), torch.tensor(forbidden)] for record, forbidden in self._starts]
        return super().state_dict() | {"starts": starts, "is_one_hot": self._one_hot.is_usable}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.sampler.rebuild()
        if self._device_rows:
            self._device_rows.reload()
        self._one_hot.is_usable &= state["is_one_hot"]
        self._one_hot.store(self._rows_between(self.replay.oldest, self.counted))
        self._starts.extend(
            (record.numpy().tobytes(), mask.numpy().copy()) for record, mask in state["starts"]
        )

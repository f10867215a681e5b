"""Building batches, in the networks' units, from an agent's data."""

import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch

from mex_torch.data.batch import Batch, Later, Units, Windows, split
from mex_torch.data.choices import choices
from mex_torch.data.device_rows import DeviceRows
from mex_torch.data.hindsight import Hindsight
from mex_torch.data.observation_table import ObservationTable
from mex_torch.data.one_hot_rows import OneHotRows
from mex_torch.data.replay import Replay, Transition
from mex_torch.data.sampler import Sampler, Sequences
from mex_torch.data.scales import Scales
from mex_torch.explore import Leverage, Search
from mex_torch.settings import Settings
from mex_torch.spaces.actions import Actions
from mex_torch.spaces.observations import Observations
from mex_torch.storage import State, bytes_as_tensor

_NUMBERS_DRAWN_AT_ONCE = 2**17  # more would not stay in the processor's cache


def _is_remote(device: torch.device) -> bool:
    """Apple's GPUs share the CPU's memory, and could not scale observations that are float64."""
    return device.type not in ("cpu", "mps")


class Data(Protocol):
    """What batches are made from. `Experience` has it all."""

    replay: Replay
    hindsight: Hindsight
    scales: Scales
    leverage: Leverage
    search: Search
    sampler: Sampler
    rng: np.random.Generator
    logged: int
    counted: int

    @property
    def units(self) -> Units: ...

    @property
    def trust(self) -> float: ...

    @property
    def counts_within_episodes(self) -> bool: ...


class Batches:
    """It keeps the observations in the forms that are quickest to draw, and the latest first states."""

    def __init__(
        self,
        data: Data,
        observations: Observations,
        actions: Actions,
        settings: Settings,
        in_windows: bool,
    ) -> None:
        self._data: Data = weakref.proxy(data)  # a cycle would keep a dropped agent's replay in memory
        self._settings = settings
        self._in_windows, self._observation_dtype = in_windows, observations.dtype
        device = torch.device(settings.device)
        table, self._device_rows = data.replay.observations, None
        if _is_remote(device) and not observations.indices and isinstance(table, ObservationTable):
            self._device_rows = DeviceRows(table, device)
        self._one_hot = OneHotRows(data.replay.observations, observations, data.replay.most_rows)
        self._one_hot.is_usable &= not settings.encoder
        self._starts: deque[tuple[bytes, np.ndarray]] = deque(maxlen=settings.remembered_starts)
        self._width = observations.features + observations.pixels + actions.bins  # of a batch's row

    def add_start(self, transition: Transition) -> None:
        forbidden = transition.forbidden
        forbidden = np.zeros(self._data.replay.actions, np.bool_) if forbidden is None else forbidden
        self._starts.append((transition.observation.tobytes(), forbidden))

    def store(self, first: int, end: int) -> None:
        """Takes in the transitions with those numbers."""
        if self._device_rows:
            self._device_rows.store(self._rows_between(first, end))
        if self._one_hot.is_usable:
            self._one_hot.store(self._rows_between(first, end))

    def _rows_between(self, first: int, end: int) -> np.ndarray:
        """Of the observations of the transitions with those numbers."""
        slots = np.arange(first, end) % self._data.replay.capacity
        return np.union1d(self._data.replay.state[slots], self._data.replay.next_state[slots])

    def __call__(
        self,
        count: int,
        return_steps: int = 1,
        padded: bool = False,
        sparse: bool = False,
        lists_actions: bool = False,
    ) -> Iterator[Batch]:
        """Each transition comes with up to `return_steps − 1` later ones, unless the loss is by groups.

        With `padded`, a batch of windows has `batch_size` of their scored transitions, and a recurring shape.
        With `sparse`, wide one-hot observations may come as the places of their ones, which an `MLP` takes.
        With `lists_actions`, a batch in which few actions are allowed has `options`.
        """
        size, sampler, rarity = self._settings.batch_size, self._data.sampler, self._data.search.strength
        return_steps = return_steps if sampler.has_fixed_shapes else 1
        if self._in_windows:
            yield from (
                self._window_batch(return_steps, padded and sampler.has_fixed_shapes, lists_actions)
                for _ in range(count)
            )
        elif not sampler.has_fixed_shapes:
            yield from (
                self._batch(sampler.steps(size, rarity=rarity), lists_actions=lists_actions)
                for _ in range(count)
            )
        else:
            sparse = sparse and self._one_hot.is_usable and not self._data.scales.relabels
            at_once = max(
                1, _NUMBERS_DRAWN_AT_ONCE // (size * (self._data.replay.actions if sparse else self._width))
            )
            for first in range(0, count, at_once):
                together = min(count - first, at_once)
                yield from split(
                    self._batch(
                        sampler.steps(size, return_steps, together, rarity),
                        sparse=sparse,
                        lists_actions=lists_actions,
                    ),
                    together,
                )

    def _window_batch(self, return_steps: int, padded: bool, lists_actions: bool) -> Batch:
        size = self._settings.batch_size
        windows = self._data.sampler.windows(size, padded=padded)
        is_first = self._data.replay.step[windows.slots[:, 0]] == 0
        if not self._data.replay.episodes_ended:
            # A saved policy begins with an empty memory, which an endless env would show only once.
            is_first[-1] = True
            windows.scored[-1, : windows.scored[-1].argmax()] = True
        places, width = np.flatnonzero(windows.scored), windows.slots.shape[1]
        if padded:  # evenly spaced from a random start, so that each is as likely as the next
            places = places[(np.arange(size) * len(places) + self._data.rng.integers(len(places))) // size]
        goals = self._goals(windows.slots[np.arange(len(is_first)), windows.scored.argmax(axis=1)])
        window, step = np.divmod(places[:, None], width)
        steps = step + np.arange(return_steps)
        within = window, steps.clip(max=width - 1)
        batch = self._batch(
            Sequences(windows.slots[within], windows.scored[within] & (steps < width)),
            lists_actions=lists_actions,
            goals=None if goals is None else goals[window[:, 0]],
        )
        return batch._replace(windows=self._windows(windows, is_first, window * width + within[1], goals))

    def latest(self) -> Batch:
        """The newest transition alone, with no leverage."""
        slots = self._data.replay.slots(np.zeros((1, 1), np.int64))
        return self._batch(Sequences(slots, slots >= 0), is_counted=False)

    def _goals(self, slots: np.ndarray) -> np.ndarray | None:
        return self._data.hindsight.draw(slots, self._data.rng) if self._data.scales.relabels else None

    def _inputs(self, rows: np.ndarray, goals: np.ndarray | None, is_counted: bool = True) -> Any:
        """[sequences, steps] → [sequences, steps, ·]."""
        scale = self._data.scales.observations
        inputs: Any
        if goals is not None:
            inputs = scale.normalise(self._data.hindsight.records(rows, goals))
        elif self._device_rows and is_counted:
            inputs = self._device_rows.inputs(rows.ravel(), scale)
        else:
            inputs = scale.normalise(self._data.replay.observations.take(rows.ravel()))
        return inputs.reshape(*rows.shape, -1)

    def _batch(
        self,
        sequences: Sequences,
        is_counted: bool = True,
        sparse: bool = False,
        lists_actions: bool = False,
        goals: np.ndarray | None = None,
    ) -> Batch:
        replay, config, path, slots = (
            self._data.replay,
            self._settings,
            sequences.slots,
            sequences.slots[:, 0],
        )
        rows, goals = (
            self._data.replay.rows_of(path),
            self._goals(slots) if goals is None and is_counted else goals,
        )
        inputs = self._one_hot.places[rows][..., None] if sparse else self._inputs(rows, goals, is_counted)
        rewards, discounts = (each.astype(np.float32) for each in self._data.scales.outcomes(path, goals))
        actions, forbidden, next_forbidden, options = choices(replay, path, discounts > 0, lists_actions)
        leverage = np.zeros((1, replay.actions), np.float32)
        if is_counted:
            leverage = self._data.leverage.at(slots, options and options[0])
            leverage *= self._data.search.weight * (self._data.search.strength if actions.ndim == 2 else 1)
        if forbidden is not None and actions.ndim == 2:  # each is a bin
            leverage[forbidden] = 0
        fields: dict[str, Any] = {
            "observation": inputs[:, 0],
            "action": actions[:, 0],
            "reward": rewards[:, 0],
            "next_observation": inputs[:, 1],
            "discount": discounts[:, 0],
            "terminated": replay.terminated.take(slots),
            "leverage": leverage,
            "slot": slots,
            "is_logged": ((replay.oldest <= slots) & (slots < self._data.logged)).astype(np.float32),
            "trust": np.float32(self._data.trust),
            "units": self._data.units,
            "data_size": np.float64(len(replay)),
            "pairs": np.float64(self._data.leverage.pairs),
            "optimism_discount": np.float32(
                config.episodic_discount if self._data.counts_within_episodes else 1
            ),
            "forbidden": forbidden,
            "next_forbidden": None if next_forbidden is None else next_forbidden[:, 0],
            "options": options,
            "group": self._data.sampler.group_labels(slots),
        }
        if path.shape[1] > 1:
            columns: tuple[Any, ...] = (
                actions,
                rewards,
                inputs[:, 1:],
                discounts,
                sequences.scored,
                next_forbidden,
            )
            fields["later"] = Later._make(each if each is None else each[:, 1:] for each in columns)
        if config.value_term == "literal":
            fields |= self._start_fields()
        return Batch(**fields)

    def _start_fields(self) -> dict[str, Any]:
        """Until there are enough, they repeat, so that the shape is fixed."""
        starts = [
            self._starts[index % len(self._starts)] for index in range(self._settings.remembered_starts)
        ]
        records = np.frombuffer(bytearray().join(record for record, _ in starts), self._observation_dtype)
        forbidden = np.array([mask for _, mask in starts]) if self._data.replay.masked else None
        return {
            "start_observation": self._data.scales.observations.normalise(records),
            "start_forbidden": forbidden,
        }

    def _windows(
        self, windows: Sequences, is_first: np.ndarray, places: np.ndarray, goals: np.ndarray | None
    ) -> Windows:
        replay, slots, rows = self._data.replay, windows.slots, self._data.replay.rows_of(windows.slots)
        before, _ = replay.episodes.back(slots[:, 0], 1)
        fields: tuple[Any, ...] = (
            slots,
            self._inputs(rows, goals),
            replay.action[np.column_stack([before, slots])],
            is_first,
            windows.scored,
            places,
        )
        return Windows(*fields)

    def state_dict(self) -> State:
        starts = [[bytes_as_tensor(record), torch.tensor(forbidden)] for record, forbidden in self._starts]
        return {"starts": starts, "is_one_hot": self._one_hot.is_usable}

    def load_state_dict(self, state: State) -> None:
        """It comes after the replay's."""
        if self._device_rows:
            self._device_rows.reload()
        self._one_hot.is_usable &= state["is_one_hot"]
        self._one_hot.store(self._rows_between(self._data.replay.oldest, self._data.counted))
        self._starts.extend(
            (record.numpy().tobytes(), mask.numpy().copy()) for record, mask in state["starts"]
        )

"""All the data an agent has, served as batches in the networks' units."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mex_torch.data.batch import Batch, Later, Units, Windows, split
from mex_torch.data.choices import choices
from mex_torch.data.demonstrations import are_demonstrations
from mex_torch.data.device_rows import DeviceRows
from mex_torch.data.memory import MemoryEstimate
from mex_torch.data.observation_table import ObservationTable
from mex_torch.data.one_hot_rows import OneHotRows
from mex_torch.data.replay import Replay, Transition
from mex_torch.data.sampler import Sampler, Sequences
from mex_torch.data.scales import Scales
from mex_torch.envs.actions import Actions
from mex_torch.envs.observations import Observations
from mex_torch.explore import Leverage, Search
from mex_torch.settings import Settings
from mex_torch.storage import State, bytes_as_tensor

_NUMBERS_DRAWN_AT_ONCE = 2**17  # more would not stay in the processor's cache
_STEPS_BETWEEN_RESERVATIONS = 100


def _is_remote(device: torch.device) -> bool:
    """Apple's GPUs share the CPU's memory, and could not scale observations that are float64."""
    return device.type not in ("cpu", "mps")


class Experience:
    """A replay, with its scales and counts. Transitions are stored one by one, and counted in bursts."""

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        settings: Settings,
        rng: np.random.Generator,
        in_windows: bool = False,
    ) -> None:
        self._settings, self.rng = settings, rng
        self._in_windows, self._observation_dtype = in_windows, observations.dtype
        self.uses_leverage = settings.eta < math.inf and settings.value_term == "leverage"
        capacity = min(settings.replay_size, settings.steps)
        self.memory = MemoryEstimate(observations, actions, settings)
        self.memory.check(capacity)
        self.replay = Replay(capacity, observations, actions, settings.discount)
        self.scales = Scales(self.replay, observations, actions, settings)
        self.leverage = Leverage(self.replay, self.scales, observations, actions.bins, settings, in_windows)
        self.search = Search(self.replay, self.scales, self.leverage, settings)
        self.sampler = Sampler(self.replay, self.leverage.visits, settings, rng, in_windows)
        self.logged = 0  # transitions that came before the agent's own
        self.are_demonstrations = False  # whether those mostly led to gains
        self.counted = 0  # the transitions that the leverage has taken in
        device = torch.device(settings.device)
        table, self._device_rows = self.replay.observations, None
        if _is_remote(device) and not observations.indices and isinstance(table, ObservationTable):
            self._device_rows = DeviceRows(table, device)
        self._one_hot = OneHotRows(self.replay.observations, observations, self.replay.most_rows)
        self._one_hot.is_usable &= not settings.encoder
        self._starts: deque[tuple[bytes, np.ndarray]] = deque(maxlen=settings.remembered_starts)
        self._width = observations.features + observations.pixels + actions.bins  # of a batch's row

    @property
    def counts_within_episodes(self) -> bool:
        return self.uses_leverage and self.leverage.first_visits.applies

    @property
    def follows_demonstrations(self) -> bool:
        """True from loading demonstrations until the agent has enough data of its own."""
        most = self._settings.imitation_horizons * self.scales.extremes.horizon
        return self.are_demonstrations and self.replay.added < most and not self.replay.oldest

    def judge_logged_data(self) -> None:
        self.are_demonstrations = are_demonstrations(self.replay, self.scales.extremes.horizon)

    @property
    def strength(self) -> float:
        return self.search.strength if self.uses_leverage else 1.0

    @property
    def units(self) -> Units:
        return self.scales.units._replace(optimism=np.float32(self.strength))

    def add(self, transition: Transition, stream: int = 0, is_optimistic: bool = False) -> None:
        """`catch_up` must follow before any batch is drawn, and before the replay has gone round once."""
        episode = self.replay.add(transition, stream, is_optimistic)
        self.scales.extremes.update(transition, episode)
        if self.replay.added % _STEPS_BETWEEN_RESERVATIONS == 0:
            self.replay.reserve(self._rows_per_transition)
        if episode.steps == 1:
            forbidden = transition.forbidden
            forbidden = np.zeros(self.replay.actions, np.bool_) if forbidden is None else forbidden
            self._starts.append((transition.observation.tobytes(), forbidden))
        self.sampler.add()

    def catch_up(self, rescales: bool = True) -> None:
        """Takes the new transitions into the counts and the scales. Many cost little more than one."""
        replay = self.replay
        if rescales:
            self.scales.follow(self.search.boldness)
        if self.counted == replay.added:
            return
        if self._device_rows:
            self._device_rows.store(self._rows_between(self.counted, replay.added))
        if self._one_hot.is_usable:
            self._one_hot.store(self._rows_between(self.counted, replay.added))
        numbers, self.counted = np.arange(self.counted, replay.added), replay.added
        self.leverage.count(numbers, self.rng)
        self.search.follow()

    @property
    def _rows_per_transition(self) -> float:
        return max(1.0, len(self.replay.observations) / len(self.replay))

    def check_memory(self) -> None:
        """The episodes so far show how many observations a full replay will hold."""
        if self.replay.added < self.replay.capacity:
            self.memory.bytes_per_row = self.replay.observations.bytes_per_row
            self.memory.check(self.replay.capacity, self._rows_per_transition, self.leverage.cells)

    def _rows_between(self, first: int, end: int) -> np.ndarray:
        """Of the observations of the transitions with those numbers."""
        slots = np.arange(first, end) % self.replay.capacity
        return np.union1d(self.replay.state[slots], self.replay.next_state[slots])

    def batches(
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
        size, sampler, rarity = self._settings.batch_size, self.sampler, self.search.strength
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
            sparse = sparse and self._one_hot.is_usable
            at_once = max(
                1, _NUMBERS_DRAWN_AT_ONCE // (size * (self.replay.actions if sparse else self._width))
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
        batch = self._batch(
            Sequences(windows.slots[within], windows.scored[within] & (steps < width)),
            lists_actions=lists_actions,
        )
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
            return self._device_rows.inputs(rows, self.scales.observations)
        return self.scales.observations.normalise(self.replay.observations.take(rows))

    def _batch(
        self, sequences: Sequences, is_counted: bool = True, sparse: bool = False, lists_actions: bool = False
    ) -> Batch:
        replay, config, path, slots = self.replay, self._settings, sequences.slots, sequences.slots[:, 0]
        rows = self.rows_of(path)
        inputs = self._one_hot.places[rows] if sparse else self._inputs(rows.ravel(), is_counted)
        inputs = inputs.reshape(*rows.shape, -1)
        rewards, discounts = (each.astype(np.float32) for each in self.scales.outcomes(path))
        actions, forbidden, next_forbidden, options = choices(replay, path, discounts > 0, lists_actions)
        leverage = np.zeros((1, replay.actions), np.float32)
        if is_counted:
            leverage = self.leverage.at(slots, options and options[0])
            leverage *= self.search.weight * (self.search.strength if actions.ndim == 2 else 1)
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
            "imitation": (slots < self.logged * self.follows_demonstrations).astype(np.float32),
            "units": self.units,
            "data_size": np.float64(len(replay)),
            "pairs": np.float64(self.leverage.pairs),
            "optimism_discount": np.float32(config.episodic_discount if self.counts_within_episodes else 1),
            "forbidden": forbidden,
            "next_forbidden": None if next_forbidden is None else next_forbidden[:, 0],
            "options": options,
            "group": self.sampler.group_labels(slots),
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
        forbidden = np.array([mask for _, mask in starts]) if self.replay.masked else None
        return {
            "start_observation": self.scales.observations.normalise(records),
            "start_forbidden": forbidden,
        }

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
        return {
            **{name: getattr(self, name).state_dict() for name in ("replay", "scales", "leverage", "search")},
            "counted": self.counted,
            "logged": self.logged,
            "are_demonstrations": self.are_demonstrations,
            "starts": starts,
            "is_one_hot": self._one_hot.is_usable,
        }

    def load_state_dict(self, state: State) -> None:
        for name in ("replay", "scales", "search"):
            getattr(self, name).load_state_dict(state[name])
        if state["leverage"] is not None:
            self.leverage.load_state_dict(state["leverage"])
        elif len(self.replay):
            self.leverage.redraw(self.rng)
        self.counted, self.logged = state["counted"], state["logged"]
        self.are_demonstrations = state["are_demonstrations"]
        self.sampler.rebuild()
        if self._device_rows:
            self._device_rows.reload()
        self._one_hot.is_usable &= state["is_one_hot"]
        self._one_hot.store(self._rows_between(self.replay.oldest, self.counted))
        self._starts.extend(
            (record.numpy().tobytes(), mask.numpy().copy()) for record, mask in state["starts"]
        )

"""The latest transitions of one or more streams. It alone knows where episodes begin and end."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import torch

from mex_torch.data.chains import Chains
from mex_torch.data.frame_table import FrameTable, has_stacks
from mex_torch.data.observation_table import ObservationTable
from mex_torch.errors import MexError
from mex_torch.spaces.actions import Actions
from mex_torch.spaces.observations import Observations
from mex_torch.storage import State

# An episode has one more observation than it has steps.
_SPARE_ROWS = 0.125

_MOST_ACTION_FEATURES = 32
_GOLDEN_RATIO = (1 + 5**0.5) / 2

_COLUMNS = (
    "state",
    "action",
    "reward",
    "next_state",
    "terminated",
    "truncated",
    "episode",
    "step",
    "optimistic",
)


class Transition(NamedTuple):
    """One step, in the agent's own encoding of observations and actions."""

    observation: np.ndarray
    action: np.ndarray
    reward: float
    next_observation: np.ndarray
    terminated: bool
    truncated: bool
    forbidden: np.ndarray | None = None  # by the env's action mask, if it gave one
    next_forbidden: np.ndarray | None = None

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


@dataclass
class Episode:
    """An episode that is in progress."""

    number: int  # from 0, over all streams
    steps: int = 0
    latest: int = -1  # the number of its latest transition
    running_return: float = 0.0  # R ← discount·R + reward


class Replay:
    """A ring, in order of arrival. Transitions are numbered from the first, and kept at `number % capacity`.

    A stream is one env's episodes, one after another. `state` and `next_state` hold rows of `observations`.
    """

    def __init__(self, capacity: int, observations: Observations, actions: Actions, discount: float) -> None:
        self.capacity, self.discount, self.actions = capacity, discount, actions.size
        self.added = self.episodes_begun = self.longest_episode = 0
        self.in_progress: dict[int, Episode] = {}  # by stream
        self.masked = False  # whether any action has ever been forbidden
        self.most_rows = int(min(observations.distinct, 2 * capacity))
        rows = self._rows_to_reserve(1)
        self.observations: ObservationTable | FrameTable = (
            FrameTable(observations, rows)
            if has_stacks(observations)
            else ObservationTable(observations.dtype, rows)
        )
        self.state, self.next_state = np.zeros((2, capacity), np.int64)
        self.episode, self.step = np.zeros((2, capacity), np.int64)
        self.terminated, self.truncated, self.optimistic = np.zeros((3, capacity), np.bool_)
        self.action = np.zeros(capacity, actions.dtype)
        self.reward = np.zeros(capacity, np.float64)
        self._forbidden_bits = np.zeros((capacity, 2, (actions.size + 7) // 8), np.uint8)
        self.episodes = Chains(capacity)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def oldest(self) -> int:
        return self.added - self.capacity if self.added > self.capacity else 0

    @property
    def episodes_ended(self) -> int:
        return self.episodes_begun - len(self.in_progress)

    def _rows_to_reserve(self, rows_per_transition: float) -> int:
        return int(min(self.most_rows, self.capacity * (rows_per_transition + _SPARE_ROWS) + 1))

    def reserve(self, rows_per_transition: float) -> None:
        """Grows the table while it is small, since growing it later would need room for two full copies."""
        table = self.observations
        is_short = self.capacity * rows_per_transition > table.capacity
        table.reserve(self._rows_to_reserve(rows_per_transition) if is_short else table.capacity)

    def steps_before(self, observation: np.ndarray, stream: int = 0) -> int:
        """The steps so far in the stream's episode, or 0 if `observation` does not continue it."""
        if (episode := self.in_progress.get(stream)) is None:
            return 0
        row = self.next_state.item(episode.latest % self.capacity)
        return (
            episode.steps if episode.latest < self.oldest or self.observations.holds(row, observation) else 0
        )

    def add(self, transition: Transition, stream: int = 0, is_optimistic: bool = False) -> Episode:
        """It continues the stream's episode, if one is in progress. Returns that episode."""
        if stream not in self.in_progress:
            self.in_progress[stream] = Episode(self.episodes_begun)
            self.episodes_begun += 1
        episode, slot = self.in_progress[stream], self.added % self.capacity
        if self.added >= self.capacity:
            self.observations.release(int(self.state[slot]))
            self.observations.release(int(self.next_state[slot]))
        goes_on = episode.steps and self.added - episode.latest < self.capacity
        left_off = self.next_state.item(episode.latest % self.capacity) if goes_on else None
        self.state[slot] = self.observations.hold(transition.observation, left_off)
        self.next_state[slot] = self.observations.hold(transition.next_observation)
        self.action[slot], self.reward[slot] = transition.action, transition.reward
        self.terminated[slot], self.truncated[slot] = transition.terminated, transition.truncated
        self.episode[slot], self.step[slot] = episode.number, episode.steps
        self.optimistic[slot] = is_optimistic
        follows = self.episodes.append(self.added, after=episode.latest)
        self.masked |= transition.forbidden is not None or transition.next_forbidden is not None
        if self.masked:
            for side, forbidden in enumerate((transition.forbidden, transition.next_forbidden)):
                self._forbidden_bits[slot, side] = 0 if forbidden is None else np.packbits(forbidden)
            if follows and transition.forbidden is not None:  # a caller may learn a mask only when it acts
                self._forbidden_bits[episode.latest % self.capacity, 1] = self._forbidden_bits[slot, 0]
        episode.steps, episode.latest = episode.steps + 1, self.added
        episode.running_return = self.discount * episode.running_return + transition.reward
        self.added, self.longest_episode = self.added + 1, max(self.longest_episode, episode.steps)
        if transition.is_last:
            del self.in_progress[stream]
        return episode

    def abandon_episode(self, stream: int = 0) -> None:
        """Its latest transition counts as truncated."""
        if (latest := self.in_progress.pop(stream).latest) >= self.oldest:
            self.truncated[latest % self.capacity] = True

    def forbidden(self, slots: np.ndarray, side: int) -> np.ndarray:
        """[batch, actions]: in the state (side 0), or in the next state (side 1)."""
        return np.unpackbits(self._forbidden_bits[slots, side], axis=-1, count=self.actions).view(np.bool_)

    def count_allowed(self, slots: np.ndarray, side: int) -> np.ndarray:
        return self.actions - np.bitwise_count(self._forbidden_bits[slots, side]).sum(axis=-1, dtype=np.int64)

    def allowed(self, slots: np.ndarray, side: int, places: int) -> np.ndarray:
        """[..., places]: the first of the actions that are allowed, and then −1."""
        bits = ~self._forbidden_bits[slots.ravel(), side]
        rows, octets = np.nonzero(bits)
        found, bit = np.nonzero(np.unpackbits(bits[rows, octets][:, None], axis=1))
        rows, actions = rows[found], 8 * octets[found] + bit
        place = np.arange(len(rows)) - np.searchsorted(rows, rows)
        kept, listed = (place < places) & (actions < self.actions), np.full((slots.size, places), -1)
        listed[rows[kept], place[kept]] = actions[kept]
        return listed.reshape(*slots.shape, places)

    def action_features(self, slots: np.ndarray) -> np.ndarray:
        """[batch, ·]: continuous actions as they are, or discrete ones one-hot in a limited width."""
        actions = self.action[slots]
        if actions.ndim > 1:
            return actions.astype(np.float64)
        return np.eye(min(self.actions, _MOST_ACTION_FEATURES))[actions % _MOST_ACTION_FEATURES]

    def rows_of(self, slots: np.ndarray) -> np.ndarray:
        """[sequences, steps] → [sequences, steps + 1]: their observations' rows."""
        return np.column_stack([self.state[slots[:, 0]], self.next_state[slots]])

    def slots(self, steps_back: np.ndarray) -> np.ndarray:
        """Where the transitions are that came `steps_back` before the latest."""
        return (self.added - 1 - steps_back) % self.capacity

    def fair_sample(self, most: int, latest: int | None = None) -> np.ndarray:
        """Slots among the `latest`, spaced by the golden ratio, which no episode length aliases with."""
        return self.slots(
            np.unique((np.arange(most) * _GOLDEN_RATIO % 1 * (latest or len(self))).astype(int))
        )

    def in_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of all that are held, from the oldest, and their slots."""
        numbers = np.arange(self.oldest, self.added)
        return numbers, numbers % self.capacity

    def _columns(self) -> dict[str, np.ndarray]:
        columns = {name: getattr(self, name) for name in _COLUMNS} | {"forbidden_bits": self._forbidden_bits}
        return {name: column[: len(self)] for name, column in columns.items()}

    def state_dict(self) -> State:
        return {
            "added": self.added,
            "episodes_begun": self.episodes_begun,
            "longest_episode": self.longest_episode,
            "in_progress": {stream: asdict(episode) for stream, episode in self.in_progress.items()},
            "masked": self.masked,
            "observations": self.observations.state_dict(),
            **{name: torch.from_numpy(column) for name, column in self._columns().items()},
        }

    def load_state_dict(self, state: State) -> None:
        stored = len(state["state"])
        has_dropped_some = state["added"] > stored
        if self.capacity < stored or (has_dropped_some and self.capacity != stored):
            limit = "" if has_dropped_some else "at least "
            raise MexError(
                f"This run's replay holds {stored:,} transitions. Use --replay-size {limit}{stored}."
            )
        self.added, self.masked = state["added"], state["masked"]
        self.episodes_begun, self.longest_episode = state["episodes_begun"], state["longest_episode"]
        self.in_progress = {stream: Episode(**episode) for stream, episode in state["in_progress"].items()}
        self.observations.load_state_dict(state["observations"])
        for name, column in self._columns().items():
            column[:] = state[name].numpy()
        numbers, slots = self.in_order()
        self.episodes.rebuild(numbers, keys=self.episode[slots])

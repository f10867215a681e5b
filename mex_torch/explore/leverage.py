"""`u(s,a)`, from counts of the state's ball and the action's bin."""

import math

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.replay import Replay
from mex_torch.data.scales import Scales
from mex_torch.explore.balls import Balls, gap_radius, spread_of
from mex_torch.explore.embedding import Embedding
from mex_torch.explore.episodic import FirstVisits
from mex_torch.saving import Saved
from mex_torch.settings import Settings
from mex_torch.spaces.observations import Observations
from mex_torch.storage import State

_SAMPLE = 4_096  # transitions, from which the balls are laid out
_MOST_STATES = 2**14  # that recur. Past that a state joins the nearest, so that time stays bounded
_MOST_GROWTH = 4  # the same for balls that touch, as a multiple of those that were laid out
_LONGEST_VISIT = 200  # steps of one episode. A state that only stays as it is does not recur
_COVERAGE_POWER = 3  # so that a task that is half too large for the data gets little of a search
_HISTORY_VISITS = 32  # to a ball on average, before histories are counted further back
_CENTRE_BIN = 1 / 3


def action_bins(actions: Tensor) -> Tensor:
    """A batch of actions → their bins.

    A discrete action is its own bin. A continuous one falls in bin 0 if it is near the centre,
    and otherwise in one of two bins for its largest component, by sign.
    """
    if actions.ndim == 1:
        return actions
    size, direction = torch.cat([actions, -actions], dim=1).max(dim=1)
    return (direction + 1) * (size > _CENTRE_BIN)


class Leverage(Saved):
    """Visit counts of a replay's transitions. It has no balls until the first `count`."""

    saved = (
        "states_recur",
        "resolution",
        "_episodes_at_news",
        "_next_redraw",
        "embedding",
        "first_visits",
        "_counts",
    )

    def __init__(
        self,
        replay: Replay,
        scales: Scales,
        observations: Observations,
        bins: int,
        settings: Settings,
        has_memory: bool,
    ) -> None:
        self._replay, self._scales, self._config = replay, scales, settings
        self.embedding = Embedding(replay, observations)
        self._most_lags = settings.history_lags * has_memory
        self.cell = np.zeros(replay.capacity, np.int64)  # by slot
        self._bin = np.zeros(replay.capacity, np.int64)  # by slot
        self._counts = np.zeros((0, bins), np.float32)  # by ball and bin
        self._balls = Balls(np.zeros((0, 0)), 0.0, 0)
        self.first_visits = FirstVisits(replay, settings)
        self.states_recur = False  # whether each ball holds one state, with its noise
        # 1, or less where the balls are so wide that a low count says little about what is unknown.
        self.resolution = 1.0
        self._episodes_at_news, self._next_redraw = 0, 1

    @property
    def cells(self) -> int:
        return len(self._balls)

    @property
    def pairs(self) -> int:
        return self.cells * self._counts.shape[1]

    @property
    def coverage(self) -> float:
        """1 where the data could cover all that the balls tell apart, and less as that outgrows them."""
        if self.first_visits.applies:
            return 0.0
        share = min(1.0, len(self._replay) / max(1, self.pairs)) if self.states_recur else self.resolution
        return share**_COVERAGE_POWER

    @property
    def episodes_without_news(self) -> int:
        """Since an action was last new to its ball."""
        return self._replay.episodes_ended - self._episodes_at_news

    def at(self, slots: np.ndarray, bins: np.ndarray | None = None) -> np.ndarray:
        """[batch, bins]: u at the states in `slots`, for all bins or for those that each row lists."""
        if self.first_visits.applies:
            return self.first_visits.leverage(slots, bins, self._scales.extremes.horizon)
        return self._of_counts(self._counts.take(self.cell[slots], axis=0), bins)

    def of_observations(self, records: np.ndarray) -> np.ndarray:
        """[batch, bins]: u at any observations, each taken to begin an episode. Nothing is counted."""
        cells = np.full(len(records), -1)
        if self.cells:
            cells = self._balls.find(self.embedding.first_points(records))
        return self._of_counts(np.pad(self._counts, ((0, 1), (0, 0)))[cells])

    def _of_counts(self, counts: np.ndarray, bins: np.ndarray | None = None) -> np.ndarray:
        config, listed = self._config, counts if bins is None else np.take_along_axis(counts, bins, axis=1)
        if not self.states_recur:  # an untried action would always be near, and hold the agent from the edge
            visits = np.maximum(counts @ np.ones((counts.shape[1], 1), np.float32), 1)
            return np.repeat(config.pooled_leverage / visits, listed.shape[1], axis=1)
        return np.reciprocal(config.exact_ridge + listed)

    def visits(self, slots: np.ndarray) -> np.ndarray:
        """n(s,a) of the transitions in `slots`."""
        return self._counts.take(self.cell.take(slots) * self._counts.shape[1] + self._bin.take(slots))

    def count(self, numbers: np.ndarray, rng: np.random.Generator) -> None:
        """Counts the transitions with these `numbers`, which have just been stored."""
        replay, slots = self._replay, numbers % self._replay.capacity
        if replay.added >= self._next_redraw:
            self.redraw(rng)
            return
        replaced = slots[numbers >= replay.capacity]
        np.subtract.at(self._counts, (self.cell[replaced], self._bin[replaced]), 1)
        self._add(slots)
        self.first_visits.count(len(numbers))
        if self.visits(slots).min() == 1:
            self._episodes_at_news = replay.episodes_ended

    def _add(self, slots: np.ndarray) -> None:
        for first in range(0, len(slots), 8 * _SAMPLE):
            chunk = slots[first : first + 8 * _SAMPLE]
            points, index = self.embedding.distinct_points(chunk)
            self.cell[chunk] = self._balls.assign(points)[index]
        if self.cells > len(self._counts):
            self._counts = np.pad(self._counts, ((0, self.cells), (0, 0)))
        actions = self._replay.action[slots]
        self._bin[slots] = actions if actions.ndim == 1 else action_bins(torch.from_numpy(actions)).numpy()
        np.add.at(self._counts, (self.cell[slots], self._bin[slots]), 1)

    def redraw(self, rng: np.random.Generator) -> None:
        """Lays new balls that suit the data so far, and counts the whole replay in them."""
        size = len(self._replay)
        sample = rng.choice(size, min(size, _SAMPLE), replace=False)
        # Among histories that are all rare, the rarest are luck, which no action can bring about.
        if self.embedding.lags < self._most_lags and size >= _HISTORY_VISITS * max(1, self.cells):
            self.embedding.lags += 1
        spanning = sample[np.unique(self.cell[sample], return_index=True)[1]]  # one from each ball
        self.embedding.redraw(self._scales.observations, sample, spanning, rng)
        points, index = self.embedding.distinct_points(sample)
        self._lay_balls(points[index], sample)
        self._counts = np.zeros((self.cells, self._counts.shape[1]), np.float32)
        self._add(np.arange(size))
        self.first_visits.judge()
        # Each time the data grow by half, which spreads a redraw's cost evenly over the steps.
        self._next_redraw = self._replay.added + size // 2 + 1

    def _lay_balls(self, points: np.ndarray, slots: np.ndarray) -> None:
        size, config = len(self._replay), self._config
        radius = gap_radius(points, self._replay.episode[slots] * size + slots // _LONGEST_VISIT)
        self.states_recur, self.resolution = radius is not None, 1.0
        if radius is not None:
            self._balls = Balls(points[:1], radius, _MOST_STATES)
            return
        # Few enough that counts grow and optimism fades, whatever the dimension.
        budget = int(max(config.cell_budget, 2 * math.sqrt(size)))
        least = config.cell_radius * spread_of(points)
        self._balls = Balls.covering(points, budget, least, _MOST_GROWTH * budget)
        self.resolution = (least / self._balls.radius) ** config.resolution_power
        if (affordable := max(1, size // config.cell_visits)) < self.cells:
            self._balls = Balls.covering(points, affordable, least, _MOST_GROWTH * affordable)

    def measurements(self) -> dict[str, float]:
        return {
            "explore/balls": self.cells,
            "explore/states_recur": float(self.states_recur),
            "explore/resolution": self.resolution,
            "explore/uncontrolled_features": float(self.embedding.ignored.sum()),
            "explore/counts_within_episodes": float(self.first_visits.applies),
        }

    def state_dict(self) -> State:
        by_slot = {"cell": self.cell[: len(self._replay)], "bin": self._bin[: len(self._replay)]}
        tensors = {name: torch.tensor(array) for name, array in by_slot.items()}
        return super().state_dict() | tensors | {"balls": self._balls.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._balls, size = Balls.from_state_dict(state["balls"]), len(state["cell"])
        self.cell[:size], self._bin[:size] = state["cell"].numpy(), state["bin"].numpy()

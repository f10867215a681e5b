"""All the data an agent has, with their scales and counts."""

import math

import numpy as np

from mex_torch.batches import Batches
from mex_torch.data.batch import Units
from mex_torch.data.hindsight import Hindsight
from mex_torch.data.memory import MemoryEstimate
from mex_torch.data.replay import Replay, Transition
from mex_torch.data.sampler import Sampler
from mex_torch.data.scales import Scales
from mex_torch.explore import Leverage, Search
from mex_torch.saving import Saved
from mex_torch.settings import Settings
from mex_torch.spaces.actions import Actions
from mex_torch.spaces.observations import Observations
from mex_torch.storage import State

_STEPS_BETWEEN_RESERVATIONS = 100
_CHANGED_TASK_SHARE = 0.15  # of the steps that a log is trusted for, since that is of this very task
_LAST_FADING = 10  # beyond it, gradients would shrink to subnormal numbers, which are slow


class Experience(Saved):
    """A replay, with its scales and counts. Transitions are stored one by one, and counted in bursts."""

    saved = ("replay", "hindsight", "scales", "search", "counted", "logged")

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        settings: Settings,
        rng: np.random.Generator,
        in_windows: bool = False,
    ) -> None:
        self._settings, self.rng = settings, rng
        self.uses_leverage = settings.eta < math.inf and settings.value_term == "leverage"
        capacity = min(settings.replay_size, settings.steps)
        self.memory = MemoryEstimate(observations, actions, settings)
        self.memory.check(capacity)
        self.replay = Replay(capacity, observations, actions, settings.discount)
        self.hindsight = Hindsight(self.replay, observations, settings.hindsight_share)
        self.scales = Scales(self.replay, self.hindsight, observations, actions, settings)
        self.leverage = Leverage(self.replay, self.scales, observations, actions.bins, settings, in_windows)
        self.search = Search(self.replay, self.scales, self.leverage, settings)
        self.sampler = Sampler(self.replay, self.leverage.visits, settings, rng, in_windows)
        self.logged = 0  # transitions that came before the agent's own
        self.counted = 0  # the transitions that the leverage has taken in
        self.batches = Batches(self, observations, actions, settings, in_windows)

    @property
    def counts_within_episodes(self) -> bool:
        return self.uses_leverage and self.leverage.first_visits.applies

    @property
    def trust(self) -> float:
        """In a log's policy or in an earlier run's. It falls from 1 as the agent gathers data of its own."""
        steps, own = self._settings.anchor_steps, self.replay.added - self.logged
        if not (self.logged or self.scales.has_inherited):
            return 0.0
        fading = own / (max(steps, self.logged / 2) if self.logged else _CHANGED_TASK_SHARE * steps)
        return math.exp(-fading) if fading < _LAST_FADING else 0.0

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
            self.batches.add_start(transition)
        self.sampler.add()

    def catch_up(self, rescales: bool = True) -> None:
        """Takes the new transitions into the counts and the scales. Many cost little more than one."""
        replay = self.replay
        if self.scales.follows_returns:
            self.hindsight.check()
        if rescales:
            self.scales.follow(self.search.boldness * (1 - self.trust))
        if self.counted == replay.added:
            return
        self.batches.store(self.counted, replay.added)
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

    def state_dict(self) -> State:
        return super().state_dict() | {"leverage": self.leverage.state_dict(), **self.batches.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        if state["leverage"] is not None:
            self.leverage.load_state_dict(state["leverage"])
        elif len(self.replay):
            self.leverage.redraw(self.rng)
        self.sampler.rebuild()
        self.batches.load_state_dict(state)

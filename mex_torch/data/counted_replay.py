"""A replay, with the scales and counts that are kept up with it."""

import math

import numpy as np

from mex_torch.data.guidance import Guidance
from mex_torch.data.leverage import EpisodicLeverage, Leverage
from mex_torch.data.memory import MemoryEstimate
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Episode, Replay, Transition
from mex_torch.data.value_scale import RobustValueScale, ValueScale
from mex_torch.envs.actions import Actions
from mex_torch.envs.observations import Observations
from mex_torch.settings import Settings
from mex_torch.storage import State

_STEPS_BETWEEN_RESERVATIONS = 100
_CALIBRATION_ROWS, _GOLDEN_RATIO = 8_192, (1 + 5**0.5) / 2
_JUDGED_REWARDS = 2_048


class CountedReplay:
    """Transitions are stored one by one, and taken into the scales and counts in bursts."""

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        settings: Settings,
        rng: np.random.Generator,
        has_memory: bool,
    ) -> None:
        self._settings, self.rng = settings, rng
        self.uses_leverage = settings.eta < math.inf and settings.value_term == "leverage"
        capacity = min(settings.replay_size, settings.steps)
        self.memory = MemoryEstimate(observations, actions, settings)
        self.memory.check(capacity)
        self.replay = Replay(capacity, observations, actions, settings.discount)
        self.extreme_scale, self.robust_scale = ValueScale(settings), RobustValueScale(settings)
        self.value_scale: ValueScale = self.robust_scale  # whichever the hypothesis works in
        self.guidance = Guidance(self.replay, self.robust_scale, settings)
        self.leverage = Leverage(self.replay, self.guidance, observations, actions.bins, settings, has_memory)
        self.episodic = EpisodicLeverage(self.replay, self.guidance, settings, settings.envs)
        self.observation_scale = ObservationScale(observations)
        self._next_redraw = self._next_calibration = 1
        self._calibration_rows = max(64, min(_CALIBRATION_ROWS, 2**21 // observations.dtype.itemsize))
        self.has_inherited = False  # whether the scales began as another run's
        self.logged = 0  # transitions that came before the agent's own
        self.are_demonstrations = False  # whether those mostly led to gains
        self.counted = 0  # the transitions that the observation scale and the leverage have taken in

    @property
    def counts_within_episodes(self) -> bool:
        return self.uses_leverage and self.episodic.applies

    @property
    def leverage_is_negligible(self) -> bool:
        """Never under ps or ucb, whose D also holds a random draw or a constraint."""
        settings = self._settings
        if not self.uses_leverage or settings.members > 1 or settings.prior_scale or settings.radius:
            return False
        # Dense rewards leave no need for a search, so then only the cells' resolution counts.
        strength = self.leverage.resolution if self.guidance.is_dense else self.leverage.strength
        return strength < settings.least_strength * min(1.0, settings.eta)

    @property
    def noise_is_costly(self) -> bool:
        """Whether paying for the noise on its actions could make a policy prefer to end its episodes."""
        settings, guidance, values = self._settings, self.guidance, self.robust_scale
        counted = 1 - self.uses_leverage * guidance.relief
        cost = settings.target_noise * counted * guidance.effort_range * values.horizon
        return values.can_end_early and cost > settings.costly_noise * values.unit

    @property
    def follows_demonstrations(self) -> bool:
        """True from loading demonstrations until the agent has enough positive rewards of its own."""
        return self.are_demonstrations and self.guidance.are_few and not self.replay.oldest

    def add(self, transition: Transition, stream: int = 0) -> Episode:
        """`catch_up` must follow before any batch is drawn, and before the replay has gone round once."""
        episode = self.replay.add(transition, stream)
        self.extreme_scale.update(transition, episode)
        self.robust_scale.update(transition, episode)
        if self.replay.added % _STEPS_BETWEEN_RESERVATIONS == 0:
            self.replay.reserve(self._rows_per_transition)
        return episode

    def catch_up(self) -> None:
        """Takes the new transitions into the scale and the counts. Many cost little more than one."""
        replay = self.replay
        if self.counted == replay.added:
            return
        numbers, self.counted = np.arange(self.counted, replay.added), replay.added
        slots = numbers % replay.capacity
        self._calibrate(has_news=self.observation_scale.update(replay.observations.take(replay.state[slots])))
        self.guidance.count(numbers)
        if replay.added < self._next_redraw:
            self.leverage.count(numbers)
            self.episodic.count(len(numbers))
        else:
            self.leverage.redraw(self.observation_scale, self.rng)
            self.leverage.measure_noise(self.robust_scale)
            self.episodic.judge(observations_recur=self.leverage.is_exact)
            # Each time the data grow by half, which spreads a redraw's cost evenly over the steps.
            self._next_redraw = replay.added + len(replay) // 2 + 1
        # With few positive rewards, a network would overfit to the noise in the episodes that had them.
        self.observation_scale.features.hide(self.leverage.embedding.ignored & self.guidance.has_few_gains)

    def fair_sample(self, most: int) -> np.ndarray:
        """Slots that are spaced by the golden ratio, so that no episode length aliases with them."""
        return np.unique((np.arange(most) * _GOLDEN_RATIO % 1 * len(self.replay)).astype(int))

    def _calibrate(self, has_news: bool) -> None:
        """Refits the scales as the data grow by a tenth, when the warm-up ends, and after an outlier."""
        replay, size, warm_up = self.replay, len(self.replay), self._settings.warm_up_steps
        if self.has_inherited and replay.added < warm_up:
            return
        is_due = replay.added >= self._next_calibration
        is_warming_up = self._next_calibration <= warm_up and not self.has_inherited
        if is_due or has_news:
            latest = replay.slots(np.arange(min(size, self._settings.burst_steps)))
            slots = np.union1d(self.fair_sample(self._calibration_rows), latest)
            self.observation_scale.calibrate(
                replay.observations.take(replay.state[slots]), self._settings, is_warming_up
            )
        if is_due or self.robust_scale.is_stale:
            self.robust_scale.calibrate(replay.reward[:size], replay.terminated[:size], is_warming_up)
            self.guidance.judge_costs(self.fair_sample(_JUDGED_REWARDS))
        if is_due:
            following = replay.added + size // 10 + 1
            self._next_calibration = min(following, warm_up) if replay.added < warm_up else following

    @property
    def _rows_per_transition(self) -> float:
        return max(1.0, len(self.replay.observations) / len(self.replay))

    def check_memory(self) -> None:
        """The episodes so far show how many observations a full replay will hold."""
        if self.replay.added < self.replay.capacity:
            self.memory.bytes_per_row = self.replay.observations.bytes_per_row
            self.memory.check(self.replay.capacity, self._rows_per_transition, self.leverage.cells)

    def judge_logged_data(self) -> None:
        """They are demonstrations if they mostly led to positive rewards."""
        self.are_demonstrations = self.robust_scale.has_gained and not self.guidance.is_scarce

    def inherit(self, state: State) -> None:
        """Takes the scales from another run's `state_dict`, and none of its data."""
        self.observation_scale.load_state_dict(state["observation_scale"])
        self.extreme_scale.load_state_dict(state["value_scale"])
        self.robust_scale.inherit(state["robust_scale"])
        self.has_inherited = True

    def state_dict(self) -> State:
        return {
            "replay": self.replay.state_dict(),
            "leverage": self.leverage.state_dict(),
            "episodic": self.episodic.state_dict(),
            "guidance": self.guidance.state_dict(),
            "observation_scale": self.observation_scale.state_dict(),
            "value_scale": self.extreme_scale.state_dict(),
            "robust_scale": self.robust_scale.state_dict(),
            "next_calibration": self._next_calibration,
            "next_redraw": self._next_redraw,
            "counted": self.counted,
            "logged": self.logged,
            "are_demonstrations": self.are_demonstrations,
            "has_inherited": self.has_inherited,
        }

    def load_state_dict(self, state: State) -> None:
        self.replay.load_state_dict(state["replay"])
        self.observation_scale.load_state_dict(state["observation_scale"])
        self.guidance.load_state_dict(state["guidance"])
        if state["leverage"] is not None:
            self.leverage.load_state_dict(state["leverage"])
        elif len(self.replay):
            self.leverage.redraw(self.observation_scale, self.rng)
        self.episodic.load_state_dict(state["episodic"])
        self.extreme_scale.load_state_dict(state["value_scale"])
        self.robust_scale.load_state_dict(state["robust_scale"])
        self.are_demonstrations = state["are_demonstrations"]
        self._next_calibration, self.has_inherited = state["next_calibration"], state["has_inherited"]
        self._next_redraw, self.counted, self.logged = state["next_redraw"], state["counted"], state["logged"]

"""How much the rewards so far tell the agent about where to go. A gain is a positive reward."""

from collections import deque

import numpy as np

from mex_torch.data.replay import Replay
from mex_torch.data.value_scale import RobustValueScale
from mex_torch.settings.constants import DataConfig
from mex_torch.storage import State

_UNEXPLAINED_SHARE = 0.05  # of the costs' variance, past which they depend on more than the action
_NEGLIGIBLE_SHARE = 0.02  # of a gain. An episode's costs that are smaller are lost in the error of the fit
_RARE_GAINS = 0.1  # a share of the steps that end no episode. With more, staying alive pays
_FEWEST_COSTS = 20  # from which that is judged


class Guidance:
    """Counts guided steps: those within a horizon before a gain, or all if costs vary with the state.

    A cost of time or of effort points to no goal.
    """

    def __init__(self, replay: Replay, values: RobustValueScale, config: DataConfig) -> None:
        self._replay, self._values, self._config = replay, values, config
        self._led_to_gains, self._latest = 0.0, -1  # a count of steps, and the number of the last of them
        self._costs_guide = self._time_costs = False
        self._costs_matter = True
        self._largest_effort = 0.0  # of the usual costs, if continuous actions explain them
        self.effort_range = 0.0  # of the usual costs, if gains are rare and actions mostly explain them
        self._lucky = deque[int]()  # the numbers of recent gains, while gains are few

    @property
    def steps(self) -> float:
        return self._replay.added if self._costs_guide else self._led_to_gains

    @property
    def need(self) -> float:
        """The need for optimism: 1 until any step is guided, and then falling towards 0."""
        return 1 / (1 + self.steps / (self._config.guiding_horizons * self._values.horizon))

    @property
    def is_scarce(self) -> bool:
        """Whether few steps are guided, in number and as a share."""
        return self.are_few and self.steps < self._replay.added / 2

    @property
    def is_dense(self) -> bool:
        """Whether nearly every step is guided."""
        return self.steps >= self._config.dense_share * self._replay.added

    @property
    def are_few(self) -> bool:
        return self.steps < self._config.scarce_horizons * self.horizon

    @property
    def has_few_gains(self) -> bool:
        """Whether gains are too few to show if they depend on a feature that no action affects."""
        return self.is_scarce and self.steps < self._config.blind_horizons * self.horizon

    @property
    def horizon(self) -> float:
        return self._values.horizon

    def count(self, numbers: np.ndarray) -> None:
        """Takes in the transitions with these `numbers`, which have just been stored."""
        replay, slots = self._replay, numbers % self._replay.capacity
        rewards, terminated = self._rewards(slots), replay.terminated[slots]
        # An ending also says something, if it is punished or it stops a cost of time.
        endings = terminated & ((rewards < 0) | self._time_costs) & self._costs_matter
        for number in numbers[(rewards > 0) | endings].tolist():
            self._led_to_gains += min(number - self._latest, self._values.horizon)
            self._latest = number
        if self.are_few:  # demonstrations become scarce only once the agent's own steps outnumber them
            self._lucky.extend(numbers[rewards > 0].tolist())
        oldest = max(replay.oldest, replay.added - self._config.lucky_steps) if self.are_few else replay.added
        while self._lucky and self._lucky[0] < oldest:
            self._lucky.popleft()

    def judge_costs(self, slots: np.ndarray) -> None:
        """Decides whether costs guide the agent, or are only of time or effort. `slots` is a fair sample."""
        rewards = self._rewards(slots)
        self._weigh_costs(-float(rewards.clip(max=0).mean()))
        is_cost = (rewards <= 0) & ~self._replay.terminated[slots]
        costs, actions = rewards[is_cost], self._replay.action_features(slots[is_cost])
        self._time_costs = bool(np.median(rewards) < 0)
        self._costs_guide, self._largest_effort, self.effort_range = False, 0.0, 0.0
        if len(costs) < _FEWEST_COSTS:
            return
        largest = -float(np.quantile(costs, 0.01, method="higher"))
        costs = costs.clip(min=-largest)  # or one outlier would be all the variance
        unexplained = _unexplained_share(actions, costs)
        gain_share = np.mean(rewards[~self._replay.terminated[slots]] > 0)
        self._costs_guide = unexplained > _UNEXPLAINED_SHARE and self._costs_matter
        if self._replay.action.ndim > 1:
            self._largest_effort = largest if unexplained <= _UNEXPLAINED_SHARE else 0.0
            is_mostly_effort = unexplained <= 1 / 2 and gain_share <= _RARE_GAINS
            self.effort_range = float(np.ptp(costs)) if is_mostly_effort else 0.0

    def _weigh_costs(self, mean: float) -> None:
        """Beside a large gain, the costs that have guided so far may prove to be next to nothing."""
        mattered, horizon = self._costs_matter, self._values.horizon
        self._costs_matter = mean * horizon >= _NEGLIGIBLE_SHARE * self._values.knee_in_rewards
        if mattered and not self._costs_matter:
            gains = np.count_nonzero(self._rewards(np.arange(len(self._replay))) > 0)
            self._led_to_gains = min(self._led_to_gains, horizon * float(gains))

    @property
    def relief(self) -> float:
        """The share of action costs to ignore, or a goal that is reached clumsily would not be practised."""
        if not (self._largest_effort and self._values.has_gained):
            return 0.0
        unpractised = 1 - self.steps / (self._config.practice_horizons * self._values.horizon)
        unguided = min(1.0, 2 * (1 - self.steps / self._replay.added))
        return self._config.effort_relief * max(0.0, unpractised) * unguided

    def with_cheaper_effort(self, rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        if not (share := self.relief):
            return rewards
        return rewards + share * ~terminated * np.clip(-rewards, 0, self._largest_effort)

    def lead_ups(self, rng: np.random.Generator, batches: int, size: int) -> np.ndarray:
        """[batches, up to size]: the slots of steps that led to a lucky gain, and mostly of the last few."""
        if not (self._lucky and size and self.is_scarce):
            return np.zeros((batches, 0), np.int64)
        gains = rng.choice(self._lucky, batches * size) % self._replay.capacity
        reach = np.minimum(self._replay.step[gains] + 1, self._values.horizon)
        slots, _ = self._replay.episodes.back(gains, (reach * rng.random(len(gains)) ** 2).astype(int))
        return slots.reshape(batches, size)

    def _rewards(self, slots: np.ndarray) -> np.ndarray:
        return self._values.centred(self._replay.reward[slots], self._replay.terminated[slots])

    def state_dict(self) -> State:
        return {
            "led_to_gains": self._led_to_gains,
            "latest": self._latest,
            "largest_effort": self._largest_effort,
            "effort_range": self.effort_range,
            "costs_guide": self._costs_guide,
            "costs_matter": self._costs_matter,
            "time_costs": self._time_costs,
            "lucky": list(self._lucky),
        }

    def load_state_dict(self, state: State) -> None:
        self._led_to_gains, self._latest = state["led_to_gains"], state["latest"]
        self._costs_guide, self._time_costs = state["costs_guide"], state["time_costs"]
        self._costs_matter, self.effort_range = state["costs_matter"], state["effort_range"]
        self._lucky, self._largest_effort = deque(state["lucky"]), state["largest_effort"]


def _unexplained_share(actions: np.ndarray, costs: np.ndarray) -> float:
    """Of the costs' variance, by a constant and the usual measures of effort."""
    if not np.ptp(costs):
        return 0.0
    efforts = [
        np.ones(len(costs)),
        actions,
        abs(actions),
        np.square(actions),
        np.linalg.norm(actions, axis=1),
    ]
    predictors = np.column_stack(efforts)
    unexplained = costs - predictors @ np.linalg.lstsq(predictors, costs)[0]
    return float(unexplained.var() / costs.var())

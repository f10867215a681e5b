"""How much the rewards so far tell the agent about where to go. Only optimism reads it."""

import numpy as np

from mex_torch.data.replay import Replay
from mex_torch.data.scales import Scales
from mex_torch.settings.constants import DataConfig
from mex_torch.storage import State

_UNEXPLAINED_SHARE = 0.05  # of the costs' variance, past which they depend on more than the action
_NEGLIGIBLE_SHARE = 0.02  # of a gain. An episode's costs that are smaller are lost in the error of the fit
_FEWEST_COSTS = 20  # from which that is judged
_JUDGED_REWARDS = 2_048


class Guidance:
    """Counts guided steps: those within a horizon before a gain, or all if costs vary with the state.

    A gain is a reward above 0, and a cost one below. A cost of time or of effort points to no goal.
    """

    def __init__(self, replay: Replay, scales: Scales, config: DataConfig) -> None:
        self._replay, self._scales, self._config = replay, scales, config
        self._led_to_gains, self._latest = 0.0, -1  # a count of steps, and the number of the last of them
        self._costs_guide = self._time_costs = False
        self._costs_matter = True
        self._constant = 0.0  # in every reward of the warm-up, and so neither a gain nor a cost
        self._next_judgement, self._judged_unit = 1, 0.0

    @property
    def steps(self) -> float:
        return self._replay.added if self._costs_guide else self._led_to_gains

    @property
    def need(self) -> float:
        """The need for optimism: 1 until any step is guided, and then falling towards 0."""
        return 1 / (1 + self.steps / (self._config.guiding_horizons * self.horizon))

    @property
    def is_scarce(self) -> bool:
        """Whether few steps are guided, in number and as a share."""
        return self.are_few and self.steps < self._replay.added / 2

    @property
    def is_dense(self) -> bool:
        """Whether nearly every step is guided."""
        return self.steps >= self._config.dense_share * self._replay.added

    @property
    def has_gained(self) -> bool:
        return max(self._scales.rewards.highest, default=-np.inf) > self._constant

    @property
    def are_few(self) -> bool:
        return self.steps < self._config.scarce_horizons * self.horizon

    @property
    def horizon(self) -> float:
        return self._scales.extremes.horizon

    def count(self, numbers: np.ndarray) -> None:
        """Takes in the transitions with these `numbers`, which have just been stored."""
        replay, slots = self._replay, numbers % self._replay.capacity
        if replay.added >= self._next_judgement or self._scales.returns.unit > 2 * self._judged_unit:
            self._judge_costs()
        rewards, terminated = self._rewards(slots), replay.terminated[slots]
        # An ending also says something, if it is punished or it stops a cost of time.
        endings = terminated & ((rewards < 0) | self._time_costs) & self._costs_matter
        for number in numbers[(rewards > 0) | endings].tolist():
            self._led_to_gains += min(number - self._latest, self.horizon)
            self._latest = number

    def _judge_costs(self) -> None:
        """Decides whether costs guide the agent, or are only of time or effort."""
        replay, warm_up = self._replay, self._config.warm_up_steps
        slots, following = replay.fair_sample(_JUDGED_REWARDS), replay.added + len(replay) // 10 + 1
        if self._next_judgement <= warm_up:
            low, high = np.quantile(replay.reward[slots], [0.02, 0.98], method="nearest").tolist()
            nearest = min(max(0.0, low), high)
            self._constant = nearest if abs(nearest) > high - low else 0.0
        self._next_judgement = min(following, warm_up) if replay.added < warm_up else following
        self._judged_unit, rewards = self._scales.returns.unit, self._rewards(slots)
        self._weigh_costs(-float(rewards.clip(max=0).mean()))
        is_cost = (rewards <= 0) & ~self._replay.terminated[slots]
        costs, actions = rewards[is_cost], self._replay.action_features(slots[is_cost])
        self._time_costs = bool(np.median(rewards) < 0)
        self._costs_guide = False
        if len(costs) < _FEWEST_COSTS:
            return
        costs = costs.clip(
            min=np.quantile(costs, 0.01, method="higher")
        )  # or one outlier would be all the variance
        self._costs_guide = _unexplained_share(actions, costs) > _UNEXPLAINED_SHARE and self._costs_matter

    def _weigh_costs(self, mean: float) -> None:
        """Beside a large gain, the costs that have guided so far may prove to be next to nothing."""
        mattered, horizon = self._costs_matter, self.horizon
        self._costs_matter = mean * horizon >= _NEGLIGIBLE_SHARE * self._scales.returns.unit
        if mattered and not self._costs_matter:
            gains = np.count_nonzero(self._rewards(np.arange(len(self._replay))) > 0)
            self._led_to_gains = min(self._led_to_gains, horizon * float(gains))

    def _rewards(self, slots: np.ndarray) -> np.ndarray:
        """An ending also loses the constants that would have followed."""
        steps = 1 + self.horizon * self._replay.terminated[slots]
        return self._replay.reward[slots] - self._constant * steps

    def state_dict(self) -> State:
        return {
            "led_to_gains": self._led_to_gains,
            "latest": self._latest,
            "constant": self._constant,
            "next_judgement": self._next_judgement,
            "judged_unit": self._judged_unit,
            "costs_guide": self._costs_guide,
            "costs_matter": self._costs_matter,
            "time_costs": self._time_costs,
        }

    def load_state_dict(self, state: State) -> None:
        self._led_to_gains, self._latest = state["led_to_gains"], state["latest"]
        self._costs_guide, self._time_costs = state["costs_guide"], state["time_costs"]
        self._costs_matter, self._constant = state["costs_matter"], state["constant"]
        self._next_judgement, self._judged_unit = state["next_judgement"], state["judged_unit"]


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

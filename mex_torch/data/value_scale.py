"""Units for values, taken from the data so that one set of defaults fits any task.

docs/objective.md defines each under "Units".
"""

import math

import numpy as np

from mex_torch.data.replay import Episode, Transition
from mex_torch.settings import Settings
from mex_torch.storage import State


class ValueScale:
    """The size of values, their bound and the horizon, from the largest returns so far.

    It follows the running sum `R ← discount·R + reward`, which is as large as a discounted
    return but is known at every step, even in an episode that never ends.
    """

    offset = 0.0  # what is taken from each reward

    def __init__(self, settings: Settings) -> None:
        self._settings, self._discount = settings, settings.discount
        self._largest_size = self._best = 0.0
        self._longest = 0

    def update(self, transition: Transition, episode: Episode) -> None:
        self._largest_size = max(self._largest_size, abs(episode.running_return), abs(transition.reward))
        self._note_return(episode.running_return, transition, episode.steps)

    def _note_return(self, running_return: float, transition: Transition, steps: int) -> None:
        self._best, self._longest = max(self._best, running_return), max(self._longest, steps)
        # Values run on past a time limit, so the bound must allow for such episodes end to end.
        if transition.truncated and not transition.terminated and (unplayed := self._discount**steps) < 1:
            self._best = max(self._best, running_return / (1 - unplayed))

    @property
    def end_cost(self) -> float:
        return 0.0

    def centred(self, rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        return rewards - self.offset - self.end_cost * terminated

    @property
    def baseline(self) -> float:
        return 0.0

    @property
    def reward_floor(self) -> float:
        return -math.inf

    @property
    def unit(self) -> float:
        """One value unit, in the env's rewards. Any unit will do until there is a reward."""
        return self._largest_size or 1.0

    @property
    def bound(self) -> float:
        """The largest value that any hypothesis may predict, in value units."""
        return self._best / self.unit + self._settings.value_headroom

    @property
    def horizon(self) -> float:
        """The longest episode, or the steps over which the discount fades, whichever is shorter."""
        return 1 / max(1 / max(1, self._longest), 1 - self._discount)

    def state_dict(self) -> State:
        return {"largest_size": self._largest_size, "best": self._best, "longest": self._longest}

    def load_state_dict(self, state: State) -> None:
        self._largest_size, self._best, self._longest = state["largest_size"], state["best"], state["longest"]


class RobustValueScale(ValueScale):
    """The same from typical rewards, so that no outlier, penalty or constant sets the unit.

    Rewards are less `offset`, and one that ends its episode is less `end_cost` too, which is the offset that
    would have followed. So every value moves by `baseline`, and no policy changes its rank.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.offset = self._unit = self._typical_return = self._knee = self._lowest = self._highest = 0.0
        self._highest_ongoing = 0.0  # of the rewards that did not end an episode
        self._gain = self._inherited_gain = 0.0  # the median one, here and in the run that this began from
        self._largest_two = [0.0, 0.0]  # sizes of rewards, in ascending order
        self._shortest = math.inf  # of the episodes that terminated
        self._was_truncated = False
        self.is_stale = False  # whether a reward has come that is unlike any before

    @property
    def has_terminated(self) -> bool:
        return self._shortest < math.inf

    @property
    def has_gained(self) -> bool:
        return self._highest > 0

    @property
    def _has_one_length(self) -> bool:
        return self._shortest == self._longest and not self._was_truncated

    @property
    def can_end_early(self) -> bool:
        return self.has_terminated and not self._has_one_length

    def _offsets(self, steps: float) -> float:
        """The discounted sum of the offset over that many steps."""
        return self.offset and self.offset * (1 - self._discount**steps) / (1 - self._discount)

    @property
    def end_cost(self) -> float:
        """Where all episodes are equally long, none loses anything by ending."""
        return 0.0 if self._has_one_length else self._discount * self._offsets(math.inf)

    @property
    def baseline(self) -> float:
        """What the offset has taken from the value of a first state."""
        return self._offsets(self._longest if self._has_one_length else math.inf)

    def update(self, transition: Transition, episode: Episode) -> None:
        ending = 0.0
        if transition.terminated:
            self._shortest, self._longest = (
                min(self._shortest, episode.steps),
                max(self._longest, episode.steps),
            )
            ending = self.end_cost
        elif transition.truncated:
            self._was_truncated = True
        self._note_return(
            episode.running_return - self._offsets(episode.steps) - ending, transition, episode.steps
        )
        reward = transition.reward - self.offset - ending
        if reward > self._highest_ongoing and not transition.terminated:
            self._highest_ongoing = reward
        if abs(reward) > self._largest_two[0]:
            self.is_stale |= abs(reward) > 2 * self._largest_two[0]
            self._largest_two = sorted([self._largest_two[1], abs(reward)])
        if not self._lowest <= reward <= self._highest:
            self.is_stale |= not 2 * self._lowest <= reward <= 2 * self._highest
            self._lowest, self._highest = min(self._lowest, reward), max(self._highest, reward)

    def calibrate(self, rewards: np.ndarray, terminated: np.ndarray, is_warming_up: bool) -> None:
        """Refits the units to all of a replay's rewards. The offset is fixed after the warm-up."""
        config, self.is_stale = self._settings, False
        if is_warming_up:
            self._choose_offset(rewards, ends=int(terminated.sum()))
        rewards = self.centred(rewards, terminated)
        if is_warming_up:
            self._lowest, self._highest = min(0.0, float(rewards.min())), max(0.0, float(rewards.max()))
            self._highest_ongoing = float(rewards[~terminated].max(initial=0))
            self._largest_two = np.sort(np.append([0.0], abs(rewards)))[-2:].tolist()
        gains, costs = rewards[rewards > 0], -rewards[rewards < 0]
        if self._inherited_gain and len(gains) < 2:  # or the networks' values would lose their meaning
            gains = np.append(gains, [self._inherited_gain] * 2)
        if not len(gains) + len(costs):
            self._unit = self._typical_return = self._knee = 0.0
            return
        # A good policy avoids the large costs, so it is the gains, or else the small costs, that are typical.
        cost = float(np.quantile(costs, 0.25, method="lower")) if len(costs) else math.inf
        gain = float(np.quantile(gains, 0.5, method="lower")) if len(gains) else cost
        # If far larger gains recur, they set the units. Otherwise a small, easy reward would.
        usual = self._usual_return(rewards, gain, cost)
        large = rewards[~terminated & (rewards > max(config.reward_outlier * gain, usual))]
        if len(large) >= config.recurring_gains:
            gain = float(np.quantile(large, 0.5, method="lower"))
            usual = self._usual_return(rewards, gain, cost)
        # A policy that learns to spend nothing must not shrink the unit, or optimism could never afford more.
        largest = self.horizon * config.reward_outlier * gain if len(gains) else math.inf
        self._typical_return = max(usual, 0.0 if is_warming_up else min(self._typical_return, largest))
        self._unit, self._gain = max(gain, self._typical_return), gain if len(gains) else 0.0
        # Far above the knee, small errors in a network's output are large ones in a sparse reward's value.
        is_credible = len(gains) > 1 or (rewards[terminated] > 0).any()  # a fault seldom ends an episode
        self._knee = max(config.knee_share * self._typical_return, gain if is_credible else 0.0)

    def _usual_return(self, rewards: np.ndarray, gain: float, cost: float) -> float:
        """The size of a horizon's rewards, with outliers clipped."""
        outlier = self._settings.reward_outlier
        typical = min(gain, 10 * outlier * cost)  # one large gain among costs may be a fault
        return max(typical, self.horizon * float(np.minimum(abs(rewards), outlier * typical).mean()))

    def _choose_offset(self, rewards: np.ndarray, ends: int) -> None:
        """The usual reward that is nearest to zero; or 0 if episodes end early, so a constant matters."""
        is_free = not ends or (ends > 1 and self._has_one_length)
        is_free &= self._discount < 1 and self._settings.measure == "off"
        low, high = np.quantile(rewards, [0.02, 0.98], method="nearest").tolist()
        # A good policy avoids a penalty that is far below the rest, so that must not hide their constant.
        upper = rewards[(rewards > (low + high) / 2) & (rewards <= high)]
        if 4 * len(upper) > len(rewards) and 0 < self._settings.reward_outlier * np.ptp(upper) < high - low:
            low = float(upper.min())
        offset = min(max(0.0, low), high)
        offset = offset if is_free and abs(offset) > high - low else 0.0
        if offset != self.offset:
            self.offset, self._best = offset, 0.0

    @property
    def unit(self) -> float:
        return self._unit or 1.0

    @property
    def knee(self) -> float:
        """In value units: a Q-network's output is linear in smaller values, and logarithmic above."""
        return self._knee / self.unit if self._unit else self._settings.knee_share

    @property
    def knee_in_rewards(self) -> float:
        """It is 0 until there has been a reward."""
        return self._knee

    @property
    def ceiling(self) -> float:
        """The largest value that the data could support, in value units. It caps the plain fit's targets."""
        for_ever = self._highest_ongoing / (1 - self._discount) if self._discount < 1 else math.inf
        plausible = self._settings.value_ceiling * max(self._best, self._highest)
        return min(max(for_ever, self._highest), plausible) / self.unit

    @property
    def reward_floor(self) -> float:
        """A loss that is larger than any other reward may be a fault. It counts in full once it recurs."""
        return -self._largest_two[0]

    @property
    def worst(self) -> float:
        """No reward so far is below this, in value units."""
        return min(-1.0, self._lowest / self.unit)

    def state_dict(self) -> State:
        return super().state_dict() | {name.lstrip("_"): getattr(self, name) for name in _STORED}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        for name in _STORED:
            setattr(self, name, state[name.lstrip("_")])

    def inherit(self, state: State) -> None:
        self.load_state_dict(state)
        self._inherited_gain = self._gain


_STORED = (
    "offset",
    "is_stale",
    "_unit",
    "_typical_return",
    "_knee",
    "_gain",
    "_inherited_gain",
    "_lowest",
    "_highest",
    "_highest_ongoing",
    "_largest_two",
    "_shortest",
    "_was_truncated",
)

"""Units for values, taken from the data so that one set of defaults fits any task."""

import math
from dataclasses import dataclass, field

import numpy as np

from mex_torch.data.replay import Episode, Replay, Transition

_ROUNDING = 1e-10  # a spread that is this share of the returns is only their rounding
_LEAST_SPREAD = 0.1  # of the best return's lead, which would otherwise be far past the knee
_FEWEST_ENDINGS = 3
_LONGEST_HORIZON = 1e9  # steps, which stand for ever at discount 1


@dataclass
class ExtremeScale:
    """The size of values, their bound and the horizon, from the largest returns so far.

    It follows the running sum `R ← discount·R + reward`, which is as large as a discounted
    return but is known at every step, even in an episode that never ends.
    """

    discount: float
    largest_size: float = 0.0
    best: float = 0.0
    longest: int = 0
    shortest: float = math.inf  # of the episodes that have ended, or 0 once one was cut
    endings: int = 0

    def update(self, transition: Transition, episode: Episode) -> None:
        total = episode.running_return
        self.largest_size = max(self.largest_size, abs(total), abs(transition.reward))
        self.best, self.longest = max(self.best, total), max(self.longest, episode.steps)
        # Values run on past a time limit, so the bound must allow for such episodes end to end.
        is_cut = transition.truncated and not transition.terminated
        if is_cut and (unplayed := self.discount**episode.steps) < 1:
            self.best = max(self.best, total / (1 - unplayed))
        if transition.is_last:
            self.shortest, self.endings = min(self.shortest, 0 if is_cut else episode.steps), self.endings + 1

    @property
    def has_one_length(self) -> bool:
        """Whether every episode terminates at the same step."""
        return self.endings >= _FEWEST_ENDINGS and self.shortest == self.longest

    @property
    def unit(self) -> float:
        """One value unit, in the env's rewards. Any unit will do until there is a reward."""
        return self.largest_size or 1.0

    @property
    def horizon(self) -> float:
        """The longest episode, or the steps over which the discount fades, whichever is shorter."""
        return 1 / max(1 / max(1, self.longest), 1 - self.discount)


@dataclass
class RewardRange:
    """The extreme rewards so far. One that stands alone may be a fault, so it counts only once it recurs."""

    lowest: list[float] = field(default_factory=list)  # the two lowest, in ascending order
    highest: list[float] = field(default_factory=list)  # the two highest
    highest_ongoing: float = -math.inf  # of those that ended no episode
    highest_final: float = -math.inf  # of those that did

    def update(self, rewards: np.ndarray, ended: np.ndarray) -> None:
        ordered = np.sort(rewards)
        self.lowest = sorted([*self.lowest, *ordered[:2].tolist()])[:2]
        self.highest = sorted([*self.highest, *ordered[-2:].tolist()])[-2:]
        self.highest_ongoing = float(rewards.max(where=~ended, initial=self.highest_ongoing))
        self.highest_final = float(rewards.max(where=ended, initial=self.highest_final))

    def limits(self, lead: float) -> tuple[float, float]:
        """A lone reward may pass the others by their range, or upwards by `lead` times that.

        So a high one is worth trying for again, and a low one does not rule out a second try.
        """
        if not self.lowest:
            return 0.0, 0.0
        low, high = sorted([self.lowest[-1], self.highest[0]])
        # Where the others are all alike, any lead gives the same policy, and none would hide the reward.
        above = lead * (high - low) or math.inf
        return max(2 * low - high, self.lowest[0]), min(high + above, self.highest[-1])

    def ceiling(self, discount: float, highest: float, constant: float) -> float:
        """A return is a mixture of rewards that go on for ever, and of one that ends the episode."""
        ongoing, final = (
            min(each, highest) - constant for each in (self.highest_ongoing, self.highest_final)
        )
        return max(ongoing / max(1 - discount, 1 / _LONGEST_HORIZON), final)


@dataclass
class ReturnScale:
    """The centre and the spread of recent returns. Both glide to the latest that were measured."""

    centre: float = 0.0
    spread: float = 0.0  # 0 until returns have varied
    lead: float = 0.0  # of the best recent return over the centre, or the spread if that is more
    effort: float = 0.0  # the most that a horizon of the rewards' variation has added up to
    unit: float = 0.0  # of optimism: the lead at a boldness of 0, and at 1 the effort if that is more
    best: float = -math.inf
    goal: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])  # for the first three

    def measure(self, returns: np.ndarray, rewards: np.ndarray, best: float) -> None:
        centre = float(np.median(returns))
        deviation = float(abs(returns - centre).mean())
        spread = max(deviation + float(rewards.std()), _LEAST_SPREAD * (best - centre))
        lead = max(spread, best - centre)
        has_varied = spread > _ROUNDING * abs(centre)
        self.goal = [centre, *((spread, lead) if has_varied else self.goal[1:])]
        self.best = max(self.best, best)

    def measure_effort(self, rewards: np.ndarray, horizon: float) -> None:
        """If half of the steps pay and half do not, it is what a horizon of the first kind pays."""
        self.effort = max(self.effort, 2 * horizon * float(abs(rewards - np.median(rewards)).mean()))

    def glide(self, rate: float, boldness: float) -> None:
        """They shrink gradually, so that the networks can follow. A discovery widens them at once."""
        centre, spread, lead = self.goal
        if self.spread:  # in a network's own terms, so that a distance of many spreads closes quickly
            self.centre = centre + spread * math.sinh(
                (1 - rate) * math.asinh((self.centre - centre) / spread)
            )
        else:
            self.centre = centre
        # Until the centre has arrived, values are that far from it.
        self.spread = max(spread, abs(centre - self.centre) / 2, self.spread ** (1 - rate) * spread**rate)
        self.lead = max(lead, self.lead ** (1 - rate) * lead**rate)
        self.unit = max(self.lead, self.lead ** (1 - boldness) * self.effort**boldness)


def _interquartile_mean(values: np.ndarray) -> float:
    return float(np.sort(values)[len(values) // 4 : len(values) - len(values) // 4].mean())


def discounted_returns(
    replay: Replay, slots: np.ndarray, rewards: np.ndarray, discounts: np.ndarray
) -> np.ndarray:
    """From each of `slots`, which are the latest in order of arrival; sorted by episode.

    An episode that was cut runs on with the rewards that are usual just before a cut.
    """
    order = np.argsort(replay.episode[slots], kind="stable")
    returns, weights = rewards[order], discounts[order]
    lasts = np.flatnonzero(np.diff(replay.episode[slots[order]], append=-1))
    is_cut = weights[lasts] > 0
    if is_cut.any() and (leak := float((1 - weights).mean())):
        steps, sums = np.diff(lasts, prepend=-1) // 4 + 1, np.append(0, np.cumsum(returns - returns[-1]))
        closing = returns[-1] + (sums[lasts + 1] - sums[lasts + 1 - steps]) / steps
        returns[lasts] += weights[lasts] * _interquartile_mean(closing[is_cut]) / leak
    weights[lasts], reach = 0, 1
    while weights.any():  # each pass doubles the steps that are summed
        returns[:-reach] += weights[:-reach] * returns[reach:]
        weights[:-reach] = weights[:-reach] * weights[reach:]
        reach *= 2
    return returns

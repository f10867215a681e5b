"""Units for values, taken from the data so that one set of defaults fits any task."""

from mex_torch.storage import State

# How far above the best return seen an optimistic value may go, in value units. It must outweigh the
# costs on the way to anything new, after discounting, and those can reach one unit.
_HEADROOM = 2.0


class ValueScale:
    """The size of values, their bound and the horizon, from the rewards seen.

    It follows the running sum `R ← discount·R + reward`, which is as large as a discounted
    return but is known at every step, even in an episode that never ends.
    """

    def __init__(self, discount: float) -> None:
        self._discount = discount
        self._running_sum = self._largest_size = self._best = 0.0
        self._length = self._longest = 0

    def update(self, reward: float) -> None:
        self._running_sum = self._discount * self._running_sum + reward
        self._length += 1
        self._largest_size = max(self._largest_size, abs(self._running_sum), abs(reward))
        self._best = max(self._best, self._running_sum)
        self._longest = max(self._longest, self._length)

    def end_episode(self, bootstrapped: bool) -> None:
        # Values run on past a time limit, so the bound must allow for such episodes end to end.
        unplayed_share = self._discount**self._length
        if bootstrapped and unplayed_share < 1:
            self._best = max(self._best, self._running_sum / (1 - unplayed_share))
        self._running_sum, self._length = 0.0, 0

    @property
    def unit(self) -> float:
        """The reward that a network's output of 1 stands for. Any unit will do until there is a reward."""
        return self._largest_size or 1.0

    @property
    def bound(self) -> float:
        """The most that any hypothesis may promise, in value units."""
        return self._best / self.unit + _HEADROOM

    @property
    def horizon(self) -> float:
        """The longest episode, or the steps over which the discount fades, whichever is shorter."""
        return 1 / max(1 / max(1, self._longest), 1 - self._discount)

    def state_dict(self) -> State:
        return {name.lstrip("_"): value for name, value in vars(self).items()}

    def load_state_dict(self, state: State) -> None:
        vars(self).update({name: state[name.lstrip("_")] for name in vars(self)})

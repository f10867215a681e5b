"""Units for values, taken from the data so that one set of defaults fits any task."""

from mex_torch.data.replay import Episode, Transition
from mex_torch.storage import State


class ValueScale:
    """The size of values, their bound and the horizon, from the rewards seen.

    It follows the running sum `R ← discount·R + reward`, which is as large as a discounted
    return but is known at every step, even in an episode that never ends.
    """

    def __init__(self, discount: float, headroom: float) -> None:
        self._discount, self._headroom = discount, headroom
        self._largest_size = self._best = 0.0
        self._longest = 0

    def update(self, transition: Transition, episode: Episode) -> None:
        self._largest_size = max(self._largest_size, abs(episode.running_return), abs(transition.reward))
        self._best = max(self._best, episode.running_return)
        self._longest = max(self._longest, episode.steps)
        # Values run on past a time limit, so the bound must allow for such episodes end to end.
        if (
            transition.truncated
            and not transition.terminated
            and (unplayed := self._discount**episode.steps) < 1
        ):
            self._best = max(self._best, episode.running_return / (1 - unplayed))

    @property
    def unit(self) -> float:
        """The reward that a network's output of 1 stands for. Any unit will do until there is a reward."""
        return self._largest_size or 1.0

    @property
    def bound(self) -> float:
        """The largest value that any hypothesis may predict, in value units."""
        return self._best / self.unit + self._headroom

    @property
    def horizon(self) -> float:
        """The longest episode, or the steps over which the discount fades, whichever is shorter."""
        return 1 / max(1 / max(1, self._longest), 1 - self._discount)

    def state_dict(self) -> State:
        return {"largest_size": self._largest_size, "best": self._best, "longest": self._longest}

    def load_state_dict(self, state: State) -> None:
        self._largest_size, self._best, self._longest = state["largest_size"], state["best"], state["longest"]

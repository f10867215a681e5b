"""The theory's schedule: a round is the episodes that are played with one `f` and one π_exp(f, h)."""

import warnings

from mex_torch.exploration import is_uniform
from mex_torch.settings import Settings
from mex_torch.storage import State

_LONG_EPISODE = 10_000


class Rounds:
    """A round is one episode, or N_batch. Unless `holds_policy`, learning goes on within it."""

    def __init__(self, settings: Settings) -> None:
        is_averaged = settings.bellman_loss == "average"
        self.holds_policy = is_averaged or settings.measure == "regret"
        self._length = settings.batch_episodes if is_averaged else 1
        self._exploration = settings.exploration
        self._episodes = self._step = self._longest = 0
        self.h = 0  # it takes each step in turn

    @property
    def acts_uniformly(self) -> bool:
        return is_uniform(self._exploration, self.h, self._step)

    def advance(self, ends_episode: bool) -> bool:
        """Follows each step. Returns whether the round is over."""
        self._step += 1
        if self.holds_policy and self._step == _LONG_EPISODE:
            warnings.warn(
                f"An episode has run for {_LONG_EPISODE:,} steps, and this run learns only between episodes. "
                "Give --horizon.",
                stacklevel=2,
            )
        if not ends_episode:
            return False
        self._episodes, self._step, self._longest = self._episodes + 1, 0, max(self._longest, self._step)
        if is_over := self._episodes % self._length == 0:
            self.h = (self.h + 1) % self._longest
        return is_over

    def state_dict(self) -> State:
        return {"counts": [self._episodes, self._step, self._longest, self.h]}

    def load_state_dict(self, state: State) -> None:
        self._episodes, self._step, self._longest, self.h = state["counts"]

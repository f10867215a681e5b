"""The theory's schedule: a round is the episodes that are played with one `f` and one π_exp(f, h)."""

import warnings

from mex_torch.rules.exploration import is_uniform
from mex_torch.settings import Settings

_LONG_EPISODE = 10_000


class Rounds:
    """A round is one episode, or N_batch. Unless `holds_policy`, learning goes on within it."""

    def __init__(self, settings: Settings) -> None:
        is_averaged = settings.bellman_loss == "average"
        self.holds_policy = is_averaged or settings.measure == "regret"
        self._length = settings.batch_episodes if is_averaged else 1
        self._exploration = settings.exploration
        self.h = 0  # it takes each step in turn

    def acts_uniformly(self, step: int) -> bool:
        return is_uniform(self._exploration, self.h, step)

    def check_length(self, steps: int) -> None:
        if self.holds_policy and steps == _LONG_EPISODE:
            warnings.warn(
                f"An episode has run for {_LONG_EPISODE:,} steps, and this run learns only between episodes. "
                "Give --horizon.",
                stacklevel=2,
            )

    def end_episode(self, episodes: int, longest: int) -> bool:
        """Returns whether the round is over."""
        if is_over := episodes % self._length == 0:
            self.h = (self.h + 1) % longest
        return is_over

"""When updates are made, how many, whether compiled, and which episodes are played without optimism."""

import warnings

from mex_torch.experience import Experience
from mex_torch.hypotheses.base import Hypothesis
from mex_torch.rules.exploration import is_uniform
from mex_torch.saving import Saved
from mex_torch.settings import Settings

_LONGEST_LOGGED_BURST = 256
# Of the updates that are worth compiling, those made first. A run that stops at once then waits for no build.
_UNCOMPILED_SHARE, _UNCOMPILED_SHARE_WITH_NO_BUDGET = 0.03, 0.4
_LONG_EPISODE = 10_000
_LONGEST_TURN = 1_000  # steps. A longer episode takes turns with itself
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples' fractions fall evenly below any share


class Schedule(Saved):
    """The steps of a burst are played first, and then all of their updates are made.

    A *round* is the episodes that the theory plays with one `f` and one π_exp(f, h): one, or N_batch.
    Unless `holds_policy`, learning goes on within it.
    """

    saved = ("_episodes", "_extra_updates", "h")

    def __init__(self, experience: Experience, settings: Settings, budget: int) -> None:
        self._experience, self._settings, self._budget = experience, settings, budget
        self._extra_updates = 0  # that a stored run made beyond this schedule
        self._episodes: dict[int, int] = {}  # that have ended, by stream
        is_averaged = settings.bellman_loss == "average"
        self.holds_policy = is_averaged or settings.measure == "regret"
        self._round_length = settings.batch_episodes if is_averaged else 1
        self.h = 0  # it takes each step in turn

    @property
    def _start(self) -> int:
        """The transitions that come before the first update."""
        return max(self._settings.warm_up_steps, self._experience.logged)

    def ends_burst(self, f: Hypothesis) -> bool:
        replay, settings = self._experience.replay, self._settings
        longest = min(settings.burst_steps, replay.capacity) if f.learns_in_bursts else 1
        return replay.added - self._experience.counted >= min(
            longest, 1 + replay.added // settings.burst_growth
        )

    def ends_logged_burst(self) -> bool:
        """Logged transitions bring no updates yet, so more of them are counted at once."""
        added, counted = self._experience.replay.added, self._experience.counted
        longest = min(_LONGEST_LOGGED_BURST, counted // 16)
        return added - counted > longest or added == self._settings.warm_up_steps

    @property
    def logged_updates(self) -> int:
        """Those that come before the agent's first step."""
        return min(self._settings.data_updates * self._experience.logged, self._settings.data_most_updates)

    def updates_due(self, f: Hypothesis, added: int) -> int:
        """How many updates should have been made in all, by the time of that many transitions."""
        settings = self._settings
        steps, for_logged = max(0, added - self._start), self.logged_updates
        if settings.updates_per_step != "auto":
            return int(steps * settings.updates_per_step) + for_logged
        if not f.adapts_update_rate:
            return steps + for_logged
        usual = settings.update_rate * (steps - max(0, steps - settings.full_rate_steps) / 2)
        return int(usual) + for_logged + self._extra_updates

    def compiles(self, f: Hypothesis, updates: int) -> bool:
        """After that many. It does not depend on the cache, so the same settings always give the same run."""
        choice, device = self._settings.compile, self._settings.device.partition(":")[0]
        if choice != "auto" or device != "cpu":
            return choice is True or (choice == "auto" and device == "cuda")
        share = _UNCOMPILED_SHARE if self._budget else _UNCOMPILED_SHARE_WITH_NO_BUDGET
        is_long = not self._budget or self.updates_due(f, self._budget) >= f.updates_worth_compiling
        return is_long and updates >= share * f.updates_worth_compiling

    def acts_uniformly(self, step: int) -> bool:
        return is_uniform(self._settings.exploration, self.h, step)

    def check_length(self, steps: int) -> None:
        if self.holds_policy and steps == _LONG_EPISODE:
            warnings.warn(
                f"An episode has run for {_LONG_EPISODE:,} steps, and this run learns only between episodes. "
                "Give --horizon.",
                stacklevel=2,
            )

    def end_episode(self, stream: int) -> bool:
        """Returns whether a round is over. Only the first stream's episodes end one."""
        replay, self._episodes[stream] = self._experience.replay, self._episodes.get(stream, 0) + 1
        if is_over := stream == 0 and replay.episodes_ended % self._round_length == 0:
            self.h = (self.h + 1) % replay.longest_episode
        return is_over

    def is_plain_episode(self, stream: int = 0, step: int = 0) -> bool:
        if self.holds_policy:
            return False
        experience = self._experience
        share = experience.search.share * (1 - experience.trust)
        turn = self._episodes.get(stream, 0) + stream + step // _LONGEST_TURN
        return turn * _GOLDEN_RATIO % 1 >= share

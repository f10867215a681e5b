"""When updates are made, how many, and which episodes are played without optimism."""

import math

from mex_torch.data.experience import Experience
from mex_torch.hypotheses.base import Hypothesis
from mex_torch.settings import Settings


class Schedule:
    """The steps of a burst are played first, and then all of their updates are made."""

    def __init__(self, experience: Experience, settings: Settings) -> None:
        self._experience, self._settings = experience, settings
        self.search_updates = 0.0  # those that are due beyond the usual ones, for steps without guidance

    def ends_burst(self, f: Hypothesis) -> bool:
        replay, settings = self._experience.replay, self._settings
        longest = min(settings.burst_steps, replay.capacity) if f.learns_in_bursts else 1
        return replay.added - self._experience.counted >= min(
            longest, 1 + replay.added // settings.burst_growth
        )

    def add_steps(self, f: Hypothesis, steps: int) -> None:
        """While optimism is all that guides, the networks' pace limits the search, and not the data."""
        experience, settings = self._experience, self._settings
        if f.adapts_update_rate and experience.guidance.is_scarce:
            added, rate = (
                experience.replay.added,
                1 if experience.leverage.is_exact else settings.search_update_rate,
            )
            before = max(added - steps, min(added, settings.warm_up_steps))
            usual = self._usual(f, added) - self._usual(f, before)
            self.search_updates += max(0.0, (added - before) * rate - usual)

    def updates_due(self, f: Hypothesis) -> int:
        """In all, by now."""
        settings, added = self._settings, self._experience.replay.added
        if settings.updates_per_step != "auto":
            return int((added - settings.warm_up_steps) * settings.updates_per_step)
        return int(self._usual(f, added) + self.search_updates)

    def _usual(self, f: Hypothesis, added: int) -> float:
        steps = added - self._settings.warm_up_steps
        return steps - f.adapts_update_rate * max(0, steps - self._settings.full_rate_steps) / 2

    def is_plain_episode(self) -> bool:
        """Q's own mistakes are corrected only where it plays. It plays more as optimism finds less."""
        experience, every = self._experience, self._settings.plain_every
        if not (every and experience.robust_scale.has_gained):
            return False
        turn, place = divmod(experience.replay.episodes_ended, every)
        rest = math.isqrt(experience.leverage.episodes_without_news // self._settings.optimism_patience)
        return place == every - 1 or turn % (1 + rest) > 0

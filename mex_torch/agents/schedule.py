"""When updates are made, how many, and which episodes are played without optimism."""

import math

from mex_torch.data.experience import Experience
from mex_torch.hypotheses.base import Hypothesis
from mex_torch.settings import Settings
from mex_torch.storage import State

_LONGEST_LOGGED_BURST = 256
_LONGEST_TURN = 1_000  # steps. A longer episode takes turns with itself


class Schedule:
    """The steps of a burst are played first, and then all of their updates are made."""

    def __init__(self, experience: Experience, settings: Settings) -> None:
        self._experience, self._settings = experience, settings
        self._search_updates = 0.0  # those that are due beyond the usual ones, for steps without guidance
        self._episodes: dict[int, int] = {}  # that have ended, by stream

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

    def add_steps(self, f: Hypothesis, steps: int) -> None:
        """Adds extra updates while rewards are scarce, when learning D limits the search and data do not."""
        experience, added = self._experience, self._experience.replay.added
        if f.adapts_update_rate and experience.guidance.is_scarce:
            rate = 1 if experience.leverage.is_exact else self._settings.search_update_rate
            before = max(added - steps, min(added, self._start))
            usual = self._usual(f, added) - self._usual(f, before)
            self._search_updates += max(0.0, (added - before) * rate - usual)

    def updates_due(self, f: Hypothesis) -> int:
        """How many updates should have been made by now, in all."""
        settings, added = self._settings, self._experience.replay.added
        steps = added - self._start
        for_logged = min(
            settings.data_updates * self._experience.logged,
            settings.data_most_updates,
            settings.data_update_rate * max(0, steps),
        )
        if settings.updates_per_step != "auto":
            return int(steps * settings.updates_per_step) + for_logged
        return int(self._usual(f, added) + self._search_updates) + for_logged

    def _usual(self, f: Hypothesis, added: int) -> float:
        steps = added - self._start
        if not f.adapts_update_rate:
            return steps
        return self._settings.update_rate * (steps - max(0, steps - self._settings.full_rate_steps) / 2)

    def end_episode(self, stream: int) -> None:
        self._episodes[stream] = self._episodes.get(stream, 0) + 1

    def is_plain_episode(self, stream: int = 0, step: int = 0) -> bool:
        """Q's own mistakes are corrected only where it plays. It plays more as optimism finds less."""
        experience, every = self._experience, self._settings.plain_every
        if not every or experience.is_searching:
            return False
        turn, place = divmod(self._episodes.get(stream, 0) + stream + step // _LONGEST_TURN, every)
        if place == every - 1:
            return True
        rest = math.isqrt(experience.leverage.episodes_without_news // self._settings.optimism_patience)
        if experience.follows_demonstrations or experience.leverage_is_negligible:
            rest += self._settings.optimism_rest
        return turn % (1 + rest) > 0

    def state_dict(self) -> State:
        return {"search_updates": self._search_updates, "episodes": self._episodes}

    def load_state_dict(self, state: State) -> None:
        self._search_updates = state["search_updates"]
        self._episodes = dict(state["episodes"])

"""Whether a policy that a run has inherited still works."""

from dataclasses import dataclass

from mex_torch.data.replay import Replay
from mex_torch.settings import Settings

_PASS_SHARE = 0.25  # of the way from random play's mean return to the old policy's own
_EPISODES, _STEPS = 3, 1_000


@dataclass
class Trial:
    """Mean discounted returns. Each is None where it is not known."""

    at_random: float | None = None  # in the warm-up
    latest: float | None = None
    pass_mark: float | None = None  # while an inherited policy is on trial
    failed_at: int = 0  # the step at which it failed, if it did

    def begin(self) -> None:
        if self.at_random is not None and self.latest is not None:
            self.pass_mark = self.at_random + _PASS_SHARE * (self.latest - self.at_random)


def is_over(replay: Replay, longest_episode: int, settings: Settings) -> bool:
    """A trial lasts for a few episodes, or for as little as one if they are long."""
    is_long = replay.added >= settings.envs * max(_STEPS, longest_episode)
    return replay.added >= settings.warm_up_steps and (is_long or replay.episodes_ended >= _EPISODES)

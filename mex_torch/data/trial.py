"""Whether a policy that a run has inherited still works."""

from dataclasses import dataclass

_PASS_SHARE = 0.25  # of the way from random play's mean return to the old policy's own
EPISODES, STEPS = 3, 1_000  # A trial lasts for whichever comes first, but for a whole episode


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

"""`--goal`: when a run has solved its task, and may stop."""

from typing import Any

import numpy as np

from mex_torch.errors import MexError
from mex_torch.measure.evaluation import Evaluation
from mex_torch.settings import Settings

# The share of bad episodes to get under, and the first episode at which that counts.
_BSUITE_RULES = {"bsuite": (0.9, 1), "bsuite-noisy": (0.8, 100)}


class Goal:
    """Bad episodes are counted under any goal, so that a resumed run may change it."""

    def __init__(self, settings: Settings) -> None:
        if isinstance(settings.goal, float) and settings.eval_episodes == 0:
            raise MexError("A --goal that is a return needs evaluation. Drop --eval-episodes 0, or the goal.")
        self._goal = settings.goal
        self.bad_episodes = 0

    def end_episode(self, last_info: dict[str, Any]) -> None:
        if isinstance(is_bad := last_info.get("bad_episode"), bool | np.bool_):
            self.bad_episodes += bool(is_bad)
        elif self._goal in _BSUITE_RULES:
            raise MexError(
                f'--goal {self._goal} needs a boolean info["bad_episode"] at the end of each episode, '
                "as mex/DeepSea-v0 gives. For this env, give a return to reach."
            )

    def is_reached_by(self, evaluation: Evaluation) -> bool:
        return isinstance(self._goal, float) and evaluation.mean >= self._goal

    def is_met(self, episodes: int, evaluation: Evaluation | None) -> bool:
        """`evaluation` is of the current step, if that has had one."""
        if isinstance(self._goal, float):
            return evaluation is not None and self.is_reached_by(evaluation)
        if self._goal == "none":
            return False
        share, first_episode = _BSUITE_RULES[self._goal]
        return episodes >= first_episode and self.bad_episodes < share * episodes

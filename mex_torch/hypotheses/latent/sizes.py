"""Which spaces a latent-state model can take, and how many states it gets."""

import math
import warnings

from mex_torch.errors import MexError
from mex_torch.hypotheses.base import Spaces
from mex_torch.settings import Settings
from mex_torch.spaces.actions import DiscreteActions

_MAX_BRANCHES = 2**12  # actions × observations
_USUAL_STATES = 24
_USUAL_ENTRIES, _MAX_ENTRIES = 2**18, 2**22  # in one member's operators


def sizes_of(spaces: Spaces, settings: Settings) -> tuple[int, int, int]:
    """The numbers of observations, actions and states."""
    instead = "Use --agent mex-rnn, which takes any."
    if not isinstance(spaces.actions, DiscreteActions):
        raise MexError(
            f"{settings.agent} needs a discrete action space, of at most 1,024 combinations. {instead}"
        )
    if spaces.observations.countable * spaces.actions.size > _MAX_BRANCHES:
        raise MexError(
            f"{settings.agent} needs a discrete observation space, with at most {_MAX_BRANCHES:,} pairs "
            f"of an observation and an action. {instead}"
        )
    observations, actions = int(spaces.observations.countable), spaces.actions.size
    states = (
        _default_states(observations, actions) if settings.latent_states == "auto" else settings.latent_states
    )
    if states > (most := math.isqrt(_MAX_ENTRIES // (actions * observations))):
        raise MexError(f"With these spaces, --latent-states can be at most {most}, not {states}.")
    return observations, actions, states


def _default_states(observations: int, actions: int) -> int:
    affordable = math.isqrt(_USUAL_ENTRIES // (actions * observations))
    if affordable < observations:
        warnings.warn(
            f"For speed the model has {affordable} states, fewer than the {observations:,} observations. "
            "If the task has more, raise --latent-states, or use --agent mex-rnn.",
            stacklevel=2,
        )
    return min(max(_USUAL_STATES, 3 * observations // 2), affordable)

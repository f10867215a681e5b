"""The size of the replay of an `Agent`, which has no budget of steps to go by."""

from mex_torch.agents.table import agent_defaults, check_agent_name, settings_in_effect
from mex_torch.data.memory import MemoryEstimate
from mex_torch.hypotheses.base import Spaces
from mex_torch.settings import Settings
from mex_torch.storage import State


def fitting_replay_size(settings: Settings, spaces: Spaces) -> int:
    """`replay_size`, or less if that is not sure to fit in memory."""
    check_agent_name(settings.agent)
    as_built = settings_in_effect(settings.with_defaults(agent_defaults(settings, spaces)))
    estimate = MemoryEstimate(spaces.observations, spaces.actions, as_built)
    estimate.bytes_per_row = max(estimate.bytes_per_row, spaces.observations.dtype.itemsize)
    return min(settings.replay_size, estimate.fitting(2 * settings.replay_size) or 1)  # it gives round sizes


def restored_replay_size(settings: Settings, spaces: Spaces, replay: State) -> int:
    """A run's replay has room only for its steps."""
    if replay["added"] > (held := len(replay["state"])):
        return held  # a ring that has gone round cannot grow
    return max(held, min(settings.steps, settings.replay_size), fitting_replay_size(settings, spaces))

"""Whether a saved policy should avoid repeating itself. See docs/exploration.md."""

import numpy as np

from mex_torch.data.replay import Replay
from mex_torch.settings.constants import DataConfig


def are_loops_futile(replay: Replay, config: DataConfig) -> bool:
    """Whether there are loops to be caught in, on new layouts, and success has no need of them."""
    slots = replay.slots(np.arange(min(config.loop_judged_steps, len(replay))))
    successes = slots[replay.reward[slots] > 0]
    if replay.action.ndim > 1 or not len(successes) or not replay.terminated[successes].all():
        return False
    steps = np.stack([replay.episode[slots], replay.state[slots], replay.action[slots]])
    distinct, counts = np.unique(steps, axis=1, return_counts=True)
    with_repeats = distinct[0, counts > 1]
    is_direct = ~np.isin(replay.episode[successes], with_repeats)
    _, episodes_by_observation = np.unique(np.unique(distinct[:2], axis=1)[1], return_counts=True)
    keeps_changing = (episodes_by_observation == 1).mean() >= config.loop_unique_share
    return bool(len(with_repeats) and keeps_changing and is_direct.mean() >= config.loop_direct_share)

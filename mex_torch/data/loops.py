"""Whether a saved policy should avoid repeating itself. See docs/exploration.md."""

import numpy as np

from mex_torch.data.replay import Replay

_JUDGED_STEPS = 20_000  # the latest
_LEAST_UNIQUE = 0.25  # of the distinct observations
_LEAST_DIRECT = 0.2  # of the successful episodes


def are_loops_futile(replay: Replay) -> bool:
    """Whether there are loops to be caught in, on new layouts, and success has no need of them."""
    slots = replay.slots(np.arange(min(_JUDGED_STEPS, len(replay))))
    successes = slots[replay.reward[slots] > 0]
    if replay.action.ndim > 1 or not len(successes) or not replay.terminated[successes].all():
        return False
    steps = np.stack([replay.episode[slots], replay.state[slots], replay.action[slots]])
    distinct, counts = np.unique(steps, axis=1, return_counts=True)
    with_repeats = distinct[0, counts > 1]
    is_direct = ~np.isin(replay.episode[successes], with_repeats)
    _, episodes_by_observation = np.unique(np.unique(distinct[:2], axis=1)[1], return_counts=True)
    keeps_changing = (episodes_by_observation == 1).mean() >= _LEAST_UNIQUE
    return bool(len(with_repeats) and keeps_changing and is_direct.mean() >= _LEAST_DIRECT)

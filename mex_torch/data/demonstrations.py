"""Whether logged data are worth imitating."""

import numpy as np

from mex_torch.data.replay import Replay


def are_demonstrations(replay: Replay, horizon: float) -> bool:
    """Whether most steps came within a horizon before a positive reward that was not the least."""
    rewards = replay.reward[replay.in_order()[1]]
    gains = np.flatnonzero(rewards > max(0.0, rewards.min()))
    return bool(2 * np.diff(gains, prepend=-1).clip(max=horizon).sum() >= len(rewards))

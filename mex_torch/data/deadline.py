"""Whether observations show when the time is up. If so, a truncation is part of the task."""

import numpy as np

from mex_torch.data.replay import Replay

_FEWEST_TRUNCATIONS, _MOST_TRUNCATIONS = 3, 64
_FORESEEN_SHARE = 0.9  # the rest may be episodes that were abandoned


def shows_deadline(replay: Replay, sample: np.ndarray) -> bool:
    """Whether some feature only ever moves one way, and is furthest along just before a truncation.

    `sample` holds the slots of a fair sample of the replay.
    """
    size = len(replay)
    lasts = np.flatnonzero(replay.truncated[:size] & ~replay.terminated[:size])[-_MOST_TRUNCATIONS:]
    others = np.append(sample, replay.episodes.back(lasts, 1)[0]) if len(lasts) else sample
    others = others[~(replay.truncated[others] | replay.terminated[others])]
    if len(lasts) < _FEWEST_TRUNCATIONS or not len(others):
        return False
    last, before, after = (
        replay.observations.take(rows)["features"]
        for rows in (replay.state[lasts], replay.state[others], replay.next_state[others])
    )
    rises = (after >= before).all(axis=0) & ((last > before.max(axis=0)).mean(axis=0) >= _FORESEEN_SHARE)
    falls = (after <= before).all(axis=0) & ((last < before.min(axis=0)).mean(axis=0) >= _FORESEEN_SHARE)
    return bool((rises | falls).any())

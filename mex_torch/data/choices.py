"""A batch's actions and masks. Where few of many actions are allowed, they are listed."""

from typing import Any

import numpy as np

from mex_torch.data.batch import Options
from mex_torch.data.replay import Replay

_LISTING_COST = 16  # a network's output for a listed action costs about as much as for this many of all


def choices(replay: Replay, path: np.ndarray, goes_on: np.ndarray, may_list: bool) -> tuple[Any, ...]:
    """The actions along `path`, what is forbidden at its start and after each step, and any options.

    `path` holds slots, [batch, steps], and `goes_on` says after which of them the mask matters.
    """
    slots, actions = path[:, 0], replay.action.take(path, axis=0)
    if not replay.masked:
        return actions, None, None, None
    if may_list and replay.actions >= _LISTING_COST:
        counts = np.append(replay.count_allowed(slots, 0), replay.count_allowed(path[goes_on], 1))
        places = 2 ** int(counts.max() - 1).bit_length()  # so that few shapes occur
        if _LISTING_COST * places <= replay.actions:
            lists = np.column_stack([replay.allowed(path[:, :1], 0, places), replay.allowed(path, 1, places)])
            taken, is_padding = (lists[:, :-1] == actions[..., None]).argmax(axis=2), lists < 0
            options = Options._make(each.clip(min=0) for each in (lists[:, 0], lists[:, 1:]))
            return taken, is_padding[:, 0], is_padding[:, 1:], options
    return actions, replay.forbidden(slots, 0), replay.forbidden(path, 1), None

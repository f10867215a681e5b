"""Defaults that follow the spaces."""

import math
from typing import Any

from mex_torch.hypotheses.base import Spaces
from mex_torch.settings import resolve
from mex_torch.spaces.actions import ContinuousActions
from mex_torch.spaces.seats import Seats

_IMAGE_BATCH = 32  # convolutions are expensive
_MOST_GROWTH = 2.0
# An opponent leads play to wherever Q is wrong, so it must be fitted closely.
_OF_GAMES = {"hidden": (128, 128), "input_shrinkage": 0.0, "gap_widening": 0.3}


def by_spaces(spaces: Spaces) -> dict[str, Any]:
    """Each dimension of a continuous action gives the critics more to fit, and more local optima."""
    sizes: dict[str, Any] = {"batch_size": _IMAGE_BATCH} if spaces.observations.images else {}
    if isinstance(spaces.actions, ContinuousActions):
        growth, least = min(1 + math.log2(spaces.actions.size) / 2, _MOST_GROWTH), resolve({})
        sizes["hidden"] = tuple(width * round(growth) for width in least.hidden)
        sizes["update_rate"] = round(growth, 1)
        sizes["action_noise"] = round(least.action_noise * math.sqrt(growth), 2)
        sizes["warm_up_steps"] = round(least.warm_up_steps * growth**2)
    if Seats.of(spaces.actions):
        sizes |= _OF_GAMES
    return sizes

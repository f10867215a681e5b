"""Sizes that follow the spaces. docs/objective.md gives them."""

import math
from typing import Any

from mex_torch.hypotheses.base import Spaces
from mex_torch.settings import resolve
from mex_torch.spaces.actions import ContinuousActions

_IMAGE_BATCH = 32  # convolutions are expensive
_MOST_GROWTH = 2.0


def by_spaces(spaces: Spaces) -> dict[str, Any]:
    """Each dimension of a continuous action gives the critics more to fit, and more local optima."""
    sizes: dict[str, Any] = {"batch_size": _IMAGE_BATCH} if spaces.observations.images else {}
    if isinstance(spaces.actions, ContinuousActions):
        growth, least = min(1 + math.log2(spaces.actions.size) / 2, _MOST_GROWTH), resolve({})
        sizes["hidden"] = tuple(width * round(growth) for width in least.hidden)
        sizes["update_rate"] = round(growth, 1)
        sizes["action_noise"] = round(least.action_noise * math.sqrt(growth), 2)
        sizes["warm_up_steps"] = round(least.warm_up_steps * growth**2)
    return sizes

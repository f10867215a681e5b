"""Checking what a step gives beside its observation."""

import math
from contextlib import suppress
from typing import Any

from mex_torch.errors import BadData
from mex_torch.spaces.observations import as_array


def checked_reward(reward: Any) -> float:
    try:
        value = float(reward if isinstance(reward, float) else as_array(reward).item())
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise BadData(f"reward is {' '.join(str(reward).split())}, not one finite number")
    return value


def checked_flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    with suppress(TypeError, ValueError):
        if (flag := as_array(value).item()) in (False, True):
            return bool(flag)
    raise BadData(f"{name} is {value!r}, not true or false")

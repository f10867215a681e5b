"""The three places where envs give an action mask."""

from collections.abc import Mapping
from typing import Any

import gymnasium

from mex_torch.envs.known import FiniteHorizon
from mex_torch.envs.layers import layers
from mex_torch.envs.observations import MASK_KEYS
from mex_torch.settings import Settings


class MaskReader:
    """It looks in `info`, then at an `action_masks()` method, and then in a Dict observation."""

    def __init__(self, env: gymnasium.Env, settings: Settings) -> None:
        is_continuous = (
            isinstance(env.action_space, gymnasium.spaces.Box) and env.action_space.low.dtype.kind == "f"
        )
        self._is_on = settings.action_mask == "honour" and not (
            is_continuous or isinstance(env, FiniteHorizon)
        )
        methods = (getattr(layer, "action_masks", None) for layer in reversed(layers(env)))
        self._method = next(filter(callable, methods), None)

    def read(self, observation: Any, info: dict[str, Any], terminated: bool = False) -> Any:
        """None if there is no mask. An env that has terminated is not asked, as it may have no answer."""
        if not self._is_on:
            return None
        mask = _under_key(info)
        if mask is None and self._method and not terminated:
            mask = self._method()
        return _under_key(observation) if mask is None else mask


def _under_key(values: Any) -> Any:
    return (
        next((values[key] for key in MASK_KEYS if key in values), None)
        if isinstance(values, Mapping)
        else None
    )

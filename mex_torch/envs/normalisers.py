"""Gymnasium's running normalisers, whose statistics belong with the policy that was trained behind them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium
import torch
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from mex_torch.envs.layers import layers
from mex_torch.errors import MexError

NORMALISERS = (NormalizeObservation, NormalizeReward)

Statistics = list[dict[str, Any]]  # of each NormalizeObservation, innermost first


def statistics(env: gymnasium.Env) -> Statistics:
    moments = (layer.obs_rms for layer in layers(env) if isinstance(layer, NormalizeObservation))
    return [
        {"mean": torch.tensor(each.mean), "var": torch.tensor(each.var), "count": float(each.count)}
        for each in moments
    ]


def freeze(env: gymnasium.Env, stored: Statistics) -> None:
    """Gives each NormalizeObservation its stored statistics, and stops it from updating them."""
    for layer in restore(env, stored):
        layer.update_running_mean = False


def restore(env: gymnasium.Env, stored: Statistics) -> list[NormalizeObservation]:
    normalisers = [layer for layer in layers(env) if isinstance(layer, NormalizeObservation)]
    if [each.obs_rms.mean.shape for each in normalisers] != [each["mean"].shape for each in stored]:
        raise MexError(
            "The env's NormalizeObservation wrappers differ from those this policy was trained with."
        )
    for layer, moments in zip(normalisers, stored, strict=True):
        layer.obs_rms.mean, layer.obs_rms.var = (moments[name].numpy().copy() for name in ("mean", "var"))
        layer.obs_rms.count = moments["count"]
    return normalisers


@contextmanager
def for_evaluation(env: gymnasium.Env, stored: Statistics) -> Iterator[gymnasium.Env]:
    """`env` for a while, with frozen statistics and raw rewards. With none stored, they run as they are."""
    scalers = [layer for layer in layers(env) if isinstance(layer, NormalizeReward)]
    with ExitStack() as undo:
        for layer in layers(env):
            if isinstance(layer, NORMALISERS):
                undo.callback(setattr, layer, "update_running_mean", layer.update_running_mean)
            if isinstance(layer, NormalizeObservation):
                undo.callback(vars(layer.obs_rms).update, dict(vars(layer.obs_rms)))
        if stored:
            freeze(env, stored)
        if not scalers:
            yield env
            return
        for layer in scalers:
            layer.update_running_mean = False
        # Read from beneath the normaliser, since wrappers above it, such as a clip, expect its scale.
        undo.callback(setattr, scalers[0], "env", scalers[0].env)
        scalers[0].env = tally = _RewardTally(scalers[0].env)
        yield _TalliedRewards(env, tally)


class _RewardTally(gymnasium.Wrapper):
    """Adds up the rewards as they are before a normaliser."""

    total = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.total += result[1]  # type: ignore[operator]
        return result


class _TalliedRewards(gymnasium.Wrapper):
    """Gives the tallied rewards in place of the normalised ones."""

    def __init__(self, env: gymnasium.Env, tally: _RewardTally) -> None:
        super().__init__(env)
        self._tally = tally

    def step(self, action: Any) -> Any:
        self._tally.total = 0.0
        observation, _, *rest = self.env.step(action)
        return observation, self._tally.total, *rest

"""Reading what a learner predicts: values, optimism and leverage. Nothing here changes the learner."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from mex_torch.agents.learner import Learner
from mex_torch.errors import MexError
from mex_torch.explore import action_bins
from mex_torch.hypotheses.base import StartValues
from mex_torch.hypotheses.optional import Predicts, ValuesActions, requiring
from mex_torch.rules.predictions import Layer, Predictions
from mex_torch.spaces.actions import Actions, ContinuousActions, DiscreteActions

_NUMBERS_AT_ONCE = 2**21
_HIDDEN_NUMBERS = 256  # about as many as a network holds for an observation and an action


class ActionValues(NamedTuple):
    """The arrays are [observations, actions], or [actions] for one observation."""

    actions: Any  # as a batch of the env's own
    value: np.ndarray  # the discounted return by the plain fit, in the env's rewards
    optimism: np.ndarray  # what the optimistic hypothesis adds to that
    leverage: np.ndarray  # u(s,a)


def usual_actions(actions: Actions) -> np.ndarray:
    """Encoded: every discrete one; or the centre of a continuous space, and each end of each of its axes."""
    if isinstance(actions, DiscreteActions):
        return np.arange(actions.size)
    if not isinstance(actions, ContinuousActions):
        raise MexError("There are too many actions to list. Give those that you want, with actions=.")
    axes = np.eye(actions.size, dtype=np.float32)
    return np.concatenate([0 * axes[:1], -axes, axes])


@torch.no_grad()
def values_of(learner: Learner, records: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
    """The value and the optimism, for encoded observations and actions."""
    encoded, units, found = torch.from_numpy(actions), learner.units, []
    for chunk in _chunks(records, len(actions)):
        view = learner.view(chunk, None)
        both = requiring(learner.hypothesis, ValuesActions).action_values(
            view, encoded.to(view.features.device)
        )
        f, q = (float(units.value) * each.cpu().double().numpy() for each in both)
        found.append((q + float(units.centre), f - q))
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def leverage_of(learner: Learner, records: np.ndarray, actions: np.ndarray) -> np.ndarray:
    bins = action_bins(torch.from_numpy(actions)).numpy()
    leverage = learner.experience.leverage
    return np.concatenate(
        [leverage.of_observations(each)[:, bins] for each in _chunks(records, len(actions))]
    )


@torch.no_grad()
def start_values(
    learner: Learner, observation: np.ndarray, forbidden: np.ndarray | None, step: int = 0, stream: int = 0
) -> StartValues:
    """The discounted return predicted from that step of the stream's episode, in the env's rewards."""
    values = learner.hypothesis.start_values(learner.view(observation, forbidden, step, stream))
    units = learner.units
    return StartValues(*(float(value * units.value + units.centre) for value in values))


@torch.no_grad()
def predictions(learner: Learner, layers: Iterable[tuple[Layer, np.ndarray]]) -> list[Predictions]:
    """What `f` predicts at each step, given each layer and its observations.

    The warm-up's `f` predicts zeros, so its greedy policy is the uniform one that is played.
    """
    f, answers, carried = requiring(learner.hypothesis, Predicts), [], None
    for step, (layer, records) in enumerate(layers):
        answer, carried = f.predictions(step, layer, learner.view(records, None), carried)
        answers.append(answer.blank() if learner.is_warming_up else answer)
    return answers


def _chunks(records: np.ndarray, actions: int) -> list[np.ndarray]:
    size = max(1, _NUMBERS_AT_ONCE // (records.itemsize + _HIDDEN_NUMBERS * actions))
    return [records[first : first + size] for first in range(0, len(records), size)]

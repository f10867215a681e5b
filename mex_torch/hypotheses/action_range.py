"""Between a network's own terms and continuous actions in [−1, 1], by the range that recent actions cover."""

from itertools import chain

import torch
from torch import Tensor

from mex_torch.data.batch import Units
from mex_torch.networks.mlp import MLP, joined


def as_input(action: Tensor, units: Units) -> Tensor:
    """For a critic. It is nearly linear within the range, and logarithmic far outside."""
    return 2 * ((action - units.action_centre) / (2 * units.action_radius)).asinh()


def before_tanh(outputs: Tensor, units: Units) -> Tensor:
    """An actor's outputs, moved so that the tanh of those of order 1 covers the range."""
    shift = ((1 + units.action_centre) / (1 - units.action_centre)).log() / 2
    return torch.addcmul(shift, _gain(units), outputs)


def folded(actor: MLP, units: Units) -> Tensor:
    """An actor's flat weights, with `before_tanh` in the last layer."""
    *hidden, (weight, bias) = actor.layers(has_gradient=False)
    return joined([*chain.from_iterable(hidden), weight * _gain(units), before_tanh(bias, units)])


def _gain(units: Units) -> Tensor:
    """Makes up for the slope of tanh at the range's centre."""
    return units.action_radius / ((1 - units.action_centre) * (1 + units.action_centre))

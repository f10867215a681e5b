"""An MDP from arrays."""

from typing import Any

import numpy as np

from mex_torch.exact.model import Model, finite_array
from mex_torch.exact.pomdp import POMDP


class MDP(POMDP):
    """A POMDP whose observation is its state, from the start.

    `transitions` is [actions, states, next states] and `rewards` is [actions, states]. Either may have a
    leading axis of steps. `start` is uniform by default.
    """

    def __init__(self, transitions: Any, rewards: Any, start: Any = None) -> None:
        transitions = finite_array("transitions", transitions, 3, 4)
        seen = np.eye(transitions.shape[-2])
        super().__init__(transitions, seen, rewards, start, seen)


def shows_its_state(model: Model) -> bool:
    """Whether it is an MDP, however it was made."""
    if isinstance(model, MDP):
        return True
    if not isinstance(model, POMDP) or model.first_emission is None or model.observations != model.states:
        return False
    emissions = [model.first_emission, *map(model.emissions, range(model.steps or 1))]
    return all((each == np.eye(model.states)).all() for each in emissions)

"""The pure functions that a learner calls at every step or update, each of them accelerated."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mex_torch.agents.accelerate import Accelerated
from mex_torch.agents.update import Trained, update
from mex_torch.data.batch import Batch, Units
from mex_torch.hypotheses.base import View


class Functions:
    """The accelerated functions. They take arrays, and a result is valid until the next call."""

    def __init__(self, state: Trained, device: torch.device, is_pure: bool, compiles: bool) -> None:
        self.accelerated = partial(Accelerated, device=device, is_pure=is_pure, compiles=compiles)
        self.update, self.plan = self.accelerated(partial(update, state)), self.accelerated(state.f.plan)
        self.excess, self.act, self.remember = (
            self.accelerated(partial(each, state)) for each in (_excess, _act, _remember)
        )


def _excess(state: Trained, batch: Batch) -> Tensor | float:
    with torch.no_grad():
        batch = state.perception.encode(batch)
    return state.f.excess(batch)


@torch.no_grad()
def _act(
    state: Trained,
    inputs: Tensor,
    forbidden: Any,
    memory: Any,
    units: Units,
    is_plain: Tensor,
    extras: Any,
    *,
    view: View,
) -> Tensor:
    features = state.perception.encoder(inputs)
    return state.f.act(
        view._replace(
            features=features,
            forbidden=forbidden,
            memory=memory,
            units=units,
            is_plain=is_plain,
            extras=extras,
        )
    )


@torch.no_grad()
def _remember(state: Trained, inputs: Tensor, memory: Any, action: Tensor, *, view: View) -> Tensor:
    return state.f.remember(view._replace(features=state.perception.encoder(inputs), memory=memory), action)

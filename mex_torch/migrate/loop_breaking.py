"""A kind of policy that runs of format 2 may hold, which will not go round in circles."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from mex_torch.hypotheses.saved import SavedNetwork
from mex_torch.networks import MLP
from mex_torch.storage import State

_ROUNDING = 1e-5


class LoopBreaker(SavedNetwork, kind="loop_breaker"):
    """Action values, less `penalty` for each time in the last `steps` that one was taken at this observation.

    An observation is known by its highest and lowest value, so the state is small whatever its size.
    """

    def __init__(self, network: MLP, penalty: float, steps: int) -> None:
        self._network, self._penalty, self._steps = network, penalty, steps

    @property
    def memory_size(self) -> int:
        return 3 * self._steps

    def modules(self) -> list[nn.Module]:
        return [self._network]

    def step(
        self, records: np.ndarray, features: Tensor, previous: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The memory holds each step's two values and its action, latest first. Actions count from 1."""
        values = self._network(features)[0]
        highest, lowest = values.amax(dim=1, keepdim=True), values.amin(dim=1, keepdim=True)
        highs, lows, actions = memory.split(self._steps, dim=1)
        numbers = torch.arange(1, values.shape[1] + 1)
        actions = _pushed((previous[:, :-1] * numbers).sum(dim=1, keepdim=True), actions)
        was_here = ((highs - highest).abs() < _ROUNDING) & ((lows - lowest).abs() < _ROUNDING)
        repeats = (was_here[..., None] & (actions[..., None] == numbers)).float().sum(dim=1)
        memory = torch.cat([_pushed(highest, highs), _pushed(lowest, lows), actions], dim=1)
        return values - self._penalty * repeats, memory

    def state_dict(self) -> State:
        return {"network": dict(self._network.state_dict()), "penalty": self._penalty, "steps": self._steps}

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        return cls(MLP.from_state_dict(state["network"]), state["penalty"], state["steps"])


def _pushed(latest: Tensor, earlier: Tensor) -> Tensor:
    return torch.cat([latest, earlier[:, :-1]], dim=1)

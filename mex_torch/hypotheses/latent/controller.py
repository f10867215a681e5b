"""What mex-pomdp and mex-psr play and save: a filter, and α-vectors that value each action at its state."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.keys import key_of, keys_as_tensor, keys_from_tensor
from mex_torch.hypotheses.saved import SavedNetwork
from mex_torch.rules.predictions import Layer, Predictions
from mex_torch.storage import State

UNKNOWN = 0  # the symbol of an observation that training never met
AT_START, MIDWAY = 0, 1
_LEAST_SUM = 0.01  # of a signed state, which can be all but zero where a history is all but impossible
_TENSORS = ("starts", "operators", "alphas")


@dataclass(frozen=True)
class Controller(SavedNetwork, kind="controller"):
    """A policy over histories. Its recurrent state is the filter's, and the step."""

    symbol_of: dict[bytes, int]  # observations are numbered from 1
    starts: Tensor  # [2, symbols, size]: the state after a first observation, `AT_START` or `MIDWAY`
    operators: Tensor  # [actions, symbols, size, size], for row vectors
    alphas: Tensor  # [steps, points, actions, size]. Later steps use the last

    @staticmethod
    def blank(actions: int) -> "Controller":
        """One that knows nothing, and values all actions alike."""
        return Controller(
            {}, torch.ones(2, 1, 1), torch.ones(actions, 1, 1, 1), torch.zeros(1, 1, actions, 1)
        )

    @property
    def memory_size(self) -> int:
        return self.operators.shape[-1] + 1

    def symbols(self, records: np.ndarray) -> Tensor:
        return torch.tensor([self.symbol_of.get(key_of(each), UNKNOWN) for each in records["features"]])

    def filter(self, state: Tensor, action: Tensor | int, symbol: Tensor | int) -> Tensor:
        """[batch, size] → the same."""
        return normalised((state[:, None] @ self.operators[action, symbol])[:, 0])

    def action_values(self, state: Tensor, step: Tensor) -> Tensor:
        """[batch, actions]."""
        values = state.new_zeros(len(state), self.alphas.shape[2])
        step = step.clamp(max=len(self.alphas) - 1)
        for each in step.unique():
            values[step == each] = (self.alphas[each] @ state[step == each].T).amax(dim=0).T
        return values

    def step(
        self, records: np.ndarray, features: Tensor, previous: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`memory` is the state and the number of observations so far, and all zeros at a start."""
        symbol, state, step = self.symbols(records), memory[:, :-1], memory[:, -1:]
        filtered = self.filter(state, previous[:, :-1].argmax(dim=1), symbol)
        state = torch.where(step > 0, filtered, self.starts[AT_START, symbol])
        return self.action_values(state, step[:, 0].long()), torch.cat([state, step + 1], dim=1)

    def predictions(
        self, step: int, layer: Layer, records: np.ndarray, before: tuple[Tensor, Tensor] | None
    ) -> tuple[Predictions, tuple[Tensor, Tensor]]:
        """Of a layer of histories, in the controller's units. `before` is what the last layer gave."""
        symbol, origin, action = self.symbols(records), *map(torch.from_numpy, (layer.origin, layer.action))
        state, arrival = self.starts[AT_START, symbol], torch.ones(len(symbol))
        if before:
            arrival = before[1][origin, action, symbol]
            for each_action, each_symbol in torch.stack([action, symbol], dim=1).unique(dim=0):
                rows = (action == each_action) & (symbol == each_symbol)
                state[rows] = normalised(before[0][origin[rows]] @ self.operators[each_action, each_symbol])
        belief = state / state.sum(dim=1, keepdim=True).clamp(min=_LEAST_SUM)
        chances = torch.einsum("ns,aos->nao", belief, self.operators.sum(dim=-1)).clamp(min=0)
        chances[..., UNKNOWN] = 0
        chances /= chances.sum(dim=-1, keepdim=True).clamp(min=1)
        q = self.action_values(belief, torch.full((len(state),), step))
        # With one step to go, every α-vector is the reward.
        parts = q, belief @ self.alphas[-1, 0].T, arrival, (1 - chances.sum(dim=-1)).clamp(min=0)
        return Predictions._make(part.double().numpy() for part in parts), (state, chances)

    def state_dict(self) -> State:
        tensors = {name: getattr(self, name).clone() for name in _TENSORS}
        return {"keys": keys_as_tensor(list(self.symbol_of))} | tensors

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        symbol_of = {key: symbol for symbol, key in enumerate(keys_from_tensor(state["keys"]), 1)}
        return cls(symbol_of, *(state[name].clone() for name in _TENSORS))


def normalised(state: Tensor) -> Tensor:
    """For a belief, this divides by the sum. A signed state's sum can be near zero, and its size cannot."""
    size = state.abs().sum(dim=-1, keepdim=True).clamp(min=1e-30)
    return state / size.copysign(state.detach().sum(dim=-1, keepdim=True))

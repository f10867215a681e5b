"""Adam, through torch's functional form."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from mex_torch.settings.constants import NetworkConfig
from mex_torch.storage import State


class Adam:
    """On small networks, `torch.optim.Adam` spends several times longer on bookkeeping than on the step."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], learning_rate: float, config: NetworkConfig
    ) -> None:
        self._parameters: list[Tensor] = list(parameters)
        self._state = {
            "mean": [torch.zeros_like(weights) for weights in self._parameters],
            "square": [torch.zeros_like(weights) for weights in self._parameters],
            "steps": [weights.new_zeros((), dtype=torch.float32) for weights in self._parameters],
        }
        self._rate = learning_rate
        self._options: dict[str, Any] = {"beta1": config.adam_beta1, "beta2": config.adam_beta2}
        self._options |= {"eps": 1e-8, "weight_decay": 0.0, "amsgrad": False, "maximize": True}

    def ascend(self, objective: Tensor) -> None:
        """One step up the gradient of the scalar `objective`. Weights that it does not use stay put."""
        gradients = torch.autograd.grad(objective, self._parameters, allow_unused=True)
        dense = []
        with torch.no_grad():
            for gradient, *tensors, steps in zip(
                gradients, self._parameters, *self._state.values(), strict=True
            ):
                if gradient is not None and gradient.is_sparse:
                    self._step_rows(gradient.coalesce(), tensors, steps)
                elif gradient is not None:
                    # The fused kernel is silently wrong on strided gradients.
                    dense.append((gradient.contiguous(), *tensors, steps))
            if dense:
                self._step(*map(list, zip(*dense, strict=True)))

    def _step_rows(self, gradient: Tensor, tables: list[Tensor], steps: Tensor) -> None:
        """Of an embedding, only the rows in use move."""
        rows = gradient.indices()[0]
        parts = [table[rows] for table in tables]
        self._step(*([each] for each in (gradient.values(), *parts, steps)))
        for table, part in zip(tables, parts, strict=True):
            table[rows] = part

    def _step(self, gradients: list[Tensor], weights: list[Tensor], *state: list[Tensor]) -> None:
        means, squares, steps = state
        adam(weights, gradients, means, squares, [], steps, fused=True, lr=self._rate, **self._options)

    def state_dict(self) -> State:
        return self._state

    def load_state_dict(self, state: State) -> None:
        """Weights past the last that it has start afresh."""
        for name, tensors in self._state.items():
            for tensor, stored in zip(tensors, state[name], strict=False):
                tensor.copy_(stored)

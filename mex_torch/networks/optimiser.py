"""Adam (Kingma and Ba 2015), in plain operators, so that it is compiled along with the rest of an update."""

from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor, nn

from mex_torch.networks.mlp import joined
from mex_torch.settings.constants import NetworkConfig
from mex_torch.storage import State

_EPSILON = 1e-8


class Adam:
    """`torch.optim.Adam` would read its step counts into Python, and spend long on bookkeeping."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], learning_rate: float, config: NetworkConfig
    ) -> None:
        self._parameters: list[Tensor] = list(parameters)
        self._weights = [each.detach().view(-1) for each in self._parameters]
        self._means, self._squares = ([*map(torch.zeros_like, self._weights)] for _ in range(2))
        self._steps = [each.new_zeros((), dtype=torch.float32) for each in self._parameters]
        self._rate, self._decays = learning_rate, (config.adam_beta1, config.adam_beta2)

    def ascend(self, objective: Tensor) -> None:
        """One step up the gradient of the scalar `objective`. Weights that it does not use stay put."""
        gradients = torch.autograd.grad(objective, self._parameters, allow_unused=True)
        flat = [each if each is None or each.is_sparse else each.flatten() for each in gradients]
        for gradient, steps, *tensors in zip(
            flat, self._steps, self._weights, self._means, self._squares, strict=True
        ):
            if gradient is not None and gradient.is_sparse:
                self._step_rows(gradient.coalesce(), steps, tensors)
            elif gradient is not None:
                self._step(gradient, steps, *tensors)

    def _step(self, gradient: Tensor, steps: Tensor, weights: Tensor, mean: Tensor, square: Tensor) -> None:
        first, second = self._decays
        steps.add_(1)
        mean.lerp_(gradient, 1 - first)
        square.lerp_(gradient.square(), 1 - second)
        size = (square / (1 - second**steps)).sqrt_().add_(_EPSILON).mul_(1 - first**steps)
        weights.addcdiv_(mean * self._rate, size)

    def _step_rows(self, gradient: Tensor, steps: Tensor, tables: list[Tensor]) -> None:
        """Of an embedding, only the rows in use move."""
        rows, tables = gradient.indices()[0], [each.view(gradient.shape) for each in tables]
        parts = [table[rows] for table in tables]
        self._step(gradient.values(), steps, *parts)
        for table, part in zip(tables, parts, strict=True):
            table[rows] = part

    def state_dict(self) -> State:
        return joined_moments(self._means, self._squares, self._steps)

    def load_state_dict(self, state: State) -> None:
        """Weights past the last that it has start afresh."""
        for start, mean, square, steps in zip(
            _starts(self._means), self._means, self._squares, self._steps, strict=False
        ):
            if start < len(state["mean"]):
                steps.copy_(state["steps"][start])
                for name, own in ("mean", mean), ("square", square):
                    own.copy_(state[name][start : start + len(own)])


def joined_moments(means: list[Tensor], squares: list[Tensor], steps: list[Tensor]) -> State:
    """As they are saved: end to end, with each tensor's steps under the place where it starts."""
    by_start = dict(zip(_starts(means), steps, strict=False))
    return {"mean": joined(means), "square": joined(squares), "steps": by_start}


def _starts(tensors: list[Tensor]) -> list[int]:
    return [*accumulate((each.numel() for each in tensors), initial=0)]

"""Adam, through torch's fused kernel."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mex_torch.storage import State


class Adam:
    """On small networks, `torch.optim.Adam` spends several times longer on bookkeeping than on the step."""

    def __init__(self, parameters: Iterable[nn.Parameter], learning_rate: float) -> None:
        self._parameters: list[Tensor] = list(parameters)
        self._learning_rate = learning_rate
        self._state = {
            "mean": [torch.zeros_like(weights) for weights in self._parameters],
            "square": [torch.zeros_like(weights) for weights in self._parameters],
            "steps": [weights.new_zeros(()) for weights in self._parameters[:1]] * len(self._parameters),
        }

    def ascend(self, objective: Tensor) -> None:
        """One step up the gradient of the scalar `objective`."""
        # The fused kernel is silently wrong on strided gradients.
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(objective, self._parameters)]
        with torch.no_grad():
            self._state["steps"][0].add_(1)  # they are all one tensor
            torch._fused_adam_(
                self._parameters,
                gradients,
                self._state["mean"],
                self._state["square"],
                [],
                self._state["steps"],
                amsgrad=False,
                beta1=0.9,
                beta2=0.99,  # a short memory, since a discovery changes the gradients' size abruptly
                lr=self._learning_rate,
                weight_decay=0.0,
                eps=1e-8,
                maximize=True,
            )

    def state_dict(self) -> State:
        return self._state

    def load_state_dict(self, state: State) -> None:
        for name, tensors in self._state.items():
            for tensor, stored in zip(tensors, state[name], strict=True):
                tensor.copy_(stored)

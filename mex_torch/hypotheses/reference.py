"""The minimax Bellman loss of a Q-network, for rules that need its level and not just its gradient.

It is the squared error less that of the best fit to the same targets. That fit is `Q − g`, for the `g` that
best predicts the errors, so the loss is `max_g Σ e² − (e − g)²`. The targets' variance cancels.
"""

import torch
from torch import Tensor, nn

from mex_torch.networks import MLP
from mex_torch.networks.optimiser import Adam
from mex_torch.settings import Settings
from mex_torch.storage import State


class Reference(nn.Module):
    """The network `g`, which is fitted to the Bellman errors."""

    def __init__(self, inputs: int, settings: Settings) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(settings.seed % 2**63)
        self.g = MLP([inputs, *settings.hidden, 1], 1, generator, settings).to(settings.device)
        self._optimiser = Adam(self.g.parameters(), settings.learning_rate, settings)

    def forward(self, inputs: Tensor, errors: Tensor) -> Tensor:
        """The mean loss on a batch, before the step that `g` then takes on it."""
        g = self.g(inputs)[0, :, 0]
        self._optimiser.ascend(-(errors - g).square().mean())
        # The same at the best g, and not biased by g's own jitter.
        return (g.detach() * errors).mean()

    def get_extra_state(self) -> State:
        return self._optimiser.state_dict()

    def set_extra_state(self, state: State) -> None:
        self._optimiser.load_state_dict(state)

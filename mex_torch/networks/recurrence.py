"""An LSTM that turns a history of observations and actions into features."""

import math

import torch
from torch import Tensor, nn

from mex_torch.networks.mlp import Network, action_features


class Recurrence(Network):
    """The LSTM's output, beside the latest observation. Its memory is all zeros when an episode starts."""

    def __init__(
        self, features: int, actions: int, width: int, span: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.width, self.size = width, width + features
        with torch.random.fork_rng(devices=[]):  # its own draws are not used
            self.lstm = nn.LSTM(features + actions + 1, width, batch_first=True)
        *self.weights, second_bias = self.lstm.parameters()
        *matrices, bias = self.weights
        with torch.no_grad():
            for matrix in matrices:
                matrix.uniform_(-(matrix.shape[1] ** -0.5), matrix.shape[1] ** -0.5, generator=generator)
            # Cells forget on time scales from 1 step to `span` (Tallec and Ollivier, arXiv 1804.11188).
            keep = torch.linspace(0, 1, width) * math.log(span)
            bias.copy_(torch.cat([-keep, keep, torch.zeros(2 * width)]))
            second_bias.zero_().requires_grad_(False)

    def forward(self, observation: Tensor, previous: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """[batch, steps, ·] → [batch, steps, size], and the last memory, [batch, 2·width]."""
        before = None if memory is None else tuple(part.contiguous() for part in memory[None].chunk(2, dim=2))
        output, after = self.lstm(torch.cat([observation, previous], dim=2), before)
        return torch.cat([output, observation], dim=2), torch.cat(after, dim=2)[0]


def as_previous(action: Tensor, actions: int) -> Tensor:
    """[..., actions + 1]: a one-hot or continuous action, and a 1. At an episode's start it is zeros."""
    encoded = action_features(action, actions)
    return torch.cat([encoded, torch.ones_like(encoded[..., :1])], dim=-1)

"""An LSTM that turns a history of observations and actions into features."""

import torch
from torch import Tensor, nn

from mex_torch.networks import MLP, Network, uniform_parameter
from mex_torch.storage import State


class Recurrence(Network):
    """Its memory is all zeros when an episode starts. So is the previous action, and only then."""

    def __init__(
        self, features: int, actions: int, width: int, span: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.width = width
        self.size = width + features
        inputs = features + actions + 1
        self.input_weight = uniform_parameter((4 * width, inputs), inputs**-0.5, generator)
        self.memory_weight = uniform_parameter((4 * width, width), width**-0.5, generator)
        # Cells forget on time scales from 1 step to `span` (Tallec and Ollivier, arXiv 1804.11188).
        keep = torch.linspace(0, 1, width) * torch.tensor(float(span)).log()
        self.bias = nn.Parameter(torch.cat([-keep, keep, torch.zeros(2 * width)]))
        self.weights = list(self.parameters())

    def forward(self, observation: Tensor, previous: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """[batch, steps, ·] → [batch, steps, size], and the last memory, [batch, 2·width]."""
        if memory is None:
            memory = observation.new_zeros(len(observation), 2 * self.width)
        output, *after = torch.lstm(
            torch.cat([observation, previous], dim=2),
            [part.contiguous() for part in memory[None].chunk(2, dim=2)],
            [self.input_weight, self.memory_weight, self.bias, torch.zeros_like(self.bias)],
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=False,
            batch_first=True,
        )
        return torch.cat([output, observation], dim=2), torch.cat(after, dim=2)[0]


def as_previous(action: Tensor, actions: int) -> Tensor:
    """[..., actions + 1]: a one-hot or continuous action, and a 1."""
    encoded = action if action.is_floating_point() else nn.functional.one_hot(action, actions).float()
    return nn.functional.pad(encoded, (0, 1), value=1.0)


class RecurrentNetwork:
    """What mex-rnn saves: a frozen `Recurrence`, and a network on its features."""

    def __init__(self, recurrence: Recurrence, network: MLP) -> None:
        self._recurrence = recurrence
        self._network = network
        self.memory_size = 2 * recurrence.width

    def step(self, features: Tensor, previous: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        summary, memory = self._recurrence(features[:, None], previous[:, None], memory)
        return self._network(summary[:, 0])[0], memory

    def state_dict(self) -> State:
        return {
            "recurrence": dict(self._recurrence.state_dict()),
            "network": dict(self._network.state_dict()),
        }

    @staticmethod
    def from_state_dict(state: State) -> "RecurrentNetwork":
        weights, network = state["recurrence"], MLP.from_state_dict(state["network"])
        width = weights["memory_weight"].shape[1]
        features = state["network"]["weight0"].shape[1] - width
        actions = weights["input_weight"].shape[1] - features - 1
        recurrence = Recurrence(features, actions, width, 1, torch.Generator())
        recurrence.load_state_dict(weights)
        return RecurrentNetwork(recurrence.requires_grad_(False), network)

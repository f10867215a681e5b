"""The model-free hypothesis for discrete actions: a Q-network."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mex_torch.data.experience import Batch
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.base import View
from mex_torch.hypotheses.bellman import HEADS, OPTIMISTIC, PLAIN
from mex_torch.hypotheses.priors import q_network
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.networks import MLP, Average
from mex_torch.objective import Terms
from mex_torch.rules.predictions import Layer, Predictions
from mex_torch.settings import Settings


class DiscreteQ(QFunction):
    """A Q-network with an output for each action, and a target network."""

    is_pure = True

    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        super().__init__(features, actions, settings, generator)
        self.online = q_network([features, *settings.hidden, HEADS * actions], 1, settings, generator)
        self.target = self.online.frozen_copy()
        self.average = Average(self.online, settings)

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.online.parameters()

    def terms(self, batch: Batch) -> Terms:
        q = self._q(self.online, batch.observation)
        mean_loss = self.bellman_loss(self._errors(q, batch), batch)
        return Terms(self._value(q, batch), mean_loss, batch.data_size)

    def _errors(self, q: Tensor, batch: Batch) -> Tensor:
        """`Q(s,a) − target`, where the target is `r + γ·max Q(s′,·)` less a share of the action's gap."""
        q_taken = q.gather(-1, batch.action.view(1, -1, 1, 1).expand(len(q), -1, HEADS, 1)).squeeze(-1)
        with torch.no_grad():
            next_value = self._q(self.target, batch.next_observation, batch.next_forbidden).amax(dim=-1)
            gap = bellman.among_allowed(q, batch.forbidden).amax(dim=-1) - q_taken
            target = bellman.bellman_target(next_value, batch) - self._settings.gap_widening * gap
        return q_taken - target

    def errors(self, batch: Batch) -> Tensor:
        return self._errors(self._q(self.online, batch.observation), batch)

    def _value(self, q: Tensor, batch: Batch) -> Tensor:
        match self._settings.value_term:
            case "leverage":
                return bellman.leverage_value(q[:, :, OPTIMISTIC], batch.leverage, batch, self._settings)
            case "literal":
                assert batch.start_observation is not None
                start_q = self._q(self.online, batch.start_observation, batch.start_forbidden)[
                    :, :, OPTIMISTIC
                ]
                return bellman.literal_value(start_q.amax(dim=-1), batch)
            case "authors":
                allowed_q = bellman.among_allowed(q, batch.forbidden)[:, :, OPTIMISTIC]
                return bellman.authors_value(allowed_q.amax(dim=-1), allowed_q, batch, self._settings)

    def upkeep(self, batch: Batch) -> None:
        self.target.move_towards(self.online, self._settings.target_rate)
        self.average.update(self.online)

    def greedy(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        return self._playing(self._q(self.online, observation, forbidden)).argmax(dim=-1)

    def values(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        return self._playing(self._q(self.online, observation, forbidden)).amax(dim=-1)

    def predictions(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Predictions, Any]:
        q = self._playing(self._q(self.online, view.features))[:, OPTIMISTIC]
        return Predictions(view.unit * q.cpu().double().numpy()), None

    def policy_network(self) -> MLP:
        return self.average.network.select_head(PLAIN, self._actions)

    def _q(self, network: MLP, observation: Tensor, forbidden: Tensor | None = None) -> Tensor:
        """[members, batch, heads, actions]."""
        return bellman.among_allowed(bellman.by_head(network, observation, self._actions), forbidden)

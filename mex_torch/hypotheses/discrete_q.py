"""The model-free hypothesis for discrete actions: a Q-network."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mex_torch.data.experience import Batch
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.bellman import HEADS, OPTIMISTIC, PLAIN
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.networks import MLP, Average
from mex_torch.objective import Terms
from mex_torch.settings import Settings

# Advantage learning (Baird 1995): the same greedy policy, with gaps that outlast fitting error.
_GAP_WIDENING = 0.3


class DiscreteQ(QFunction):
    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        self._actions = actions
        self._value_term = settings.value_term
        self.online = MLP([features, *settings.hidden, HEADS * actions], 1, generator).to(settings.device)
        self.target = self.online.frozen_copy()
        self.average = Average(self.online)

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.online.parameters()

    def terms(self, batch: Batch) -> Terms:
        q = self._q(self.online, batch.observation)
        return Terms(value=self._value(q, batch), mean_loss=self._loss(q, batch), data_size=batch.data_size)

    def mean_loss(self, batch: Batch) -> Tensor:
        return self._loss(self._q(self.online, batch.observation), batch)

    def _loss(self, q: Tensor, batch: Batch) -> Tensor:
        q_taken = q.gather(-1, batch.action.view(1, -1, 1, 1).expand(-1, -1, HEADS, 1)).squeeze(-1)
        with torch.no_grad():
            next_value = self._q(self.target, batch.next_observation, batch.next_forbidden).amax(dim=-1)
            gap = bellman.among_allowed(q, batch.forbidden).amax(dim=-1) - q_taken
            target = bellman.bellman_target(next_value, batch) - _GAP_WIDENING * gap
        return bellman.squared_bellman_error(q_taken, target)

    def _value(self, q: Tensor, batch: Batch) -> Tensor:
        match self._value_term:
            case "leverage":
                return bellman.leverage_value(q[:, :, OPTIMISTIC], batch.leverage, batch)
            case "literal":
                start_q = self._q(self.online, *batch.starts())[:, :, OPTIMISTIC]
                return bellman.literal_value(start_q.amax(dim=-1), batch)
            case "authors":
                allowed_q = bellman.among_allowed(q, batch.forbidden)[:, :, OPTIMISTIC]
                return bellman.authors_value(allowed_q.amax(dim=-1), allowed_q, batch)

    def upkeep(self, batch: Batch) -> None:
        self.target.move_towards(self.online, bellman.TARGET_RATE)
        self.average.update(self.online)

    def greedy(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        return self._q(self.online, observation, forbidden)[0].argmax(dim=-1)

    def values(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        return self._q(self.online, observation, forbidden)[0].amax(dim=-1)

    def policy_network(self) -> MLP:
        return self.average.network.select_head(PLAIN, self._actions)

    def _q(self, network: MLP, observation: Tensor, forbidden: Tensor | None = None) -> Tensor:
        """[members, batch, heads, actions]."""
        return bellman.among_allowed(bellman.by_head(network, observation, self._actions), forbidden)

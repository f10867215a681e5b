"""The model-free hypothesis for discrete actions: a Q-network."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mex_torch.claims import Claims, Layer
from mex_torch.data.experience import Batch
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.base import View
from mex_torch.hypotheses.bellman import HEADS, OPTIMISTIC, PLAIN
from mex_torch.hypotheses.priors import q_network
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.networks import MLP, Average
from mex_torch.objective import Terms
from mex_torch.settings import Settings

# Advantage learning (Baird 1995): the same greedy policy, with gaps that outlast fitting error.
_GAP_WIDENING = 0.3


class DiscreteQ(QFunction):
    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        super().__init__(features, actions, settings, generator)
        self.online = q_network([features, *settings.hidden, HEADS * actions], 1, settings, generator)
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
        q_taken = q.gather(-1, batch.action.view(1, -1, 1, 1).expand(len(q), -1, HEADS, 1)).squeeze(-1)
        with torch.no_grad():
            next_value = self._q(self.target, batch.next_observation, batch.next_forbidden).amax(dim=-1)
            gap = bellman.among_allowed(q, batch.forbidden).amax(dim=-1) - q_taken
            target = bellman.bellman_target(next_value, batch) - _GAP_WIDENING * gap
        return self._bellman_loss(q_taken - target, batch)

    def _value(self, q: Tensor, batch: Batch) -> Tensor:
        match self._settings.value_term:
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

    def update_path(self) -> Hashable | None:
        return super().update_path()

    def greedy(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        return self._playing(self._q(self.online, observation, forbidden)).argmax(dim=-1)

    def values(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        return self._playing(self._q(self.online, observation, forbidden)).amax(dim=-1)

    def claims(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Claims, Any]:
        q = self._playing(self._q(self.online, view.features))[:, OPTIMISTIC]
        return Claims(view.unit * q.cpu().double().numpy()), None

    def policy_network(self) -> MLP:
        return self.average.network.select_head(PLAIN, self._actions)

    def _q(self, network: MLP, observation: Tensor, forbidden: Tensor | None = None) -> Tensor:
        """[members, batch, heads, actions]."""
        return bellman.among_allowed(bellman.by_head(network, observation, self._actions), forbidden)

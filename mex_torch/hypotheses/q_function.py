"""What the two forms of Q-network share. Either is a hypothesis itself, or plans inside a model."""

from abc import abstractmethod
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mex_torch.data.experience import Batch
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.base import Choose, Hypothesis, StartValues, View
from mex_torch.hypotheses.bellman import OPTIMISTIC, PLAIN
from mex_torch.hypotheses.likelihood import confidence_radius, reward_deviation
from mex_torch.hypotheses.priors import Members
from mex_torch.hypotheses.reference import Reference
from mex_torch.networks import MLP
from mex_torch.settings import Settings
from mex_torch.storage import State
from mex_torch.tape.recording import fresh


class QFunction(Hypothesis):
    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        self._features, self._actions = features, actions
        self._settings = settings
        self._generator = generator
        self.members = Members(settings, generator) if settings.members > 1 else None
        self.reference: Reference | None = None  # made when a rule first asks for `excess`

    @abstractmethod
    def mean_loss(self, batch: Batch) -> Tensor:
        """The loss of `terms`, without the cost of V."""

    @abstractmethod
    def greedy(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        """[batch, heads] or [batch, heads, action size]: each head's own action."""

    @abstractmethod
    def values(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        """[batch, heads]: each head's value of its own action, differentiable in `observation`."""

    @abstractmethod
    def policy_network(self) -> MLP: ...

    def _playing(self, by_member: Tensor) -> Tensor:
        """[members, ...] → [...]."""
        if not (members := self.members):
            return by_member[0]
        (index,) = fresh(lambda: (np.array([members.playing]),), by_member.device)
        return by_member.index_select(0, index)[0]

    def _bellman_loss(self, errors: Tensor, batch: Batch) -> Tensor:
        """[networks, batch, heads] → [networks]."""
        self._errors = errors.detach()
        weights = self.members.weights(batch) if self.members else None
        if weights is not None:
            weights = weights.repeat_interleave(len(errors) // len(weights), dim=0)
        if batch.group is not None:
            return bellman.squared_average_error(errors, batch.group, weights)
        return bellman.squared_error(errors, weights)

    def update_path(self) -> Hashable | None:
        """First states and groups come in varying numbers."""
        varies = self._settings.value_term == "literal" or self._settings.bellman_loss == "average"
        return None if varies else ()

    def excess(self, batch: Batch) -> float:
        """The plain head stands for the minimiser, and the errors that the heads share are left out."""
        errors = (self._errors[..., OPTIMISTIC] - self._errors[..., PLAIN]).mean(dim=0)
        if batch.group is not None:
            mean_loss = bellman.squared_average_error(errors[None, :, None], batch.group, None).item()
        else:
            action = one_hot(batch.action, self._actions) if batch.action.ndim == 1 else batch.action
            mean_loss = self._reference()(torch.cat([batch.observation.detach(), action], dim=1), errors)
        nats = batch.data_size * mean_loss / (2 * reward_deviation(batch.horizon) ** 2)
        return nats / confidence_radius(batch)

    def _reference(self) -> Reference:
        self.reference = self.reference or Reference(self._features + self._actions, self._settings)
        return self.reference

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:
        if self.members and new_round:
            self.members.draw(choose)

    def act(self, view: View) -> Tensor:
        return self.greedy(view.features, view.forbidden)[0, OPTIMISTIC]

    def start_values(self, view: View) -> StartValues:
        return StartValues(*self.values(view.features, view.forbidden)[0].tolist())

    def load_state_dict(self, state: State) -> None:
        if "reference" in state:
            self._reference()
        super().load_state_dict(state)

"""What the discrete and continuous Q-networks share. Either is a hypothesis, or a model's planner."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.experience import Batch, Experience
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.base import Choose, Hypothesis, StartValues, View
from mex_torch.hypotheses.bellman import OPTIMISTIC, PLAIN
from mex_torch.hypotheses.likelihood import confidence_radius, reward_deviation
from mex_torch.hypotheses.priors import Members
from mex_torch.hypotheses.reference import Reference
from mex_torch.networks import MLP, action_features
from mex_torch.settings import Settings
from mex_torch.settings.constants import QConfig


class QFunction(Hypothesis):
    """An action-value network with an optimistic and a plain head, fitted by the squared Bellman error."""

    own_settings: ClassVar[tuple[str, ...]] = tuple(QConfig.model_fields)

    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        self._features, self._actions = features, actions
        self._settings = settings
        self.members = Members(settings, generator) if settings.members > 1 else None
        self.reference = Reference(features + actions, settings) if settings.radius else None  # for ucb

    @abstractmethod
    def errors(self, batch: Batch) -> Tensor:
        """[networks, batch, heads]: `Q − target`."""

    @abstractmethod
    def greedy(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        """[batch, heads] or [batch, heads, action size]: each head's own action."""

    @abstractmethod
    def values(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        """[batch, heads]: each head's value of its own action, differentiable in `observation`."""

    @abstractmethod
    def policy_network(self) -> MLP: ...

    def draw_noise(self, rng: np.random.Generator, batch_size: int) -> Any:
        """The `extras` of a batch for one update."""
        return None

    def trains_actor(self, batch: Batch) -> bool:
        """Otherwise `upkeep` does not read the batch's observations."""
        return False

    def sample(self, experience: Experience, count: int) -> Iterator[Batch]:
        for batch in experience.batches(count, self._settings.return_steps, padded=True):
            noise = self.draw_noise(experience.rng, len(batch.action))
            yield batch if noise is None else Batch(*batch[:-1], noise)

    def _playing(self, by_member: Tensor) -> Tensor:
        """[members, ...] → [...]."""
        return by_member.index_select(0, self.members.playing)[0] if self.members else by_member[0]

    def bellman_loss(self, errors: Tensor, batch: Batch) -> Tensor:
        """[networks, batch, heads] → [networks]."""
        weights = self.members.weights(batch) if self.members else None
        if weights is not None:
            weights = weights.repeat_interleave(len(errors) // len(weights), dim=0)
        if batch.group is not None:
            return bellman.squared_average_error(errors, batch.group, weights)
        return bellman.squared_error(errors, weights)

    def excess(self, batch: Batch) -> Tensor:
        """The plain head stands for the minimiser, and the errors that the heads share are left out."""
        with torch.no_grad():
            by_head = self.errors(batch)
        errors = (by_head[..., OPTIMISTIC] - by_head[..., PLAIN]).mean(dim=0)
        if batch.group is not None:
            mean_loss = bellman.squared_average_error(errors[None, :, None], batch.group, None)[0]
        else:
            assert self.reference is not None
            action = action_features(batch.action, self._actions)
            mean_loss = self.reference(torch.cat([batch.observation, action], dim=1), errors)
        nats = batch.data_size * mean_loss / (2 * reward_deviation(batch.horizon) ** 2)
        return nats / confidence_radius(batch.pairs, batch.data_size, self._settings)

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:
        if self.members and new_round:
            self.members.draw(choose)

    def act(self, view: View) -> Tensor:
        return self.greedy(view.features, view.forbidden)[0, OPTIMISTIC]

    def start_values(self, view: View) -> StartValues:
        return StartValues(*self.values(view.features, view.forbidden)[0].tolist())

"""What the discrete and continuous Q-networks share. Either is a hypothesis, or a model's planner."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mex_torch.data.experience import Batch, Experience
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.base import Choose, Hypothesis, StartValues, View
from mex_torch.hypotheses.bellman import OPTIMISTIC, PLAIN
from mex_torch.hypotheses.likelihood import confidence_radius, reward_deviation
from mex_torch.hypotheses.priors import Members
from mex_torch.hypotheses.reference import Reference
from mex_torch.networks import MLP
from mex_torch.settings import Settings
from mex_torch.settings.constants import QConfig
from mex_torch.storage import State


class QFunction(Hypothesis):
    """An action-value network with an optimistic and a plain head, fitted by the squared Bellman error."""

    own_settings: ClassVar[tuple[str, ...]] = tuple(QConfig.model_fields)

    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        self._features, self._actions = features, actions
        self._settings = settings
        self._generator = generator
        self.members = Members(settings, generator) if settings.members > 1 else None
        self.reference: Reference | None = None  # made when a rule first asks for `excess`
        self.radius = 1.0  # ucb's β for the latest batch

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

    def draw_noise(self, batch_size: int) -> Any:
        """The `extras` of a batch for one update."""
        return None

    def trains_actor(self, batch: Batch) -> bool:
        """Otherwise `upkeep` does not read the batch's observations."""
        return False

    def sample(self, experience: Experience) -> Batch:
        self.radius = confidence_radius(experience.leverage.pairs, len(experience.replay), self._settings)
        batch = experience.sample(self._settings.return_steps)
        noise = self.draw_noise(len(batch.action))
        return batch if noise is None else batch._replace(extras=noise)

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

    def excess(self, batch: Batch) -> float:
        """The plain head stands for the minimiser, and the errors that the heads share are left out."""
        with torch.no_grad():
            by_head = self.errors(batch)
        errors = (by_head[..., OPTIMISTIC] - by_head[..., PLAIN]).mean(dim=0)
        if batch.group is not None:
            mean_loss = bellman.squared_average_error(errors[None, :, None], batch.group, None).item()
        else:
            action = one_hot(batch.action, self._actions) if batch.action.ndim == 1 else batch.action
            mean_loss = self._reference()(torch.cat([batch.observation, action], dim=1), errors)
        return (
            float(batch.data_size)
            * mean_loss
            / (2 * reward_deviation(float(batch.horizon)) ** 2)
            / self.radius
        )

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

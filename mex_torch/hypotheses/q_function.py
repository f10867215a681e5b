"""What the discrete and continuous Q-functions share. Either is a hypothesis, or a model's planner.

The hypothesis is `f = Q + D`. Q is the plain fit, which is saved. D is the optimism, in a network of its own,
and is all that V moves. docs/objective.md derives D's Bellman equation.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mex_torch.data.batch import Batch, Units
from mex_torch.errors import MexError
from mex_torch.experience import Experience
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.base import Choose, Hypothesis, StartValues, View
from mex_torch.hypotheses.likelihood import confidence_radius, reward_deviation
from mex_torch.hypotheses.priors import Members, optimism_network
from mex_torch.hypotheses.reference import Reference
from mex_torch.networks import MLP, action_features
from mex_torch.networks.mlp import MaskedMLP
from mex_torch.objective import Terms
from mex_torch.rules.predictions import Layer, Predictions
from mex_torch.settings import Settings
from mex_torch.settings.constants import QConfig

_LARGEST_ERROR = 3.0  # in spreads of returns. A rare outcome is not to pass for noise everywhere
_INHERITED_EVIDENCE = 5_000  # transitions
_MOST_SHRINKAGE = 0.2  # of Adam's step. Errors are large at first too, when weights must grow

# An earlier policy's actions, and the rows that count → a loss for straying from them.
PullLoss = Callable[[Tensor, Tensor], Tensor]


class Fit(NamedTuple):
    """How Q fits a batch."""

    errors: Tensor  # [networks, batch]: relative, and differentiable
    surprise: Tensor  # [batch]: target − Q
    q: Tensor  # [batch, actions], or at the action taken if they are continuous. It has no gradient
    following: Tensor  # at the next observation: Q's outputs, or its actor's. It has no gradient
    pull: Tensor | float = 0.0  # the loss that draws Q's choices towards an earlier policy's


# A batch, and another action for each of its states → the reward, next observation and discount.
Step = Callable[[Batch, Tensor], tuple[Tensor, Tensor, Tensor]]


class Probes(NamedTuple):
    """The states and actions that the default V sums over. A batch's own transitions are among them."""

    inputs: Tensor  # [rows, ·]: as D takes them
    weights: Tensor  # [rows, D's outputs]: in V


class Optimism(NamedTuple):
    """What D gives on a batch."""

    value: Tensor  # [members]: V
    errors: Tensor  # [members, batch]: D − its target


class QFunction(Hypothesis):
    """`Q + D`, each fitted to its own Bellman equation. With no optimism and no prior, there is no D."""

    own_settings: ClassVar[tuple[str, ...]] = tuple(QConfig.model_fields)
    has_robust_units = True
    online: MLP  # Q
    target: MLP
    anchor: MLP | None
    _takes_sparse = False  # whether nothing but an MLP's first layer reads the observations
    _lists_actions = False  # whether it takes batches with `options`
    _is_planner = False
    _bonus: Callable[[Tensor], Tensor] | None = None

    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        self._features, self._actions, self._settings = features, actions, settings
        self._narrow = [min(width, settings.optimism_width) for width in settings.hidden]
        self.has_optimism = settings.eta < math.inf or bool(settings.prior_scale) or settings.members > 1
        self.members = Members(settings, generator) if settings.members > 1 else None
        self.reference = Reference(features + actions, settings) if settings.radius else None  # for ucb

    def plan_for(self, bonus: Callable[[Tensor], Tensor] | None) -> None:
        """Makes it a model's planner, with no V of its own. `bonus` takes D's inputs, and adds to D."""
        self._is_planner, self._bonus = True, bonus
        self._takes_sparse = self._lists_actions = False

    def _with_bonus(self, d: Tensor, inputs: Tensor) -> Tensor:
        """A planner's network holds only the optimism that comes after the step."""
        return (
            d
            if self._bonus is None
            else d + self._bonus(inputs.flatten(end_dim=-2)).view(*inputs.shape[:-1], -1)
        )

    def _d(self, inputs: Tensor) -> Tensor:
        return self._with_bonus(self.optimism(inputs), inputs)

    def _next_d(self, inputs: Tensor, columns: Tensor | None = None) -> Tensor:
        """D as a target sees it. At a plain cap it would be flat wherever much is left to try."""
        config = self._settings
        d = self._with_bonus(self.optimism_target(inputs, columns), inputs).clamp(
            max=2 * config.value_headroom
        )
        return d - config.optimism_decay * (d - config.value_headroom).relu()

    def _add_target(self) -> None:
        # From exactly 0, Q has no gradient until a reward comes. Fitting zeros would kill its units.
        self.online.scale_outputs(0)
        self.target = self.online.frozen_copy()

    def _anchor_to(self, network: MLP) -> MLP | None:
        """A run that starts from another's weights keeps that run's policy, to be drawn towards."""
        return network.frozen_copy() if self._settings.init else None

    def _pull(self, batch: Batch, loss: PullLoss, anchored: Callable[[MLP], Tensor]) -> Tensor | float:
        """The loss towards the logged actions, and towards those that `anchored` gets from the old policy."""
        terms = [(batch.action, batch.is_logged)] if self._settings.data else []
        if self.anchor:
            terms.append((anchored(self.anchor).detach(), torch.ones_like(batch.is_logged)))
        weight = self._settings.anchor_weight
        return sum((weight * batch.trust * loss(action, rows) for action, rows in terms), 0.0)

    def _add_optimism(self, inputs: int, outputs: int, generator: torch.Generator) -> None:
        self.optimism_sizes = [inputs, *self._narrow, outputs]
        self.optimism = optimism_network(self.optimism_sizes, self._settings, generator)
        self.optimism_target = self.optimism.frozen_copy()

    def parameters(self) -> Iterator[nn.Parameter]:
        return chain(self.online.parameters(), self.optimism.parameters() if self.has_optimism else ())

    def learns_optimism(self, batch: Batch) -> bool:
        """An imagined batch has no counts."""
        return self.has_optimism and len(batch.leverage) > 0

    def terms(self, batch: Batch) -> Terms:
        fit = self._fit(batch)
        mean_loss = self._mean_loss(fit.errors, batch).sum(dim=0, keepdim=True) + fit.pull
        noise = self._noise(fit.errors[0].detach())
        if not self.learns_optimism(batch):
            return Terms(torch.zeros_like(mean_loss), mean_loss, batch.data_size, noise)
        # D is cut off from any encoder, so nothing that V moves can reach Q.
        optimism = self._optimism(batch._replace(observation=batch.observation.detach()), fit)
        mean_loss = mean_loss + self._mean_loss(optimism.errors, batch)
        return Terms(optimism.value, mean_loss, batch.data_size, noise)

    def _noise(self, errors: Tensor) -> Tensor:
        """Of the recent transitions, which lead the batch. The few large errors at a fall count little."""
        recent = errors[: int(len(errors) * self._settings.recent_share) or None]
        return (self._settings.knee * recent).abs().clamp(max=_LARGEST_ERROR).mean().square()

    @abstractmethod
    def _fit(self, batch: Batch) -> Fit: ...

    @abstractmethod
    def _optimism(self, batch: Batch, fit: Fit) -> Optimism: ...

    @abstractmethod
    def _next_gain(self, batch: Batch, fit: Fit) -> Tensor:
        """[members, batch]: `max (Q + D) − max Q` at the next observation, by D's target network."""

    def _optimism_target(self, batch: Batch, fit: Fit) -> Tensor:
        """[members, batch]: f's Bellman target less Q's. The reward cancels, and so does its noise."""
        gain = self._next_gain(batch, fit)
        # What is left to discover outlasts a deadline, whose clock D may not even see.
        target = ~batch.terminated * (self._settings.discount * batch.optimism_discount) * gain
        if batch.optimistic_reward is not None:
            target = target + batch.optimistic_reward
        if self.members:  # as if each member counted a transition twice, or not at all
            target = target + (self.members.weights(batch) - 1) * fit.surprise.clamp(-1, 1)
        return target

    @abstractmethod
    def probes(self, batch: Batch) -> Probes: ...

    @abstractmethod
    def taken(self, by_probe: Tensor, batch: Batch) -> Tensor:
        """[..., rows, D's outputs] → [..., batch]: at the batch's own transitions."""

    def _leverage_value(self, d: Tensor, probes: Probes) -> Tensor:
        """[members]. V stops rewarding D at twice the headroom."""
        return (probes.weights * d.clamp(max=2 * self._settings.value_headroom)).sum(dim=(1, 2))

    def _mean_loss(self, errors: Tensor, batch: Batch) -> Tensor:
        """[networks, batch] → [networks]."""
        if batch.group is not None:
            return bellman.squared_average_error(errors[..., None], batch.group)
        return bellman.squared_error(errors[..., None])

    def regularise(self, terms: Terms, batch: Batch) -> None:
        """The group lasso's proximal step, so that noise is not fitted by features that say nothing.

        Chance alone moves a weight by about √(batch / data) of Adam's step, and that is taken back.
        """
        assert terms.noise is not None
        config = self._settings
        # Inherited weights were fitted to data of their own.
        evidence = (
            batch.data_size + config.warm_up_steps + _INHERITED_EVIDENCE * batch.trust * bool(config.init)
        )
        chance = (len(batch.action) / evidence).sqrt().float()
        share = (config.input_shrinkage * chance * terms.noise).clamp(max=_MOST_SHRINKAGE)
        self.online.shrink_inputs(self._features, config.learning_rate * share)

    def upkeep(self, batch: Batch, step: Step | None = None) -> None:
        """With `step`, an actor's gradient goes partly through that model."""
        self.target.move_towards(self.online.weights, self._settings.target_rate)
        if self.learns_optimism(batch):
            self.optimism_target.move_towards(self.optimism.weights, self._settings.optimism_target_rate)

    def ignore_features(self, ignored: Tensor) -> None:
        """Only D ignores them for ever. Leverage does not depend on them, but the reward may."""
        for part in self.saved_parts().values():
            if isinstance(part, MaskedMLP):
                part.ignore(ignored)

    @abstractmethod
    def values(self, observation: Tensor, forbidden: Tensor | None, units: Units) -> tuple[Tensor, Tensor]:
        """[batch]: the values of f and of Q, each of its own action, differentiable in `observation`."""

    @abstractmethod
    def state_value(self, observation: Tensor, forbidden: Tensor | None, units: Units) -> Tensor:
        """[batch]: `max Q`, by the target network. It has a gradient to `observation` alone."""

    @abstractmethod
    def plain_action(self, observation: Tensor, units: Units) -> Tensor:
        """Q's own, where none is forbidden."""

    @abstractmethod
    def imagined_action(self, observation: Tensor, normal: Tensor, units: Units) -> Tensor:
        """Q's own, with much noise. `normal` is [batch, actions]."""

    @abstractmethod
    def policy_network(self) -> MLP: ...

    @abstractmethod
    def action_values(self, view: View, actions: Tensor) -> tuple[Tensor, Tensor]: ...

    def predictions(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Predictions, Any]:
        raise MexError("--measure needs discrete actions.")

    def draw_noise(self, rng: np.random.Generator, batch_size: int) -> Any:
        """The `extras` of a batch for one update."""
        return None

    def imagined_noise(self, rng: np.random.Generator, batch_size: int) -> Any:
        """The `extras` of an imagined batch."""
        return None

    def trains_actor(self, batch: Batch) -> bool:
        """Whether `upkeep` will train an actor on it, and so read its observations."""
        return False

    def sample(self, experience: Experience, count: int) -> Iterator[Batch]:
        for batch in experience.batches(
            count,
            self._settings.return_steps,
            padded=True,
            sparse=self._takes_sparse,
            lists_actions=self._lists_actions,
        ):
            noise = self.draw_noise(experience.rng, len(batch.action))
            yield batch if noise is None else Batch._make((*batch[:-1], noise))

    def _playing(self, by_member: Tensor) -> Tensor:
        """[members, ...] → [...]."""
        return by_member.index_select(0, self.members.playing)[0] if self.members else by_member[0]

    def excess(self, batch: Batch) -> Tensor:
        """Q stands for the minimiser, so the excess is D's own loss."""
        with torch.no_grad():
            errors = self._optimism(batch, self._fit(batch)).errors
        if batch.group is not None:
            mean_loss = self._mean_loss(errors, batch)[0]
        else:
            assert self.reference is not None
            action = action_features(batch.action, self._actions)
            mean_loss = self.reference(torch.cat([batch.observation, action], dim=1), errors[0])
        nats = batch.data_size * mean_loss / (2 * reward_deviation(batch.units.horizon) ** 2)
        return nats / confidence_radius(batch.pairs, batch.data_size, self._settings)

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:
        if self.members and new_round:
            self.members.draw(choose)

    def start_values(self, view: View) -> StartValues:
        return StartValues(*(each.item() for each in self.values(view.features, view.forbidden, view.units)))

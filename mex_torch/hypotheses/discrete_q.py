"""The model-free hypothesis for discrete actions: networks with an output for each action."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.batch import Batch
from mex_torch.data.experience import Experience
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.base import View
from mex_torch.hypotheses.q_function import Fit, Optimism, QFunction
from mex_torch.networks import MLP, Average
from mex_torch.rules.predictions import Layer, Predictions
from mex_torch.settings import Settings


def _allowed(by_action: Tensor, forbidden: Tensor | None) -> Tensor:
    return by_action if forbidden is None else by_action.masked_fill(forbidden, -math.inf)


def _taken(by_action: Tensor, action: Tensor) -> Tensor:
    """[..., batch, actions] → [..., batch]."""
    return by_action.gather(-1, action[:, None].expand(*by_action.shape[:-1], 1))[..., 0]


def _is_on_policy(batch: Batch, outputs: Tensor, greedy: Tensor) -> Tensor | None:
    """Of each later action. Q's `outputs` and `greedy` actions are at `bellman.next_observations`."""
    if batch.later is None:
        return None
    if batch.trace_gap is None:
        return batch.later.action == greedy[:, :-1]
    outputs = outputs[:, :-1]
    return outputs.amax(dim=-1) - outputs.gather(-1, batch.later.action[..., None])[..., 0] <= batch.trace_gap


class DiscreteQ(QFunction):
    """Q is a double Q-network, which learns from multi-step returns."""

    is_pure = adapts_update_rate = True

    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        super().__init__(features, actions, settings, generator)
        self.online = MLP([features, *settings.hidden, actions], 1, generator, settings).to(settings.device)
        self._add_target()
        self.anchor = self._anchor_to(self.online)
        self._takes_sparse = not (settings.prior_scale or self.reference)
        self.average = Average(self.online, settings)
        if self.has_optimism:
            self._add_optimism(features, actions, generator)

    def _outputs(self, network: MLP, observation: Tensor) -> Tensor:
        """[..., actions], before their sinh."""
        return network(observation.flatten(end_dim=-2))[0].unflatten(0, observation.shape[:-1])

    def _q(self, observation: Tensor, knee: Any) -> Tensor:
        return bellman.as_value(self._outputs(self.online, observation), knee)

    def sample(self, experience: Experience, count: int) -> Iterator[Batch]:
        """In dense tasks many actions nearly tie. Cutting returns at each would let overestimates grow."""
        gap: Any = np.float32(self._settings.trace_gap)
        has_ties = gap and experience.guidance.is_dense and not experience.leverage.is_exact
        # Demonstrations look dense from the start, while Q is untrained and every action ties.
        uses_gap = has_ties and not experience.follows_demonstrations
        for batch in super().sample(experience, count):
            yield batch._replace(trace_gap=gap) if uses_gap else batch

    def _fit(self, batch: Batch) -> Fit:
        outputs = self._outputs(self.online, batch.observation)
        with torch.no_grad():
            following, forbidden = bellman.next_observations(batch)
            next_outputs = self._outputs(self.online, following)
            choices = _allowed(next_outputs, forbidden)
            greedy = choices.argmax(dim=-1)
            reward, discount, last = bellman.multi_step(batch, _is_on_policy(batch, choices, greedy))
            next_output = _taken(
                self._outputs(self.target, bellman.at_step(following, last)), _taken(greedy, last)
            )
            next_value = bellman.as_value(next_output, batch.knee).clamp(max=batch.ceiling)
            q = bellman.as_value(outputs, batch.knee)
            gap = _allowed(q, batch.forbidden).amax(dim=-1).clamp(max=batch.ceiling) - (
                taken := _taken(q, batch.action)
            )
            target = reward + discount * next_value - self._settings.gap_widening * gap.relu()
        errors = bellman.relative_error(_taken(outputs, batch.action), target, batch)[None]
        if self.anchor:
            old = self._outputs(self.anchor, batch.observation).detach()
            drift, favoured = outputs - old, _allowed(old, batch.forbidden).argmax(dim=1)
            of_gaps = drift - drift.mean(dim=1, keepdim=True)
            errors = torch.cat([errors, self._anchor_errors(of_gaps, _taken(drift, favoured), batch).T])
        return Fit(errors, target - taken, q, next_outputs[:, 0])

    def _optimism(self, batch: Batch, fit: Fit) -> Optimism:
        d = self.optimism(batch.observation)
        taken = _taken(d, batch.action)
        with torch.no_grad():
            gap = self._gain(fit.q, d, batch.forbidden) - taken  # f's, less Q's
            target = self._optimism_target(batch, fit) - self._settings.optimism_gap_widening * gap
        return Optimism(self._value(fit.q, d, batch), taken - target)

    def _gain(self, q: Tensor, d: Tensor, forbidden: Tensor | None) -> Tensor:
        """[members, batch]: `max (Q + D) − max Q`."""
        return (self._advantages(_allowed(q, forbidden)) + d).amax(dim=-1)

    def _advantages(self, q: Tensor) -> Tensor:
        """Narrowed to what D's own gap widening would have made them, so that the two can be added."""
        config = self._settings
        return (q - q.amax(dim=-1, keepdim=True)) * (
            (1 - config.gap_widening) / (1 - config.optimism_gap_widening)
        )

    def _next_values(self, observation: Tensor, batch: Batch, known: Tensor | None) -> tuple[Tensor, Tensor]:
        outputs = self._outputs(self.online, observation) if known is None else known
        q, forbidden = bellman.as_value(outputs, batch.knee), batch.next_forbidden
        return _allowed(q, forbidden).amax(dim=-1), self._gain(
            q, self._limited(self.optimism_target(observation)), forbidden
        )

    def _value(self, q: Tensor, d: Tensor, batch: Batch) -> Tensor:
        match self._settings.value_term:
            case "leverage":
                return bellman.leverage_value(d, batch.leverage, self._capped(batch), self._settings)
            case "literal":
                assert batch.start_observation is not None
                start = batch.start_observation.detach()
                f = self._q(start, batch.knee).detach() + self.optimism(start)
                return bellman.literal_value(_allowed(f, batch.start_forbidden).amax(dim=-1), batch)
            case "authors":
                f = _allowed(q + d, batch.forbidden)
                return bellman.authors_value(f.amax(dim=-1), f, batch, self._settings)

    def acting_extras(self, experience: Experience, stream: int) -> np.ndarray | None:
        if not experience.counts_within_episodes:
            return None
        return experience.episodic.repeat_penalties(stream) / np.float32(self._settings.eta)

    def act(self, view: View) -> Tensor:
        """D has no memory of the episode, so it would count again on a bonus that has been collected."""
        if view.extras is None:
            return self.greedy_action(view)
        f, q = self._by_action(view.features, view.forbidden, view.knee)
        plain = q - self._settings.plain_repeat_share * view.extras
        return torch.where(view.is_plain, plain, f - view.extras).argmax(dim=-1)[0]

    def upkeep(self, batch: Batch) -> None:
        super().upkeep(batch)
        self.average.update(self.online)

    def shrink_values(self, factor: float) -> None:
        super().shrink_values(factor)
        for network in filter(None, (self.average.network, self.anchor)):
            network.scale_outputs(factor)

    def _by_action(self, observation: Tensor, forbidden: Tensor | None, knee: Any) -> tuple[Tensor, Tensor]:
        """[batch, actions]: f and Q."""
        q = _allowed(self._q(observation, knee), forbidden)
        if not self.has_optimism:
            return q, q
        return q.amax(dim=-1, keepdim=True) + self._advantages(q) + self._playing(
            self.optimism(observation)
        ), q

    def greedy(self, observation: Tensor, forbidden: Tensor | None, knee: Any) -> tuple[Tensor, Tensor]:
        f, q = self._by_action(observation, forbidden, knee)
        return f.argmax(dim=-1), q.argmax(dim=-1)

    def values(self, observation: Tensor, forbidden: Tensor | None, knee: Any) -> tuple[Tensor, Tensor]:
        f, q = self._by_action(observation, forbidden, knee)
        return f.amax(dim=-1), q.amax(dim=-1)

    def uniform_actions(self, draws: Tensor, forbidden: Tensor | None) -> Tensor:
        return _allowed(draws, forbidden).argmax(dim=1)

    def action_values(self, view: View, actions: Tensor) -> tuple[Tensor, Tensor]:
        """With the gaps that advantage learning has widened narrowed again."""
        f, q = self._by_action(view.features, None, view.knee)
        q = q.lerp(q.amax(dim=-1, keepdim=True), self._settings.gap_widening)
        f = f.lerp(f.amax(dim=-1, keepdim=True), self._settings.optimism_gap_widening)
        return (f if self.has_optimism else q)[:, actions], q[:, actions]

    def predictions(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Predictions, Any]:
        f, _ = self._by_action(view.features, None, view.knee)
        return Predictions(view.unit * f.cpu().double().numpy()), None

    def policy_network(self) -> MLP:
        """The sinh does not change which action is best."""
        return self.average.network.frozen_copy().cpu()

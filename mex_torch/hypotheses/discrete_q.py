"""The model-free hypothesis for discrete actions: an output for each action, and one that they share."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.batch import Batch, Units
from mex_torch.experience import Experience
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.anchor import choices_loss
from mex_torch.hypotheses.base import View
from mex_torch.hypotheses.q_function import Fit, Optimism, Probes, QFunction, Step
from mex_torch.networks import MLP, Average
from mex_torch.rules.predictions import Layer, Predictions
from mex_torch.settings import Settings
from mex_torch.settings.constants import QConfig

_TIE_BREAK = 1e-6


def advantage_gain(actions: int, config: QConfig) -> float:
    """Scales each action's own output. With more actions each has fewer data, and should move less."""
    return float((2 / actions) ** config.advantage_power)


def _allowed(by_action: Tensor, forbidden: Tensor | None) -> Tensor:
    return by_action if forbidden is None else by_action.masked_fill(forbidden, -math.inf)


def _taken(by_action: Tensor, action: Tensor) -> Tensor:
    """[..., batch, actions] → [..., batch]."""
    return by_action.gather(-1, action[..., None].expand(*by_action.shape[:-1], 1))[..., 0]


class DiscreteQ(QFunction):
    """Q is a double Q-network, which learns from multi-step returns."""

    is_pure = adapts_update_rate = True

    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        super().__init__(features, actions, settings, generator)
        self.online = MLP([features, *settings.hidden, actions + 1], 1, generator, settings).to(
            settings.device
        )
        self._add_target()
        self.anchor = self._anchor_to(self.online)
        self._takes_sparse = not (settings.prior_scale or self.reference)
        self._lists_actions = not self.reference
        self.average = Average(self.online, settings)
        if self.has_optimism:
            self._add_optimism(features, actions, generator)

    def _outputs(self, network: MLP, observation: Tensor, options: Tensor | None = None) -> Tensor:
        """[..., actions or options], before their sinh."""
        if options is not None:
            shared = torch.full_like(options[..., :1], self._actions)
            options = torch.cat([options, shared], dim=-1).flatten(end_dim=-2)
        outputs = network(observation.flatten(end_dim=-2), options)[0]
        return self._with_shared(outputs.unflatten(0, observation.shape[:-1]))

    def _with_shared(self, outputs: Tensor) -> Tensor:
        """The last output is the state's, so what one action teaches about that holds for all."""
        return outputs[..., -1:].add(outputs[..., :-1], alpha=advantage_gain(self._actions, self._settings))

    def _q(self, observation: Tensor, units: Units) -> Tensor:
        return bellman.as_value(self._outputs(self.online, observation), units.knee)

    def _fit(self, batch: Batch) -> Fit:
        options, next_options = batch.options or (None, None)
        outputs = self._outputs(self.online, batch.observation, options)
        with torch.no_grad():
            following, forbidden = bellman.next_observations(batch)
            next_outputs = self._outputs(self.online, following, next_options)
            choices = _allowed(next_outputs, forbidden)
            greedy = choices.argmax(dim=-1)
            reward, discount, last = bellman.multi_step(batch, self._is_on_policy(batch, choices))
            options_then = None if next_options is None else bellman.at_step(next_options, last)
            by_target = self._outputs(self.target, bellman.at_step(following, last), options_then)
            next_output = _taken(by_target, _taken(greedy, last))
            next_value = bellman.as_value(next_output, batch.units.knee).clamp(max=batch.units.ceiling)
            q = bellman.as_value(outputs, batch.units.knee)
            gap = _allowed(q, batch.forbidden).amax(dim=-1).clamp(max=batch.units.ceiling) - (
                taken := _taken(q, batch.action)
            )
            target = reward + discount * next_value - self._settings.gap_widening * gap.relu()
        errors = bellman.relative_error(_taken(outputs, batch.action), target, batch)[None]
        return Fit(errors, target - taken, q, next_outputs[:, 0], self._choices_pull(outputs, batch))

    def _choices_pull(self, outputs: Tensor, batch: Batch) -> Tensor | float:
        def loss(action: Tensor, rows: Tensor) -> Tensor:
            return choices_loss(
                _allowed(outputs, batch.forbidden), action, rows, self._settings.imitation_margin
            )

        def anchored(network: MLP) -> Tensor:
            old = self._outputs(network, batch.observation, batch.options and batch.options.now)
            return _allowed(old, batch.forbidden).argmax(dim=1)

        return self._pull(batch, loss, anchored)

    def _is_on_policy(self, batch: Batch, outputs: Tensor) -> Tensor | None:
        """Of each later action. Many nearly tie, and cutting returns at each would let overestimates grow."""
        if batch.later is None:
            return None
        shortfall = outputs[:, :-1].amax(dim=-1) - _taken(outputs[:, :-1], batch.later.action)
        return shortfall <= self._settings.trace_shortfall

    def _optimism(self, batch: Batch, fit: Fit) -> Optimism:
        d = self.optimism(batch.observation, batch.options and batch.options.now)
        taken = _taken(d, batch.action)
        with torch.no_grad():
            whole = self._with_bonus(d, batch.observation)
            gap = self._gain(fit.q, whole, batch.forbidden) - _taken(whole, batch.action)  # f's, less Q's
            target = self._optimism_target(batch, fit) - self._settings.optimism_gap_widening * gap
        value = d.new_zeros(len(d)) if self._is_planner else self._value(fit.q, d, batch)
        return Optimism(value, taken - target)

    def probes(self, batch: Batch) -> Probes:
        return Probes(batch.observation, bellman.leverage_weights(batch.leverage, batch, self._settings))

    def taken(self, by_probe: Tensor, batch: Batch) -> Tensor:
        return _taken(by_probe, batch.action)

    def _gain(self, q: Tensor, d: Tensor, forbidden: Tensor | None) -> Tensor:
        """[members, batch]: `max (Q + D) − max Q`."""
        return (self._advantages(_allowed(q, forbidden)) + d).amax(dim=-1)

    def _advantages(self, q: Tensor) -> Tensor:
        """Narrowed to what D's own gap widening would have made them, so that the two can be added."""
        config = self._settings
        return (q - q.amax(dim=-1, keepdim=True)) * (
            (1 - config.gap_widening) / (1 - config.optimism_gap_widening)
        )

    def _next_gain(self, batch: Batch, fit: Fit) -> Tensor:
        d = self._next_d(batch.next_observation, batch.options and batch.options.following[:, 0])
        return self._gain(bellman.as_value(fit.following, batch.units.knee), d, batch.next_forbidden)

    def _value(self, q: Tensor, d: Tensor, batch: Batch) -> Tensor:
        match self._settings.value_term:
            case "leverage":
                return self._leverage_value(d, self.probes(batch))
            case "literal":
                assert batch.start_observation is not None
                start = batch.start_observation.detach()
                f = self._q(start, batch.units).detach() + self.optimism(start)
                return bellman.literal_value(_allowed(f, batch.start_forbidden).amax(dim=-1), batch)
            case "authors":
                f = _allowed(q + d, batch.forbidden)
                return bellman.authors_value(f.amax(dim=-1), f, batch, self._settings)

    def acting_extras(self, experience: Experience, stream: int) -> np.ndarray | None:
        if not experience.counts_within_episodes:
            return None
        return experience.leverage.first_visits.repeat_penalties(stream) / np.float32(self._settings.eta)

    def act(self, view: View) -> Tensor:
        f, q = self._by_action(view.features, view.forbidden, view.units)
        # D has no memory of the episode, so it would count again on a bonus that has been collected.
        f = f if view.extras is None else f - view.extras
        # Until a reward comes all of Q's actions tie, and always taking the first would mislead the counts.
        return torch.where(view.is_plain, q + _TIE_BREAK * view.units.knee * f, f).argmax(dim=-1)[0]

    def upkeep(self, batch: Batch, step: Step | None = None) -> None:
        super().upkeep(batch)
        self.average.update(self.online.weights)

    def _by_action(
        self, observation: Tensor, forbidden: Tensor | None, units: Units
    ) -> tuple[Tensor, Tensor]:
        """[batch, actions]: f and Q."""
        q = _allowed(self._q(observation, units), forbidden)
        if not self.has_optimism:
            return q, q
        return q.amax(dim=-1, keepdim=True) + self._advantages(q) + self._playing(self._d(observation)), q

    def values(self, observation: Tensor, forbidden: Tensor | None, units: Units) -> tuple[Tensor, Tensor]:
        f, q = self._by_action(observation, forbidden, units)
        return f.amax(dim=-1), q.amax(dim=-1)

    def state_value(self, observation: Tensor, forbidden: Tensor | None, units: Units) -> Tensor:
        best = _allowed(self._outputs(self.target, observation), forbidden).amax(dim=-1)
        return bellman.as_value(best, units.knee)

    def plain_action(self, observation: Tensor, units: Units) -> Tensor:
        return self._outputs(self.online, observation).argmax(dim=-1)

    def imagined_action(self, observation: Tensor, normal: Tensor, units: Units) -> Tensor:
        """Half of them are uniform."""
        is_random = normal.sum(dim=-1) > 0
        return torch.where(is_random, normal.argmax(dim=-1), self.plain_action(observation, units))

    def action_values(self, view: View, actions: Tensor) -> tuple[Tensor, Tensor]:
        """With the gaps that advantage learning has widened narrowed again."""
        f, q = self._by_action(view.features, None, view.units)
        q = q.lerp(q.amax(dim=-1, keepdim=True), self._settings.gap_widening)
        f = f.lerp(f.amax(dim=-1, keepdim=True), self._settings.optimism_gap_widening)
        return (f if self.has_optimism else q)[:, actions], q[:, actions]

    def predictions(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Predictions, Any]:
        f, _ = self._by_action(view.features, None, view.units)
        return Predictions((view.units.value * f.double() + view.units.centre).cpu().numpy()), None

    def policy_network(self) -> MLP:
        """The sinh does not change which action is best."""
        weights = dict(self.average.network.state_dict())
        for name in list(weights)[-2:]:  # the last layer is linear
            weights[name] = self._with_shared(weights[name])
        return MLP.from_state_dict(weights)

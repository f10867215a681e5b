"""The model-free hypothesis for continuous and factored actions: critics, and actors in place of the argmax.

Q's targets and the actors' schedule follow TD3 (Fujimoto et al., arXiv 1802.09477).
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.batch import Batch, Units
from mex_torch.experience import Experience
from mex_torch.explore import action_bins
from mex_torch.hypotheses import action_range, bellman
from mex_torch.hypotheses.anchor import distance_loss
from mex_torch.hypotheses.base import View
from mex_torch.hypotheses.q_function import Fit, Optimism, Probes, QFunction, Step
from mex_torch.networks import MLP, Average
from mex_torch.networks.mlp import MaskedMLP
from mex_torch.networks.optimiser import Adam
from mex_torch.networks.squashing import Squashing
from mex_torch.settings import Settings
from mex_torch.settings.constants import QConfig
from mex_torch.storage import State

_TWINS = 2
_RAREST_OPTIMISM = 8  # updates for each that D learns in


class Noise(NamedTuple):
    """The draws for one update."""

    target: Any  # [batch, actions]: standard normal
    probes: Any  # [every second state, actions]: uniform in [0, 1), for V's sum over all actions
    actor_rows: Any  # the states that the actors learn from, or none if it is not their turn
    optimism_rows: Any  # the states that D learns from, or none if it is not its turn


def action_gain(features: int, actions: int, config: QConfig) -> float:
    """Scales a critic's action inputs, which many features would otherwise drown."""
    return min(max(1.0, math.sqrt(features / actions)), config.largest_action_gain)


def _halved(forbidden: Tensor | None) -> Tensor | None:
    return None if forbidden is None else forbidden[::2]


class ContinuousQ(QFunction):
    """Q is twin critics with an actor. D is one critic, and has an actor that follows `Q + D`."""

    is_pure = adapts_update_rate = True

    def __init__(
        self,
        features: int,
        actions: int,
        settings: Settings,
        generator: torch.Generator,
        squashing: Squashing,
    ) -> None:
        super().__init__(features, actions, settings, generator)
        self._squash = squashing
        self._updates, device = 0, settings.device
        self._action_gain = action_gain(features, actions, settings)
        self.online = MLP([features + actions, *settings.hidden, 1], _TWINS, generator, settings).to(device)
        self._add_target()
        self.actor = MLP([features, *settings.hidden, actions], 1, generator, settings).to(device)
        self.anchor = self._anchor_to(self.actor)
        self.average, actors = Average(self.actor, settings), [self.actor]
        if self.has_optimism:
            self._add_optimism(features + actions, 1, generator)
            # It gives the change from Q's actor, so where D is flat the two agree.
            self.optimistic_actor = MaskedMLP(
                [features, *self._narrow, actions], settings.members, generator, settings
            )
            actors.append(self.optimistic_actor.to(device))
        self.actor_optimiser = Adam(
            chain(*(each.weights for each in actors)), settings.actor_rate * settings.learning_rate, settings
        )

    def _pairs(self, observation: Tensor, action: Tensor, units: Units) -> Tensor:
        """A critic's inputs. `action` may have a leading axis of members."""
        scaled = self._action_gain * action_range.as_input(action, units)
        return torch.cat([observation.expand(*action.shape[:-1], -1), scaled], dim=-1)

    def sample(self, experience: Experience, count: int) -> Iterator[Batch]:
        """A weak D learns in fewer of the updates. Those are among the actors', since one follows it."""
        delay = self._settings.actor_delay
        every = delay * int(min(experience.strength**-0.5, _RAREST_OPTIMISM) / delay) or 1
        for batch in super().sample(experience, count):
            rows = batch.extras.optimism_rows[: 0 if self._updates % every else None]
            yield batch._replace(extras=batch.extras._replace(optimism_rows=rows))

    def learns_optimism(self, batch: Batch) -> bool:
        return self.has_optimism and len(batch.extras.optimism_rows) > 0

    def draw_noise(self, rng: np.random.Generator, batch_size: int) -> Noise:
        self._updates += 1
        noise = self.imagined_noise(rng, batch_size)
        rows = noise.actor_rows
        return noise._replace(
            actor_rows=rows[: 0 if self._updates % self._settings.actor_delay else None], optimism_rows=rows
        )

    def imagined_noise(self, rng: np.random.Generator, batch_size: int) -> Noise:
        rows, target = np.arange(batch_size), rng.standard_normal((batch_size, self._actions), np.float32)
        return Noise(target, rng.random(((batch_size + 1) // 2, self._actions), np.float32), rows, rows[:0])

    def acting_extras(self, experience: Experience, stream: int) -> tuple[np.ndarray, np.ndarray]:
        config, rng = self._settings, experience.rng
        candidates = config.candidate_actions if self.has_optimism else 0
        uniform = rng.random((candidates, self._actions), np.float32)
        return uniform, rng.standard_normal(self._actions, np.float32)

    def _fit(self, batch: Batch) -> Fit:
        config, units = self._settings, batch.units
        outputs = self.online(self._pairs(batch.observation, batch.action, units))[..., 0]
        with torch.no_grad():
            following, forbidden = bellman.next_observations(batch)
            unsquashed = self.actor(following.flatten(end_dim=1))[0].unflatten(0, following.shape[:2])
            actions = self._action(unsquashed, forbidden, units)
            reward, discount, last = bellman.multi_step(batch, self._is_on_policy(batch, actions))
            noise = config.action_noise * units.action_spread * batch.extras.target
            action = self._squash.smoothed(bellman.at_step(actions, last), noise)
            twins = self.target(self._pairs(bellman.at_step(following, last), action, units))[..., 0]
            next_output = twins.mean(dim=0).lerp(twins.amin(dim=0), units.caution)
            next_value = bellman.as_value(next_output, units.knee)
            target = reward + discount * next_value.clamp(max=units.ceiling)
            q = bellman.as_value(outputs[0], units.knee)
        return Fit(bellman.relative_error(outputs, target, batch), target - q, q, unsquashed[:, 0])

    def _action(self, outputs: Tensor, forbidden: Tensor | None, units: Units) -> Tensor:
        return self._squash(action_range.before_tanh(outputs, units), forbidden)

    def _is_on_policy(self, batch: Batch, actions: Tensor) -> Tensor | None:
        """Of each later action. The actor's `actions` are at `bellman.next_observations`."""
        if batch.later is None:
            return None
        taken, own = (each / batch.units.action_radius for each in (batch.later.action, actions[:, :-1]))
        reach = self._settings.trace_distance * (1 + batch.units.caution)
        return self._squash.squared_distance(taken, own) <= reach.square()

    def _optimism(self, batch: Batch, fit: Fit) -> Optimism:
        if self._is_planner:
            d = self.optimism(self._pairs(batch.observation, batch.action, batch.units))
            value = d.new_zeros(len(d))
        else:
            d = self.optimism((probes := self.probes(batch)).inputs)
            value = self._value(fit.q, d, probes, batch)
        with torch.no_grad():
            target = self._optimism_target(batch, fit)
        return Optimism(value, self.taken(d, batch) - target)

    def probes(self, batch: Batch) -> Probes:
        """The batch's transitions, and then a uniform action at every second state."""
        config, uniform = self._settings, self._uniform(batch)
        weights = (
            bellman.leverage_weights(leverage.gather(1, action_bins(actions)[:, None]), batch, config)
            for leverage, actions in ((batch.leverage, batch.action), (batch.leverage[::2], uniform))
        )
        observations = torch.cat([batch.observation, batch.observation[::2]])
        return Probes(
            self._pairs(observations, torch.cat([batch.action, uniform]), batch.units),
            config.continuous_weight / self._squash.components * torch.cat([*weights]),
        )

    def _uniform(self, batch: Batch) -> Tensor:
        return self._squash.uniform(batch.extras.probes, _halved(batch.forbidden))

    def taken(self, by_probe: Tensor, batch: Batch) -> Tensor:
        return by_probe[..., : len(batch.action), 0]

    def _q(self, observation: Tensor, action: Tensor, units: Units) -> Tensor:
        """[..., batch], by the first twin."""
        inputs = self._pairs(observation, action, units)
        return bellman.as_value(
            self.online.first(inputs.flatten(end_dim=-2)).view(inputs.shape[:-1]), units.knee
        )

    def _policies(self, observation: Tensor, known: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Before their tanh: f's actions, [members, batch, actions], and Q's, [1, batch, actions]."""
        plain = self.actor(observation) if known is None else known[None]
        return plain + self.optimistic_actor(observation) if self.has_optimism else plain, plain

    def _next_gain(self, batch: Batch, fit: Fit) -> Tensor:
        """The maximum is over the two actors' actions, and Q's own is taken to be Q's best."""
        observation, units = batch.next_observation, batch.units
        optimistic, plain = (
            self._action(each, batch.next_forbidden, units)
            for each in self._policies(observation, fit.following)
        )
        value = self._q(observation, plain[0], units)
        loss = (self._q(observation, optimistic, units) - value).clamp(max=0) / units.optimism
        at_optimistic, at_plain = (
            self._next_d(self._pairs(observation, each, units))[..., 0] for each in (optimistic, plain)
        )
        return at_plain + (loss + at_optimistic - at_plain).relu()

    def _f(self, observation: Tensor, action: Tensor, units: Units) -> Tensor:
        """[members, batch], with a gradient to D alone."""
        return (
            self._q(observation, action, units).detach()
            + units.optimism * self.optimism(self._pairs(observation, action, units))[..., 0]
        )

    def _value(self, q: Tensor, d: Tensor, probes: Probes, batch: Batch) -> Tensor:
        """`d` is [members, rows, 1], at the probes."""
        size, config = len(batch.action), self._settings

        def greedy(observation: Tensor, forbidden: Tensor | None) -> Tensor:
            return self._action(self._policies(observation)[0], forbidden, batch.units).detach()

        match config.value_term:
            case "leverage":
                return self._leverage_value(d, probes)
            case "literal":
                assert batch.start_observation is not None
                start = batch.start_observation.detach()
                return bellman.literal_value(
                    self._f(start, greedy(start, batch.start_forbidden), batch.units), batch
                )
            case "authors":
                states, forbidden = batch.observation[::2], _halved(batch.forbidden)
                others = (
                    self._f(states, each, batch.units)
                    for each in (greedy(batch.next_observation[::2], forbidden), self._uniform(batch))
                )
                three = torch.stack([q[::2] + d[:, :size:2, 0], *others], dim=-1)
                return bellman.authors_value(
                    self._f(states, greedy(states, forbidden), batch.units), three, batch, config
                )

    def trains_actor(self, batch: Batch) -> bool:
        return len(batch.extras.actor_rows) > 0

    def upkeep(self, batch: Batch, step: Step | None = None) -> None:
        super().upkeep(batch)
        if self.trains_actor(batch):
            self.actor_optimiser.ascend(self._actors_objective(batch, step))
            # As the policy is saved, so that a change of range does not move it.
            self.average.update([action_range.folded(self.actor, batch.units)])

    def _actors_objective(self, batch: Batch, step: Step | None) -> Tensor:
        """Values count by their relative change, so that a few huge ones do not drown the rest."""
        units = batch.units

        def penalised(value: Tensor, unsquashed: Tensor) -> Tensor:
            # Times the horizon, so that one action's effect on the value is of order 1 on any task.
            penalty = self._settings.saturation_penalty * unsquashed.square().sum(dim=-1).mean()
            return units.horizon * value.mean() - penalty

        def plain_value(actions: Tensor) -> Tensor:
            pairs = self._pairs(batch.observation[: actions.shape[2]], actions, units)
            return units.horizon * self.online(pairs.flatten(end_dim=2)).mean(dim=0).view(pairs.shape[:3])

        def optimistic_value(actions: Tensor) -> Tensor:
            first = states[: actions.shape[2]]
            q = self._q(first, actions, units)
            d = self._d(self._pairs(first, actions, units).flatten(1, 2)).view(q.shape)
            return units.horizon * (q + units.optimism * d) * (units.optimism**2 + q[:, :1].square()).rsqrt()

        plain, draws = self.actor(batch.observation)[0], batch.extras.probes
        action = self._action(plain, batch.forbidden, units)
        twins = self.online(self._pairs(batch.observation, action, units))
        objective = penalised(self._with_lookahead(twins, action, batch, step) if step else twins, plain)
        objective = objective - self._squash.ranking_loss(plain[None], batch.forbidden, draws, plain_value)
        objective = objective - self._actor_pull(plain, action, units.horizon * twins.mean(dim=0), batch)
        if not self.learns_optimism(batch):
            return objective
        states, forbidden = batch.observation[::2], _halved(batch.forbidden)
        optimistic = plain[::2].detach() + self.optimistic_actor(states)
        action = self._action(optimistic, forbidden, units)
        q = self._q(states, action, units)
        f = q + units.optimism * self._d(self._pairs(states, action, units))[..., 0]
        objective = objective - self._squash.ranking_loss(optimistic, forbidden, draws, optimistic_value)
        return objective + penalised(f * (units.optimism**2 + q.detach().square()).rsqrt(), optimistic)

    def _with_lookahead(self, twins: Tensor, action: Tensor, batch: Batch, step: Step) -> Tensor:
        """A model knows an action's effect from every feature, where a critic has only the value to go by."""
        reward, following, discount = step(batch, action)
        value = reward + discount * self.state_value(following, batch.next_forbidden, batch.units)
        return twins.lerp((value / batch.units.knee).asinh()[:, None], self._settings.model_gradient_share)

    def _actor_pull(self, outputs: Tensor, own: Tensor, values: Tensor, batch: Batch) -> Tensor | float:
        """`values` are those of the actor's `own` actions."""

        def loss(action: Tensor, rows: Tensor) -> Tensor:
            radius, unsquashed = batch.units.action_radius, action_range.before_tanh(outputs, batch.units)
            slopes = radius * torch.autograd.grad(values.sum(), own, retain_graph=True)[0]
            return distance_loss(self._squash.misfit(unsquashed, action, radius), slopes, rows)

        def anchored(actor: MLP) -> Tensor:
            return self._squash(actor(batch.observation)[0], batch.forbidden)

        return self._pull(batch, loss, anchored)

    def act(self, view: View) -> Tensor:
        """The best of the actor's action and a few uniform ones, with a little noise.

        The actor only climbs, so it misses a distant action that V has raised. Left untried, that action's
        optimism would grow until it spoiled the fit.
        """
        uniform, normal = view.extras
        optimistic, plain = self._greedy(view.features, view.forbidden, view.units)
        action, units = torch.where(view.is_plain, plain, optimistic)[0], view.units
        if len(uniform):
            actions = torch.cat([action[None], self._squash.uniform(uniform, view.forbidden)])
            d = self._playing(self._d(self._pairs(view.features, actions, units)))[:, 0]
            best = (self._q(view.features, actions, units) + units.optimism * d).argmax(dim=0, keepdim=True)
            action = torch.where(view.is_plain, action, actions.index_select(0, best)[0])
        return self._squash.explored(
            action, self._settings.action_noise, normal, units.action_spread, view.forbidden
        )

    def action_noise(self, units: Units) -> float:
        return self._settings.action_noise * float(units.action_spread.mean())

    def _greedy(self, observation: Tensor, forbidden: Tensor | None, units: Units) -> tuple[Tensor, Tensor]:
        """The actions of f and of Q."""
        optimistic, plain = self._policies(observation)
        optimistic, plain = self._playing(optimistic), plain[0]
        return self._action(optimistic, forbidden, units), self._action(plain, forbidden, units)

    def values(self, observation: Tensor, forbidden: Tensor | None, units: Units) -> tuple[Tensor, Tensor]:
        optimistic, plain = self._greedy(observation, forbidden, units)
        f = self._q(observation, optimistic, units)
        if self.has_optimism:
            f = f + units.optimism * self._playing(self._d(self._pairs(observation, optimistic, units)))[:, 0]
        return f, self._q(observation, plain, units)

    def state_value(self, observation: Tensor, forbidden: Tensor | None, units: Units) -> Tensor:
        with torch.no_grad():
            action = self._action(self.actor(observation)[0], forbidden, units)
        return bellman.as_value(
            self.target(self._pairs(observation, action, units)).mean(dim=0)[:, 0], units.knee
        )

    def plain_action(self, observation: Tensor, units: Units) -> Tensor:
        return self._action(self.actor(observation)[0], None, units)

    def imagined_action(self, observation: Tensor, normal: Tensor, units: Units) -> Tensor:
        action = self.plain_action(observation, units)
        return self._squash.explored(
            action, self._settings.model_action_noise, normal, units.action_spread, None
        )

    def action_values(self, view: View, actions: Tensor) -> tuple[Tensor, Tensor]:
        states, actions = view.features, actions[:, None].expand(-1, len(view.features), -1)
        f = q = self._q(states, actions, view.units).T
        if self.has_optimism:
            f = q + view.units.optimism * torch.cat(
                [self._playing(self._d(self._pairs(states, each, view.units))) for each in actions], 1
            )
        return f, q

    def policy_network(self) -> MLP:
        return self.average.network.frozen_copy().cpu()

    def state_dict(self) -> State:
        return super().state_dict() | {"updates": self._updates}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._updates = state["updates"]

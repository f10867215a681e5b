"""The model-based hypothesis for continuous states: an ensemble, and a Q-function that plans inside it.

docs/model-based.md derives its V.
"""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mex_torch.data.batch import Batch, Outcome
from mex_torch.data.replay import Transition
from mex_torch.experience import Experience
from mex_torch.explore import action_bins
from mex_torch.hypotheses.base import Choose, Hypothesis, Spaces, StartValues, View
from mex_torch.hypotheses.bellman import HEADS, OPTIMISTIC, PLAIN
from mex_torch.hypotheses.likelihood import HeldOutScore, confidence_radius, require_likelihood
from mex_torch.hypotheses.model_free import q_function
from mex_torch.hypotheses.neural.ensemble import Ensemble
from mex_torch.hypotheses.neural.forecast import Draws, Forecast
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.networks import MLP
from mex_torch.networks.optimiser import Adam
from mex_torch.objective import Terms
from mex_torch.rules.predictions import Layer, Predictions
from mex_torch.settings import Settings
from mex_torch.settings.constants import ModelConfig
from mex_torch.spaces.actions import DiscreteActions

_HELD_OUT_EVERY = 20  # scoring one transition costs as much as an update
_LEAST_SCORE = -20.0  # for each feature. One feature's first change would otherwise swamp the curve


class RolloutNoise(NamedTuple):
    """The draws for one imagined step that the planner learns from."""

    actions: Any  # [batch, actions]: uniform in [0, 1)
    chances: Any  # [2, batch, 1]: the same, for whether to act at random and whether to go on
    model: Draws
    planner: Any


class Noise(NamedTuple):
    """The draws for one update."""

    probes: Any  # [every second state, actions]: uniform in [0, 1)
    value: tuple[Draws, ...]  # for each imagined step in V
    planner: Any  # for the real step


class NeuralModel(Hypothesis):
    """An ensemble of dynamics networks, with a Q-function that is trained on its rollouts as the planner."""

    is_pure = has_robust_units = True
    updates_worth_compiling = 2_500
    own_settings = (
        "planning_steps",
        *ModelConfig.model_fields,
        *(
            name
            for name in QFunction.own_settings
            if name not in ("return_steps", "trace_distance", "trace_shortfall")
        ),
    )

    def __init__(self, spaces: Spaces, settings: Settings, generator: torch.Generator) -> None:
        require_likelihood(settings)
        self._actions, self._features = spaces.actions, spaces.features
        self._settings = settings
        self.planner = q_function(
            spaces, settings.model_copy(update={"radius": 0.0, "value_term": "leverage"}), generator
        )
        self.model = Ensemble(spaces, settings, generator).to(settings.device)
        self._pixels, self.decoder = spaces.observations.pixels, None
        if self._pixels:
            self.decoder = MLP([spaces.features, self._pixels], 1, generator, settings).to(settings.device)
        self.planner_optimiser = Adam(self.planner.parameters(), settings.learning_rate, settings)
        self.held_out = HeldOutScore(_HELD_OUT_EVERY)
        # Each update starts them afresh, so they are not saved.
        self._rollout_state = torch.zeros(settings.batch_size, spaces.features, device=settings.device)
        self._rollout_forbidden = self._rollout_state.new_zeros(
            settings.batch_size, spaces.actions.size
        ).bool()

    def parameters(self) -> Iterator[nn.Parameter]:
        return chain(self.model.parameters(), self.decoder.parameters() if self.decoder else ())

    def sample(self, experience: Experience, count: int) -> Iterator[Batch]:
        config, size, rng = self._settings, self._settings.batch_size, experience.rng
        probes, is_literal = (size + 1) // 2, config.value_term == "literal"
        rows = [config.remembered_starts] * config.model_literal_steps if is_literal else [probes]
        for batch in experience.batches(count):
            uniform = rng.random((probes, self._actions.size), np.float32)
            value = tuple(self._draws(rng, each) for each in rows)
            yield batch._replace(extras=Noise(uniform, value, self.planner.draw_noise(rng, size)))

    def planning_noise(self, experience: Experience) -> Iterator[RolloutNoise]:
        size, rng = self._settings.batch_size, experience.rng
        for _ in range(self._planning_steps(len(experience.replay))):
            uniform = rng.random((size, self._actions.size), np.float32), rng.random((2, size, 1), np.float32)
            yield RolloutNoise(*uniform, self._draws(rng, size), self.planner.draw_noise(rng, size))

    def _planning_steps(self, data_size: int) -> int:
        """While data are scarce each transition changes the model much, and the planner must catch up."""
        config = self._settings
        if config.planning_steps != "auto":
            return config.planning_steps
        # A model that takes over late is scheduled as if it had started after the warm-up.
        learned = min(data_size, config.warm_up_steps + int(self.model.calibrations))
        return max(1, int(config.model_most_planning * min(1, config.model_scarce_data / learned)))

    def _draws(self, rng: np.random.Generator, rows: int) -> Draws:
        member = rng.integers(self._settings.model_members, size=rows)
        return Draws(member, rng.standard_normal((rows, 1, self._features), np.float32))

    def calibrate(self, batch: Batch) -> None:
        """Before the loss, so that a feature's first change cannot make that look like divergence."""
        self.model.calibrate(batch)

    def terms(self, batch: Batch) -> Terms:
        loss = self.model(batch).negative_log_likelihood().mean(dim=(0, 1)).sum()
        if self.decoder and batch.unencoded is not None:
            loss = loss + _unexplained_share(
                self.decoder(batch.observation)[0], batch.unencoded[:, -self._pixels :]
            )

        # One uniform action at every second state stands in for the sum over all actions.
        probes = self._ask(
            batch.observation[::2].detach(), self.planner.uniform_actions(batch.extras.probes, None), batch
        )
        loss = loss + self._settings.model_prior * probes.kl_to_plain()
        if self._settings.value_term == "literal":
            assert batch.start_observation is not None
            first = self._ask_greedy(batch.start_observation.detach(), batch.start_forbidden, batch)
            value = self._imagined_return(first, batch.extras.value).mean()
        else:
            value = self._leverage_value(probes, batch.leverage[::2])
        return Terms(value[None], loss[None], batch.data_size)

    @torch.no_grad()
    def excess(self, batch: Batch) -> Tensor:
        """The divergence is what the difference of the heads' losses estimates, without its noise."""
        radius = confidence_radius(batch.pairs, batch.data_size, self._settings)
        return batch.data_size * self.model(batch).kl_to_plain() / radius

    def _leverage_value(self, probes: Forecast, leverage: Tensor) -> Tensor:
        """`model_value_weight · Σ_data Σ_a u(s,a)·min(Q_f(s,a), bound)`, estimated from `probes`."""
        batch, config = probes.batch, self._settings
        actions = (
            self._actions.size
            if isinstance(self._actions, DiscreteActions)
            else config.model_continuous_actions
        )
        leverage = leverage.gather(1, action_bins(batch.action)[:, None])[:, 0]
        q = self._imagined_return(probes, batch.extras.value)
        return config.model_value_weight * actions * batch.data_size * (leverage * q).mean()

    def _imagined_return(self, first: Forecast, draws: tuple[Draws, ...]) -> Tensor:
        """[batch]: Q_f(s, a), from an optimistic step for each draw, and then the planner's value."""
        step = first.imagine(draws[0])
        if not self._settings.model_outcome_optimism:
            step = step._replace(reward=step.reward.detach(), discount=step.discount.detach())
        if not self._settings.model_dynamics_optimism:
            step = step._replace(next_observation=step.next_observation.detach())
        following = step.next_observation[:, OPTIMISTIC]
        if len(draws) == 1:
            rest = self.planner.values(following, step.next_forbidden, step.units)[OPTIMISTIC].clamp(
                max=step.units.bound
            )
        else:
            rest = self._imagined_return(self._ask_greedy(following, step.next_forbidden, step), draws[1:])
        return (step.reward[:, OPTIMISTIC] + step.discount[:, OPTIMISTIC] * rest).clamp(max=step.units.bound)

    def _ask(self, observation: Tensor, action: Tensor, like: Batch) -> Forecast:
        forecast: Forecast = self.model(
            like._replace(
                observation=observation,
                action=action,
                unencoded=None,
                is_logged=torch.zeros_like(like.is_logged),
            )
        )
        return forecast

    def _ask_greedy(self, observation: Tensor, forbidden: Tensor | None, like: Batch) -> Forecast:
        return self._ask(
            observation, self.planner.greedy(observation, forbidden, like.units)[OPTIMISTIC], like
        )

    def upkeep(self, batch: Batch) -> None:
        """The planner learns from the real step, and rollouts start from its states."""
        with torch.no_grad():
            step = self.model(batch).relabel()
            self._rollout_state.copy_(batch.observation)
            if batch.forbidden is not None:
                self._rollout_forbidden.copy_(batch.forbidden)
        self._train_planner(step._replace(extras=batch.extras.planner))

    def plan(self, batch: Batch, noise: RolloutNoise) -> None:
        """One imagined step. Each row follows one head, and may go back to its real state."""
        config, observation = self._settings, self._rollout_state.clone()
        forbidden = None if batch.forbidden is None else self._rollout_forbidden.clone()
        with torch.no_grad():
            greedy = _own_head(torch.stack(self.planner.greedy(observation, forbidden, batch.units), dim=1))
            is_random = noise.chances[0].view(-1, *[1] * (greedy.ndim - 1)) < config.model_random_actions
            action = torch.where(is_random, self.planner.uniform_actions(noise.actions, forbidden), greedy)
            step = self._ask(observation, action, batch._replace(forbidden=forbidden)).imagine(noise.model)
            goes_on = noise.chances[1] < (1 - 1 / config.model_rollout) * _own_head(step.discount)[:, None]
            self._rollout_state.copy_(
                torch.where(goes_on, _own_head(step.next_observation), batch.observation)
            )
            if step.next_forbidden is not None and batch.forbidden is not None:
                self._rollout_forbidden.copy_(torch.where(goes_on, step.next_forbidden, batch.forbidden))
        self._train_planner(step._replace(extras=noise.planner))

    def _train_planner(self, step: Batch) -> None:
        """Its Q learns in the plain model, and its D from how the optimistic one differs."""
        by_head = step.reward, step.next_observation, step.discount
        plain, optimistic = (Outcome(*(each[:, head] for each in by_head)) for head in (PLAIN, OPTIMISTIC))
        step = step._replace(**plain._asdict(), optimistic=optimistic)
        terms = self.planner.terms(step)
        self.planner_optimiser.ascend(-terms.mean_loss.sum())
        self.planner.regularise(terms, step)
        self.planner.upkeep(step)

    def ignore_features(self, ignored: Tensor) -> None:
        self.planner.ignore_features(ignored)

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:
        self.planner.prepare(choose, new_episode, new_round)

    def predictions(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Predictions, Any]:
        """Its densities give no chance to any one state, so it is judged as its planner's Q-function."""
        return self.planner.predictions(step, layer, view, carried)

    def acting_extras(self, experience: Experience, stream: int) -> Any:
        return (
            self.planner.acting_extras(experience, stream)
            if isinstance(self._actions, DiscreteActions)
            else None
        )

    def act(self, view: View) -> Tensor:
        """The greedy action of the rollouts, with no search beyond it and no noise."""
        return self.planner.greedy_action(view) if view.extras is None else self.planner.act(view)

    def start_values(self, view: View) -> StartValues:
        return self.planner.start_values(view)

    def action_values(self, view: View, actions: Tensor) -> tuple[Tensor, Tensor]:
        return self.planner.action_values(view, actions)

    def policy_network(self) -> MLP:
        return self.planner.policy_network()

    def observe(self, transition: Transition, step: int, as_batch: Callable[[], Batch]) -> None:
        @torch.no_grad()
        def log_likelihood() -> float:
            batch = as_batch()
            by_member = -self.model(batch).negative_log_likelihood()[:, 0, PLAIN]
            score = float(by_member.logsumexp(dim=0)) - math.log(len(by_member))
            return max(score, _LEAST_SCORE * batch.observation.shape[1])

        if self.model.calibrations.item():  # until its first update, the model has no units
            self.held_out.offer(log_likelihood)

    def measurements(self) -> dict[str, float]:
        return self.held_out.measurements()


def _own_head(by_head: Tensor) -> Tensor:
    """[batch, heads, ...] → [batch, ...]. The rows take the heads in turn."""
    rows = torch.arange(len(by_head), device=by_head.device)
    return by_head.flatten(end_dim=1).index_select(0, HEADS * rows + rows % HEADS)


def _unexplained_share(decoded: Tensor, pixels: Tensor) -> Tensor:
    """Makes the latent state keep what is in the image, even before any reward has shown what matters."""
    return (decoded - pixels).square().mean() / pixels.square().mean().clamp(min=1e-4)

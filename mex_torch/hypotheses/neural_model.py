"""The model-based hypothesis for continuous states: an ensemble, and a Q-function that plans inside it.

docs/model-based.md derives its V.
"""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from mex_torch.claims import Claims, Layer
from mex_torch.data.experience import Batch
from mex_torch.data.leverage import action_bins
from mex_torch.data.replay import Transition
from mex_torch.envs.actions import DiscreteActions
from mex_torch.hypotheses.base import Choose, Hypothesis, Spaces, StartValues, View
from mex_torch.hypotheses.bellman import HEADS, OPTIMISTIC, PLAIN
from mex_torch.hypotheses.ensemble import MEMBERS, Ensemble
from mex_torch.hypotheses.forecast import Forecast
from mex_torch.hypotheses.likelihood import HeldOutScore, confidence_radius
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.networks import MLP
from mex_torch.objective import Terms
from mex_torch.optimiser import Adam
from mex_torch.settings import Settings

_LEVERAGE_WEIGHT = 0.125  # gives rewards the optimism that the model-free term gives Q
_CONTINUOUS_ACTIONS = 3  # what an action space counts as in V's sum: the bins of one dimension
# Of L's prior, for each transition. Without it, V raises untried actions for nothing, and in many
# dimensions they never run out.
_PRIOR = 0.1
_LITERAL_STEPS = 8

# While data are scarce each transition changes the model much, and the planner has more to catch up on.
_MOST_PLANNING, _SCARCE_DATA = 15, 500
_HEAD_START = 200  # a model that takes over late is scheduled as if it had started with this many transitions
_MEAN_ROLLOUT = 8
_RANDOM_ACTION_SHARE = 0.5  # the planner must learn the worth of actions that it would not take
_HELD_OUT_EVERY = 5  # scoring one transition costs a tenth of an update
_LEAST_SCORE = -20.0  # for each feature. One feature's first change would otherwise swamp the curve


class NeuralModel(Hypothesis):
    def __init__(
        self, spaces: Spaces, settings: Settings, generator: torch.Generator, planner: QFunction
    ) -> None:
        self._actions = spaces.actions
        self._settings = settings
        self._generator = generator
        self.model = Ensemble(spaces, settings, generator).to(settings.device)
        pixels = spaces.observations.pixels
        self.decoder = MLP([spaces.features, pixels], 1, generator).to(settings.device) if pixels else None
        self.planner = planner
        self.planner_optimiser = Adam(planner.parameters(), settings.learning_rate)
        self.held_out = HeldOutScore(_HELD_OUT_EVERY)

    def parameters(self) -> Iterator[nn.Parameter]:
        return chain(self.model.parameters(), self.decoder.parameters() if self.decoder else ())

    def terms(self, batch: Batch) -> Terms:
        # Before the loss, so that a feature's first change cannot make that look like divergence.
        self.model.calibrate(batch)
        loss = self.model(batch).negative_log_likelihood().mean(dim=(0, 1)).sum()
        if self.decoder and batch.pixels is not None:
            loss = loss + _unexplained_share(self.decoder(batch.observation)[0], batch.pixels)

        # One uniform action at every second state stands in for the sum over all actions.
        probed = batch.observation[::2].detach()
        probes = self._ask(probed, self._uniform_actions(len(probed), None), batch)
        loss = loss + _PRIOR * probes.bend()
        if self._settings.value_term == "literal":
            value = self._start_value(batch)
        else:
            value = self._leverage_value(probes, batch.leverage[::2])
        return Terms(value[None], loss[None], batch.data_size)

    @torch.no_grad()
    def excess(self, batch: Batch) -> float:
        """The divergence is what the difference of the heads' losses estimates, without its noise."""
        return batch.data_size * self.model(batch).bend().item() / confidence_radius(batch)

    def _leverage_value(self, probes: Forecast, leverage: Tensor) -> Tensor:
        """`1/8 · Σ_data Σ_a u(s,a)·min(Q_f(s,a), bound)`, estimated from `probes`."""
        batch = probes.batch
        actions = self._actions.size if isinstance(self._actions, DiscreteActions) else _CONTINUOUS_ACTIONS
        leverage = leverage.gather(1, action_bins(batch.action)[:, None])[:, 0]
        return (
            _LEVERAGE_WEIGHT
            * batch.data_size
            * actions
            * (leverage * self._imagined_return(probes, 1)).mean()
        )

    def _start_value(self, batch: Batch) -> Tensor:
        starts, forbidden = batch.starts()
        return self._imagined_return(
            self._ask_greedy(starts.detach(), forbidden, batch), _LITERAL_STEPS
        ).mean()

    def _imagined_return(self, first: Forecast, steps: int) -> Tensor:
        """[batch]: Q_f(s, a), from `steps` steps of the optimistic model and then its planner's value."""
        step = first.imagine(self._generator)
        following = step.next_observation[:, OPTIMISTIC]
        if steps == 1:
            rest = self.planner.values(following, step.next_forbidden)[:, OPTIMISTIC].clamp(max=step.bound)
        else:
            rest = self._imagined_return(self._ask_greedy(following, step.next_forbidden, step), steps - 1)
        return (step.reward[:, OPTIMISTIC] + step.discount[:, OPTIMISTIC] * rest).clamp(max=step.bound)

    def _ask(self, observation: Tensor, action: Tensor, like: Batch) -> Forecast:
        forecast: Forecast = self.model(like._replace(observation=observation, action=action, pixels=None))
        return forecast

    def _ask_greedy(self, observation: Tensor, forbidden: Tensor | None, like: Batch) -> Forecast:
        return self._ask(observation, self.planner.greedy(observation, forbidden)[:, OPTIMISTIC], like)

    def upkeep(self, batch: Batch) -> None:
        for step in self._rollouts(batch):
            self.planner_optimiser.ascend(-self.planner.mean_loss(step).sum())
            self.planner.upkeep(step)

    @torch.no_grad()
    def _rollouts(self, batch: Batch) -> Iterator[Batch]:
        """The real step, then imagined ones from its states. Each row follows one head, and may restart."""
        yield self.model(batch).retell()
        observation, forbidden = batch.observation, batch.forbidden
        size = len(observation)
        own_head = torch.arange(size), torch.arange(size) % HEADS
        for _ in range(self._planning_steps(batch.data_size)):
            greedy = self.planner.greedy(observation, forbidden)[own_head]
            is_random = self._draw(size, *[1] * (greedy.ndim - 1)) < _RANDOM_ACTION_SHARE
            action = torch.where(is_random, self._uniform_actions(size, forbidden), greedy)
            step = self._ask(observation, action, batch._replace(forbidden=forbidden)).imagine(
                self._generator
            )
            yield step
            goes_on = self._draw(size, 1) < (1 - 1 / _MEAN_ROLLOUT) * step.discount[own_head][:, None]
            observation = torch.where(goes_on, step.next_observation[own_head], batch.observation)
            if step.next_forbidden is not None and batch.forbidden is not None:
                forbidden = torch.where(goes_on, step.next_forbidden, batch.forbidden)

    def _planning_steps(self, data_size: int) -> int:
        if self._settings.planning_steps != "auto":
            return self._settings.planning_steps
        learned = min(data_size, _HEAD_START + int(self.model.calibrations))
        return max(1, int(_MOST_PLANNING * min(1, _SCARCE_DATA / learned)))

    def _draw(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator).to(self._settings.device)

    def _uniform_actions(self, count: int, forbidden: Tensor | None) -> Tensor:
        draws = self._draw(count, self._actions.size)
        if not isinstance(self._actions, DiscreteActions):
            return 2 * draws - 1
        return (draws if forbidden is None else draws.masked_fill(forbidden, -1)).argmax(dim=1)

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:
        self.planner.prepare(choose, new_episode, new_round)

    def claims(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Claims, Any]:
        """Its densities give no chance to any one state, so it is judged as its planner's Q-function."""
        return self.planner.claims(step, layer, view, carried)

    def act(self, view: View) -> Tensor:
        """The greedy action of the rollouts, with no search beyond it."""
        return self.planner.greedy(view.features, view.forbidden)[0, OPTIMISTIC]

    def start_values(self, view: View) -> StartValues:
        return self.planner.start_values(view)

    def policy_network(self) -> MLP:
        return self.planner.policy_network()

    def observe(self, transition: Transition, as_batch: Callable[[], Batch]) -> None:
        def log_likelihood() -> float:
            batch = as_batch()
            by_member = -self.model(batch).negative_log_likelihood()[:, 0, PLAIN]
            score = float(by_member.logsumexp(dim=0)) - math.log(MEMBERS)
            return max(score, _LEAST_SCORE * batch.observation.shape[1])

        if self.model.calibrations:  # until its first update, the model has no units
            self.held_out.offer(log_likelihood)

    def measurements(self) -> dict[str, float]:
        return self.held_out.measurements()


def _unexplained_share(decoded: Tensor, pixels: Tensor) -> Tensor:
    """Makes the latent state keep what is in the image, even before any reward has shown what matters."""
    return (decoded - pixels).square().mean() / pixels.square().mean().clamp(min=1e-4)

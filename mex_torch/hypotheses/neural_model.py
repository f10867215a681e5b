"""The model-based hypothesis for continuous states: an ensemble, and a Q-function that plans inside it.

docs/model-based.md derives its V.
"""

import math
from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from mex_torch.data.experience import Batch
from mex_torch.data.leverage import action_bins
from mex_torch.data.replay import Transition
from mex_torch.envs.actions import DiscreteActions
from mex_torch.hypotheses.base import Hypothesis, Spaces, StartValues, View
from mex_torch.hypotheses.bellman import HEADS, OPTIMISTIC, PLAIN
from mex_torch.hypotheses.ensemble import MEMBERS, Ensemble
from mex_torch.hypotheses.likelihood import HeldOutScore
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.networks import MLP
from mex_torch.objective import Terms
from mex_torch.optimiser import Adam
from mex_torch.settings import Settings

_LEVERAGE_WEIGHT = 0.125  # gives rewards the optimism that the model-free term gives Q
_LITERAL_STEPS = 8

# While data are scarce each transition changes the model much, and the planner has more to catch up on.
_MOST_PLANNING, _LEAST_PLANNING, _SCARCE_DATA = 8, 2, 1_000
_MEAN_ROLLOUT = 3
_RANDOM_ACTION_SHARE = 0.5  # the planner must learn the worth of actions that it would not take
_DECODER_WEIGHT = 1.0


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
        self.held_out = HeldOutScore()

    def parameters(self) -> Iterator[nn.Parameter]:
        return chain(self.model.parameters(), self.decoder.parameters() if self.decoder else ())

    def terms(self, batch: Batch) -> Terms:
        # Before the loss, so that a feature's first change cannot make that look like divergence.
        self.model.calibrate(batch)
        loss = self.model.negative_log_likelihood(batch).mean(dim=(0, 1)).sum()
        if self.decoder and batch.pixels is not None:
            loss = loss + _DECODER_WEIGHT * _unexplained_share(
                self.decoder(batch.observation)[0], batch.pixels
            )
        return Terms(self._value(batch)[None], loss[None], batch.data_size)

    def _value(self, batch: Batch) -> Tensor:
        if self._settings.value_term == "literal":
            starts, forbidden = batch.starts()
            rows = self._rows(len(starts))
            starts, forbidden = starts[rows].detach(), None if forbidden is None else forbidden[rows]
            action = self.planner.greedy(starts, forbidden)[:, OPTIMISTIC]
            return self._imagined_return(starts, action, _LITERAL_STEPS, batch).mean()
        # One uniform action at each state stands in for the sum over all of them.
        rows = self._rows(len(batch.action))
        action = self._uniform_actions(len(rows), None)
        leverage = batch.leverage[rows, action_bins(action)] * batch.leverage.shape[1]
        q = self._imagined_return(batch.observation[rows].detach(), action, 1, batch)
        return _LEVERAGE_WEIGHT * batch.data_size * (leverage * q).mean()

    def _imagined_return(self, observation: Tensor, action: Tensor, steps: int, batch: Batch) -> Tensor:
        """[batch]: Q_f(s, a), from `steps` steps of the optimistic model and then its planner's value."""
        step = self.model.imagine(observation, action, batch)
        following = step.next_observation[:, OPTIMISTIC]
        if steps == 1:
            rest = self.planner.values(following, step.next_forbidden)[:, OPTIMISTIC].clamp(max=batch.bound)
        else:
            next_action = self.planner.greedy(following, step.next_forbidden)[:, OPTIMISTIC]
            rest = self._imagined_return(following, next_action, steps - 1, batch)
        return (step.reward[:, OPTIMISTIC] + step.discount[:, OPTIMISTIC] * rest).clamp(max=batch.bound)

    def upkeep(self, batch: Batch) -> None:
        for step in self._rollouts(batch):
            self.planner_optimiser.ascend(-self.planner.mean_loss(step).sum())
            self.planner.upkeep(step)

    @torch.no_grad()
    def _rollouts(self, batch: Batch) -> Iterator[Batch]:
        """Successive steps from the states of `batch`. Each row follows one head, and may restart."""
        rows = self._rows(len(batch.action))
        observation = start = batch.observation[rows]
        forbidden = start_forbidden = None if batch.forbidden is None else batch.forbidden[rows]
        index = torch.arange(len(rows), device=rows.device)
        own_head = index, index % HEADS
        for _ in range(self._planning_steps(batch.data_size)):
            greedy = self.planner.greedy(observation, forbidden)[own_head]
            is_random = self._draw(len(rows), *[1] * (greedy.ndim - 1)) < _RANDOM_ACTION_SHARE
            action = torch.where(is_random, self._uniform_actions(len(rows), forbidden), greedy)
            step = self.model.imagine(observation, action, batch)._replace(forbidden=forbidden)
            yield step
            goes_on = self._draw(len(rows), 1) < (1 - 1 / _MEAN_ROLLOUT) * step.discount[own_head][:, None]
            observation = torch.where(goes_on, step.next_observation[own_head], start)
            if step.next_forbidden is not None and start_forbidden is not None:
                forbidden = torch.where(goes_on, step.next_forbidden, start_forbidden)

    def _planning_steps(self, data_size: int) -> int:
        if self._settings.planning_steps != "auto":
            return self._settings.planning_steps
        return max(_LEAST_PLANNING, round(_MOST_PLANNING * min(1, _SCARCE_DATA / data_size)))

    def _rows(self, size: int) -> Tensor:
        """All of `size` rows, shuffled, and some twice if that gives each member an equal share."""
        rows = torch.randperm(MEMBERS * math.ceil(size / MEMBERS), generator=self._generator) % size
        return rows.to(self._settings.device)

    def _draw(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator).to(self._settings.device)

    def _uniform_actions(self, count: int, forbidden: Tensor | None) -> Tensor:
        draws = self._draw(count, self._actions.size)
        if not isinstance(self._actions, DiscreteActions):
            return 2 * draws - 1
        return (draws if forbidden is None else draws.masked_fill(forbidden, -1)).argmax(dim=1)

    def act(self, view: View) -> Tensor:
        return self.planner.act(view)

    def start_values(self, view: View) -> StartValues:
        return self.planner.start_values(view)

    def policy_network(self) -> MLP:
        return self.planner.policy_network()

    def observe(self, transition: Transition, as_batch: Callable[[], Batch]) -> None:
        if self.model.calibrations:  # until its first update, the model has no units
            by_member = -self.model.negative_log_likelihood(as_batch())[:, 0, PLAIN]
            self.held_out.update(by_member.logsumexp(dim=0).item() - math.log(MEMBERS))

    def measurements(self) -> dict[str, float]:
        return self.held_out.measurements()


def _unexplained_share(decoded: Tensor, pixels: Tensor) -> Tensor:
    """Makes the latent state keep what is in the image, even before any reward has shown what matters."""
    return (decoded - pixels).square().mean() / pixels.square().mean().clamp(min=1e-4)

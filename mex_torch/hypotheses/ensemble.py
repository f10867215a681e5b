"""Probabilistic networks for what follows an action: the next state, the reward and the episode's end.

Like a Q-network, the model has an optimistic and a plain head. Each is a whole model; V reads only the first.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from mex_torch.data.experience import Batch
from mex_torch.envs.actions import DiscreteActions
from mex_torch.hypotheses.base import Spaces
from mex_torch.hypotheses.bellman import HEADS, PLAIN
from mex_torch.hypotheses.likelihood import gaussian_loss, reward_deviation
from mex_torch.networks import MLP
from mex_torch.settings import Settings

MEMBERS = 4

# In units of a feature's typical change. With no floor, the features that are easiest to fit drown the rest.
_LOWEST_LOG_DEVIATION, _LOG_DEVIATION_RANGE = -3.0, 5.0
_SMALLEST_CHANGE = 1e-3
_CALIBRATION_WINDOW = 100
_LOGIT_GAIN = 4.0  # a chance of ending must get near zero quickly, or it cuts every horizon short
_STATE_LIMIT = 6.0  # real features stay within 4 of zero


class Outcome(NamedTuple):
    reward: Tensor  # [batch, heads]
    end_logit: Tensor  # [batch, heads]
    forbidden_logit: Tensor  # [batch, actions], in the next state


class Ensemble(nn.Module):
    """Each member is a Gaussian over the change of state. Rewards and ends have one network a head."""

    typical_change: Tensor
    calibrations: Tensor

    def __init__(self, spaces: Spaces, settings: Settings, generator: torch.Generator) -> None:
        super().__init__()
        self._actions = spaces.actions.size
        self._discount = settings.discount
        self._generator = generator
        widths = [spaces.features + self._actions, *settings.hidden]
        maskable = self._actions if isinstance(spaces.actions, DiscreteActions) else 0
        self.dynamics = MLP([*widths, 2 * HEADS * spaces.features], MEMBERS, generator)
        # Apart from the dynamics, whose sharp likelihood would leave them no say in a shared trunk.
        self.rewards = MLP([*widths, 1], HEADS, generator)
        self.ends = MLP([*widths, 1 + maskable], HEADS, generator)
        self.register_buffer("typical_change", torch.ones(spaces.features))
        self.register_buffer("calibrations", torch.zeros(()))

    @torch.no_grad()
    def calibrate(self, batch: Batch) -> None:
        """Follow how much each feature changes in a step, which is the unit of the dynamics' outputs."""
        self.calibrations += 1
        rate = 1 / self.calibrations.clamp(max=_CALIBRATION_WINDOW)
        square = (batch.next_observation - batch.observation).square().mean(dim=0)
        self.typical_change = (
            self.typical_change.square().lerp(square, rate).sqrt().clamp(min=_SMALLEST_CHANGE)
        )

    def negative_log_likelihood(self, batch: Batch) -> Tensor:
        """[members, batch, heads]. What follows the end of an episode is not predicted."""
        inputs = self._inputs(batch.observation, batch.action)
        outcome = self._outcome(inputs, batch)
        ended = (batch.discount == 0)[:, None]
        deviation = reward_deviation(batch.horizon)
        loss = gaussian_loss(
            ((outcome.reward - batch.reward[:, None]) / deviation).square(), math.log(deviation)
        )
        loss = loss + _bernoulli_loss(outcome.end_logit, ended)

        # No gradient goes to an image's encoder, which would be paid for making all states alike.
        mean, log_deviation = self._change(inputs.detach())
        change = (batch.next_observation - batch.observation.detach()) / self.typical_change
        squares = ((mean - change[:, None]) * (-log_deviation).exp()).square()
        next_loss = gaussian_loss(squares, log_deviation).sum(dim=-1) + self.typical_change.log().sum()
        if batch.next_forbidden is not None:
            mask_loss = _bernoulli_loss(outcome.forbidden_logit, batch.next_forbidden)
            next_loss = next_loss + mask_loss.sum(dim=1, keepdim=True)
        return loss + ~ended * next_loss

    def imagine(self, observation: Tensor, action: Tensor, like: Batch) -> Batch:
        """One step under each head, in the units of `like`, and differentiable in the weights.

        Each member serves an equal share of the rows, so their number must be a multiple of `MEMBERS`.
        """
        inputs = self._inputs(observation, action)
        outcome = self._outcome(inputs, like)
        mean, log_deviation = self._change(inputs.view(MEMBERS, -1, inputs.shape[-1]))
        noise = torch.randn(mean.shape, generator=self._generator).to(mean.device)
        change = torch.addcmul(mean, log_deviation.exp(), noise).flatten(end_dim=1)
        following = torch.addcmul(observation[:, None], change, self.typical_change)
        next_forbidden = None
        if like.forbidden is not None:
            # The likeliest action to be allowed always is, so that there is one.
            least = outcome.forbidden_logit.amin(dim=1, keepdim=True)
            next_forbidden = outcome.forbidden_logit > least.clamp(min=0)
        return like._replace(
            observation=observation,
            action=action,
            reward=outcome.reward.clamp(-1, like.bound).contiguous(),
            next_observation=following.clamp(-_STATE_LIMIT, _STATE_LIMIT),
            discount=(self._discount * (-outcome.end_logit).sigmoid()).contiguous(),
            next_forbidden=next_forbidden,
        )

    def _inputs(self, observation: Tensor, action: Tensor) -> Tensor:
        return torch.cat([observation, one_hot(action, self._actions) if action.ndim == 1 else action], dim=1)

    def _outcome(self, inputs: Tensor, batch: Batch) -> Outcome:
        # Fine enough for a step's share of a value unit, and the sinh reaches a whole one for sparse rewards.
        reward = self.rewards(inputs)[..., 0].T.sinh() / batch.horizon
        logits = _LOGIT_GAIN * self.ends(inputs)
        return Outcome(reward, logits[..., 0].T, logits[PLAIN, :, 1:])

    def _change(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and log deviation, each [members, batch, heads, features]."""
        mean, unbounded = self.dynamics(inputs).unflatten(-1, (2, HEADS, -1)).unbind(dim=2)
        return mean, _LOWEST_LOG_DEVIATION + _LOG_DEVIATION_RANGE * unbounded.sigmoid()


def _bernoulli_loss(logit: Tensor, happened: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(
        logit, happened.to(logit.dtype).expand_as(logit), reduction="none"
    )

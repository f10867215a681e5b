"""An ensemble's distribution over what follows a batch of actions: its likelihood, and samples from it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from mex_torch.data.experience import Batch
from mex_torch.hypotheses.bellman import OPTIMISTIC, PLAIN
from mex_torch.hypotheses.likelihood import gaussian_loss, reward_deviation

_STATE_LIMIT = 6.0  # real features stay within 4 of zero
_END_LOGIT_WEIGHT = 0.01  # the Fisher information of a logit, where one step in a hundred is the last


class Forecast(NamedTuple):
    batch: Batch  # what was asked
    discount: float
    typical_change: Tensor  # [features]: the unit of the next two
    change: Tensor  # [members, batch, heads, features]: the mean of next state − state
    log_deviation: Tensor  # [members, batch, heads, features]
    reward: Tensor  # [batch, heads], if the episode goes on
    last_reward: Tensor  # [batch, heads], if it ends. Often far larger, it would blur the other
    end_logit: Tensor  # [batch, heads]
    forbidden_logit: Callable[[Tensor], Tensor] | None  # [batch, actions], of any states

    def negative_log_likelihood(self) -> Tensor:
        """[members, batch, heads], of what really followed. Nothing is predicted past an episode's end."""
        batch = self.batch
        ended = (batch.discount == 0)[:, None]
        deviation = reward_deviation(batch.horizon)
        error = torch.where(ended, self.last_reward, self.reward) - batch.reward[:, None]
        loss = gaussian_loss((error / deviation).square(), math.log(deviation))
        loss = loss + _bernoulli_loss(self.end_logit, ended)

        change = (batch.next_observation - batch.observation.detach()) / self.typical_change
        squares = ((self.change - change[:, None]) * (-self.log_deviation).exp()).square()
        next_loss = gaussian_loss(squares, self.log_deviation).sum(dim=-1) + self.typical_change.log().sum()
        if self.forbidden_logit is not None and batch.next_forbidden is not None:
            mask_loss = _bernoulli_loss(self.forbidden_logit(batch.next_observation), batch.next_forbidden)
            next_loss = next_loss + mask_loss.sum(dim=1, keepdim=True)
        return loss + ~ended * next_loss

    def bend(self) -> Tensor:
        """[]: roughly the mean KL divergence of the optimistic head from the plain one, held still."""

        def gap(by_head: Tensor, axis: int = -1) -> Tensor:
            return by_head.select(axis, OPTIMISTIC) - by_head.select(axis, PLAIN).detach()

        precision = (-2 * self.log_deviation[:, :, PLAIN].detach()).exp()
        state = gap(self.change, 2).square() * precision + 2 * gap(self.log_deviation, 2).square()
        rewards = gap(self.reward).square() + gap(self.last_reward).square()
        outcome = rewards / reward_deviation(self.batch.horizon) ** 2
        outcome = outcome + _END_LOGIT_WEIGHT * gap(self.end_logit).square()
        return 0.5 * (state.sum(dim=-1).mean() + outcome.mean())

    def imagine(self, generator: torch.Generator) -> Batch:
        """One step under each head, from a random member. It is differentiable in the weights."""
        members, size = self.change.shape[:2]
        chosen = torch.randint(members, (size,), generator=generator), torch.arange(size)
        # The heads share their noise, so that one mask suits both of their next states.
        noise = torch.randn(size, 1, self.change.shape[-1], generator=generator).to(self.change.device)
        change = torch.addcmul(self.change[chosen], self.log_deviation[chosen].exp(), noise)
        following = torch.addcmul(self.batch.observation[:, None], change, self.typical_change)
        reward, discount = self._expected()
        next_forbidden = None
        if self.forbidden_logit is not None:
            logit = self.forbidden_logit(following[:, PLAIN])
            # The likeliest action to be allowed always is, so that there is one.
            next_forbidden = logit > logit.amin(dim=1, keepdim=True).clamp(min=0)
        return self.batch._replace(
            reward=reward.clamp(-1, self.batch.bound),
            next_observation=following.clamp(-_STATE_LIMIT, _STATE_LIMIT),
            discount=discount,
            next_forbidden=next_forbidden,
        )

    def retell(self) -> Batch:
        """The real step under each head: its prediction, plus the plain head's error as the noise."""
        batch = self.batch
        reward, discount = self._expected()

        def shifted(real: Tensor, predicted: Tensor) -> Tensor:
            return predicted + (real - predicted[:, PLAIN])[:, None]

        return batch._replace(
            reward=shifted(batch.reward, reward).clamp(-1, batch.bound),
            next_observation=shifted(batch.next_observation, self.change.mean(dim=0) * self.typical_change),
            discount=shifted(batch.discount, discount).clamp(0, self.discount),
        )

    def _expected(self) -> tuple[Tensor, Tensor]:
        """The mean reward, and the discount times the chance that the episode goes on."""
        goes_on = (-self.end_logit).sigmoid()
        return self.last_reward.lerp(self.reward, goes_on), self.discount * goes_on


def _bernoulli_loss(logit: Tensor, happened: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(
        logit, happened.to(logit.dtype).expand_as(logit), reduction="none"
    )

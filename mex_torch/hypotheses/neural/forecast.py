"""An ensemble's distribution over what follows a batch of actions: its likelihood, and samples from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from mex_torch.data.batch import Batch
from mex_torch.hypotheses.bellman import OPTIMISTIC, PLAIN
from mex_torch.hypotheses.likelihood import gaussian_loss, reward_deviation
from mex_torch.settings import Settings


class Draws(NamedTuple):
    """The noise of one imagined step."""

    member: Any  # [batch]: uniform among the ensemble's
    normal: Any  # [batch, 1, features]. The heads share it, so that one mask suits both of their next states


class Forecast(NamedTuple):
    """What each member and head predicts."""

    batch: Batch  # what was asked
    config: Settings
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
        deviation = reward_deviation(batch.units.horizon)
        predicted, limit = torch.where(ended, self.last_reward, self.reward), 4 * batch.data_size
        # Past one value unit it is the relative error that counts, with the same limit as a Q-network's.
        size = (1 + predicted.detach().square()).sqrt()
        shortfall = ((batch.reward[:, None] - predicted.detach()) / size).clamp(min=-limit).clamp(max=limit)
        error = (predicted - predicted.detach()) / size - shortfall
        loss = gaussian_loss((error / deviation).square(), deviation.log())
        loss = loss + _bernoulli_loss(self.end_logit, ended)

        change = (batch.next_observation - batch.observation.detach()) / self.typical_change
        squares = ((self.change - change[:, None]) * (-self.log_deviation).exp()).square()
        next_loss = gaussian_loss(squares, self.log_deviation).sum(dim=-1) + self.typical_change.log().sum()
        if self.forbidden_logit is not None and batch.next_forbidden is not None:
            mask_loss = _bernoulli_loss(self.forbidden_logit(batch.next_observation), batch.next_forbidden)
            next_loss = next_loss + mask_loss.sum(dim=1, keepdim=True)
        return loss + ~ended * next_loss

    def kl_to_plain(self) -> Tensor:
        """[]: roughly the mean KL divergence of the optimistic head from the plain one, held still."""

        def gap(by_head: Tensor, axis: int = -1) -> Tensor:
            return by_head.select(axis, OPTIMISTIC) - by_head.select(axis, PLAIN).detach()

        precision = (-2 * self.log_deviation[:, :, PLAIN].detach()).exp()
        state = gap(self.change, 2).square() * precision + 2 * gap(self.log_deviation, 2).square()
        rewards = sum(
            gap(each).square() / (1 + each[:, PLAIN].detach().square())
            for each in (self.reward, self.last_reward)
        )
        outcome = rewards / reward_deviation(self.batch.units.horizon) ** 2
        outcome = outcome + self.config.model_end_weight * gap(self.end_logit).square()
        return 0.5 * (state.sum(dim=-1).mean() + outcome.mean())

    def imagine(self, draws: Draws) -> Batch:
        """One step under each head, from a random member. It is differentiable in the weights."""
        chosen = draws.member.view(1, -1, 1, 1).expand_as(self.change[:1])
        mean, log_deviation = self.change.gather(0, chosen)[0], self.log_deviation.gather(0, chosen)[0]
        change, limit = torch.addcmul(mean, log_deviation.exp(), draws.normal), self.config.model_state_limit
        following = torch.addcmul(self.batch.observation[:, None], change, self.typical_change)
        reward, discount = self._expected()
        next_forbidden = None
        if self.forbidden_logit is not None:
            logit = self.forbidden_logit(following[:, PLAIN])
            # The likeliest action to be allowed always is, so that there is one.
            next_forbidden = logit > logit.amin(dim=1, keepdim=True).clamp(min=0)
        return self.batch._replace(
            reward=reward.clamp(min=self.batch.units.worst).clamp(max=self.batch.units.bound),
            next_observation=following.clamp(-limit, limit),
            discount=discount,
            next_forbidden=next_forbidden,
        )

    def relabel(self) -> Batch:
        """The real step under each head: its prediction, plus the plain head's error as the noise."""
        batch = self.batch
        reward, discount = self._expected()

        def shifted(real: Tensor, predicted: Tensor) -> Tensor:
            return predicted + (real - predicted[:, PLAIN])[:, None]

        return batch._replace(
            reward=shifted(batch.reward, reward).clamp(min=batch.units.worst).clamp(max=batch.units.bound),
            next_observation=shifted(batch.next_observation, self.change.mean(dim=0) * self.typical_change),
            discount=shifted(batch.discount, discount).clamp(0, self.config.discount),
        )

    def _expected(self) -> tuple[Tensor, Tensor]:
        """The mean reward, and the discount times the chance that the episode goes on."""
        goes_on = (-self.end_logit).sigmoid()
        return self.last_reward.lerp(self.reward, goes_on), self.config.discount * goes_on


def _bernoulli_loss(logit: Tensor, happened: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(
        logit, happened.to(logit.dtype).expand_as(logit), reduction="none"
    )

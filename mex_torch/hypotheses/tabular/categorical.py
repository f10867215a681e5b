"""A categorical model of a task with few states. docs/model-based.md explains its coordinates."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mex_torch.data.replay import Transition
from mex_torch.hypotheses.likelihood import gaussian_loss
from mex_torch.hypotheses.tabular.counts import END, Counts
from mex_torch.hypotheses.tabular.value_iteration import Mdp
from mex_torch.settings.constants import TableConfig

_LEAST_UNSEEN = 1e-3  # in visits. It keeps every likelihood finite


class Prediction(NamedTuple):
    """The model's distributions, for every state and action that the data have met."""

    log_probability: Tensor  # [outcomes]
    unseen: Tensor  # [states, actions]: the chance of a next state that has never followed this action
    unseen_value: Tensor  # []: what such a state is worth
    reward: Tensor  # [states, actions]


class Categorical(nn.Module):
    """Each action has a distribution over next states, and a Gaussian reward.

    The weights are measured from the maximum-likelihood fit, in standard errors. All zeros is that fit.
    """

    def __init__(self, counts: Counts, actions: int, config: TableConfig) -> None:
        super().__init__()
        self._counts, self.config = counts, config
        self.logits = nn.Parameter(torch.zeros(counts.max_outcomes))
        self.rewards = nn.Parameter(torch.zeros(counts.max_states, actions))
        self.unseen = nn.Parameter(torch.zeros(counts.max_states, actions))
        self.unseen_value = nn.Parameter(torch.zeros(()))

    def forward(self, unit: float, deviation: float, draw: "Draw | None" = None) -> Prediction:
        """`unit` is one value unit in the env's rewards, and `deviation` is the reward's, in value units."""
        count, pair, visits = self._counts["count"], self._counts["pair"], self._counts["visits"]
        states, config = len(visits), self.config
        shifts, rewards = self.logits[: len(count)], self.rewards[:states]
        if draw:
            shifts, rewards = shifts + draw.logits[: len(count)], rewards + draw.rewards[:states]
        logits = count.log() + config.table_gain * shifts / count.sqrt()
        total = visits.new_zeros(visits.numel()).index_add(0, pair, logits.exp())
        unseen_visits = _LEAST_UNSEEN + config.table_unseen_gain * self.unseen[:states].double()
        unseen = unseen_visits / (unseen_visits + visits)
        standard_error = deviation * visits.clamp(min=1).rsqrt() * (visits > 0)
        reward = self._counts["mean_reward"] / unit + config.table_gain * rewards * standard_error
        return Prediction(
            log_probability=logits + ((1 - unseen).take(pair) / total.take(pair)).log(),
            unseen=unseen,
            unseen_value=config.table_gain * self.unseen_value.double(),
            reward=reward + config.table_prior * config.table_gain * draw.rewards[:states] * (visits == 0)
            if draw
            else reward,
        )

    @torch.no_grad()
    def keep_in_bounds(self, bound: float) -> None:
        config = self.config
        limit = config.table_max_logit / config.table_gain
        self.logits[: len(self._counts["count"])].clamp_(-limit, limit)
        self.unseen.clamp_(min=0)
        self.unseen_value.clamp_(max=bound / config.table_gain)


class Draw(nn.Module):
    """Offsets that make a `Categorical` a draw from its posterior's Gaussian approximation.

    Its weights are in standard errors, so they are independent and alike. An untried action has only its
    prior.
    """

    logits: Tensor
    rewards: Tensor

    def __init__(self, model: Categorical, scale: float, generator: torch.Generator) -> None:
        super().__init__()
        self._deviation, self._generator = (
            scale * model.config.table_spread / model.config.table_gain,
            generator,
        )
        self.register_buffer("logits", torch.zeros_like(model.logits))
        self.register_buffer("rewards", torch.zeros_like(model.rewards))

    def renew(self, counts: Counts) -> None:
        for offsets in (self.logits[: len(counts["count"])], self.rewards[: len(counts["visits"])]):
            offsets.normal_(0, self._deviation, generator=self._generator)


def mean_loss(prediction: Prediction, counts: Counts, unit: float, deviation: float) -> Tensor:
    """The negative log-likelihood of all the data, exactly, divided by their number."""
    bias = prediction.reward - counts["mean_reward"] / unit
    squares = (counts["visits"] * bias.square()).sum() + counts["reward_scatter"].sum() / unit**2
    reward_loss = gaussian_loss(squares / (counts.size * deviation**2), math.log(deviation))
    return reward_loss - counts["count"] @ prediction.log_probability / counts.size


def excess_loss(prediction: Prediction, counts: Counts, unit: float, deviation: float) -> float:
    """`L(f) − min L`, in nats."""
    count, visits = counts["count"], counts["visits"]
    bias = (prediction.reward - counts["mean_reward"] / unit) / deviation
    divergence = count @ ((count / visits.take(counts["pair"])).log() - prediction.log_probability)
    return (divergence + (visits * bias.square()).sum() / 2).item()


def plain_log_likelihood(transition: Transition, counts: Counts, unit: float, deviation: float) -> float:
    """Of a transition that is not yet counted. The chance of the unseen is spread over all next states."""
    count, visits, mean_reward = counts.record_of(transition)
    probability = (count + _LEAST_UNSEEN / (len(counts.state_of) + 1)) / (visits + _LEAST_UNSEEN)
    error = torch.tensor((transition.reward - mean_reward) / (unit * deviation))
    return math.log(probability) - gaussian_loss(error.square(), math.log(deviation)).item()


def as_mdp(prediction: Prediction, counts: Counts, discount: float) -> Mdp:
    reward = prediction.reward + discount * prediction.unseen * prediction.unseen_value
    return _mdp(reward, counts.allowed(), prediction.log_probability.exp(), counts, discount)


def plain_mdp(counts: Counts, unit: float, discount: float) -> Mdp:
    """The maximum-likelihood fit. An untried action is worth the worst, so that a saved policy avoids it."""
    visits, reward = counts["visits"], counts["mean_reward"] / unit
    # No return seen is below one unit, but values run on past a time limit.
    worst = min(-1.0, reward.min().item() / (1 - discount)) if discount < 1 else -1.0
    reward = reward.masked_fill(visits == 0, worst)
    allowed = (visits > 0) | (visits == 0).all(dim=1, keepdim=True)
    return _mdp(reward, allowed, counts["count"] / visits.take(counts["pair"]), counts, discount)


def _mdp(reward: Tensor, allowed: Tensor, probability: Tensor, counts: Counts, discount: float) -> Mdp:
    following = counts["next_state"]
    return Mdp(
        reward, allowed, counts["pair"], following.clamp(min=0), discount * probability * (following != END)
    )

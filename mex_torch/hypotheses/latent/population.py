"""Latent-state models of several sizes, which are compared and started again.

Likelihood has many local maxima, and a model that has settled on few data seldom leaves its own when more
arrive. So the worst member is regularly replaced by a new one.
"""

import math

import torch
from torch import Tensor, nn

from mex_torch.hypotheses.latent.operators import LatentStates, Outline

_SIZE_RANGE = 8  # the largest model's size over the smallest's
_YOUTH, _YOUTH_SHARE = 256, 0.1  # a model is safe for that many updates, or that share of all so far
_YOUNG = 4  # the most models that are too young to be replaced
_AVERAGED_SHARE = 0.2  # of a model's life, over which its weights are averaged
_JUDGEMENT_RATE = 0.3  # of the moving average of a model's loss


class Population(nn.Module):
    ages: Tensor
    losses: Tensor  # L, in nats, less the best member's

    def __init__(self, model: LatentStates, penalty: float, generator: torch.Generator) -> None:
        """`penalty` is in nats for each state and action."""
        super().__init__()
        self.model = model
        self.average = model.frozen_copy()
        self._generator, self._penalty = generator, penalty
        self.register_buffer("ages", torch.zeros_like(model.sizes))
        self.register_buffer("losses", torch.full(model.sizes.shape, math.inf))

    def start(self, outline: Outline) -> None:
        for member, shrinking in enumerate(torch.linspace(0, 1, len(self.ages)).tolist()):
            self._restart(member, shrinking, outline)

    def replace_worst(self, updates: int, outline: Outline) -> None:
        """Restarts the worst member that is old enough, unless too many are still young."""
        youth = max(_YOUTH, _YOUTH_SHARE * updates)
        if self.ages.min() < youth / _YOUNG or self.ages.max() < youth:
            return
        worst = int(self.shortfalls.masked_fill(self.ages < youth, -math.inf).argmax())
        draw = torch.empty(()).uniform_(-0.5, 1, generator=self._generator).item()
        self._restart(worst, max(0, draw), outline)  # so one restart in three is at full size

    def _restart(self, member: int, shrinking: float, outline: Outline) -> None:
        """At full size if `shrinking` is 0, and at the least if it is 1."""
        size = min(max(2, round(self.model.size / _SIZE_RANGE**shrinking)), self.model.size)
        self.model.initialise(member, size, outline, self._generator)
        for name, tensor in self.model.state_dict().items():
            self.average.state_dict()[name][member] = tensor[member]
        self.ages[member], self.losses[member] = 0, math.inf

    @torch.no_grad()
    def grow_older(self) -> None:
        self.ages += 1
        rate = 1 / (1 + _AVERAGED_SHARE * self.ages)
        for average, weights in zip(self.average.weights, self.model.weights, strict=True):
            average.lerp_(weights, rate.view(-1, *[1] * (weights.ndim - 1)))

    def judge(self, mean_losses: Tensor, data_size: int) -> None:
        """`mean_losses` are those of `average`, on a fair sample of all the data."""
        latest = data_size * mean_losses + self.average.prior_loss()
        # Only differences count, and they are far steadier than the level, which moves with the sample.
        latest -= latest.min()
        is_settled = self.losses.isfinite() & (self.ages >= _YOUTH)
        self.losses = torch.where(is_settled, self.losses.lerp(latest, _JUDGEMENT_RATE), latest)

    @property
    def penalised(self) -> Tensor:
        return self.losses + self._penalty * self.model.actions * self.model.sizes

    @property
    def shortfalls(self) -> Tensor:
        """From the best, with the penalty or without, whichever is kinder.

        It is a large model that tells a rare state from a common one, and a small one that is saved.
        """
        both = (each - each.min() for each in (self.losses, self.penalised))
        return torch.minimum(*both).nan_to_num(0, math.inf)  # a lone member may be new, and not yet judged

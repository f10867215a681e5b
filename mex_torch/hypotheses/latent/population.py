"""Latent-state models of several sizes, which are compared and started again.

Likelihood has many local maxima, and a model that has settled on few data seldom leaves its own when more
arrive. So the worst members are replaced by new ones, at full size or near the best size so far.
"""

import math

import torch
from torch import Tensor, nn

from mex_torch.hypotheses.latent.operators import LatentStates, Outline

_GROUP = 8
OPTIMISTIC, PLAIN = slice(_GROUP), slice(_GROUP, None)
MEMBERS = 2 * _GROUP

_SIZE_RANGE = 8  # of the first members: the largest over the smallest
_YOUTH = 256  # the fewest updates that a member is given
_YOUTH_SHARE = 0.1  # of all the updates so far, if that is more
_YOUNG = 4  # members of a group at a time
_AVERAGED_SHARE = 0.2  # of a member's life
_JUDGEMENT_RATE = 0.3
_COPY_CHANCE = 0.5
_FULL_SIZE_CHANCE = 0.4  # a structure may pay off only once it is whole, as a lock's does
_SIZE_CHANGE = (-1.2, 1.5)  # in octaves
# In nats for each state and action. With none, the largest member would always win by fitting noise. With the
# heavy one alone, only small members would play, and they cannot hope for what they have no states for.
_PENALTY, _LIGHT_PENALTY = 5.0, 1.0


class Population(nn.Module):
    ages: Tensor
    losses: Tensor  # L, in nats, less the best member's

    def __init__(self, model: LatentStates, generator: torch.Generator) -> None:
        super().__init__()
        self.model = model
        self.average = model.frozen_copy()
        self._generator = generator
        self.register_buffer("ages", torch.zeros(MEMBERS, dtype=torch.long))
        self.register_buffer("losses", torch.full((MEMBERS,), math.inf))

    def start(self, outline: Outline) -> None:
        for member in range(MEMBERS):
            share = _SIZE_RANGE ** (member % _GROUP / (_GROUP - 1) - 1)
            self._restart(member, share * self.model.size, outline)

    def replace_worst(self, updates: int, outline: Outline) -> None:
        """In each group, if it is time."""
        youth = max(_YOUTH, _YOUTH_SHARE * updates)
        if self.ages.min() < youth / _YOUNG or self.ages.max() < youth:
            return
        best = int(self._penalised(_PENALTY).argmin())
        for group in (OPTIMISTIC, PLAIN):
            members = range(MEMBERS)[group]
            worst = members[self._shortfalls(group).masked_fill(self.ages[group] < youth, -math.inf).argmax()]
            # What one group has found, the other should not have to find again.
            if best not in members and self._draw() < _COPY_CHANCE:
                self._copy(best, worst)
            elif self._draw() < _FULL_SIZE_CHANCE:
                self._restart(worst, self.model.size, outline)
            else:
                self._restart(worst, 2 ** self._draw(*_SIZE_CHANGE) * int(self.model.sizes[best]), outline)

    def _draw(self, low: float = 0, high: float = 1) -> float:
        return torch.empty(()).uniform_(low, high, generator=self._generator).item()

    def _restart(self, member: int, size: float, outline: Outline) -> None:
        self.model.initialise(member, min(max(2, round(size)), self.model.size), outline, self._generator)
        self._copy(member, member)

    def _copy(self, source: int, member: int) -> None:
        for name, tensor in self.model.state_dict().items():
            tensor[member] = self.average.state_dict()[name][member] = tensor[source]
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

    def playing_losses(self) -> Tensor:
        """Of the optimistic members, with one penalty or the other at random."""
        return self._penalised(_PENALTY if self._draw() < 0.5 else _LIGHT_PENALTY)[OPTIMISTIC]

    def excess(self) -> float:
        """Of the best optimistic member over the best of all."""
        losses = self._penalised(_PENALTY)
        return (losses[OPTIMISTIC].min() - losses.min()).item()

    def plain_ranking(self) -> list[int]:
        """The plain members, from the best."""
        return (PLAIN.start + self._penalised(_PENALTY)[PLAIN].argsort(stable=True)).tolist()

    def _shortfalls(self, group: slice) -> Tensor:
        """From the group's best, by whichever penalty is kinder to each member."""
        heavy, light = (self._penalised(penalty)[group] for penalty in (_PENALTY, _LIGHT_PENALTY))
        return torch.minimum(heavy - heavy.min(), light - light.min())

    def _penalised(self, penalty: float) -> Tensor:
        return self.losses + penalty * self.model.actions * self.model.sizes

"""Latent-state models of several sizes, which are compared and started again.

Likelihood has many local maxima, and a model that has settled on few data seldom leaves its own when more
arrive. So the worst members are replaced by new ones, at full size or near the best size so far.
"""

import math

import torch
from torch import Tensor, nn

from mex_torch.hypotheses.latent.operators import LatentStates, Outline


class Population(nn.Module):
    """Two groups of models: the optimistic ones, which ascend V too, and then the plain ones."""

    ages: Tensor
    losses: Tensor  # L, in nats, less the best member's

    def __init__(self, model: LatentStates, generator: torch.Generator) -> None:
        super().__init__()
        self.model = model
        self.average = model.frozen_copy()
        self._generator, self._config = generator, model.config
        group = model.config.latent_members
        self.optimistic, self.plain, self._members = slice(group), slice(group, None), range(2 * group)
        self.register_buffer("ages", torch.zeros(2 * group, dtype=torch.long))
        self.register_buffer("losses", torch.full((2 * group,), math.inf))

    def start(self, outline: Outline) -> None:
        group = self._config.latent_members
        for member in self._members:
            share = self._config.latent_size_range ** ((member % group + 1 - group) / max(1, group - 1))
            self._restart(member, share * self.model.size, outline)

    def replace_worst(self, updates: int, outline: Outline) -> None:
        """In each group, if it is time."""
        config = self._config
        youth = max(config.latent_youth, config.latent_youth_share * updates)
        if self.ages.min() < youth / config.latent_young or self.ages.max() < youth:
            return
        best = int(self._penalised().argmin())
        for group in (self.optimistic, self.plain):
            members = self._members[group]
            worst = members[self._shortfalls(group).masked_fill(self.ages[group] < youth, -math.inf).argmax()]
            # What one group has found, the other should not have to find again.
            if best not in members and self._draw() < config.latent_copy_chance:
                self._copy(best, worst)
            elif self._draw() < config.latent_full_size_chance:
                self._restart(worst, self.model.size, outline)
            else:
                octaves = self._draw(-config.latent_shrinking, config.latent_growth)
                self._restart(worst, 2**octaves * int(self.model.sizes[best]), outline)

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
        rate = 1 / (1 + self._config.latent_averaged_share * self.ages)
        for average, weights in zip(self.average.weights, self.model.weights, strict=True):
            average.lerp_(weights, rate.view(-1, *[1] * (weights.ndim - 1)))

    def judge(self, mean_losses: Tensor, data_size: int) -> None:
        """`mean_losses` are those of `average`, on a fair sample of all the data."""
        latest = data_size * mean_losses + self.average.prior_loss()
        # Only differences count, and they are far steadier than the level, which moves with the sample.
        latest -= latest.min()
        is_settled = self.losses.isfinite() & (self.ages >= self._config.latent_youth)
        self.losses = torch.where(
            is_settled, self.losses.lerp(latest, self._config.latent_judgement_rate), latest
        )

    def playing_losses(self) -> Tensor:
        """Of the optimistic members, with one penalty or the other at random."""
        return self._penalised(lightly=self._draw() >= 0.5)[self.optimistic]

    def excess(self) -> float:
        """Of the best optimistic member over the best of all."""
        losses = self._penalised()
        return (losses[self.optimistic].min() - losses.min()).item()

    def plain_ranking(self) -> list[int]:
        """The plain members, from the best."""
        return (self.plain.start + self._penalised()[self.plain].argsort(stable=True)).tolist()

    def _shortfalls(self, group: slice) -> Tensor:
        """From the group's best, by whichever penalty is kinder to each member."""
        heavy, light = self._penalised()[group], self._penalised(lightly=True)[group]
        return torch.minimum(heavy - heavy.min(), light - light.min())

    def _penalised(self, lightly: bool = False) -> Tensor:
        penalty = self._config.latent_light_penalty if lightly else self._config.latent_penalty
        return self.losses + penalty * self.model.actions * self.model.sizes

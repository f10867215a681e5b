"""Q-networks as approximate posterior draws: each member has a random prior function and its own bootstrap
of the data (Osband, Aslanides and Cassirer, arXiv 1806.03335)."""

import math

import torch
from torch import Tensor, nn

from mex_torch.data.batch import Batch
from mex_torch.hypotheses.base import Choose
from mex_torch.networks.mlp import MaskedMLP
from mex_torch.objective import Terms
from mex_torch.settings import Settings

_MASKS = 4_093  # a prime, so that no episode length lines up with it


class WithPrior(MaskedMLP):
    """An MLP plus a fixed random function, which it learns to cancel where there are data."""

    frequencies: Tensor
    phases: Tensor
    amplitudes: Tensor

    def __init__(self, sizes: list[int], settings: Settings, generator: torch.Generator) -> None:
        super().__init__(sizes, settings.members, generator, settings)
        shapes = {
            "frequencies": (sizes[0], settings.prior_waves),
            "phases": (1, settings.prior_waves),
            "amplitudes": (settings.prior_waves, sizes[-1]),
        }
        for name, shape in shapes.items():
            draws = torch.randn(settings.members, *shape, generator=generator)
            self.register_buffer(name, draws)
        self.frequencies *= settings.prior_frequency
        self.phases *= math.tau
        self.amplitudes *= (
            settings.prior_scale * settings.prior_deviation * math.sqrt(2 / settings.prior_waves)
        )

    def forward(self, inputs: Tensor, columns: Tensor | None = None) -> Tensor:
        # Kept within the unit ball, or the prior would get rougher with each further feature.
        bounded = inputs * (1 + inputs.square().sum(dim=-1, keepdim=True)).rsqrt()
        waves = torch.baddbmm(self.phases, bounded.expand(self.members, -1, -1), self.frequencies).cos()
        prior = waves @ self.amplitudes
        prior = prior if columns is None else prior.gather(2, columns.expand(self.members, -1, -1))
        return super().forward(inputs, columns) + prior


def optimism_network(sizes: list[int], settings: Settings, generator: torch.Generator) -> MaskedMLP:
    """D, for each member."""
    if settings.prior_scale:
        return WithPrior(sizes, settings, generator).to(settings.device)
    return MaskedMLP(sizes, settings.members, generator, settings).to(settings.device)


class Members(nn.Module):
    """Which member plays, and how much each transition counts for each: twice, or not at all."""

    masks: Tensor
    playing: Tensor

    def __init__(self, settings: Settings, generator: torch.Generator) -> None:
        super().__init__()
        self.register_buffer("playing", torch.zeros(1, dtype=torch.long, device=settings.device))
        masks = 2.0 * torch.randint(2, (settings.members, _MASKS), generator=generator)
        self.register_buffer("masks", masks.to(settings.device))

    def weights(self, batch: Batch) -> Tensor:
        """[members, batch]."""
        return self.masks.index_select(1, batch.slot % _MASKS)

    def draw(self, choose: Choose) -> None:
        """V and L have already shaped each member, so they all stand equal."""
        equal = torch.zeros(len(self.masks))
        self.playing.fill_(choose(Terms(equal, equal, 1), 1.0))

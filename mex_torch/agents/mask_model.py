"""A guess at the env's action mask, for callers of `predict` that pass none.

Forbidden actions are never tried, so their values mean nothing, and a policy must not follow them.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from mex_torch.networks import MLP
from mex_torch.networks.optimiser import Adam
from mex_torch.saving import Saved
from mex_torch.settings import Settings


class MaskModel(Saved):
    """A classifier that gives the log-odds that each action is forbidden."""

    saved = ("network", "_optimiser")

    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        self.network = MLP([features, *settings.hidden, actions], 1, generator, settings).to(settings.device)
        self._optimiser = Adam(self.network.parameters(), settings.mask_learning_rate, settings)

    def fit(self, observation: Tensor, forbidden: Tensor, options: Tensor | None) -> None:
        """With `options`, `forbidden` marks their padding, and every action that they lack is forbidden."""
        log_odds, forbidden = self.network(observation)[0], forbidden.float()
        if options is not None:
            forbidden = torch.ones_like(log_odds).scatter_add(1, options, forbidden - 1)
        self._optimiser.ascend(-binary_cross_entropy_with_logits(log_odds, forbidden))

"""Optimistic posterior sampling: a draw from `p⁰(f)·exp(w·V_f − η·L(f))`, with p⁰ uniform on the members.

Gradient steps take each member to a mode. It is their random priors that make them approximate draws.
"""

import math

import torch

from mex_torch.objective import Terms, objective
from mex_torch.rules.base import Rule


class Sample(Rule):
    """Its η is `eta / value_weight`, and the member that plays is drawn."""

    draws = True
    own_settings = (
        *("value_weight", "members", "prior_scale", "prior_waves", "prior_frequency", "prior_deviation"),
        *("table_spread", "table_prior", "table_redraw_every"),
    )

    @property
    def eta(self) -> float:
        weight = self._settings.value_weight
        return self._settings.eta / weight if weight else math.inf

    @property
    def temperature(self) -> float:
        """An infinite η stands for w = 0, and leaves the posterior as wide as it is by default."""
        return 1 / self._settings.eta or 1.0

    def choose(self, terms: Terms, radius: float) -> int:
        log_density = objective(terms, self.eta) * terms.data_size / self.temperature
        return int(torch.multinomial(log_density.softmax(dim=0), 1, generator=self._generator))

"""The confidence-set rule: `argmax V_f` subject to `L(f) − min L ≤ β`."""

import math
from collections.abc import Callable

from mex_torch.objective import Terms
from mex_torch.rules.base import Rule
from mex_torch.settings.constants import RuleConfig


class Constrain(Rule):
    """Its η is the constraint's Lagrange multiplier."""

    saved = ("_log_multiplier", "_excess", "_updates")

    constrains = True
    own_settings = ("radius", "table_radius_share", *RuleConfig.model_fields)
    _log_multiplier = _excess = 0.0
    _updates = 0

    @property
    def _beta(self) -> float:
        """In the class's radii."""
        return self._settings.radius / self._settings.eta

    @property
    def eta(self) -> float:
        return math.exp(self._log_multiplier) if self._beta else math.inf

    def adapt(self, excess: Callable[[], float]) -> None:
        config = self._settings
        if self._beta and self._updates % config.ucb_every == 0:
            self._excess += config.ucb_smoothing * (excess() / self._beta - self._excess)
            moved = self._log_multiplier + config.ucb_rate * min(max(self._excess - 1, -1), 1)
            # Bounded values may leave the constraint slack, and a network's noise may keep it from holding.
            self._log_multiplier = min(max(moved, -math.log(config.ucb_limit)), math.log(config.ucb_limit))
        self._updates += 1

    def choose(self, terms: Terms, radius: float) -> int:
        if not self._beta:
            return int(terms.mean_loss.argmin())  # V may not even break a tie
        excess = (terms.mean_loss - terms.mean_loss.min()) * terms.data_size
        return int(terms.value.where(excess <= self._beta * radius, -math.inf).argmax())

    def measurements(self) -> dict[str, float]:
        return {"rule/multiplier": self.eta, "rule/excess": self._excess} if self._beta else {}

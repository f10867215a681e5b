"""The confidence-set rule: `argmax V_f` subject to `L(f) − min L ≤ β`."""

import math
from collections.abc import Callable

from mex_torch.objective import Terms
from mex_torch.rules.base import Rule
from mex_torch.storage import State

_SMOOTHING = 0.1  # one batch says little about a sum over all data
_RATE = 0.01  # the most that the multiplier's logarithm moves at a time
_EVERY = 2  # updates
# Values are bounded, so the constraint may be slack, and a network's noise may keep it from ever holding.
_LOG_LIMIT = math.log(30)


class Constrain(Rule):
    """Its η is the constraint's Lagrange multiplier."""

    is_steady = False
    _log_multiplier = _excess = 0.0
    _updates = 0

    @property
    def _beta(self) -> float:
        """In the class's radii."""
        return self._settings.radius / self._settings.eta

    @property
    def eta(self) -> float:
        return math.exp(self._log_multiplier) if self._beta else math.inf

    def step(self, terms: Terms, excess: Callable[[], float]) -> None:
        if self._beta and self._updates % _EVERY == 0:
            self._excess += _SMOOTHING * (excess() / self._beta - self._excess)
            moved = self._log_multiplier + _RATE * min(max(self._excess - 1, -1), 1)
            self._log_multiplier = min(max(moved, -_LOG_LIMIT), _LOG_LIMIT)
        self._updates += 1
        super().step(terms, excess)

    def choose(self, terms: Terms, radius: float) -> int:
        if not self._beta:
            return int(terms.mean_loss.argmin())  # V may not even break a tie
        excess = (terms.mean_loss - terms.mean_loss.min()) * terms.data_size
        return int(terms.value.where(excess <= self._beta * radius, -math.inf).argmax())

    def measurements(self) -> dict[str, float]:
        return {"rule/multiplier": self.eta, "rule/excess": self._excess} if self._beta else {}

    def state_dict(self) -> State:
        return super().state_dict() | {"constraint": [self._log_multiplier, self._excess, self._updates]}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._log_multiplier, self._excess, self._updates = state["constraint"]

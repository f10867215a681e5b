"""The MEX rule: `argmax V_f − η·L(f)`."""

from mex_torch.objective import Terms, objective
from mex_torch.rules.base import Rule


class Maximize(Rule):
    """Its η is the setting, and the member with the highest objective plays."""

    @property
    def eta(self) -> float:
        return self._settings.eta

    def choose(self, terms: Terms, radius: float) -> int:
        return int(objective(terms, self.eta).argmax())

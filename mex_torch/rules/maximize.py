"""The MEX rule: gradient ascent on `V_f − η·L(f)`."""

from collections.abc import Iterable

from torch import nn

from mex_torch.objective import Terms, objective
from mex_torch.optimiser import Adam
from mex_torch.settings import Settings
from mex_torch.storage import State


class Maximize:
    def __init__(self, parameters: Iterable[nn.Parameter], settings: Settings) -> None:
        self._eta = settings.eta
        self._optimiser = Adam(parameters, settings.learning_rate)

    def step(self, terms: Terms) -> None:
        self._optimiser.ascend(objective(terms, self._eta).sum())

    def choose(self, terms: Terms) -> int:
        """The member to play."""
        return int(objective(terms, self._eta).argmax())

    def state_dict(self) -> State:
        return self._optimiser.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._optimiser.load_state_dict(state)

"""What a rule must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch
from torch import nn

from mex_torch.objective import Terms, objective
from mex_torch.optimiser import Adam
from mex_torch.settings import Settings
from mex_torch.storage import State


class Rule(ABC):
    """Each ascends `V − η·L`. They differ in where that η comes from, and in which member plays."""

    draws = False  # whether it needs hypotheses that differ at random, as a posterior's draws do
    is_steady = True  # whether `step` does the same to every batch, so that it may be replayed

    def __init__(
        self, parameters: Iterable[nn.Parameter], settings: Settings, generator: torch.Generator
    ) -> None:
        self._settings = settings
        self._generator = generator
        self._optimiser = Adam(parameters, settings.learning_rate)

    @property
    @abstractmethod
    def eta(self) -> float:
        """The weight of L, relative to V's."""

    @property
    def temperature(self) -> float:
        """Of a minimum over hypotheses inside L. Zero is the plain minimum."""
        return 0.0

    def step(self, terms: Terms, excess: Callable[[], float]) -> None:
        """`excess` gives `L(f) − min L`, in the class's radii. It has a cost."""
        self._optimiser.ascend(objective(terms, self.eta).sum())

    @abstractmethod
    def choose(self, terms: Terms, radius: float) -> int:
        """The member to play. L is comparable between members, and `radius` is the class's β for it."""

    def measurements(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> State:
        return self._optimiser.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._optimiser.load_state_dict(state)

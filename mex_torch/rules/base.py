"""What a rule must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch

from mex_torch.objective import Terms
from mex_torch.saving import Saved
from mex_torch.settings import Settings


class Rule(ABC, Saved):
    """Every rule ascends `V − η·L`. Rules differ in where η comes from, and in which member plays."""

    draws = False  # whether it needs hypotheses that differ at random, as a posterior's draws do
    constrains = False  # whether it asks for `excess`
    own_settings: ClassVar[tuple[str, ...]] = ()  # that only this rule reads

    def __init__(self, settings: Settings, generator: torch.Generator) -> None:
        self._settings = settings
        self._generator = generator

    @property
    @abstractmethod
    def eta(self) -> float:
        """The weight of L, relative to V's."""

    @property
    def temperature(self) -> float:
        """Of a minimum over hypotheses inside L. Zero is the plain minimum."""
        return 0.0

    def adapt(self, excess: Callable[[], float]) -> None:
        """Comes before each update. `excess` gives `L(f) − min L`, in the class's radii, and has a cost."""

    @abstractmethod
    def choose(self, terms: Terms, radius: float) -> int:
        """The member to play. L is comparable between members, and `radius` is the class's β for it."""

    def measurements(self) -> dict[str, float]:
        return {}

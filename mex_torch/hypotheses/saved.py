"""The part of a saved policy that a hypothesis class supplies. Each family defines its own kind."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

import numpy as np
from torch import Tensor, nn

from mex_torch.networks import MLP
from mex_torch.storage import State

KINDS: dict[str, type["SavedNetwork"]] = {}


class SavedNetwork(ABC):
    """A frozen map from observations to action values, or to continuous actions before their tanh.

    A subclass registers itself under its `kind`, which is its key in a policy file.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind, KINDS[kind] = kind, cls

    @property
    def memory_size(self) -> int:
        """The width of its recurrent state, or 0."""
        return 0

    def modules(self) -> list[nn.Module]:
        """Its networks, if `step` is nothing but those. It can then be exported."""
        return []

    @abstractmethod
    def step(
        self, records: np.ndarray, features: Tensor, previous: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[batch, outputs], and the next recurrent state. `previous` is the encoded previous action."""

    @abstractmethod
    def state_dict(self) -> State: ...

    @classmethod
    @abstractmethod
    def from_state_dict(cls, state: State) -> Self: ...


class FeedForward(SavedNetwork, kind="network"):
    """An MLP on the observation's features."""

    def __init__(self, network: MLP) -> None:
        self._network, self.outputs = network, network.without_torch()

    def modules(self) -> list[nn.Module]:
        return [self._network]

    def step(
        self, records: np.ndarray, features: Tensor, previous: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._network(features)[0], memory

    def state_dict(self) -> State:
        return dict(self._network.state_dict())

    @classmethod
    def from_state_dict(cls, state: State) -> Self:
        return cls(MLP.from_state_dict(state))

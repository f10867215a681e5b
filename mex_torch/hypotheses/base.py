"""What a hypothesis class must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from mex_torch.data.experience import Batch
from mex_torch.networks import MLP
from mex_torch.objective import Terms
from mex_torch.optimiser import Adam
from mex_torch.storage import State


class StartValues(NamedTuple):
    optimistic: float  # V_f
    plain: float  # the value of a hypothesis fitted to the same data by L alone


class Hypothesis(ABC):
    """A trainable `f`. It works in normalised features and value units, as `Batch` gives them."""

    @abstractmethod
    def parameters(self) -> Iterator[nn.Parameter]:
        """The weights that a rule moves."""

    @abstractmethod
    def terms(self, batch: Batch) -> Terms:
        """V and L on `batch`, differentiable in `parameters`."""

    @abstractmethod
    def upkeep(self, batch: Batch) -> None:
        """Whatever follows a rule's step, such as moving a target network or training an actor."""

    @abstractmethod
    def act(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        """π_f at one observation, [1, features], among the actions that are not `forbidden`, [1, actions]."""

    @abstractmethod
    def start_values(self, observation: Tensor, forbidden: Tensor | None) -> StartValues:
        """The return predicted from one observation; the arguments are those of `act`."""

    @abstractmethod
    def policy_network(self) -> MLP:
        """The network to evaluate and save: action values, or actions before their tanh."""

    def state_dict(self) -> State:
        return {name: part.state_dict() for name, part in self._trained_parts().items()}

    def load_state_dict(self, state: State) -> None:
        for name, part in self._trained_parts().items():
            part.load_state_dict(state[name])

    def _trained_parts(self) -> dict[str, nn.Module | Adam]:
        return {name: part for name, part in vars(self).items() if isinstance(part, nn.Module | Adam)}

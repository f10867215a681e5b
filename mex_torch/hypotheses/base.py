"""What a hypothesis class must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from mex_torch.claims import Claims, Layer
from mex_torch.data.experience import Batch
from mex_torch.data.replay import Transition
from mex_torch.envs.actions import Actions
from mex_torch.envs.observations import Observations
from mex_torch.errors import MexError
from mex_torch.objective import Terms
from mex_torch.optimiser import Adam
from mex_torch.policy import PolicyNetwork
from mex_torch.storage import State


class Spaces(NamedTuple):
    """All that a class is told about a task."""

    observations: Observations
    features: int  # the size of an observation once its images are encoded
    actions: Actions
    time_limit: int | None = None  # the most steps in an episode, if that is known


class View(NamedTuple):
    """One observation. For `claims`, it has a row for each situation."""

    record: np.ndarray  # as the env gave it, for classes that tell observations apart exactly
    features: Tensor  # [1, features]
    forbidden: Tensor | None  # [1, actions]
    unit: float  # one value unit, in the env's rewards
    horizon: float = 1.0


class StartValues(NamedTuple):
    optimistic: float  # V_f
    plain: float  # the value of a hypothesis fitted to the same data by L alone


# A rule's choice among members, given their V and L and the β that suits that L.
Choose = Callable[[Terms, float], int]


class Hypothesis(ABC):
    """A trainable `f`. It works in normalised features and value units, as `Batch` gives them."""

    has_memory = False  # if so, its batches come with `windows`
    needs_finite_spaces = (
        False  # if so, it may refuse any other; the conformance tests allow no other refusal
    )
    bootstraps = True  # whether its values run on past a time limit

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
    def act(self, view: View) -> Tensor:
        """π_f, among the actions that are not forbidden."""

    @abstractmethod
    def start_values(self, view: View) -> StartValues:
        """The return predicted from one observation."""

    @abstractmethod
    def policy_network(self) -> PolicyNetwork:
        """What to evaluate and save: action values, or actions before their tanh."""

    def observe(self, transition: Transition, as_batch: Callable[[], Batch]) -> None:  # noqa: B027
        """Shown each transition before any update has used it."""

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:  # noqa: B027
        """Follows each transition's updates, and so comes before each action.

        A round is one episode, or the several that are to be played by one member.
        """

    def update_path(self) -> Hashable | None:
        """A name for the branches that the next `terms` and `upkeep` will take, if they may be replayed.

        They may if all that changes from one update to the next is in tensors, or is `fresh`. So may `act`.
        It counts only in the class that defines it, and not in a subclass.
        """
        return None

    def excess(self, batch: Batch) -> float:
        """`L(f) − min L`, divided by the β that suits this class. It follows `terms`, on the same batch."""
        raise MexError(f"{type(self).__name__} does not define `excess`, which ucb needs. Use mex or ps.")

    def claims(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Claims, Any]:
        """What the playing member believes of `layer`, and whatever it wants back with the next one."""
        raise MexError(f"{type(self).__name__} does not define `claims`, which --measure needs.")

    def suits_data(self) -> bool:
        """False once the data have ruled out this form of hypothesis."""
        return True

    def successor(self) -> "Hypothesis":
        """A new hypothesis of another form, to train in place of one that does not suit the data."""
        raise NotImplementedError

    def measurements(self) -> dict[str, float]:
        """Its own curves for TensorBoard, by tag."""
        return {}

    def state_dict(self) -> State:
        return {name: part.state_dict() for name, part in self._trained_parts().items()}

    def load_state_dict(self, state: State) -> None:
        for name, part in self._trained_parts().items():
            part.load_state_dict(state[name])

    def _trained_parts(self) -> dict[str, "nn.Module | Adam | Hypothesis"]:
        kinds = nn.Module | Adam | Hypothesis
        return {name: part for name, part in vars(self).items() if isinstance(part, kinds)}

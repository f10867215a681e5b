"""What a hypothesis class must provide. `optional.py` has what it may."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from mex_torch.data.batch import Batch, Units
from mex_torch.data.replay import Transition
from mex_torch.experience import Experience
from mex_torch.hypotheses.saved import SavedNetwork
from mex_torch.networks import MLP
from mex_torch.networks.optimiser import Adam
from mex_torch.objective import Terms
from mex_torch.spaces.actions import Actions
from mex_torch.spaces.observations import Observations
from mex_torch.storage import State


class Spaces(NamedTuple):
    """All that a class is told about a task."""

    observations: Observations
    features: int  # the size of an observation once it is encoded
    actions: Actions
    time_limit: int | None = None  # the most steps in an episode, if that is known
    encoder: nn.Module | None = None  # the user's own, in place of ours


class View(NamedTuple):
    """One observation. For `predictions`, it has a row for each situation."""

    record: np.ndarray  # as the env gave it, for classes that tell observations apart exactly
    features: Tensor  # [1, features]
    forbidden: Tensor | None  # [1, actions]
    units: Units
    is_plain: Any = False  # whether this episode is to be played without optimism, if the class can
    step: int = 0  # within its episode
    memory: Tensor | None = None  # what `remember` gave at the step before
    extras: Any = None  # what `acting_extras` gave


class StartValues(NamedTuple):
    """The return that is predicted from an episode's first observation."""

    optimistic: float  # V_f
    plain: float  # by a hypothesis that is fitted to the same data by L alone


# A rule's choice among members, given their V and L and the β that suits that L.
Choose = Callable[[Terms, float], int]


class Hypothesis(ABC):
    """A trainable `f`. It works in normalised features and value units, as `Batch` gives them."""

    defaults: ClassVar[dict[str, Any]] = {}  # settings for which it has defaults of its own
    own_settings: ClassVar[tuple[str, ...]] = ()  # settings that it reads, and that some classes do not
    has_memory = False  # if so, its batches come with `windows`, and it defines `remember`
    needs_finite_spaces = False  # if so, it may refuse any other space
    can_be_inherited = True  # whether a new run can start from its weights, without its data
    bootstraps = True  # whether its values run on past a time limit
    plans_by_step = False  # if so, it need not be shown the step when regret is measured
    has_robust_units = False  # if so, its units follow recent returns, and rewards may be far larger
    adapts_update_rate = False  # if so, `update_rate` and `full_rate_steps` set its updates a step
    learns_in_bursts = True  # otherwise each step's updates come before the next action
    # Whether `calibrate`, `terms`, `regularise`, `upkeep`, `plan`, `excess`, `act` and `remember` read and
    # change only tensors, whose shapes recur. They can then be compiled. A subclass does not inherit it.
    is_pure = False
    updates_worth_compiling = 5_000  # fewer would take less time than a first build

    @abstractmethod
    def parameters(self) -> Iterator[nn.Parameter]:
        """The weights that ascend `V − η·L`."""

    @abstractmethod
    def terms(self, batch: Batch) -> Terms:
        """V and L on `batch`, differentiable in `parameters`. It has no side effects."""

    @abstractmethod
    def upkeep(self, batch: Batch) -> None:
        """Whatever follows the gradient step, such as moving a target network or training an actor."""

    @abstractmethod
    def act(self, view: View) -> Tensor:
        """π_f, among the actions that are not forbidden."""

    @abstractmethod
    def start_values(self, view: View) -> StartValues: ...

    @abstractmethod
    def policy_network(self) -> MLP | SavedNetwork:
        """What to evaluate and save: action values, or actions before their tanh."""

    def sample(self, experience: Experience, count: int) -> Iterable[Batch]:
        """The next `count` updates' batches, as arrays. Counters, and draws from its `rng`, belong here."""
        return experience.batches(count)

    def calibrate(self, batch: Batch) -> None:  # noqa: B027
        """Updates any scale that `terms` must have from this very batch."""

    def regularise(self, terms: Terms, batch: Batch) -> None:  # noqa: B027
        """The step of a prior, which follows that of the gradient."""

    def ignore_features(self, ignored: Tensor) -> None:  # noqa: B027
        """`ignored` marks those of the leading features that no action affects."""

    def acting_extras(self, experience: Experience, stream: int) -> Any:
        """Arrays for the next `act` in that stream, such as random draws from the experience's `rng`."""
        return None

    def observe(self, transition: Transition, step: int, as_batch: Callable[[], Batch]) -> None:  # noqa: B027
        """Shown each transition, and its step in its episode, before any update has used it."""

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:  # noqa: B027
        """Follows each transition's updates, and so comes before each action.

        A round is one episode, or the several that are to be played by one member.
        """

    def action_noise(self, units: Units) -> float:
        """The mean deviation of the noise that `act` adds to a continuous action."""
        return 0.0

    def measurements(self) -> dict[str, float]:
        """Its own curves for TensorBoard, by tag."""
        return {}

    def saved_parts(self) -> dict[str, Any]:
        """By their names in a checkpoint. By default, attributes that are modules, optimisers or classes."""
        return {
            name: part for name, part in vars(self).items() if isinstance(part, nn.Module | Adam | Hypothesis)
        }

    def state_dict(self) -> State:
        return {name: part.state_dict() for name, part in self.saved_parts().items()}

    def load_state_dict(self, state: State) -> None:
        """A part that is stored as None starts afresh."""
        for name, part in self.saved_parts().items():
            if state[name] is not None:
                part.load_state_dict(state[name])

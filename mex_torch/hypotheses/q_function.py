"""What the two forms of Q-network share. Either is a hypothesis itself, or plans inside a model."""

from abc import abstractmethod

from torch import Tensor

from mex_torch.data.experience import Batch
from mex_torch.hypotheses.base import Hypothesis, StartValues, View
from mex_torch.hypotheses.bellman import OPTIMISTIC
from mex_torch.networks import MLP


class QFunction(Hypothesis):
    @abstractmethod
    def mean_loss(self, batch: Batch) -> Tensor:
        """The loss of `terms`, without the cost of V."""

    @abstractmethod
    def greedy(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        """[batch, heads] or [batch, heads, action size]: each head's own action."""

    @abstractmethod
    def values(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        """[batch, heads]: each head's value of its own action, differentiable in `observation`."""

    @abstractmethod
    def policy_network(self) -> MLP: ...

    def act(self, view: View) -> Tensor:
        return self.greedy(view.features, view.forbidden)[0, OPTIMISTIC]

    def start_values(self, view: View) -> StartValues:
        return StartValues(*self.values(view.features, view.forbidden)[0].tolist())

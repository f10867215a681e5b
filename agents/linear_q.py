"""Adding a hypothesis class: Q-functions that are linear in the observation.

    python agents/linear_q.py

A class says what V, L and the policy are. One row in the table then gives it a rule, a replay,
a network for images, checkpoints and TensorBoard.
It builds on the package's internals, which may change between releases.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

import mex_torch
from mex_torch.agents.table import CLASSES
from mex_torch.data.batch import Batch
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.base import Hypothesis, Spaces, StartValues, View
from mex_torch.networks import MLP
from mex_torch.objective import Terms
from mex_torch.settings import Settings
from mex_torch.spaces.actions import DiscreteActions


class LinearQ(Hypothesis):
    """One head and no target network, so the policy that is saved keeps its optimism."""

    def __init__(self, spaces: Spaces, settings: Settings, generator: torch.Generator) -> None:
        if not isinstance(spaces.actions, DiscreteActions):
            raise mex_torch.MexError("mex-linear needs a Discrete action space.")
        # Modules that are attributes are saved in checkpoints.
        self.q = MLP([spaces.features, spaces.actions.size], 1, generator).to(settings.device)

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.q.parameters()

    def terms(self, batch: Batch) -> Terms:
        q = self.q(batch.observation)
        with torch.no_grad():
            next_value = self._allowed_q(batch.next_observation, batch.next_forbidden).amax(dim=-1)
            target = bellman.bellman_target(next_value, batch)
        return Terms(
            value=bellman.leverage_value(q, batch.leverage, batch),
            mean_loss=bellman.squared_error(q.gather(-1, batch.action.view(1, -1, 1)) - target),
            data_size=batch.data_size,
        )

    def upkeep(self, batch: Batch) -> None:
        """There is no target network or actor to maintain."""

    def act(self, view: View) -> Tensor:
        return self._allowed_q(view.features, view.forbidden).argmax()

    def start_values(self, view: View) -> StartValues:
        value = self._allowed_q(view.features, view.forbidden).max().item()
        return StartValues(optimistic=value, plain=value)

    def policy_network(self) -> MLP:
        return MLP.from_state_dict(self.q.state_dict())

    def _allowed_q(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        """[1 member, batch, 1 head, actions]."""
        return bellman.among_allowed(self.q(observation)[:, :, None], forbidden)


CLASSES["linear"] = LinearQ

if __name__ == "__main__":
    run = mex_torch.train(
        "mex-linear", "mex/DeepSea-v0", env_kwargs={"size": 6}, steps=3_000, learning_rate=0.01
    )
    print(f"return {run.summary['eval_return']:.2f}")

"""The model-free hypothesis for continuous actions: twin critics, and an actor in place of the argmax.

The critics' targets and the actor's schedule follow TD3 (Fujimoto et al., arXiv 1802.09477).
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from mex_torch.data.experience import Batch
from mex_torch.data.leverage import action_bins
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.bellman import HEADS, OPTIMISTIC, PLAIN
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.networks import MLP, Average
from mex_torch.objective import Terms
from mex_torch.optimiser import Adam
from mex_torch.settings import Settings
from mex_torch.storage import State

_TWINS = 2
_ACTOR_DELAY = 2
_TARGET_NOISE, _TARGET_NOISE_LIMIT = 0.2, 0.5
# Keeps the tanh out of saturation, where the actor could no longer follow the critics.
_SATURATION_PENALTY = 5e-4


class ContinuousQ(QFunction):
    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        self._actions = actions
        self._value_term = settings.value_term
        self._generator = generator
        self._updates = 0
        self.online = MLP([features + actions, *settings.hidden, HEADS], _TWINS, generator).to(
            settings.device
        )
        self.target = self.online.frozen_copy()
        self.actor = MLP([features, *settings.hidden, HEADS * actions], 1, generator).to(settings.device)
        self.actor_optimiser = Adam(self.actor.parameters(), settings.learning_rate)
        self.average = Average(self.actor)

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.online.parameters()

    def terms(self, batch: Batch) -> Terms:
        target, next_action = self._target(batch)

        # Uniform draws stand in for the sum over all actions. One for every second state is enough.
        size = len(batch.action)
        probed = batch.observation[::2]
        probes = self._uniform_actions(len(probed)).to(probed.device)
        q = self._q(self.online, torch.cat([batch.observation, probed]), torch.cat([batch.action, probes]))
        return Terms(
            value=self._value(q[..., OPTIMISTIC], probes, next_action[:, OPTIMISTIC], batch),
            mean_loss=bellman.squared_bellman_error(q[:, :size], target),
            data_size=batch.data_size,
        )

    def mean_loss(self, batch: Batch) -> Tensor:
        q = self._q(self.online, batch.observation, batch.action)
        return bellman.squared_bellman_error(q, self._target(batch)[0])

    @torch.no_grad()
    def _target(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The Bellman target, and the next actions behind it."""
        next_action = self._policies(batch.next_observation)
        noise = torch.randn(next_action.shape, generator=self._generator).to(next_action.device)
        noise = (_TARGET_NOISE * noise).clamp(-_TARGET_NOISE_LIMIT, _TARGET_NOISE_LIMIT)
        next_q = self._q_by_head(self.target, batch.next_observation, (next_action + noise).clamp(-1, 1))
        return bellman.bellman_target(next_q.amin(dim=0), batch), next_action

    def _value(self, q: Tensor, probes: Tensor, next_action: Tensor, batch: Batch) -> Tensor:
        """`q` is [twins, batch + probes]: at the replayed actions, and then at the probes."""
        size = len(batch.action)
        match self._value_term:
            case "leverage":
                replayed = batch.leverage.gather(1, action_bins(batch.action)[:, None])
                probed = batch.leverage[::2].gather(1, action_bins(probes)[:, None])
                return bellman.leverage_value(q[:, :size, None], replayed, batch) + bellman.leverage_value(
                    q[:, size:, None], probed, batch
                )
            case "literal":
                return bellman.literal_value(self._greedy_value(batch.starts()[0]), batch)
            case "authors":
                probed = batch.observation[::2]
                q_next_action = self._q(self.online, probed, next_action[::2])[..., OPTIMISTIC]
                three = torch.stack([q[:, :size:2], q_next_action, q[:, size:]], dim=-1)
                return bellman.authors_value(self._greedy_value(probed), three, batch)

    def upkeep(self, batch: Batch) -> None:
        self.target.move_towards(self.online, bellman.TARGET_RATE)
        self._updates += 1
        if self._updates % _ACTOR_DELAY == 0:
            self._improve_actor(batch)
            self.average.update(self.actor)

    def _improve_actor(self, batch: Batch) -> None:
        observation = batch.observation[::2]  # each is valued once per head, so half make a full batch
        unsquashed = self.actor(observation).view(-1, HEADS, self._actions)
        q = self._q_by_head(self.online, observation, unsquashed.tanh())
        # Times the horizon, so that one action's effect on the value is of order 1 on any task.
        value = batch.horizon * q.mean()
        self.actor_optimiser.ascend(value - _SATURATION_PENALTY * unsquashed.square().sum(dim=-1).mean())

    def greedy(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        return self._policies(observation)

    def values(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        return self._q_by_head(self.online, observation, self._policies(observation)).amin(dim=0)

    def policy_network(self) -> MLP:
        return self.average.network.select_head(PLAIN, self._actions)

    def _policies(self, observation: Tensor) -> Tensor:
        """[batch, heads, actions]: each head's own action."""
        return bellman.by_head(self.actor, observation, self._actions)[0].tanh()

    def _uniform_actions(self, count: int) -> Tensor:
        return torch.empty(count, self._actions).uniform_(-1, 1, generator=self._generator)

    def _q(self, critics: MLP, observation: Tensor, action: Tensor) -> Tensor:
        """[twins, batch, heads]."""
        return critics(torch.cat([observation, action], dim=-1))

    def _q_by_head(self, critics: MLP, observation: Tensor, actions: Tensor) -> Tensor:
        """[twins, batch, heads]: each head's value of its own action in `actions`."""
        observations = observation.view(len(actions), -1, observation.shape[-1]).expand(-1, HEADS, -1)
        return bellman.by_head(critics, torch.cat([observations, actions], dim=-1), 1)[..., 0]

    def _greedy_value(self, observation: Tensor) -> Tensor:
        """[twins, batch]: Q_f(s, π_f(s)), with no gradient to the actor."""
        action = self._policies(observation)[:, OPTIMISTIC].detach()
        return self._q(self.online, observation, action)[..., OPTIMISTIC]

    def state_dict(self) -> State:
        return super().state_dict() | {"updates": self._updates}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._updates = state["updates"]

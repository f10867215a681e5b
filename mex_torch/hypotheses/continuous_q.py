"""The model-free hypothesis for continuous actions: twin critics, and an actor in place of the argmax.

The critics' targets and the actor's schedule follow TD3 (Fujimoto et al., arXiv 1802.09477).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mex_torch.data.experience import Batch
from mex_torch.data.leverage import action_bins
from mex_torch.hypotheses import bellman
from mex_torch.hypotheses.base import View
from mex_torch.hypotheses.bellman import HEADS, OPTIMISTIC, PLAIN
from mex_torch.hypotheses.priors import q_network
from mex_torch.hypotheses.q_function import QFunction
from mex_torch.networks import MLP, Average
from mex_torch.networks.optimiser import Adam
from mex_torch.objective import Terms
from mex_torch.settings import Settings
from mex_torch.storage import State

_TWINS = 2


def _for_each_twin(by_member: Tensor) -> Tensor:
    """[members, ...] → [critics, ...]. One member is left to broadcast."""
    return by_member if len(by_member) == 1 else by_member.repeat_interleave(_TWINS, dim=0)


def _smaller_twin(by_critic: Tensor) -> Tensor:
    return by_critic.unflatten(0, (-1, _TWINS)).amin(dim=1)


class Noise(NamedTuple):
    """The draws for one update."""

    target: Any  # [members, batch, heads, actions]: standard normal
    probes: Any  # [every second state, actions]: uniform in [0, 1), for V's sum over all actions
    actor_rows: Any  # the states that the actor learns from, or none if it is not its turn


class ContinuousQ(QFunction):
    """Twin critics with target networks, and an actor."""

    is_pure = True

    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        super().__init__(features, actions, settings, generator)
        self._updates = 0
        self.online = q_network([features + actions, *settings.hidden, HEADS], _TWINS, settings, generator)
        self.target = self.online.frozen_copy()
        self.actor = MLP([features, *settings.hidden, HEADS * actions], settings.members, generator, settings)
        self.actor.to(settings.device)
        self.actor_optimiser = Adam(self.actor.parameters(), settings.learning_rate, settings)
        self.average = Average(self.actor, settings)

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.online.parameters()

    def draw_noise(self, rng: np.random.Generator, batch_size: int) -> Noise:
        self._updates += 1
        # Each state is valued once for each head, so half of them make a full batch.
        rows = np.arange(0, 0 if self._updates % self._settings.actor_delay else batch_size, 2)
        target = rng.standard_normal((self._settings.members, batch_size, HEADS, self._actions), np.float32)
        return Noise(target, rng.random(((batch_size + 1) // 2, self._actions), np.float32), rows)

    def action_noise(self, rng: np.random.Generator) -> np.ndarray:
        return rng.random((self._settings.candidate_actions, self._actions), np.float32)

    def terms(self, batch: Batch) -> Terms:
        target, next_action = self._target(batch)
        size, probes = len(batch.action), 2 * batch.extras.probes - 1
        q = self._q(
            self.online,
            torch.cat([batch.observation, batch.observation[::2]]),
            torch.cat([batch.action, probes]),
        )
        return Terms(
            value=self._value(q[..., OPTIMISTIC], probes, next_action[:, :, OPTIMISTIC], batch),
            mean_loss=self.bellman_loss(q[:, :size] - target, batch),
            data_size=batch.data_size,
        )

    def errors(self, batch: Batch) -> Tensor:
        return self._q(self.online, batch.observation, batch.action) - self._target(batch)[0]

    @torch.no_grad()
    def _target(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The Bellman target, and the next actions behind it."""
        next_action, limit = self._policies(batch.next_observation), self._settings.target_noise_limit
        noise = (self._settings.target_noise * batch.extras.target).clamp(-limit, limit)
        next_q = self._q_by_head(self.target, batch.next_observation, (next_action + noise).clamp(-1, 1))
        return _for_each_twin(bellman.bellman_target(_smaller_twin(next_q), batch)), next_action

    def _value(self, q: Tensor, probes: Tensor, next_action: Tensor, batch: Batch) -> Tensor:
        """`q` is [critics, batch + probes]: at the replayed actions, and then at the probes."""
        size, config = len(batch.action), self._settings
        match config.value_term:
            case "leverage":
                replayed = batch.leverage.gather(1, action_bins(batch.action, config.centre_bin)[:, None])
                probed = batch.leverage[::2].gather(1, action_bins(probes, config.centre_bin)[:, None])
                value = bellman.leverage_value(q[:, :size, None], replayed, batch, config)
                return value + bellman.leverage_value(q[:, size:, None], probed, batch, config)
            case "literal":
                assert batch.start_observation is not None
                return bellman.literal_value(self._greedy_value(batch.start_observation), batch)
            case "authors":
                probed = batch.observation[::2]
                q_next_action = self._q(self.online, probed, next_action[:, ::2])[..., OPTIMISTIC]
                three = torch.stack([q[:, :size:2], q_next_action, q[:, size:]], dim=-1)
                return bellman.authors_value(self._greedy_value(probed), three, batch, config)

    def trains_actor(self, batch: Batch) -> bool:
        return len(batch.extras.actor_rows) > 0

    def upkeep(self, batch: Batch) -> None:
        self.target.move_towards(self.online, self._settings.target_rate)
        if self.trains_actor(batch):
            self._improve_actor(batch.observation.index_select(0, batch.extras.actor_rows), batch.horizon)
            self.average.update(self.actor)

    def _improve_actor(self, observation: Tensor, horizon: Tensor) -> None:
        unsquashed = bellman.by_head(self.actor, observation, self._actions)
        q = self._q_by_head(self.online, observation, unsquashed.tanh())
        # Times the horizon, so that one action's effect on the value is of order 1 on any task.
        value = horizon * q.mean()
        self.actor_optimiser.ascend(
            value - self._settings.saturation_penalty * unsquashed.square().sum(dim=-1).mean()
        )

    def act(self, view: View) -> Tensor:
        """The best of the actor's action and a few uniform ones.

        The actor only climbs, so it misses a distant action that V has raised. Left untried, that action's
        optimism would grow until it spoiled the fit.
        """
        actions = torch.cat([super().act(view)[None], 2 * view.noise - 1])
        q = self._q(self.online, view.features, actions)[..., OPTIMISTIC]
        best = self._playing(q.unflatten(0, (-1, _TWINS)).sum(dim=1)).argmax(dim=0, keepdim=True)
        return actions.index_select(0, best)[0]

    def greedy(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        return self._playing(self._policies(observation))

    def values(self, observation: Tensor, forbidden: Tensor | None) -> Tensor:
        q = self._q_by_head(self.online, observation, self._policies(observation))
        return self._playing(_smaller_twin(q))

    def policy_network(self) -> MLP:
        return self.average.network.select_head(PLAIN, self._actions)

    def _policies(self, observation: Tensor) -> Tensor:
        """[members, batch, heads, actions]: each head's own action."""
        return bellman.by_head(self.actor, observation, self._actions).tanh()

    def _q(self, critics: MLP, observation: Tensor, action: Tensor) -> Tensor:
        """[critics, batch, heads]. `action` may have a leading axis of members."""
        inputs = torch.cat([observation.expand(*action.shape[:-1], -1), action], dim=-1)
        return critics(inputs if inputs.ndim == 2 else _for_each_twin(inputs))

    def _q_by_head(self, critics: MLP, observation: Tensor, actions: Tensor) -> Tensor:
        """[critics, batch, heads]: each head's value of its own action in `actions`."""
        observations = observation.view(actions.shape[1], -1, observation.shape[-1]).expand(-1, HEADS, -1)
        q = self._q(critics, observations.flatten(end_dim=1), actions.flatten(1, 2))
        return q.unflatten(1, (-1, HEADS)).diagonal(dim1=2, dim2=3)

    def _greedy_value(self, observation: Tensor) -> Tensor:
        """[critics, batch]: Q_f(s, π_f(s)), with no gradient to the actor."""
        action = self._policies(observation)[:, :, OPTIMISTIC].detach()
        return self._q(self.online, observation, action)[..., OPTIMISTIC]

    def state_dict(self) -> State:
        return super().state_dict() | {"updates": self._updates}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._updates = state["updates"]

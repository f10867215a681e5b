"""The model-free hypothesis for continuous actions: twin critics, and an actor in place of the argmax.

The critics' targets and the actor's schedule follow TD3 (Fujimoto et al., arXiv 1802.09477).
"""

from collections.abc import Callable, Hashable, Iterator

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
from mex_torch.objective import Terms
from mex_torch.optimiser import Adam
from mex_torch.settings import Settings
from mex_torch.storage import State
from mex_torch.tape.recording import fresh

_TWINS = 2
_ACTOR_DELAY = 2
_TARGET_NOISE, _TARGET_NOISE_LIMIT = 0.2, 0.5
# Keeps the tanh out of saturation, where the actor could no longer follow the critics.
_SATURATION_PENALTY = 5e-4
_RIVAL_ACTIONS = 4


def _for_each_twin(by_member: Tensor) -> Tensor:
    """[members, ...] → [critics, ...]. One member is left to broadcast."""
    return by_member if len(by_member) == 1 else by_member.repeat_interleave(_TWINS, dim=0)


def _smaller_twin(by_critic: Tensor) -> Tensor:
    return by_critic.unflatten(0, (-1, _TWINS)).amin(dim=1)


class ContinuousQ(QFunction):
    def __init__(self, features: int, actions: int, settings: Settings, generator: torch.Generator) -> None:
        super().__init__(features, actions, settings, generator)
        self._updates = 0
        self._device = torch.device(settings.device)
        self.online = q_network([features + actions, *settings.hidden, HEADS], _TWINS, settings, generator)
        self.target = self.online.frozen_copy()
        self.actor = MLP([features, *settings.hidden, HEADS * actions], settings.members, generator)
        self.actor.to(settings.device)
        self.actor_optimiser = Adam(self.actor.parameters(), settings.learning_rate)
        self.average = Average(self.actor)

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.online.parameters()

    def terms(self, batch: Batch) -> Terms:
        target, next_action = self._target(batch)

        # Uniform draws stand in for the sum over all actions. One for every second state is enough.
        size = len(batch.action)
        probed = batch.observation[::2]
        probes = self._draw((len(probed), self._actions), Tensor.uniform_, -1, 1)
        q = self._q(self.online, torch.cat([batch.observation, probed]), torch.cat([batch.action, probes]))
        return Terms(
            value=self._value(q[..., OPTIMISTIC], probes, next_action[:, :, OPTIMISTIC], batch),
            mean_loss=self._bellman_loss(q[:, :size] - target, batch),
            data_size=batch.data_size,
        )

    def mean_loss(self, batch: Batch) -> Tensor:
        q = self._q(self.online, batch.observation, batch.action)
        return self._bellman_loss(q - self._target(batch)[0], batch)

    @torch.no_grad()
    def _target(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The Bellman target, and the next actions behind it."""
        next_action = self._policies(batch.next_observation)
        noise = self._draw(next_action.shape, Tensor.normal_)
        noise = (_TARGET_NOISE * noise).clamp(-_TARGET_NOISE_LIMIT, _TARGET_NOISE_LIMIT)
        next_q = self._q_by_head(self.target, batch.next_observation, (next_action + noise).clamp(-1, 1))
        return _for_each_twin(bellman.bellman_target(_smaller_twin(next_q), batch)), next_action

    def _value(self, q: Tensor, probes: Tensor, next_action: Tensor, batch: Batch) -> Tensor:
        """`q` is [critics, batch + probes]: at the replayed actions, and then at the probes."""
        size = len(batch.action)
        match self._settings.value_term:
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
                q_next_action = self._q(self.online, probed, next_action[:, ::2])[..., OPTIMISTIC]
                three = torch.stack([q[:, :size:2], q_next_action, q[:, size:]], dim=-1)
                return bellman.authors_value(self._greedy_value(probed), three, batch)

    def upkeep(self, batch: Batch) -> None:
        self.target.move_towards(self.online, bellman.TARGET_RATE)
        fresh(self._count_update, self._device)
        if self._updates % _ACTOR_DELAY == 0:
            self._improve_actor(batch)
            self.average.update(self.actor)

    def _count_update(self) -> tuple[()]:
        self._updates += 1
        return ()

    def update_path(self) -> Hashable | None:
        return None if super().update_path() is None else self._updates % _ACTOR_DELAY

    def _improve_actor(self, batch: Batch) -> None:
        observation = batch.observation[::2]  # each is valued once per head, so half make a full batch
        unsquashed = bellman.by_head(self.actor, observation, self._actions)
        q = self._q_by_head(self.online, observation, unsquashed.tanh())
        # Times the horizon, so that one action's effect on the value is of order 1 on any task.
        value = batch.horizon * q.mean()
        self.actor_optimiser.ascend(value - _SATURATION_PENALTY * unsquashed.square().sum(dim=-1).mean())

    def act(self, view: View) -> Tensor:
        """The best of the actor's action and a few uniform ones.

        The actor only climbs, so it misses a distant action that V has raised. Left untried, that action's
        optimism would grow until it spoiled the fit.
        """
        rivals = self._draw((_RIVAL_ACTIONS, self._actions), Tensor.uniform_, -1, 1)
        actions = torch.cat([super().act(view)[None], rivals])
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

    def _draw(self, shape: tuple[int, ...], fill: Callable[..., Tensor], *parameters: float) -> Tensor:
        def draws() -> tuple[np.ndarray]:
            return (fill(torch.empty(shape), *parameters, generator=self._generator).numpy(),)

        return fresh(draws, self._device)[0]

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

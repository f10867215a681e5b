"""The trained policy: small, self-contained, and called as Stable-Baselines3's are."""

import copy
from typing import Any

import gymnasium
import numpy as np
import torch

from mex_torch import storage
from mex_torch.agents import table  # noqa: F401 (it registers each family's kind of network)
from mex_torch.agents.perception import encoder_inputs
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.envs import normalisers
from mex_torch.envs.actions import Actions, DiscreteActions, actions_from_layout
from mex_torch.envs.observations import Observations
from mex_torch.errors import BadData
from mex_torch.hypotheses.saved import KINDS, FeedForward, SavedNetwork
from mex_torch.networks import MLP
from mex_torch.networks.encoder import Encoder
from mex_torch.networks.recurrence import as_previous

_SAMPLING_NOISE = 0.05
_NOTHING = torch.empty(0)


class Policy:
    """Greedy in a network or table of action values, or the tanh of an actor's output. Runs on the CPU."""

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        scale: ObservationScale,
        encoder: Encoder,
        network: MLP | SavedNetwork,
        mask_network: MLP | None,
        mask_key: str | None,
    ) -> None:
        self._observations = observations
        self._actions = actions
        self._scale = scale
        self._encoder = encoder
        self._network = FeedForward(network) if isinstance(network, MLP) else network
        self._mask_network = FeedForward(mask_network) if mask_network else None
        self._mask_key = mask_key  # of a Dict observation
        self._rng = np.random.default_rng()
        self.normalisers: normalisers.Statistics = []

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, np.ndarray | None]:
        """The action for one observation, or an array of them for a batch; and the recurrent state.

        Pass back the state that the last call gave. It is None, or `episode_start` is true, at an episode's
        first observation. A policy with no memory ignores both, and its state is None.
        With `deterministic=False`, actions are dithered as by `--dither 0.05`. `action_masks` is the
        env's mask, or a batch of them. Without it, a mask in a Dict observation is used; failing that, a
        policy that was trained with masks avoids the actions that it expects to be forbidden.
        """
        observations, space = self._observations, self._actions
        is_batch = observations.is_batch(observation)
        records = observations.encode(observation) if is_batch else observations.encode_one(observation)
        features = self._scale.normalise(records)
        if observations.images or observations.indices:
            features = self._encoder(torch.from_numpy(features)).numpy()
        outputs, memory = self._outputs(records, features, state, episode_start)
        forbidden = None
        if isinstance(space, DiscreteActions):
            if action_masks is None and self._mask_key:
                action_masks = observation[self._mask_key]
            forbidden = self._forbidden(
                space, features, action_masks if is_batch or action_masks is None else [action_masks]
            )
            chosen = (outputs if forbidden is None else np.where(forbidden, -np.inf, outputs)).argmax(axis=1)
        else:
            chosen = np.tanh(outputs)
        if not deterministic:
            pairs = zip(chosen, [None] * len(chosen) if forbidden is None else forbidden, strict=True)
            chosen = np.array(
                [space.dither(action, _SAMPLING_NOISE, self._rng, each) for action, each in pairs]
            )
        actions = np.array([space.decode(each) for each in chosen]) if is_batch else space.decode(chosen[0])
        if memory is None:
            return actions, None
        return actions, torch.cat([memory, as_previous(torch.from_numpy(chosen), space.size)], dim=1).numpy()

    def freeze_normalisers(self, env: gymnasium.Env) -> None:
        """Gives `env`'s NormalizeObservation wrappers the statistics of training, and stops them updating."""
        normalisers.freeze(env, self.normalisers)

    def _outputs(
        self, records: np.ndarray, features: np.ndarray, state: Any, episode_start: Any
    ) -> tuple[np.ndarray, torch.Tensor | None]:
        """A state is the network's memory and then the previous action, or zeros at an episode's start."""
        network = self._network
        if isinstance(network, FeedForward):
            return network.outputs(features), None
        if not network.memory_size:
            return network.step(records, torch.tensor(features), _NOTHING, _NOTHING)[0].numpy(), None
        sizes = [network.memory_size, self._actions.size + 1]
        shape = len(records), sum(sizes)
        if state is not None and getattr(state, "shape", None) != shape:
            raise BadData(f"state must be None or what predict last gave, an array of shape {shape}")
        rows = np.zeros(shape, np.float32) if state is None else np.array(state, np.float32)
        if episode_start is not None:
            if np.size(episode_start) not in (1, len(rows)):
                raise BadData(
                    f"episode_start has {np.size(episode_start)} entries for {len(rows)} observations"
                )
            rows *= np.ravel(episode_start)[:, None] == 0
        memory, previous = torch.from_numpy(rows).split(sizes, dim=1)
        outputs, memory = network.step(records, torch.tensor(features), previous, memory)
        return outputs.numpy(), memory

    def _forbidden(self, actions: DiscreteActions, features: np.ndarray, masks: Any) -> np.ndarray | None:
        """[batch, actions], or None if all are allowed."""
        if masks is not None:
            if len(masks) != len(features):
                raise BadData(f"action_masks has {len(masks)} rows for {len(features)} observations")
            return np.array([actions.forbidden(mask) for mask in masks])
        if self._mask_network is None:
            return None
        log_odds = self._mask_network.outputs(features)
        # The likeliest action to be allowed always is, so that there is one.
        return log_odds > log_odds.min(axis=1, keepdims=True).clip(min=0)

    def state_dict(self) -> storage.State:
        encoder = self._encoder
        return {
            "observations": self._observations.layout,
            "actions": self._actions.layout,
            "scale": self._scale.state_dict(),
            "encoder": {
                "width": encoder.width,
                "channels": encoder.channels,
                "weights": dict(encoder.state_dict()),
            },
            self._network.kind: dict(self._network.state_dict()),
            "mask_network": dict(self._mask_network.state_dict()) if self._mask_network else None,
            "mask_key": self._mask_key,
            "normalisers": self.normalisers,
        }


def from_state_dict(state: storage.State) -> Policy:
    observations = Observations(state["observations"])
    scale = ObservationScale(observations)
    scale.load_state_dict(state["scale"])
    encoder = Encoder(
        encoder_inputs(observations),
        state["encoder"]["width"],
        state["encoder"]["channels"],
        torch.Generator(),
    )
    encoder.load_state_dict(state["encoder"]["weights"])
    (kind,) = KINDS.keys() & state.keys()
    policy = Policy(
        observations,
        actions_from_layout(state["actions"]),
        scale,
        encoder.requires_grad_(False),
        KINDS[kind].from_state_dict(state[kind]),
        MLP.from_state_dict(state["mask_network"]) if state["mask_network"] else None,
        state["mask_key"],
    )
    policy.normalisers = copy.deepcopy(state["normalisers"])
    return policy

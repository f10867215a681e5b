"""The trained policy: small, self-contained, and called as Stable-Baselines3's are."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mex_torch import storage
from mex_torch.action_table import ActionTable
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.encoder import Encoder
from mex_torch.envs.actions import Actions, DiscreteActions, actions_from_layout
from mex_torch.envs.observations import Observations
from mex_torch.errors import BadData
from mex_torch.networks import MLP

POLICY_FILE = "policy.pt"

_SAMPLING_NOISE = 0.05


class Policy:
    """Greedy in a network or table of action values, or the tanh of an actor's output. Runs on the CPU."""

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        scale: ObservationScale,
        encoder: Encoder,
        network: MLP | ActionTable,
        mask_network: MLP | None,
    ) -> None:
        self._observations = observations
        self._actions = actions
        self._scale = scale
        self._encoder = encoder
        self._network = network
        self._mask_network = mask_network
        self._rng = np.random.default_rng()

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, None]:
        """The action for one observation, or an array of them for a batch; and the recurrent state.

        This policy has no memory: it ignores `state` and `episode_start`, and its state is None.
        With `deterministic=False`, actions are dithered as by `--dither 0.05`. `action_masks` is the
        env's `info["action_mask"]`, or a batch of them. Without it, a policy that was trained with
        masks avoids the actions that it expects to be forbidden.
        """
        is_batch = self._observations.is_batch(observation)
        records = self._observations.encode(observation)
        features = self._encoder(torch.from_numpy(self._scale.normalise(records)))
        if isinstance(self._network, ActionTable):
            outputs = self._network.look_up(records)
        else:
            outputs = self._network(features)[0].numpy()
        if isinstance(self._actions, DiscreteActions):
            masks = action_masks if is_batch or action_masks is None else [action_masks]
            forbidden = self._forbidden(self._actions, features, masks)
            chosen = np.where(forbidden, -np.inf, outputs).argmax(axis=1)
        else:
            forbidden, chosen = np.full(len(outputs), None), np.tanh(outputs)
        if not deterministic:
            pairs = zip(chosen, forbidden, strict=True)
            chosen = [
                self._actions.dither(action, _SAMPLING_NOISE, self._rng, each) for action, each in pairs
            ]
        actions = [self._actions.decode(action) for action in chosen]
        return (np.array(actions) if is_batch else actions[0]), None

    def _forbidden(self, actions: DiscreteActions, features: torch.Tensor, masks: Any) -> np.ndarray:
        """[batch, actions]."""
        if masks is not None:
            if len(masks) != len(features):
                raise BadData(f"action_masks has {len(masks)} rows for {len(features)} observations")
            return np.array([actions.forbidden(mask) for mask in masks])
        if self._mask_network is None:
            return np.zeros((len(features), actions.size), np.bool_)
        log_odds = self._mask_network(features)[0].numpy()
        # The likeliest action to be allowed always is, so that there is one.
        return log_odds > log_odds.min(axis=1, keepdims=True).clip(min=0)

    def state_dict(self) -> storage.State:
        return {
            "observations": self._observations.layout,
            "actions": self._actions.layout,
            "scale": self._scale.state_dict(),
            "encoder": {"width": self._encoder.width, "weights": dict(self._encoder.state_dict())},
            "table" if isinstance(self._network, ActionTable) else "network": dict(
                self._network.state_dict()
            ),
            "mask_network": dict(self._mask_network.state_dict()) if self._mask_network else None,
        }


def load(run_dir: str | PathLike[str]) -> Policy:
    """The policy of a run, from its folder or a policy file. Builds no env and runs no stored code."""
    path = Path(run_dir)
    with storage.reading(path / POLICY_FILE if path.is_dir() else path, "policy") as state:
        observations = Observations(state["observations"])
        scale = ObservationScale(observations)
        scale.load_state_dict(state["scale"])
        encoder = Encoder(
            observations.features, observations.images, state["encoder"]["width"], torch.Generator()
        )
        encoder.load_state_dict(state["encoder"]["weights"])
        return Policy(
            observations,
            actions_from_layout(state["actions"]),
            scale,
            encoder.requires_grad_(False),
            ActionTable.from_state_dict(state["table"])
            if "table" in state
            else MLP.from_state_dict(state["network"]),
            MLP.from_state_dict(state["mask_network"]) if state["mask_network"] else None,
        )

"""The trained policy: small, self-contained, and called as Stable-Baselines3's are."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mex_torch import storage
from mex_torch.data.scales import ObservationScale
from mex_torch.envs.spaces import Actions, DiscreteActions, Observations, actions_from_layout
from mex_torch.networks import MLP

POLICY_FILE = "policy.pt"

_SAMPLING_NOISE = 0.05


class Policy:
    """Greedy in a network of action values, or the tanh of an actor's output. It runs on the CPU."""

    def __init__(
        self, observations: Observations, actions: Actions, scale: ObservationScale, network: MLP
    ) -> None:
        self._observations = observations
        self._actions = actions
        self._scale = scale
        self._network = network
        self._rng = np.random.default_rng()

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
    ) -> tuple[Any, None]:
        """The action for one observation, or an array of them for a batch; and the recurrent state.

        This policy has no memory: it ignores `state` and `episode_start`, and its state is None.
        With `deterministic=False`, actions are dithered as by `--dither 0.05`.
        """
        inputs = self._scale.normalise(self._observations.encode(observation))
        outputs = self._network(torch.from_numpy(inputs))[0].numpy()
        chosen = outputs.argmax(axis=1) if isinstance(self._actions, DiscreteActions) else np.tanh(outputs)
        if not deterministic:
            chosen = [self._actions.dither(action, _SAMPLING_NOISE, self._rng) for action in chosen]
        actions = np.array([self._actions.decode(action) for action in chosen])
        return (actions if self._observations.is_batch(observation) else actions[0]), None

    def state_dict(self) -> storage.State:
        return {
            "observations": self._observations.layout,
            "actions": self._actions.layout,
            "scale": self._scale.state_dict(),
            "network": dict(self._network.state_dict()),
        }


def load(run_dir: str | PathLike[str]) -> Policy:
    """The policy of a run, from its folder or its policy file. Builds no env and runs no stored code."""
    path = Path(run_dir)
    state = storage.read(path if path.is_file() else path / POLICY_FILE, "policy")
    observations = Observations(state["observations"])
    scale = ObservationScale(observations.size)
    scale.load_state_dict(state["scale"])
    actions = actions_from_layout(state["actions"])
    return Policy(observations, actions, scale, MLP.from_state_dict(state["network"]))

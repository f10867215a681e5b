"""Measuring an agent's episodes in its env's exact model. The agent is asked, and told nothing."""

from collections.abc import Iterator

import numpy as np
import torch

from mex_torch.agents.agent import Agent
from mex_torch.agents.values import predictions
from mex_torch.envs.known import FiniteHorizon
from mex_torch.errors import MexError
from mex_torch.exact import TooLarge
from mex_torch.exact.mdp import shows_its_state
from mex_torch.measure.regret import Ledger, Measurement
from mex_torch.rules.predictions import Layer
from mex_torch.storage import State

_KEPT_BYTES = 2**26  # of encoded observations. Any more are encoded afresh for each episode


class RegretProbe:
    """Asks the agent what it predicts in every situation, and scores that in the exact model."""

    def __init__(self, agent: Agent, env: FiniteHorizon) -> None:
        self._agent, self._env = agent, env
        known, has_memory = env.known, agent.learner.hypothesis.has_memory
        by_history = has_memory or not shows_its_state(known.model)
        try:
            self._ledger = Ledger(known, by_history, agent.settings.exploration)
        except TooLarge as error:
            raise MexError(f"Cannot measure regret. {error} Use a shorter --horizon.") from error
        if has_memory and known.horizon > agent.settings.sequence_length:
            raise MexError(f"To measure regret, --sequence-length must be at least {known.horizon}.")
        situations = sum(len(layer.observation) for layer in self._ledger.task.layers)
        fits = situations * agent.spaces.observations.dtype.itemsize <= _KEPT_BYTES
        self._kept = list(self._questions()) if fits else None

    def _questions(self) -> Iterator[tuple[Layer, np.ndarray]]:
        for step, layer in enumerate(self._ledger.task.layers):
            yield layer, self._agent.spaces.observations.encode(self._env.batch(layer.observation, step))

    def measure(self) -> Measurement:
        """The episode that is about to be played."""
        agent, ledger = self._agent, self._ledger
        f = ledger.assess(predictions(agent.learner, self._kept or self._questions()))
        return ledger.record(f, agent.learner.schedule.h, agent.settings.dither)

    def state_dict(self) -> State:
        state = self._ledger.state_dict()
        return state | {"data": torch.from_numpy(state["data"])}

    def load_state_dict(self, state: State) -> None:
        self._ledger.load_state_dict(state | {"data": state["data"].numpy()})

"""Acting, remembering and updating: the part that every agent shares."""

import copy
import math

import numpy as np
import torch

from mex_torch.data.experience import Experience
from mex_torch.data.replay import Transition
from mex_torch.envs.spaces import Actions, Observations
from mex_torch.errors import MexError
from mex_torch.hypotheses.base import Hypothesis, StartValues
from mex_torch.objective import Terms
from mex_torch.policy import Policy
from mex_torch.rules.maximize import Maximize
from mex_torch.settings import Settings
from mex_torch.storage import State

# Uniform actions and no updates, until the scales of observations and rewards mean something.
WARM_UP_STEPS = 200


class Agent:
    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        hypothesis: Hypothesis,
        rule: Maximize,
        settings: Settings,
        rng: np.random.Generator,
        generator: torch.Generator,
    ) -> None:
        self.observations = observations
        self.actions = actions
        self.hypothesis = hypothesis
        self.experience = Experience(observations.size, actions, settings, rng)
        self._rule = rule
        self._settings = settings
        self._rng = rng
        self._generator = generator
        self._updates = 0

    @torch.no_grad()
    def act(self, observation: np.ndarray) -> np.ndarray:
        if self.experience.replay.added < WARM_UP_STEPS:
            return self.actions.sample(self._rng)
        action = self.hypothesis.act(self.experience.inputs(observation[None])).cpu().numpy()
        dither = self._settings.dither
        return self.actions.dither(action, dither, self._rng) if dither else action

    def observe(self, transition: Transition) -> Terms | None:
        """Remember `transition` and make the updates that are due. Returns the last one's terms."""
        self.experience.add(transition)
        due = int((self.experience.replay.added - WARM_UP_STEPS) * self._settings.updates_per_step)
        terms = None
        while self._updates < due:
            terms = self.update()
        return terms

    def update(self) -> Terms:
        batch = self.experience.sample(self._settings.batch_size)
        terms = self.hypothesis.terms(batch)
        self._rule.step(terms)
        self.hypothesis.upkeep(batch)
        self._updates += 1
        return terms

    @torch.no_grad()
    def start_values(self, observation: np.ndarray) -> StartValues:
        """The discounted return predicted from `observation`, in the env's reward units."""
        values = self.hypothesis.start_values(self.experience.inputs(observation[None]))
        return StartValues(*(value * self.experience.value_scale.unit for value in values))

    def check_finite(self) -> None:
        if not all(math.isfinite(weights.detach().sum()) for weights in self.hypothesis.parameters()):
            raise MexError(
                f"Training diverged by step {self.experience.replay.added}: the weights are no longer "
                "finite. Lower --learning-rate, or raise --eta."
            )

    def policy(self) -> Policy:
        """A snapshot that later training does not change."""
        scale = copy.deepcopy(self.experience.observation_scale)
        return Policy(self.observations, self.actions, scale, self.hypothesis.policy_network())

    def state_dict(self) -> State:
        return {
            "spaces": [self.observations.layout, self.actions.layout],
            "hypothesis": self.hypothesis.state_dict(),
            "rule": self._rule.state_dict(),
            "experience": self.experience.state_dict(),
            "rng": self._rng.bit_generator.state,
            "generator": self._generator.get_state(),
            "updates": self._updates,
        }

    def load_state_dict(self, state: State) -> None:
        if state["spaces"] != [self.observations.layout, self.actions.layout]:
            raise MexError("The env's spaces differ from those this run was trained on. Use the same env.")
        self.hypothesis.load_state_dict(state["hypothesis"])
        self._rule.load_state_dict(state["rule"])
        self.experience.load_state_dict(state["experience"])
        self._rng.bit_generator.state = state["rng"]
        self._generator.set_state(state["generator"])
        self._updates = state["updates"]

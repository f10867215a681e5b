"""A hypothesis, a rule and their data. It works on encoded observations and actions; `Agent` translates."""

import copy
import math
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mex_torch.agents.accelerate import Accelerated
from mex_torch.agents.mask_model import MaskModel
from mex_torch.agents.perception import Perception
from mex_torch.agents.policy import Policy
from mex_torch.agents.rounds import Rounds
from mex_torch.agents.table import CLASSES
from mex_torch.agents.update import Trained, update
from mex_torch.data.experience import Batch, Experience
from mex_torch.data.memory import fitting_in_memory
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Transition
from mex_torch.data.tensors import to_tensors
from mex_torch.errors import Diverged
from mex_torch.hypotheses.base import Hypothesis, Spaces, StartValues, View
from mex_torch.networks.optimiser import Adam
from mex_torch.objective import Terms
from mex_torch.rules import RULES
from mex_torch.rules.predictions import Layer, Predictions
from mex_torch.settings import Settings
from mex_torch.storage import State

# Values are of order 1 in their own units, so no healthy loss comes near this.
_DIVERGED_LOSS = 1e8
_UPDATES_BETWEEN_CHECKS = 100  # a check makes the CPU wait for the device
_LATE_HANDOVER = 1_000  # steps


@torch.no_grad()
def _choose_action(
    state: Trained, inputs: Tensor, forbidden: Tensor | None, noise: Any, *, view: View
) -> Tensor:
    return state.f.act(
        view._replace(features=state.perception.encoder(inputs), forbidden=forbidden, noise=noise)
    )


class Learner:
    """It is built from spaces, never from an env, so it has no route to the true model."""

    def __init__(self, spaces: Spaces, settings: Settings, seed: int) -> None:
        rule, _, hypothesis_class = settings.agent.partition("-")
        self.settings, self._spaces, self._device = settings, spaces, torch.device(settings.device)
        self._rng = np.random.default_rng(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._perception = Perception(spaces.observations, settings, self._generator)
        self._new_rule = partial(RULES[rule], settings, self._generator)
        in_effect = (
            settings if RULES[rule].draws else settings.model_copy(update={"members": 1, "prior_scale": 0.0})
        )
        self._adopt(
            CLASSES[hypothesis_class](
                spaces._replace(features=self._perception.encoder.size), in_effect, self._generator
            )
        )
        self.experience = Experience(
            spaces.observations, spaces.actions, in_effect, self._rng, self.hypothesis.has_memory
        )
        self.rounds = Rounds(settings)
        self.updates = self._handovers = 0
        self.terms: Terms | None = None  # of the latest update
        self._memory: Tensor | None = None  # the hypothesis's recurrent state, in the episode in progress
        self._mask_model: MaskModel | None = None
        # A policy that is held reads observations as it did when its round began.
        self._held_scale: ObservationScale | None = None
        self._hold_scale()
        if settings.compile and not self._is_pure:
            warnings.warn("--compile does nothing for this agent and these settings.", stacklevel=2)

    def _adopt(self, hypothesis: Hypothesis) -> None:
        settings = self.settings
        self.hypothesis, self.rule = hypothesis, self._new_rule()
        self._weights = [*self._perception.encoder.parameters(), *hypothesis.parameters()]
        self._state = Trained(
            hypothesis, self._perception, Adam(self._weights, settings.learning_rate, settings)
        )
        # A subclass must say so itself, or Python state that it adds would silently be frozen.
        is_pure = vars(type(hypothesis)).get("is_pure", False)
        # Groups come in varying numbers. With an encoder, there would be little to gain.
        self._is_pure = is_pure and settings.bellman_loss != "average" and not self._perception.encodes
        self._update, self._choose_action = (
            Accelerated(partial(function, self._state), self._device, self._is_pure, settings.compile)
            for function in (update, _choose_action)
        )

    def _hold_scale(self) -> None:
        if self.rounds.holds_policy:
            self._held_scale = copy.deepcopy(self.experience.observation_scale)

    @property
    def _is_warming_up(self) -> bool:
        return (
            not self.updates
            if self.rounds.holds_policy
            else self.experience.replay.added < self.settings.warm_up_steps
        )

    def act(self, observation: np.ndarray, forbidden: np.ndarray | None) -> np.ndarray:
        actions, view = self._spaces.actions, self._host_view(observation, forbidden)
        if self._is_warming_up or self.rounds.acts_uniformly(view.step):
            return actions.sample(self._rng, forbidden)
        chosen = self._choose_action(view.features, view.forbidden, self.hypothesis.action_noise(), view=view)
        action = chosen.cpu().numpy().copy()
        if action.ndim and not math.isfinite(action.sum()):
            raise self._diverged()
        dither = self.settings.dither
        return actions.dither(action, dither, self._rng, forbidden) if dither else action

    def observe(self, transition: Transition) -> None:
        """Stores it, and makes the updates that are due."""
        step = self.experience.replay.steps_before(transition.observation)
        if not step:
            self.abandon_episode()
        view = self._view(transition.observation, None) if self.hypothesis.has_memory else None
        self.experience.add(transition)
        with torch.no_grad():
            self.hypothesis.observe(transition, step, lambda: self._encoded(self.experience.latest()))
            if view and not transition.is_last:
                self._memory = self.hypothesis.remember(view, transition.action)
        self.rounds.check_length(step + 1)
        self._learn(ends_episode=transition.is_last)

    def abandon_episode(self) -> None:
        """The next observation begins an episode, though the last did not end."""
        if self.experience.replay.in_progress:
            self.experience.replay.abandon_episode()
            self._learn(ends_episode=True)

    def _learn(self, ends_episode: bool) -> None:
        replay, settings = self.experience.replay, self.settings
        ends_round = ends_episode and self.rounds.end_episode(replay.episodes_ended, replay.longest_episode)
        if ends_round or not self.rounds.holds_policy:
            # Choose between a table and networks only after the warm-up.
            if replay.added >= settings.warm_up_steps and not self.hypothesis.suits_data():
                self._hand_over()
            while self.updates < int((replay.added - settings.warm_up_steps) * settings.updates_per_step):
                self.update()
            self._hold_scale()
        self.hypothesis.prepare(self.rule.choose, ends_episode, ends_round)

    def update(self) -> None:
        sample, experience = self.hypothesis.sample(self.experience), self.experience
        self.rule.adapt(lambda: self.hypothesis.excess(self._encoded(sample)))
        self.terms, batch = self._update(sample, np.float64(self.rule.eta))
        self.updates += 1
        if experience.replay.masked and self.updates % self.settings.mask_fit_every == 0:
            self._masks().fit(batch)
        if self.updates % _UPDATES_BETWEEN_CHECKS == 0:
            self.check_health()

    @torch.no_grad()
    def _encoded(self, sample: Batch) -> Batch:
        return self._perception.encode(to_tensors(sample, self._device))

    def _masks(self) -> MaskModel:
        sizes = self._perception.encoder.size, self._spaces.actions.size
        self._mask_model = self._mask_model or MaskModel(*sizes, self.settings, self._generator)
        return self._mask_model

    def _hand_over(self) -> None:
        with fitting_in_memory():
            self._adopt(self.hypothesis.successor())
        self._handovers += 1
        if (step := self.experience.replay.added) > _LATE_HANDOVER:
            warnings.warn(
                f"At step {step:,} the states have outgrown a table, so networks take over. "
                "Returns will dip while they learn from the replay.",
                stacklevel=2,
            )

    def check_health(self) -> None:
        loss_is_sane = self.terms is None or self.terms.mean_loss.abs().max() < _DIVERGED_LOSS
        if not (loss_is_sane and all(math.isfinite(weights.detach().sum()) for weights in self._weights)):
            raise self._diverged()

    def _diverged(self) -> Diverged:
        return Diverged(
            f"The loss diverged by step {self.experience.replay.added}. The last checkpoint is from before "
            "that. Start again with a lower --learning-rate, or a higher --eta."
        )

    def _host_view(self, records: np.ndarray, forbidden: np.ndarray | None, step: int | None = None) -> View:
        """With arrays in place of tensors, and before the encoder."""
        scale, values = self._held_scale or self.experience.observation_scale, self.experience.value_scale
        step = self.experience.replay.steps_before(records) if step is None else step
        arrays: Any = scale.normalise(records), None if forbidden is None else forbidden[None]
        return View(
            records, arrays[0], arrays[1], values.unit, values.horizon, step, self._memory if step else None
        )

    @torch.no_grad()
    def _view(self, records: np.ndarray, forbidden: np.ndarray | None, step: int | None = None) -> View:
        view = self._host_view(records, forbidden, step)
        inputs, mask = to_tensors((view.features, view.forbidden), self._device)
        return view._replace(features=self._perception.encoder(inputs), forbidden=mask)

    @torch.no_grad()
    def start_values(self, observation: np.ndarray, forbidden: np.ndarray | None) -> StartValues:
        """The discounted return predicted from an episode's first observation, in the env's reward units."""
        values = self.hypothesis.start_values(self._view(observation, forbidden, step=0))
        return StartValues(*(value * self.experience.value_scale.unit for value in values))

    @torch.no_grad()
    def predictions(self, layers: Iterable[tuple[Layer, np.ndarray]]) -> list[Predictions]:
        """What `f` predicts at each step, given each layer and its observations.

        The warm-up's `f` predicts zeros, so its greedy policy is the uniform one that is played.
        """
        answers, carried = [], None
        for step, (layer, records) in enumerate(layers):
            answer, carried = self.hypothesis.predictions(
                step, layer, self._view(records, None, step=0), carried
            )
            answers.append(answer.blank() if self._is_warming_up else answer)
        return answers

    def measurements(self) -> dict[str, float]:
        return self.hypothesis.measurements() | self.rule.measurements()

    def policy(self) -> Policy:
        """A snapshot that later training does not change."""
        observations = self._spaces.observations
        return Policy(
            observations,
            self._spaces.actions,
            copy.deepcopy(self.experience.observation_scale),
            self._perception.average.network.frozen_copy().cpu(),
            self.hypothesis.policy_network(),
            self._mask_model.network.frozen_copy().cpu() if self._mask_model else None,
            observations.mask_key if self.settings.action_mask == "honour" else None,
        )

    def state_dict(self) -> State:
        return {
            "perception": self._perception.state_dict(),
            "handovers": self._handovers,
            "hypothesis": self.hypothesis.state_dict(),
            "optimiser": self._state.optimiser.state_dict(),
            "rule": self.rule.state_dict(),
            "mask_model": self._mask_model.state_dict() if self._mask_model else None,
            "updates": self.updates,
            "terms": self.terms._asdict() if self.terms else None,
            "experience": self.experience.state_dict(),
            "memory": self._memory,
            "exploration_step": self.rounds.h,
            "held_scale": self._held_scale.state_dict() if self._held_scale else None,
            "rng": self._rng.bit_generator.state,
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: State) -> None:
        self._perception.load_state_dict(state["perception"])
        self._handovers, self.updates = state["handovers"], state["updates"]
        self.rounds.h = state["exploration_step"]
        for _ in range(self._handovers):
            self._adopt(self.hypothesis.successor())
        self.hypothesis.load_state_dict(state["hypothesis"])
        self._state.optimiser.load_state_dict(state["optimiser"])
        self.rule.load_state_dict(state["rule"])
        if state["mask_model"]:
            self._masks().load_state_dict(state["mask_model"])
        self.terms = Terms(**copy.deepcopy(state["terms"])) if state["terms"] else None
        self.experience.load_state_dict(state["experience"])
        self._memory = None if state["memory"] is None else state["memory"].to(self._device, copy=True)
        if self._held_scale:
            self._held_scale.load_state_dict(state["held_scale"])
        self._rng.bit_generator.state = state["rng"]
        self._generator.set_state(state["generator"].clone())

"""Acting, remembering and updating: the part that every agent shares."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from mex_torch.agents.perception import Perception
from mex_torch.agents.rounds import Rounds
from mex_torch.agents.updater import WARM_UP_STEPS, Updater
from mex_torch.claims import Claims, Layer
from mex_torch.data.experience import Batch, Experience
from mex_torch.data.memory import fitting_in_memory
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Transition
from mex_torch.envs.actions import Actions
from mex_torch.envs.observations import Observations
from mex_torch.errors import MexError
from mex_torch.hypotheses.base import Hypothesis, Spaces, StartValues, View
from mex_torch.policy import Policy
from mex_torch.rules.base import Rule
from mex_torch.settings import Settings
from mex_torch.storage import State
from mex_torch.tape.recording import fresh
from mex_torch.tape.replayer import Loan, Replayer

HypothesisClass = Callable[[Spaces, Settings, torch.Generator], Hypothesis]

_LATE_CHANGE_OF_FORM = 1_000


class Agent:
    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        hypothesis_class: HypothesisClass,
        rule: type[Rule],
        settings: Settings,
        seed: int,
        time_limit: int | None,
    ) -> None:
        self.observations = observations
        self.actions = actions
        self.settings = settings
        self._rng = np.random.default_rng(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._perception = Perception(observations, settings, self._generator)
        spaces = Spaces(observations, self._perception.encoder.size, actions, time_limit)
        in_effect = settings if rule.draws else settings.model_copy(update={"members": 1, "prior_scale": 0.0})
        hypothesis = hypothesis_class(spaces, in_effect, self._generator)
        self.experience = Experience(observations, actions, in_effect, self._rng, hypothesis.has_memory)
        self.updater = Updater(hypothesis, rule, self._perception, self.experience, settings, self._generator)
        self.rounds = Rounds(settings)
        # A policy that is held reads observations as it did when its round began.
        self._held_scale: ObservationScale | None = None
        self._hold_scale()
        self._successions = 0
        self._acting = Replayer[Tensor](settings.compile)
        if settings.compile and self.updater.path is None:
            warnings.warn("--compile does nothing for this agent and these settings.", stacklevel=2)

    @property
    def hypothesis(self) -> Hypothesis:
        return self.updater.hypothesis

    def close(self) -> None:
        """Tapes refer back to the agent, and would keep its replay in memory until the next collection."""
        self._acting.clear()
        self.updater.replayer.clear()

    def _hold_scale(self) -> None:
        if self.rounds.holds_policy:
            self._held_scale = copy.deepcopy(self.experience.observation_scale)

    @property
    def _is_warming_up(self) -> bool:
        if self.rounds.holds_policy:
            return not self.updater.count
        return self.experience.replay.added < WARM_UP_STEPS

    def act(self, observation: np.ndarray, forbidden: np.ndarray | None) -> np.ndarray:
        if self._is_warming_up:
            return self.actions.sample(self._rng, forbidden)
        self._seen = observation, forbidden
        path = None if self.updater.path is None else forbidden is None
        action = self._acting.call(self._policy_action, path).cpu().numpy().copy()
        if action.ndim and not math.isfinite(action.sum()):
            raise self.updater.diverged()
        if self.rounds.acts_uniformly:  # after the hypothesis has acted, so that its memory keeps up
            return self.actions.sample(self._rng, forbidden)
        dither = self.settings.dither
        return self.actions.dither(action, dither, self._rng, forbidden) if dither else action

    @torch.no_grad()
    def _policy_action(self) -> Tensor:
        return self.hypothesis.act(self._fresh_view(lambda: self._seen))

    def observe(self, transition: Transition) -> None:
        """`move_on` must follow."""
        self.experience.add(transition)
        with torch.no_grad():
            self.hypothesis.observe(transition, self._latest)

    def _latest(self) -> Batch:
        return self._perception.encode_batch(self.experience.latest())

    def abandon_episode(self) -> None:
        self.experience.end_episode(bootstrapped=False)
        self.move_on(new_episode=True)

    def move_on(self, new_episode: bool) -> None:
        """Make the updates that are due, and get ready to act."""
        new_round = self.rounds.advance(new_episode)
        if new_round or not self.rounds.holds_policy:
            self._learn()
            self._hold_scale()
        self.hypothesis.prepare(self.updater.rule.choose, new_episode, new_round)

    def _learn(self) -> None:
        # A form is judged on the warm-up's data at the least.
        if self.experience.replay.added >= WARM_UP_STEPS and not self.hypothesis.suits_data():
            self._change_form()
        self.updater.catch_up()

    def lend_action(self, observation: np.ndarray, forbidden: np.ndarray | None) -> Loan | None:
        """The tape of the coming `act`, if it may be stacked."""
        if self._is_warming_up or self.rounds.holds_policy or self.updater.path is None:
            return None
        self._seen = observation, forbidden
        return Loan(forbidden is None, self._acting.lend(self._policy_action, forbidden is None))

    def lend_update(self) -> Loan | None:
        return None if self.rounds.holds_policy else self.updater.lend()

    def _change_form(self) -> None:
        with fitting_in_memory():
            self.updater.adopt(self.hypothesis.successor())
        self._successions += 1
        if (step := self.experience.replay.added) > _LATE_CHANGE_OF_FORM:
            warnings.warn(
                f"At step {step:,} the states have outgrown a table, so networks take over. "
                "Returns will dip while they learn from the replay.",
                stacklevel=2,
            )

    @torch.no_grad()
    def start_values(self, observation: np.ndarray, forbidden: np.ndarray | None) -> StartValues:
        """The discounted return predicted from `observation`, in the env's reward units."""
        values = self.hypothesis.start_values(self._view(observation, forbidden))
        return StartValues(*(value * self.experience.value_scale.unit for value in values))

    @torch.no_grad()
    def claims(self, questions: Iterable[tuple[Layer, np.ndarray]]) -> list[Claims]:
        """What `f` believes at each step, given each layer and its observations.

        The warm-up's `f` expects nothing, so its greedy policy is the uniform one that is played.
        """
        answers, carried = [], None
        for step, (layer, records) in enumerate(questions):
            claims, carried = self.hypothesis.claims(step, layer, self._view(records, None), carried)
            answers.append(claims.blank() if self._is_warming_up else claims)
        return answers

    def measurements(self) -> dict[str, float]:
        return self.hypothesis.measurements() | self.updater.rule.measurements()

    def policy(self) -> Policy:
        """A snapshot that later training does not change."""
        return Policy(
            self.observations,
            self.actions,
            copy.deepcopy(self.experience.observation_scale),
            self._perception.average.network.frozen_copy().cpu(),
            self.hypothesis.policy_network(),
            self.updater.mask_model.network.frozen_copy().cpu() if self.updater.mask_model else None,
            self.observations.mask_key if self.settings.action_mask == "honour" else None,
        )

    def _view(self, observation: np.ndarray, forbidden: np.ndarray | None) -> View:
        return self._fresh_view(lambda: (observation, forbidden))

    def _fresh_view(self, seen: Callable[[], tuple[np.ndarray, np.ndarray | None]]) -> View:
        """`seen` gives observation records, and what is forbidden."""

        def arrays() -> tuple[np.ndarray, np.ndarray | None]:
            records, forbidden = seen()
            scale = self._held_scale or self.experience.observation_scale
            return scale.normalise(records), None if forbidden is None else forbidden[None]

        inputs, mask = fresh(arrays, self.experience.device)
        values = self.experience.value_scale
        return View(seen()[0], self._perception.encoder(inputs), mask, values.unit, values.horizon)

    def state_dict(self) -> State:
        return self.updater.state_dict() | {
            "spaces": [self.observations.layout, self.actions.layout],
            "perception": self._perception.state_dict(),
            "successions": self._successions,
            "experience": self.experience.state_dict(),
            "rounds": self.rounds.state_dict(),
            "held_scale": self._held_scale.state_dict() if self._held_scale else None,
            "rng": self._rng.bit_generator.state,
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: State) -> None:
        if state["spaces"] != [self.observations.layout, self.actions.layout]:
            raise MexError("The env's spaces differ from those this run was trained on. Use the same env.")
        self._perception.load_state_dict(state["perception"])
        self._successions = state["successions"]
        for _ in range(self._successions):
            self.updater.adopt(self.hypothesis.successor())
        self.updater.load_state_dict(state)
        self.experience.load_state_dict(state["experience"])
        self.rounds.load_state_dict(state["rounds"])
        if self._held_scale:
            self._held_scale.load_state_dict(state["held_scale"])
        self._rng.bit_generator.state = state["rng"]
        self._generator.set_state(state["generator"].clone())

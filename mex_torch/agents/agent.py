"""Acting, remembering and updating: the part that every agent shares."""

import copy
import math
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mex_torch.agents.mask_model import UPDATES_BETWEEN_FITS, MaskModel
from mex_torch.agents.perception import Perception
from mex_torch.agents.rounds import Rounds
from mex_torch.claims import Claims, Layer
from mex_torch.data.experience import Batch, Experience
from mex_torch.data.memory import fitting_in_memory
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Transition
from mex_torch.envs.actions import Actions
from mex_torch.envs.observations import Observations
from mex_torch.errors import MexError
from mex_torch.hypotheses.base import Hypothesis, Spaces, StartValues, View
from mex_torch.objective import Terms
from mex_torch.policy import Policy
from mex_torch.rules.base import Rule
from mex_torch.settings import Settings
from mex_torch.storage import State
from mex_torch.tape.compiling import compiled
from mex_torch.tape.kernels import by_kernels
from mex_torch.tape.recording import Tape, fresh
from mex_torch.tape.replayer import Replayer

HypothesisClass = Callable[[Spaces, Settings, torch.Generator], Hypothesis]
# Agents that differ only in their seeds lend tapes of one form where the first item is the same.
Loan = tuple[Hashable, Tape[Any]]

# Uniform actions and no updates, until the scales of observations and rewards mean something.
WARM_UP_STEPS = 200
_LATE_CHANGE_OF_FORM = 1_000

# Values are of order 1 in their own units, so no healthy loss comes near this.
_DIVERGED_LOSS = 1e8
_UPDATES_BETWEEN_CHECKS = 100  # a check makes the CPU wait for the device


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
        self._new_rule = rule
        spaces = Spaces(observations, self._perception.encoder.size, actions, time_limit)
        undrawn = {} if rule.draws else {"members": 1, "prior_scale": 0.0}
        self._adopt(hypothesis_class(spaces, settings.model_copy(update=undrawn), self._generator))
        self.experience = Experience(observations, actions, settings, self._rng, self.hypothesis.has_memory)
        self.rounds = Rounds(settings)
        # A policy that is held reads observations as it did when its round began.
        self._held_scale: ObservationScale | None = None
        self._hold_scale()
        self._successions = 0
        self._mask_model: MaskModel | None = None
        self._updates = self._checks = 0
        self.terms: Terms | None = None  # of the latest update
        self.backend = compiled if settings.compile else by_kernels
        self._acting = Replayer(self._policy_action, self.backend)
        self._updating = Replayer(self._step_up, self.backend)

    def _adopt(self, hypothesis: Hypothesis) -> None:
        self.hypothesis = hypothesis
        self._weights = [*self._perception.encoder.parameters(), *hypothesis.parameters()]
        self._rule = self._new_rule(self._weights, self.settings, self._generator)

    def _hold_scale(self) -> None:
        if self.rounds.holds_policy:
            self._held_scale = copy.deepcopy(self.experience.observation_scale)

    @property
    def _is_warming_up(self) -> bool:
        return not self._updates if self.rounds.holds_policy else self.experience.replay.added < WARM_UP_STEPS

    def act(self, observation: np.ndarray, forbidden: np.ndarray | None) -> np.ndarray:
        if self._is_warming_up:
            return self.actions.sample(self._rng, forbidden)
        self._seen = observation, forbidden
        chosen = self._acting(forbidden is None) if self._is_replayable() else self._policy_action()
        action = chosen.cpu().numpy().copy()
        if action.ndim and not math.isfinite(action.sum()):
            raise self._diverged()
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
        self.hypothesis.prepare(self._rule.choose, new_episode, new_round)

    def _learn(self) -> None:
        # A form is judged on the warm-up's data at the least.
        if self.experience.replay.added >= WARM_UP_STEPS and not self.hypothesis.suits_data():
            self._change_form()
        while self._is_update_due():
            self.update()
        if self._updates // _UPDATES_BETWEEN_CHECKS > self._checks:
            self._checks = self._updates // _UPDATES_BETWEEN_CHECKS
            self.check_health()

    def _is_update_due(self) -> bool:
        return self._updates < int(
            (self.experience.replay.added - WARM_UP_STEPS) * self.settings.updates_per_step
        )

    def _is_replayable(self) -> bool:
        """With images there would be little to gain."""
        return not self.observations.images and self.hypothesis.update_path() is not None

    def _path(self) -> Hashable | None:
        """Of the next update, or None if it cannot be replayed."""
        if self._rule.is_steady and self._is_replayable():
            return self.hypothesis.update_path(), self.experience.replay.masked
        return None

    def lend_action(self, observation: np.ndarray, forbidden: np.ndarray | None) -> Loan | None:
        """The tape of the coming `act`, if it may be stacked."""
        if self._is_warming_up or self.rounds.holds_policy or self._path() is None:
            return None
        self._seen = observation, forbidden
        return forbidden is None, self._acting.lend(forbidden is None)

    def lend_update(self) -> Loan | None:
        """The tape of the next `update`, if that is due and may be stacked."""
        path = self._path() if self._is_update_due() and not self.rounds.holds_policy else None
        return None if path is None else ((path, self._updates), self._updating.lend(path))

    def _change_form(self) -> None:
        with fitting_in_memory():
            self._adopt(self.hypothesis.successor())
        self._successions += 1
        if (step := self.experience.replay.added) > _LATE_CHANGE_OF_FORM:
            warnings.warn(
                f"At step {step:,} the states have outgrown a table, so networks take over. "
                "Returns will dip while they learn from the replay.",
                stacklevel=2,
            )

    def _step_up(self) -> tuple[Batch, Terms]:
        batch = self._perception.encode_batch(self.experience.sample(self.settings.batch_size))
        terms = self.hypothesis.terms(batch)
        self._rule.step(terms, lambda: self.hypothesis.excess(batch))
        batch = self._perception.upkeep(batch)
        self.hypothesis.upkeep(batch)
        return batch, Terms(terms.value.detach(), terms.mean_loss.detach(), terms.data_size)

    def update(self) -> None:
        path = self._path()
        batch, (value, mean_loss, size) = self._step_up() if path is None else self._updating(path)
        self.terms = Terms(value, mean_loss, size if isinstance(size, int) else len(self.experience.replay))
        self._updates += 1
        if batch.forbidden is not None and self._updates % UPDATES_BETWEEN_FITS == 0:
            self._mask_model = self._mask_model or self._new_mask_model()
            self._mask_model.fit(batch)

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
        return self.hypothesis.measurements() | self._rule.measurements()

    def check_health(self) -> None:
        loss_is_sane = self.terms is None or self.terms.mean_loss.abs().max() < _DIVERGED_LOSS
        if not (loss_is_sane and all(math.isfinite(weights.detach().sum()) for weights in self._weights)):
            raise self._diverged()

    def policy(self) -> Policy:
        """A snapshot that later training does not change."""
        return Policy(
            self.observations,
            self.actions,
            copy.deepcopy(self.experience.observation_scale),
            self._perception.average.network.frozen_copy().cpu(),
            self.hypothesis.policy_network(),
            self._mask_model.network.frozen_copy().cpu() if self._mask_model else None,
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

    def _new_mask_model(self) -> MaskModel:
        return MaskModel(self._perception.encoder.size, self.actions.size, self.settings, self._generator)

    def _diverged(self) -> MexError:
        return MexError(
            f"The loss diverged by step {self.experience.replay.added}. The last checkpoint is from before "
            "that. Start again with a lower --learning-rate, or a higher --eta."
        )

    def state_dict(self) -> State:
        terms = self.terms
        return {
            "spaces": [self.observations.layout, self.actions.layout],
            "perception": self._perception.state_dict(),
            "successions": self._successions,
            "hypothesis": self.hypothesis.state_dict(),
            "rule": self._rule.state_dict(),
            "mask_model": self._mask_model.state_dict() if self._mask_model else None,
            "experience": self.experience.state_dict(),
            "rounds": self.rounds.state_dict(),
            "held_scale": self._held_scale.state_dict() if self._held_scale else None,
            "rng": self._rng.bit_generator.state,
            "generator": self._generator.get_state(),
            "updates": self._updates,
            "terms": terms._asdict() if terms else None,
        }

    def load_state_dict(self, state: State) -> None:
        if state["spaces"] != [self.observations.layout, self.actions.layout]:
            raise MexError("The env's spaces differ from those this run was trained on. Use the same env.")
        self._perception.load_state_dict(state["perception"])
        self._successions = state.get("successions", 0)
        for _ in range(self._successions):
            self._adopt(self.hypothesis.successor())
        self.hypothesis.load_state_dict(state["hypothesis"])
        self._rule.load_state_dict(state["rule"])
        if state["mask_model"]:
            self._mask_model = self._new_mask_model()
            self._mask_model.load_state_dict(state["mask_model"])
        self.experience.load_state_dict(state["experience"])
        if "rounds" in state:  # a run from before there were rounds does not use them
            self.rounds.load_state_dict(state["rounds"])
        if self._held_scale:
            self._held_scale.load_state_dict(state["held_scale"])
        self._rng.bit_generator.state = state["rng"]
        self._generator.set_state(state["generator"].clone())
        self._updates = state["updates"]
        self.terms = Terms(**copy.deepcopy(state["terms"])) if state["terms"] else None

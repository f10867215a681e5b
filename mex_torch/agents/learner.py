"""A hypothesis, a rule and their data. It works on encoded observations and actions; `Agent` translates."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch

from mex_torch.agents import health
from mex_torch.agents.functions import Functions
from mex_torch.agents.game_policy import policy_class
from mex_torch.agents.mask_model import MaskModel
from mex_torch.agents.perception import Perception
from mex_torch.agents.policy import Policy
from mex_torch.agents.schedule import Schedule
from mex_torch.agents.table import CLASSES, settings_in_effect
from mex_torch.agents.update import Trained
from mex_torch.data.batch import Batch
from mex_torch.data.memory import fitting_in_memory
from mex_torch.data.replay import Transition
from mex_torch.data.tensors import to_tensors
from mex_torch.experience import Experience
from mex_torch.hypotheses.base import Hypothesis, Spaces, View
from mex_torch.hypotheses.optional import HandsOver, Plans, requiring
from mex_torch.networks.optimiser import Adam
from mex_torch.objective import Terms
from mex_torch.rules import RULES
from mex_torch.settings import Settings
from mex_torch.storage import State

_UPDATES_BETWEEN_CHECKS = 100  # a check makes the CPU wait for the device
_LONG_BURST = 50  # updates
_MOST_CATCHING_UP = 20_000  # updates


def _apart(terms: Terms) -> Terms:
    """A compiled update's results may be views of its whole batch, which would be saved with them."""
    return Terms._make(each.clone() if isinstance(each, torch.Tensor) else each for each in terms)


class Learner:
    """Acts and learns. It is built from spaces, never from an env, so it cannot see the true model."""

    def __init__(self, spaces: Spaces, settings: Settings, seed: int, budget: int = 0) -> None:
        """`budget` is how many transitions it is to learn from, if that is known."""
        rule, _, hypothesis_class = settings.agent.partition("-")
        self.settings, self._spaces, self._device = settings, spaces, torch.device(settings.device)
        self._rng = np.random.default_rng(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._perception = Perception(spaces, settings, self._generator)
        self._new_rule = partial(RULES[rule], settings, self._generator)
        in_effect = settings_in_effect(settings)
        self._new_hypothesis = partial(
            CLASSES[hypothesis_class],
            spaces._replace(features=self._perception.encoder.size),
            in_effect,
            self._generator,
        )
        hypothesis = self._new_hypothesis()
        self.experience = Experience(
            spaces.observations, spaces.actions, in_effect, self._rng, hypothesis.has_memory
        )
        self.schedule = Schedule(self.experience, settings, budget)
        self.defers_bursts = False  # if so, its caller calls `learn_burst`
        self.updates = self._handovers = 0
        self._adopt(hypothesis)
        self.terms: Terms | None = None  # of the latest update
        self._memories: dict[int, np.ndarray] = {}  # the hypothesis's recurrent state, by stream
        self._mask_model: MaskModel | None = None

    def _adopt(self, hypothesis: Hypothesis) -> None:
        settings = self.settings
        self.hypothesis, self.rule = hypothesis, self._new_rule()
        self.experience.scales.follows_returns = hypothesis.has_robust_units
        self.units = self.experience.units
        self._weights = [each for each in self._perception.encoder.parameters() if each.requires_grad]
        self._weights += hypothesis.parameters()
        self._state = Trained(
            hypothesis, self._perception, Adam(self._weights, settings.learning_rate, settings)
        )
        # A subclass must say so itself, or Python state that it adds would silently be frozen.
        is_pure = vars(type(hypothesis)).get("is_pure", False) and self._perception.is_pure
        # Groups come in varying numbers.
        self.is_pure = is_pure and settings.bellman_loss != "average"
        self._functions = Functions(self._state, self._device)
        self._planner = hypothesis if isinstance(hypothesis, Plans) else None
        self._provisional = hypothesis if isinstance(hypothesis, HandsOver) else None
        self._compile_if_due()

    def _compile_if_due(self) -> None:
        self._functions.switch(self.is_pure and self.schedule.compiles(self.hypothesis, self.updates))

    @property
    def is_warming_up(self) -> bool:
        if self.experience.scales.has_inherited or (self.experience.logged and self.updates):
            return False
        if self.schedule.holds_policy:
            return not self.updates
        return (
            self.experience.replay.added
            < self.experience.scales.trial.failed_at + self.settings.warm_up_steps
        )

    @property
    def runs_past_time_limits(self) -> bool:
        """Whether its values do."""
        scales = self.experience.scales
        return self.hypothesis.bootstraps and not (scales.follows_returns and scales.has_deadline)

    def act(self, observation: np.ndarray, forbidden: np.ndarray | None, stream: int = 0) -> np.ndarray:
        """The encoded action to play. A stream is one copy of the env."""
        actions, step = self._spaces.actions, self.experience.replay.steps_before(observation, stream)
        if self.is_warming_up or self.schedule.acts_uniformly(step):
            return actions.sample(self._rng, forbidden)
        view = self._host_view(observation, forbidden, step, stream)
        extras = self.hypothesis.acting_extras(self.experience, stream)
        action = self._functions.act.as_array(
            view.features, view.forbidden, view.memory, view.units, view.is_plain, extras, view=view
        )
        if health.came_from_nan(action, forbidden):
            raise health.diverged(self.experience.replay.added)
        dither = self.settings.dither
        return actions.dither(action, dither, self._rng, forbidden) if dither else action

    def observe(self, transition: Transition, stream: int = 0) -> None:
        """Stores the transition, and makes the updates that are due."""
        step = self.experience.replay.steps_before(transition.observation, stream)
        if not step:
            self.abandon_episode(stream)
        has_memory = self.hypothesis.has_memory
        view = self._host_view(transition.observation, None, step, stream) if has_memory else None
        self.store(transition, step, stream, is_optimistic=not self.schedule.is_plain_episode(stream, step))
        if view and not transition.terminated:
            self._memories[stream] = self._functions.remember.as_array(
                view.features, view.memory, transition.action, view=view
            )
        self.schedule.check_length(step + 1)
        self._learn(transition.is_last, stream)

    def abandon_episode(self, stream: int = 0) -> None:
        """The stream's next observation begins an episode, though the last did not end."""
        if stream in self.experience.replay.in_progress:
            self.experience.replay.abandon_episode(stream)
            self._learn(True, stream)

    def store(self, transition: Transition, step: int, stream: int = 0, is_optimistic: bool = False) -> None:
        """Adds the transition, which is that step of its episode, to the data. It makes no update."""
        self.experience.add(transition, stream, is_optimistic)
        self.hypothesis.observe(transition, step, self._latest)

    def _learn(self, ends_episode: bool, stream: int) -> None:
        schedule = self.schedule
        ends_round = ends_episode and schedule.end_episode(stream)
        if schedule.holds_policy:
            if ends_round:
                self.learn_burst()
            elif schedule.ends_burst(self.hypothesis):
                self.catch_up(rescales=False)  # a policy that is held keeps its scales
        elif schedule.ends_burst(self.hypothesis) and not self._defers:
            self.learn_burst()
        # Streams share one member, which would otherwise change several times in each of their episodes.
        self.hypothesis.prepare(self.rule.choose, ends_episode and stream == 0, ends_round)

    @property
    def _defers(self) -> bool:
        return self.defers_bursts and self.hypothesis.learns_in_bursts

    @property
    def has_deferred_burst(self) -> bool:
        return self._defers and self.schedule.ends_burst(self.hypothesis)

    def learn_burst(self) -> None:
        """Counts the new transitions, and makes all the updates that are due."""
        self.catch_up()
        if self.experience.scales.fails_trial():
            self._start_afresh()
        self._choose_class()
        self._update_until(self.schedule.updates_due(self.hypothesis, self.experience.replay.added))

    @property
    def logged_updates_left(self) -> int:
        return max(0, self.schedule.logged_updates - self.updates)

    def learn_from_log(self) -> None:
        """A burst of the updates that come before its first step."""
        self._choose_class()
        self._update_until(self.updates + min(self.logged_updates_left, _LONG_BURST))
        self.hypothesis.prepare(self.rule.choose, True, True)

    def _start_afresh(self) -> None:
        """Unlearning a policy that no longer works takes longer than learning one. The data are kept."""
        spaces, handovers = self._spaces, self._handovers
        self._perception = Perception(spaces, self.settings, self._generator)
        self.updates = self._handovers = 0
        self._adopt(self._new_hypothesis())
        self.follow_handovers(handovers)
        self.experience.scales.forget(spaces.observations, spaces.actions)
        self.catch_up()
        self._ignore_features()

    def _choose_class(self) -> None:
        """Between a table and networks, but only after the warm-up."""
        f = self._provisional
        if f and self.experience.replay.added >= self.settings.warm_up_steps and not f.suits_data():
            self._hand_over()

    def _update_until(self, due: int) -> None:
        if (count := due - self.updates) > 0:
            for batch in self.hypothesis.sample(self.experience, count):
                self.update(batch)
            for batch in self._planner.planning_batches(self.experience, count) if self._planner else ():
                self._functions.plan(batch)
            self._compile_if_due()

    def catch_up(self, rescales: bool = True) -> None:
        """Counts the transitions that have been stored since the last call."""
        ignored = self.experience.leverage.embedding.ignored.tobytes()
        self.experience.catch_up(rescales)
        self.units = self.experience.units if rescales else self.units
        if ignored != self.experience.leverage.embedding.ignored.tobytes():
            self._ignore_features()

    def _ignore_features(self) -> None:
        if self._perception.passes_features:
            ignored = self.experience.leverage.embedding.ignored
            self.hypothesis.ignore_features(torch.tensor(ignored, device=self._device))

    def update(self, sample: Batch) -> None:
        functions, replay = self._functions, self.experience.replay
        self.rule.adapt(lambda: float(functions.excess(sample)))
        self.terms, batch = functions.update(sample, np.float64(self.rule.eta))
        self.updates += 1
        if replay.masked and self.updates % self.settings.mask_fit_every == 0:
            options = batch.options and batch.options.now
            functions.fit_masks(batch.observation, batch.forbidden, options, model=self._masks())
        if self.updates % _UPDATES_BETWEEN_CHECKS == 0:
            self.check_health()

    @torch.no_grad()
    def _latest(self) -> Batch:
        return self._perception.encode(to_tensors(self.experience.batches.latest(), self._device))

    def _masks(self) -> MaskModel:
        sizes = self._perception.encoder.size, self._spaces.actions.size
        self._mask_model = self._mask_model or MaskModel(*sizes, self.settings, self._generator)
        return self._mask_model

    def _hand_over(self) -> None:
        with fitting_in_memory():
            self.follow_handovers(self._handovers + 1)
        self._ignore_features()
        # The networks make up for the table's updates before they act, so that returns do not dip.
        due = min(self.updates, self.schedule.updates_due(self.hypothesis, self.experience.replay.added))
        self.updates = max(0, due - _MOST_CATCHING_UP)
        while self.updates < due:
            self._update_until(min(due, self.updates + _LONG_BURST))

    def check_health(self) -> None:
        if not health.is_healthy(self.terms, self._weights, len(self.experience.replay)):
            raise health.diverged(self.experience.replay.added)

    def _host_view(self, records: np.ndarray, forbidden: np.ndarray | None, step: int, stream: int) -> View:
        """A view with arrays in place of tensors, whose features have not been through the encoder."""
        scale = self.experience.scales.observations
        memory: Any = self._memories.get(stream) if step else None
        arrays: Any = scale.normalise(records), None if forbidden is None else forbidden[None]
        return View(
            records,
            arrays[0],
            arrays[1],
            self.units,
            np.bool_(self.schedule.is_plain_episode(stream, step)),
            step,
            memory,
        )

    @torch.no_grad()
    def view(self, records: np.ndarray, forbidden: np.ndarray | None, step: int = 0, stream: int = 0) -> View:
        view = self._host_view(records, forbidden, step, stream)
        inputs, mask, memory, units = to_tensors(
            (view.features, view.forbidden, view.memory, view.units), self._device
        )
        return view._replace(
            features=self._perception.encoder(inputs), forbidden=mask, memory=memory, units=units
        )

    def measurements(self) -> dict[str, float]:
        experience = self.experience
        of_data = experience.scales, experience.leverage, experience.search, experience.hindsight
        parts = self.hypothesis, self.rule, *of_data
        return {tag: value for part in parts for tag, value in part.measurements().items()}

    def policy(self) -> Policy:
        """A snapshot that later training does not change."""
        observations, experience, settings = self._spaces.observations, self.experience, self.settings
        return policy_class(self._spaces.actions)(
            observations,
            self._spaces.actions,
            copy.deepcopy(experience.scales.observations),
            self._perception.average.network.frozen_copy().cpu(),
            self.hypothesis.policy_network(),
            self._mask_model.network.frozen_copy().cpu() if self._mask_model else None,
            observations.mask_key if settings.action_mask == "honour" else None,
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
            "schedule": self.schedule.state_dict(),
            "terms": self.terms and _apart(self.terms)._asdict(),
            "experience": self.experience.state_dict(),
            "memories": {stream: torch.from_numpy(each) for stream, each in self._memories.items()},
            "rng": self._rng.bit_generator.state,
            "generator": self._generator.get_state(),
        }

    def follow_handovers(self, count: int) -> None:
        """Replaces the hypothesis by its successor, until it has been handed over `count` times in all."""
        for _ in range(self._handovers, count):
            self._adopt(requiring(self.hypothesis, HandsOver).successor())
        self._handovers = count

    def load_networks(self, state: State) -> None:
        self._perception.load_stored(state["perception"])
        self.hypothesis.load_state_dict(state["hypothesis"])
        if state["mask_model"]:
            self._masks().load_state_dict(state["mask_model"])

    def load_state_dict(self, state: State) -> None:
        self.follow_handovers(state["handovers"])
        self.load_networks(state)
        self.updates = state["updates"]
        self.schedule.load_state_dict(state["schedule"])
        self._state.optimiser.load_state_dict(state["optimiser"])
        self.rule.load_state_dict(state["rule"])
        self.terms = Terms(**copy.deepcopy(state["terms"])) if state["terms"] else None
        self.experience.load_state_dict(state["experience"])
        self._compile_if_due()
        self._memories = {stream: each.numpy().copy() for stream, each in state["memories"].items()}
        self.units = self.experience.units
        self._rng.bit_generator.state = state["rng"]
        self._generator.set_state(state["generator"].clone())

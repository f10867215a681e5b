"""V and L of a population of latent-state models, and which member plays. docs/memory.md derives them."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mex_torch.data.batch import Batch
from mex_torch.data.replay import Transition
from mex_torch.data.sampler import Sequences
from mex_torch.data.tensors import to_tensors
from mex_torch.experience import Experience
from mex_torch.hypotheses.base import Choose, Hypothesis, Spaces, StartValues, View
from mex_torch.hypotheses.latent.alphabet import END, Alphabet
from mex_torch.hypotheses.latent.belief_planning import Plan
from mex_torch.hypotheses.latent.control import EpisodeLengths, Planner, action_values
from mex_torch.hypotheses.latent.controller import AT_START, MIDWAY, Controller
from mex_torch.hypotheses.latent.operators import (
    Kernel,
    LatentStates,
    Outline,
    SignedOperators,
    Trajectories,
    negative_log_likelihood,
    visits,
)
from mex_torch.hypotheses.latent.population import Population
from mex_torch.hypotheses.latent.sizes import sizes_of
from mex_torch.hypotheses.likelihood import require_likelihood
from mex_torch.objective import Terms
from mex_torch.rules.predictions import Layer, Predictions
from mex_torch.settings import Settings
from mex_torch.settings.constants import LatentConfig
from mex_torch.storage import State

_JUDGED_ENTRIES = 2**21  # limits memory
_JUDGED_STEPS, _COUNTED_STEPS = 2_048, 8_192  # of data, on which models are compared, and visits counted
_JUDGE_EVERY = 32  # updates
_CHOOSE_EVERY = 32  # steps of a long episode, between choices of a model
_RIVALS = 2  # the best members, which are planned in
_DELTA = 0.05  # in β
_OPTIMISM_GAIN = 40.0  # so that Adam reaches the maximiser within a few dozen updates


class _Plans(NamedTuple):
    """What the latest planning found. Values are in units of `reward_size`."""

    values: Tensor  # V_f of each rival
    losses: Tensor  # their L
    controllers: list[Controller]
    plain_value: float
    weight: float  # on their values
    bonus_loss: float  # L of a bonus of size 1. V and L are both in proportion to it
    reward_size: float
    data_size: int


class _Optimism(nn.Module):
    """The size of the bonus. Its maximiser is 1/η."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self) -> Tensor:
        return _OPTIMISM_GAIN * self.weight


class LatentModel(Hypothesis):
    """A learned POMDP, planned in by point-based value iteration. CPU only."""

    defaults: ClassVar[dict[str, Any]] = {"updates_per_step": 0.25, "discount": 1.0, "sequence_length": 32}
    own_settings = ("sequence_length", "latent_states", *LatentConfig.model_fields)
    has_memory = needs_finite_spaces = plans_by_step = True
    bootstraps = learns_in_bursts = False
    operators: ClassVar[type[LatentStates]] = LatentStates

    def __init__(self, spaces: Spaces, settings: Settings, generator: torch.Generator) -> None:
        require_likelihood(settings)
        observations, self._actions, size = sizes_of(spaces, settings)
        self._settings, self._generator = settings, generator
        self.alphabet = Alphabet(observations, self._actions)
        models = self.operators(settings.latent_members, size, self._actions, 1 + observations)
        self.population = Population(models, settings.latent_penalty, generator)
        self.optimism = _Optimism()
        self._lengths = EpisodeLengths(spaces.time_limit)
        self._updates, self._is_time_to_choose = 0, False
        self._plans: _Plans | None = None
        self._playing: Controller | None = None

    def parameters(self) -> Iterator[nn.Parameter]:
        return chain(self.model.parameters(), self.optimism.parameters())

    @property
    def model(self) -> LatentStates:
        return self.population.model

    @property
    def _planner(self) -> Planner:
        return Planner(self.alphabet, self._lengths.horizon, self._settings)

    @property
    def _outline(self) -> Outline:
        return Outline(self._planner.horizon, len(self.alphabet), self.alphabet.reward_count)

    def _kernel(self, model: LatentStates, members: Tensor | slice = slice(None)) -> Kernel:
        kernel: Kernel = model(self._outline.symbols, self._outline.rewards, members)
        return kernel

    def _radius(self, data_size: int) -> float:
        """β, in nats: `log(data / δ)`."""
        return math.log(data_size / _DELTA)

    def sample(self, experience: Experience, count: int) -> Iterator[Batch]:
        return (self._prepared(batch, experience) for batch in experience.batches(count))

    def _prepared(self, batch: Batch, experience: Experience) -> Batch:
        """Models are compared, replaced and planned in here, every so often."""
        config = self._settings
        if not self._updates:
            # Its guesses at the structure need the horizon and the symbols, which the warm-up has shown.
            self.population.start(self._outline)
        if self._updates % _JUDGE_EVERY == 0:
            self._judge(experience)
        if (
            self._plans is None
            or self._updates % max(config.latent_plan_every, self._planner.depth // 4) == 0
        ):
            self._plans = self._plan(experience, float(batch.units.value))
        self._updates += 1
        windows: Any = batch.windows
        return batch._replace(extras=self._trajectories(experience, Sequences(windows.slot, windows.scored)))

    def terms(self, batch: Batch) -> Terms:
        assert self._plans is not None
        data_size, size, bonus_loss = int(batch.data_size), self.optimism()[None], self._plans.bonus_loss
        losses = _mean_loss(self._kernel(self.model), *to_tensors(batch.extras, torch.device("cpu")))
        priors = self.model.prior_loss().sum() + bonus_loss * size.square()
        return Terms(2 * bonus_loss * size, losses.sum() + priors / data_size, data_size)

    def _trajectories(self, experience: Experience, windows: Sequences) -> tuple[Trajectories, Tensor]:
        """And which of their steps are scored."""
        replay, slots = experience.replay, windows.slots
        rows, index = np.unique(replay.rows_of(slots), return_inverse=True)
        symbol = self.alphabet.symbols(replay.observations.take(rows))[torch.from_numpy(index)]
        action = torch.from_numpy(replay.action[slots])
        # An end at the horizon is no surprise, and to model it would take a state for each step. So it
        # counts only where it would likely have come anyway.
        is_early = torch.from_numpy(replay.step[slots] + 1 < self._planner.horizon)
        is_own_end = is_early | self.alphabet.usually_ends(action, symbol[:, 1:])
        symbol[:, 1:][torch.from_numpy(replay.terminated[slots]) & is_own_end] = END
        place = torch.from_numpy(np.where(replay.step[slots[:, 0]] == 0, AT_START, MIDWAY))
        reward = self.alphabet.reward_numbers(replay.reward[slots], self._generator)
        return Trajectories(place, symbol.T, action.T, reward.T), torch.from_numpy(windows.scored).T

    def _judge(self, experience: Experience) -> None:
        kernel = self._kernel(self.population.average)
        size = min(_JUDGED_STEPS, _JUDGED_ENTRIES // kernel.entries_per_step)
        data = self._trajectories(experience, experience.sampler.windows(size, uniformly=True))
        self.population.judge(_mean_loss(kernel, *data), len(experience.replay))
        self.population.replace_worst(self._updates, self._outline)

    def _plan(self, experience: Experience, unit: float) -> _Plans:
        config, planner, data_size = self._settings, self._planner, len(experience.replay)
        _, reward_size = self.alphabet.rewards(planner.horizon)
        root_episodes = math.sqrt(data_size / planner.depth)
        return_size = min(unit / reward_size, planner.depth)
        rivals = self.population.shortfalls.argsort(stable=True)[:_RIVALS]
        leverage = 1 / (config.latent_ridge + self._visits(experience, rivals))
        weight = config.latent_leverage_weight * root_episodes / planner.depth
        bonus = self.optimism().item() * weight * return_size * leverage
        kernel, graph = self._valid_plan(rivals, bonus, config.latent_points, self._generator)
        return _Plans(
            values=graph.value,
            losses=self.population.shortfalls[rivals],
            controllers=[planner.controller(kernel, graph, member) for member in range(len(rivals))],
            plain_value=self._plain_plan(config.latent_points, self._generator)[1].value.item(),
            weight=root_episodes / return_size,
            bonus_loss=weight**2 * leverage[0, :, : self.model.sizes[rivals[0]]].sum().item(),
            reward_size=reward_size,
            data_size=data_size,
        )

    def _visits(self, experience: Experience, members: Tensor) -> Tensor:
        """[members, actions, size], in all the data. A long replay's are estimated from a sample."""
        kernel = self._kernel(self.population.average, members)._replace(signed=None)
        size = min(_COUNTED_STEPS, _JUDGED_ENTRIES // kernel.entries_per_step)
        data, scored = self._trajectories(experience, experience.sampler.windows(size, uniformly=True))
        return visits(kernel, data, scored) * len(experience.replay) / scored.sum()

    def _plain_plan(self, points: int, generator: torch.Generator) -> tuple[Kernel, Plan]:
        return self._valid_plan(self.population.penalised.argmin()[None], 0.0, points, generator)

    @torch.no_grad()
    def _valid_plan(
        self, members: Tensor, bonus: Tensor | float, points: int, generator: torch.Generator
    ) -> tuple[Kernel, Plan]:
        """In their POMDPs, if a PSR's operators prove invalid."""
        planner, kernel = self._planner, self._kernel(self.population.average, members)
        graph = planner.plan(planner.process(kernel, bonus), points, generator)
        if not graph.is_possible.all():
            kernel = kernel._replace(signed=None)
            graph = planner.plan(planner.process(kernel, bonus), points, generator)
        return kernel, graph

    def excess(self, batch: Batch) -> float:
        assert self._plans is not None
        return float(
            self._plans.bonus_loss * self.optimism().item() ** 2 / self._radius(int(batch.data_size))
        )

    def upkeep(self, batch: Batch) -> None:
        self.population.grow_older()

    def observe(self, transition: Transition, step: int, as_batch: Callable[[], Batch]) -> None:
        self.alphabet.add(transition, begins_episode=step == 0)
        self._is_time_to_choose = (step + 1) % _CHOOSE_EVERY == 0
        self._lengths.add(transition, step + 1)
        if step + 1 < self._lengths.horizon:
            self.alphabet.count_ending(transition)

    def remember(self, view: View, action: Tensor) -> Tensor:
        """[steps, 2]: the latest symbols and actions."""
        latest = torch.tensor([[int(self.alphabet.symbols(view.record)), int(action)]])
        history = latest if view.memory is None else torch.cat([view.memory.cpu(), latest])
        return history[-self._settings.sequence_length :]

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:
        if (plans := self._plans) and (new_episode or self._is_time_to_choose):
            standing = Terms(plans.weight * plans.values, plans.losses / plans.data_size, plans.data_size)
            self._playing = plans.controllers[choose(standing, self._radius(plans.data_size))]

    def act(self, view: View) -> Tensor:
        q = self._action_values(view)
        return ((q == q.max()) + torch.rand(len(q), generator=self._generator) / 2).argmax()

    def _action_values(self, view: View) -> Tensor:
        playing, history = self._playing, [] if view.memory is None else view.memory.tolist()
        q = action_values(playing, history, view.record, view.step) if playing else torch.zeros(self._actions)
        return q if view.forbidden is None else q.masked_fill(view.forbidden[0].cpu(), -math.inf)

    def start_values(self, view: View) -> StartValues:
        if not (self._playing and self._plans):
            return StartValues(0.0, 0.0)
        values = self._action_values(view).max().item(), self._plans.plain_value
        return StartValues(*(value * self._plans.reward_size / float(view.units.value) for value in values))

    def predictions(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Predictions, Any]:
        controller = self._playing or Controller.blank(self._actions)
        predictions, carried = controller.predictions(step, layer, view.record, carried)
        unit = self._plans.reward_size if self._plans else 1.0
        assert predictions.reward is not None
        return predictions._replace(q=unit * predictions.q, reward=unit * predictions.reward), carried

    def measurements(self) -> dict[str, float]:
        if not self._updates:
            return {}
        return {"model/states": float(self.model.sizes[self.population.penalised.argmin()])}

    @torch.no_grad()
    def policy_network(self) -> Controller:
        if not self._updates:
            return Controller.blank(self._actions)
        return self._planner.controller(
            *self._plain_plan(self._settings.latent_saved_points, torch.Generator()), 0
        )

    def state_dict(self) -> State:
        plans = self._plans._asdict() if self._plans else None
        return super().state_dict() | {
            "alphabet": self.alphabet.state_dict(),
            "lengths": self._lengths.state_dict(),
            "updates": self._updates,
            "plans": plans and plans | {"controllers": [each.state_dict() for each in plans["controllers"]]},
            "playing": self._playing.state_dict() if self._playing else None,
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.alphabet.load_state_dict(state["alphabet"])
        self._lengths.load_state_dict(state["lengths"])
        self._updates = state["updates"]
        if plans := state["plans"]:
            self._plans = _Plans(**plans)._replace(
                values=plans["values"].clone(),
                losses=plans["losses"].clone(),
                controllers=[Controller.from_state_dict(each) for each in plans["controllers"]],
            )
        self._playing = Controller.from_state_dict(state["playing"]) if state["playing"] else None


class PredictiveStateModel(LatentModel):
    """A learned PSR: the same, with operators that may be signed."""

    operators = SignedOperators


def _mean_loss(kernel: Kernel, data: Trajectories, scored: Tensor) -> Tensor:
    return (negative_log_likelihood(kernel, data) * scored).sum(dim=(1, 2)) / scored.sum()

"""V and L of a population of latent-state models, and which member plays."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mex_torch.claims import Claims, Layer
from mex_torch.controller import AT_START, MIDWAY, Controller
from mex_torch.data.alphabet import END, Alphabet
from mex_torch.data.experience import Batch
from mex_torch.data.replay import Transition
from mex_torch.data.windows import Windows
from mex_torch.hypotheses.base import Choose, Hypothesis, Spaces, StartValues, View
from mex_torch.hypotheses.latent.belief_planning import Plan, soft_value
from mex_torch.hypotheses.latent.control import Episodes, Planner
from mex_torch.hypotheses.latent.operators import (
    Kernel,
    LatentStates,
    Outline,
    Trajectories,
    negative_log_likelihood,
)
from mex_torch.hypotheses.latent.population import MEMBERS, OPTIMISTIC, PLAIN, Population
from mex_torch.hypotheses.latent.sizes import sizes_of
from mex_torch.objective import Terms
from mex_torch.settings import Settings
from mex_torch.storage import State

_VALUE_WEIGHT = 1.5
_TEMPERATURE = 0.5
_DOUBT = 0.05
_POINTS, _SAVED_POINTS = 32, 256
_PLAN_EVERY = 8  # updates, or more for a deep plan
_CHOOSE_EVERY = 32  # steps, within an episode
_JUDGE_EVERY = 32  # updates
_JUDGED_STEPS, _JUDGED_ENTRIES = 2048, 2**21  # the second limits memory


class _Plans(NamedTuple):
    """What the latest planning found. Values are in units of `reward_size`."""

    values: Tensor  # V_f of each optimistic member
    gradients: list[Tensor]
    controllers: list[Controller]
    plain_value: float
    weight: float  # on V
    reward_size: float
    data_size: int


def _radius(data_size: int) -> float:
    """β, in nats: `log(data / δ)`."""
    return math.log(data_size / _DOUBT)


class LatentModel(Hypothesis):
    """It stays on the CPU."""

    has_memory, needs_finite_spaces, bootstraps = True, True, False

    def __init__(
        self, spaces: Spaces, settings: Settings, generator: torch.Generator, form: type[LatentStates]
    ) -> None:
        observations, self._actions, size = sizes_of(spaces, settings)
        self._discount = settings.discount
        self._generator = generator
        self.alphabet = Alphabet(observations, self._actions)
        self.population = Population(form(MEMBERS, size, self._actions, 1 + observations), generator)
        self._episodes = Episodes(settings.sequence_length, spaces.time_limit)
        self._updates = 0
        self._plans: _Plans | None = None
        self._playing: Controller | None = None

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.population.model.parameters()

    @property
    def model(self) -> LatentStates:
        return self.population.model

    @property
    def _planner(self) -> Planner:
        return Planner(self.alphabet, self._episodes.horizon, self._discount)

    @property
    def _outline(self) -> Outline:
        return Outline(self._planner.horizon, len(self.alphabet), len(self.alphabet.rewards()))

    def _kernel(self, model: LatentStates, members: slice = slice(None)) -> Kernel:
        kernel: Kernel = model(self._outline.symbols, self._outline.rewards, members)
        return kernel

    def terms(self, batch: Batch) -> Terms:
        assert batch.windows is not None
        if not self._updates:
            # Its guesses at the structure need the horizon and the symbols, which the warm-up has shown.
            self.population.start(self._outline)
        if self._updates % _JUDGE_EVERY == 0:
            self._judge(batch)
        if self._plans is None or self._updates % max(_PLAN_EVERY, self._planner.depth // 4) == 0:
            self._plans = self._plan(batch)
        losses = self._mean_loss(self._kernel(self.model), batch.windows)
        losses = losses + self.model.prior_loss() / batch.data_size
        self._updates += 1

        # Between plans, V is followed along its latest gradient.
        moved = sum(
            (gradient * (weights - weights.detach())[OPTIMISTIC]).flatten(1).sum(dim=1)
            for weights, gradient in zip(self.model.weights, self._plans.gradients, strict=True)
        )
        value = self._plans.weight * (self._plans.values + moved)
        return Terms(value, losses[OPTIMISTIC] + losses[PLAIN], batch.data_size)

    def _mean_loss(self, kernel: Kernel, windows: Windows) -> Tensor:
        symbol, action = self.alphabet.symbols(windows.records), windows.action[:, 1:].cpu()
        # An end at the horizon is no surprise, and to model it would take a state for each step. So it
        # counts only where it would likely have come anyway.
        is_early = torch.from_numpy(windows.step + 1 < self._planner.horizon)
        is_own_end = is_early | self.alphabet.usually_ends(action, symbol[:, 1:])
        symbol[:, 1:][torch.from_numpy(windows.terminated) & is_own_end] = END
        place = torch.from_numpy(np.where(windows.step[:, 0] == 0, AT_START, MIDWAY))
        reward = self.alphabet.reward_numbers(windows.reward, self._generator)
        data = Trajectories(place, symbol.T, action.T, reward.T)
        scored = windows.scored.T.cpu()
        return (negative_log_likelihood(kernel, data) * scored).sum(dim=(1, 2)) / scored.sum()

    def _judge(self, batch: Batch) -> None:
        assert batch.more_windows is not None
        kernel = self._kernel(self.population.average)
        windows = batch.more_windows(min(_JUDGED_STEPS, _JUDGED_ENTRIES // kernel.entries_per_step))
        self.population.judge(self._mean_loss(kernel, windows), batch.data_size)
        self.population.replace_worst(self._updates, self._outline)

    def _plan(self, batch: Batch) -> _Plans:
        planner, reward_size = self._planner, self.alphabet.reward_size
        root_episodes = math.sqrt(batch.data_size / planner.depth)
        return_size = min(batch.unit / reward_size, planner.depth)
        kernel = self._kernel(self.model, OPTIMISTIC)
        process = planner.process(kernel, hopes=True)
        graph = planner.plan(process, _POINTS, self._generator)
        value = soft_value(process, graph, _TEMPERATURE * return_size / root_episodes)
        bound = batch.bound * batch.unit / reward_size
        total = value.clamp(max=bound)[graph.is_possible].sum()
        gradients = torch.autograd.grad(total, self.model.weights, materialize_grads=True)
        self.model.retreat((~graph.is_possible).nonzero()[:, 0])
        return _Plans(
            values=graph.value.clamp(max=bound).where(graph.is_possible, -2 * planner.depth),
            # An impossible plan's values may have overflowed.
            gradients=[gradient[OPTIMISTIC].nan_to_num(0, 0, 0) for gradient in gradients],
            controllers=[planner.controller(kernel, graph, member) for member in range(len(value))],
            plain_value=self._plain_plan(_POINTS, self._generator)[1].value.item(),
            weight=_VALUE_WEIGHT * root_episodes / return_size,
            reward_size=reward_size,
            data_size=batch.data_size,
        )

    @torch.no_grad()
    def _plain_plan(self, points: int, generator: torch.Generator) -> tuple[Kernel, Plan]:
        """In the best plain member whose operators are valid, or failing that in the best one's POMDP."""
        planner, members = self._planner, self.population.plain_ranking()
        for rank, member in enumerate([*members, members[0]]):
            kernel = self._kernel(self.population.average, slice(member, member + 1))
            kernel = kernel if rank < len(members) else kernel._replace(signed=None)
            graph = planner.plan(planner.process(kernel, hopes=False), points, generator)
            if graph.is_possible:
                break
        return kernel, graph

    def excess(self, batch: Batch) -> float:
        return self.population.excess() / _radius(batch.data_size)

    def upkeep(self, batch: Batch) -> None:
        self.population.grow_older()

    def observe(self, transition: Transition, as_batch: Callable[[], Batch]) -> None:
        symbol = self.alphabet.add(transition, begins_episode=self._episodes.step == 0)
        self._episodes.add(symbol, transition)
        if self._episodes.step < self._episodes.horizon:
            self.alphabet.count_ending(transition)

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:
        if new_episode:
            self._episodes.restart()
        if (plans := self._plans) and self._episodes.step % _CHOOSE_EVERY == 0:
            mean_losses = self.population.playing_losses() / plans.data_size
            standing = Terms(plans.weight * plans.values, mean_losses, plans.data_size)
            self._playing = plans.controllers[choose(standing, _radius(plans.data_size))]

    def act(self, view: View) -> Tensor:
        q = self._action_values(view)
        return ((q == q.max()) + torch.rand(len(q), generator=self._generator) / 2).argmax()

    def _action_values(self, view: View) -> Tensor:
        playing = self._playing
        q = self._episodes.action_values(playing, view.record) if playing else torch.zeros(self._actions)
        return q if view.forbidden is None else q.masked_fill(view.forbidden[0].cpu(), -math.inf)

    def start_values(self, view: View) -> StartValues:
        if not (self._playing and self._plans):
            return StartValues(0.0, 0.0)
        values = self._action_values(view).max().item(), self._plans.plain_value
        return StartValues(*(value * self._plans.reward_size / view.unit for value in values))

    def claims(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Claims, Any]:
        controller = self._playing or Controller.blank(self._actions)
        claims, carried = controller.claims(step, layer, view.record, carried)
        unit = self._plans.reward_size if self._plans else 1.0
        assert claims.reward is not None
        return claims._replace(q=unit * claims.q, reward=unit * claims.reward), carried

    def measurements(self) -> dict[str, float]:
        if not self._updates:
            return {}
        return {"model/states": float(self.model.sizes[self.population.plain_ranking()[0]])}

    @torch.no_grad()
    def policy_network(self) -> Controller:
        if not self._updates:
            return Controller.blank(self._actions)
        return self._planner.controller(*self._plain_plan(_SAVED_POINTS, torch.Generator()), 0)

    def state_dict(self) -> State:
        plans = self._plans._asdict() if self._plans else None
        return super().state_dict() | {
            "alphabet": self.alphabet.state_dict(),
            "episodes": self._episodes.state_dict(),
            "updates": self._updates,
            "plans": plans and plans | {"controllers": [each.state_dict() for each in plans["controllers"]]},
            "playing": self._playing.state_dict() if self._playing else None,
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.alphabet.load_state_dict(state["alphabet"])
        self._episodes.load_state_dict(state["episodes"])
        self._updates = state["updates"]
        if plans := state["plans"]:
            self._plans = _Plans(**plans)._replace(
                values=plans["values"].clone(),
                gradients=[gradient.clone() for gradient in plans["gradients"]],
                controllers=[Controller.from_state_dict(each) for each in plans["controllers"]],
            )
        self._playing = Controller.from_state_dict(state["playing"]) if state["playing"] else None

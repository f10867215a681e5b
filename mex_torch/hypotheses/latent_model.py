"""The hypothesis of mex-pomdp and mex-psr. docs/memory.md derives its V."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mex_torch.controller import AT_START, MIDWAY, Controller
from mex_torch.data.alphabet import END, Alphabet
from mex_torch.data.experience import Batch
from mex_torch.data.replay import Transition
from mex_torch.data.windows import Windows
from mex_torch.envs.actions import DiscreteActions
from mex_torch.errors import MexError
from mex_torch.hypotheses.base import Choose, Hypothesis, Spaces, StartValues, View
from mex_torch.hypotheses.belief_planning import soft_value
from mex_torch.hypotheses.latent_control import MAX_DEPTH, Episode, Planner
from mex_torch.hypotheses.operators import (
    RESTARTS,
    Kernel,
    LatentStates,
    Trajectories,
    negative_log_likelihood,
)
from mex_torch.networks import Average
from mex_torch.objective import Terms
from mex_torch.settings import Settings
from mex_torch.storage import State

# Each restart has an optimistic member and, after all of those, a plain one.
_OPTIMISTIC, _PLAIN = slice(RESTARTS), slice(RESTARTS, None)
_MAX_BRANCHES = 2**12  # actions × observations
_OPERATOR_ENTRIES = 2**18
_USUAL_SIZE = 24
_POINTS, _SAVED_POINTS = 32, 256
_PLAN_EVERY = 8  # updates
_TEMPERATURE = 0.5
_HELD_OUT_SHARE = 0.2


class _Plans(NamedTuple):
    """What the latest planning found. Values are in units of `reward_size`."""

    values: Tensor  # V_f of each optimistic member
    gradients: list[Tensor]
    controllers: list[Controller]
    plain_value: float
    weight: float  # on V
    reward_size: float
    data_size: int


class LatentModel(Hypothesis):
    """It stays on the CPU."""

    has_memory, bootstraps = True, False

    def __init__(
        self, spaces: Spaces, settings: Settings, generator: torch.Generator, form: type[LatentStates]
    ) -> None:
        observations, self._actions = _discrete_sizes(spaces, settings)
        self._discount = settings.discount
        self._generator = generator
        self._time_limit = spaces.time_limit
        self.alphabet = Alphabet(observations, self._actions)
        size = settings.latent_states
        if size == "auto":
            size = _default_size(observations, self._actions)
        self.model = form(2 * RESTARTS, size, self._actions, 1 + observations)
        self.average = Average(self.model)
        self._episode = Episode(settings.sequence_length)
        self._updates = self._longest = self._unscored = 0
        self._held_out_losses = torch.zeros(2 * RESTARTS)
        self._plans: _Plans | None = None
        self._playing: Controller | None = None

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.model.parameters()

    @property
    def _planner(self) -> Planner:
        return Planner(self.alphabet, self._time_limit or max(1, self._longest), self._discount)

    def _kernel(self, model: LatentStates, members: slice = slice(None)) -> Kernel:
        kernel: Kernel = model(len(self.alphabet), len(self.alphabet.rewards()), members)
        return kernel

    def terms(self, batch: Batch) -> Terms:
        assert batch.windows is not None
        if not self._updates:
            # Its guesses at the structure need the horizon and the symbols, which the warm-up has shown.
            self.model.initialise(self._planner.horizon, len(self.alphabet), self._generator)
            self.average.network.move_towards(self.model, 1)
        if self._plans is None or self._updates % _PLAN_EVERY == 0:
            self._score_newest(batch)
            self._plans = self._plan(batch)
        losses = self._mean_loss(self.model, batch.windows)
        self._updates += 1

        # Between plans, V is followed along its latest gradient.
        moved = sum(
            (gradient * (weights - weights.detach())[_OPTIMISTIC]).flatten(1).sum(dim=1)
            for weights, gradient in zip(self.model.weights, self._plans.gradients, strict=True)
        )
        value = self._plans.weight * (self._plans.values + moved)
        return Terms(value, losses[_OPTIMISTIC] + losses[_PLAIN], batch.data_size)

    def _mean_loss(self, model: LatentStates, windows: Windows) -> Tensor:
        symbol = self.alphabet.symbols(windows.records)
        # An end at the horizon is no surprise, and to model it would take a state for each step.
        symbol[:, 1:][torch.from_numpy(windows.terminated & (windows.step + 1 < self._planner.horizon))] = END
        place = torch.from_numpy(np.where(windows.step[:, 0] == 0, AT_START, MIDWAY))
        reward = self.alphabet.reward_numbers(windows.reward, self._generator)
        data = Trajectories(place, symbol.T, windows.action[:, 1:].T.cpu(), reward.T)
        scored = windows.scored.T.cpu()
        return (negative_log_likelihood(self._kernel(model), data) * scored).sum(dim=(1, 2)) / scored.sum()

    @torch.no_grad()
    def _score_newest(self, batch: Batch) -> None:
        """Members are compared on steps that their averaged weights have hardly learned from. On the
        training data, the largest would always win."""
        assert batch.newest is not None
        if self._unscored and self._updates:
            losses = self._mean_loss(self.average.network, batch.newest(self._unscored))
            self._held_out_losses.lerp_(losses, min(1, self._unscored / (_HELD_OUT_SHARE * batch.data_size)))
        self._unscored = 0

    def _plan(self, batch: Batch) -> _Plans:
        planner, reward_size = self._planner, self.alphabet.reward_size
        root_episodes = math.sqrt(batch.data_size / planner.depth)
        return_size = min(batch.unit / reward_size, planner.depth)
        kernel = self._kernel(self.model, _OPTIMISTIC)
        process = planner.process(kernel, hopes=True)
        graph = planner.plan(process, _POINTS, self._generator)
        value = soft_value(process, graph, _TEMPERATURE * return_size / root_episodes)
        # No reward is above 2, but signed operators could promise any value.
        total = value.clamp(max=2 * planner.depth).sum()
        gradients = torch.autograd.grad(total, self.model.weights, materialize_grads=True)
        with torch.no_grad():
            plain = planner.process(self._best_plain(self.model), hopes=False)
        return _Plans(
            values=graph.value,
            gradients=[gradient[_OPTIMISTIC].clone() for gradient in gradients],
            controllers=[planner.controller(kernel, graph, member) for member in range(RESTARTS)],
            plain_value=planner.plan(plain, _POINTS, self._generator).value.item(),
            weight=root_episodes / return_size,
            reward_size=reward_size,
            data_size=batch.data_size,
        )

    def _best_plain(self, model: LatentStates) -> Kernel:
        member = RESTARTS + int(self._held_out_losses[_PLAIN].argmin())
        return self._kernel(model, slice(member, member + 1))

    def upkeep(self, batch: Batch) -> None:
        self.model.keep_in_bounds()
        self.average.update(self.model)

    def observe(self, transition: Transition, as_batch: Callable[[], Batch]) -> None:
        symbol = self.alphabet.add(transition, begins_episode=self._episode.step == 0)
        self._episode.add(symbol, int(transition.action))
        self._unscored += 1
        self._longest = max(self._longest, self._episode.step)

    def prepare(self, choose: Choose, new_episode: bool) -> None:
        if new_episode:
            self._episode.restart()
        if (plans := self._plans) and self._episode.step % MAX_DEPTH == 0:
            standing = Terms(plans.weight * plans.values, self._held_out_losses[_OPTIMISTIC], plans.data_size)
            self._playing = plans.controllers[choose(standing)]

    def act(self, view: View) -> Tensor:
        q = self._action_values(view)
        return ((q == q.max()) + torch.rand(len(q), generator=self._generator) / 2).argmax()

    def _action_values(self, view: View) -> Tensor:
        playing = self._playing
        q = self._episode.action_values(playing, view.record) if playing else torch.zeros(self._actions)
        return q if view.forbidden is None else q.masked_fill(view.forbidden[0].cpu(), -math.inf)

    def start_values(self, view: View) -> StartValues:
        if not (self._playing and self._plans):
            return StartValues(0.0, 0.0)
        values = self._action_values(view).max().item(), self._plans.plain_value
        return StartValues(*(value * self._plans.reward_size / view.unit for value in values))

    def measurements(self) -> dict[str, float]:
        if self._updates <= _PLAN_EVERY:
            return {}
        return {"model/held_out_log_likelihood": -self._held_out_losses[_PLAIN].min().item()}

    @torch.no_grad()
    def policy_network(self) -> Controller:
        if not self._updates:
            return Controller.blank(self._actions)
        planner, kernel = self._planner, self._best_plain(self.average.network)
        graph = planner.plan(planner.process(kernel, hopes=False), _SAVED_POINTS, torch.Generator())
        return planner.controller(kernel, graph, 0)

    def state_dict(self) -> State:
        plans = self._plans._asdict() if self._plans else None
        return super().state_dict() | {
            "alphabet": self.alphabet.state_dict(),
            "episode": self._episode.state_dict(),
            "counts": [self._updates, self._longest, self._unscored],
            "held_out_losses": self._held_out_losses,
            "plans": plans and plans | {"controllers": [each.state_dict() for each in plans["controllers"]]},
            "playing": self._playing.state_dict() if self._playing else None,
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.alphabet.load_state_dict(state["alphabet"])
        self._episode.load_state_dict(state["episode"])
        self._updates, self._longest, self._unscored = state["counts"]
        self._held_out_losses.copy_(state["held_out_losses"])
        if plans := state["plans"]:
            self._plans = _Plans(**plans)._replace(
                values=plans["values"].clone(),
                gradients=[gradient.clone() for gradient in plans["gradients"]],
                controllers=[Controller.from_state_dict(each) for each in plans["controllers"]],
            )
        self._playing = Controller.from_state_dict(state["playing"]) if state["playing"] else None


def _default_size(observations: int, actions: int) -> int:
    affordable = math.isqrt(_OPERATOR_ENTRIES // (actions * observations))
    if affordable < observations:
        warnings.warn(
            f"For speed the model has {affordable} states, fewer than the {observations:,} observations. "
            "If the task has more, raise --latent-states, or use --agent mex-rnn.",
            stacklevel=2,
        )
    return min(max(_USUAL_SIZE, 3 * observations // 2), affordable)


def _discrete_sizes(spaces: Spaces, settings: Settings) -> tuple[int, int]:
    observations, actions = spaces.observations.countable, spaces.actions.size
    instead = "Use --agent mex-rnn, which takes any."
    if not isinstance(spaces.actions, DiscreteActions):
        raise MexError(f"{settings.agent} needs a discrete action space. {instead}")
    if observations * actions > _MAX_BRANCHES:
        raise MexError(
            f"{settings.agent} needs a discrete observation space, with at most {_MAX_BRANCHES:,} pairs "
            f"of an observation and an action. {instead}"
        )
    return int(observations), actions

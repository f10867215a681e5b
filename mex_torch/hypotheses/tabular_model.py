"""The model-based hypothesis for few states: a categorical model, planned in by soft value iteration."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mex_torch.action_table import ActionTable
from mex_torch.claims import Claims, Layer
from mex_torch.data.counts import END, UNMET, Counts
from mex_torch.data.experience import Batch
from mex_torch.data.replay import Transition
from mex_torch.hypotheses import categorical
from mex_torch.hypotheses.base import Choose, Hypothesis, Spaces, StartValues, View
from mex_torch.hypotheses.likelihood import HeldOutScore, confidence_radius, reward_deviation
from mex_torch.hypotheses.value_iteration import Planner, action_values, start_value
from mex_torch.objective import Terms
from mex_torch.settings import Settings
from mex_torch.storage import State

_TEMPERATURE = 0.01  # divided by the horizon, since softness costs a little at every step
_SWEEPS, _TOLERANCE = 8, 1e-3  # at each update, going on from the last
_FINAL_SWEEPS, _FINAL_TOLERANCE = 3_000, 1e-7  # for the saved policy
# V's weight on a deterministic task, where one visit tells all, and what is added on a wholly random one.
_LEAST_WEIGHT, _NOISE_WEIGHT = 0.05, 0.3
_RADIUS_SHARE = 0.15  # of the β of networks, which must also make room for their noise
_LONGEST_DRAW = 1_000  # steps, where episodes are long or endless
_NEVER = -1e30  # finite, so that it still ranks above an action that a mask forbids


class TabularModel(Hypothesis):
    """It stays on the CPU, in float64."""

    def __init__(
        self,
        spaces: Spaces,
        settings: Settings,
        generator: torch.Generator,
        successor: Callable[[], Hypothesis],
    ) -> None:
        self._settings = settings
        self._generator = generator
        self._successor = successor
        self.counts = Counts(spaces.observations.distinct, spaces.actions.size)
        self.model = categorical.Categorical(self.counts, spaces.actions.size)
        self.draw = None
        if settings.prior_scale:
            self.draw = categorical.Draw(self.model, settings.prior_scale, generator)
        self.held_out = HeldOutScore()
        self._unit = 1.0
        shape = (self.counts.max_states, spaces.actions.size)
        shapes = {"q": shape, "occupancy": shape, "values": shape[:1], "plain_values": shape[:1]}
        self._plan = {name: torch.zeros(size, dtype=torch.float64) for name, size in shapes.items()}

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.model.parameters()

    def observe(self, transition: Transition, as_batch: Callable[[], Batch]) -> None:
        batch = as_batch()
        self._unit, deviation = batch.unit, reward_deviation(batch.horizon)
        self.held_out.offer(
            lambda: categorical.plain_log_likelihood(transition, self.counts, batch.unit, deviation)
        )
        self.counts.add(transition)
        ended = transition.terminated or transition.truncated
        # Now, so that the updates that follow have planned in it by the next action.
        if self.draw and (ended or self.counts.size % _LONGEST_DRAW == 0):
            self.draw.renew(self.counts)

    def prepare(self, choose: Choose, new_episode: bool, new_round: bool) -> None:
        self.counts.episode_over = new_episode

    def suits_data(self) -> bool:
        return self.counts.is_tabular

    def successor(self) -> Hypothesis:
        return self._successor()

    def terms(self, batch: Batch) -> Terms:
        counts, deviation = self.counts, reward_deviation(batch.horizon)
        plan = {name: table[: len(counts.state_of)] for name, table in self._plan.items()}
        self._fitted = prediction = self.model(batch.unit, deviation)
        drawn = self.model(batch.unit, deviation, self.draw) if self.draw else prediction
        mdp = categorical.as_mdp(drawn, counts, self._settings.discount)
        planner = Planner(_TEMPERATURE / batch.horizon, batch.bound, _SWEEPS, _TOLERANCE / batch.horizon)
        start = counts["starts"] / counts["starts"].sum()
        values = planner.values(mdp, plan["values"])
        occupancy = planner.occupancy(mdp, values, start, plan["occupancy"])
        q = action_values(mdp, values)
        for name, table in {"q": q.detach(), "values": values, "occupancy": occupancy}.items():
            plan[name].copy_(table)

        value = start_value(q, values, occupancy, start)
        if self._settings.value_term == "leverage":
            everywhere = (q.clamp(max=batch.bound) * mdp.allowed).sum()
            value = self._value_weight(batch.unit, deviation) * (value / batch.horizon + everywhere)
        loss = categorical.mean_loss(prediction, counts, batch.unit, deviation)
        return Terms(value[None], loss[None], counts.size)

    def excess(self, batch: Batch) -> float:
        nats = categorical.excess_loss(self._fitted, self.counts, batch.unit, reward_deviation(batch.horizon))
        radius = confidence_radius(batch._replace(pairs=self.counts["visits"].numel()))
        return nats / (_RADIUS_SHARE * radius)

    def _value_weight(self, unit: float, deviation: float) -> float:
        """It grows as √data, as the theory's 1/η does, and with how often a repeated action surprises."""
        counts = self.counts
        count, visits = counts["count"], counts["visits"]
        repeats = max(1, counts.size - visits.count_nonzero().item())
        disagreements = counts.size - (count.square() / visits.take(counts["pair"])).sum().item()
        scatter = counts["reward_scatter"].sum().item() / (unit * deviation) ** 2
        noise = min(1.0, (disagreements + scatter) / repeats)
        return (_LEAST_WEIGHT + _NOISE_WEIGHT * noise) * math.sqrt(counts.size / len(visits))

    def upkeep(self, batch: Batch) -> None:
        self.model.keep_in_bounds(batch.bound)
        plain = self._plan["plain_values"][: len(self.counts.state_of)]
        mdp = categorical.plain_mdp(self.counts, batch.unit, self._settings.discount)
        plain.copy_(Planner(0.0, batch.bound, 2, 0.0).values(mdp, plain))

    def act(self, view: View) -> Tensor:
        state = self.counts.find(view.record)
        q = torch.zeros_like(self._plan["q"][0]) if state is None else self._plan["q"][state]
        if view.forbidden is not None:
            q = q.masked_fill(view.forbidden[0].cpu(), -math.inf)
        tie_breaker = torch.rand(len(q), generator=self._generator) / 2
        return ((q == q.max()) + tie_breaker).argmax()

    def start_values(self, view: View) -> StartValues:
        state = self.counts.find(view.record)
        if state is None:
            return StartValues(0.0, 0.0)
        return StartValues(self._plan["values"][state].item(), self._plan["plain_values"][state].item())

    def claims(self, step: int, layer: Layer, view: View, carried: Any) -> tuple[Claims, Any]:
        """Each table gains a last entry of zero, for what has never been met."""
        counts, actions = self.counts, self._plan["q"].shape[1]
        if not step:
            prediction = self.model(view.unit, reward_deviation(view.horizon), self.draw)
            tables = self._plan["q"][: len(counts.state_of)], prediction.reward
            q, reward = (np.pad(view.unit * table.numpy(), ((0, 1), (0, 0))) for table in tables)
            carried = q, reward, np.pad(prediction.log_probability.exp().numpy(), (0, 1)), np.array([UNMET])
        q, reward, chance, before = carried
        states = counts.find_all(view.record)
        arrival = chance[counts.outcomes(before[layer.origin], layer.action, states[layer.situation])]
        ending = chance[counts.outcomes(states[:, None], np.arange(actions), END)]
        rows = states.clip(min=-1)
        return Claims(q[rows], reward[rows], arrival, ending), (q, reward, chance, states)

    def policy_network(self) -> ActionTable:
        counts = self.counts
        unknown_state = np.zeros((1, counts["visits"].shape[1]), np.float32)
        if not counts.size:
            return ActionTable([], unknown_state)
        mdp = categorical.plain_mdp(counts, self._unit, self._settings.discount)
        values = Planner(0.0, math.inf, _FINAL_SWEEPS, _FINAL_TOLERANCE).values(
            mdp, torch.zeros_like(counts["starts"])
        )
        q = action_values(mdp, values).masked_fill(~mdp.allowed, _NEVER)
        return ActionTable(list(counts.state_of), np.concatenate([q.float().numpy(), unknown_state]))

    def measurements(self) -> dict[str, float]:
        return self.held_out.measurements() | {"model/states": len(self.counts.state_of)}

    def state_dict(self) -> State:
        plan = {name: table[: len(self.counts.state_of)].clone() for name, table in self._plan.items()}
        return super().state_dict() | {"counts": self.counts.state_dict(), "plan": plan, "unit": self._unit}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.counts.load_state_dict(state["counts"])
        self._unit = state["unit"]
        for name, table in state["plan"].items():
            self._plan[name][: len(table)] = table

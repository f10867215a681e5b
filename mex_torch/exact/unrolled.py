"""A model laid out step by step, over its states or its histories. Either way it becomes an acyclic MDP."""

from collections.abc import Iterator

import numpy as np

from mex_torch.exact.limits import MAX_NUMBERS, Budget
from mex_torch.exact.model import IMPOSSIBLE, Model, check_chances
from mex_torch.exact.pomdp import POMDP
from mex_torch.rules.predictions import Layer, Predictions

_MAX_HISTORIES = 2**18
_MAX_WAYS, _STEP_COST = 2**23, 2**7

# A layer, the chance of each way into it, and its mean rewards, [situations, actions].
_Step = tuple[Layer, np.ndarray, np.ndarray]


class Unrolled:
    """A policy here is a list of arrays, one for each step, of [situations, actions] probabilities.

    Without `by_history`, the model must show its state. An episode ends on the observation `end`.
    What cannot happen is left out, unless `whole` is set: the layers then depend on the sizes alone.
    """

    def __init__(
        self, model: Model, horizon: int, by_history: bool, end: int | None = None, whole: bool = False
    ) -> None:
        self.horizon, self.actions = horizon, model.actions
        self._end, self._least = end, -np.inf if whole else IMPOSSIBLE
        steps = self._over_histories(model) if by_history else self._over_states(model)
        self.layers, self.arrivals, self.rewards = map(list, zip(*steps, strict=True))
        self.horizon = len(self.layers)  # less, if every episode ends sooner
        self._pairs = [layer.origin * self.actions + layer.action for layer in self.layers]

    def _ways(self, chances: np.ndarray) -> tuple[np.ndarray, ...]:
        """[origins, actions, observations] → the indices of those that go on."""
        return np.nonzero((chances > self._least) & (np.arange(chances.shape[-1]) != self._end))

    def _over_states(self, model: Model) -> Iterator[_Step]:
        assert isinstance(model, POMDP)
        budget = Budget(f"Laying out {self.horizon} steps", _MAX_WAYS, "transitions")
        chances = model.start[None, None]
        for step in range(self.horizon):
            origin, action, state = ways = self._ways(chances)
            if not len(origin):
                return
            budget.spend(len(origin) + _STEP_COST)
            states, situation = np.unique(state, return_inverse=True)
            yield Layer(states, origin, action, situation), chances[ways], model.rewards(step).T[states]
            chances = model.transitions(step).swapaxes(0, 1)[states]

    def _over_histories(self, model: Model) -> Iterator[_Step]:
        task = f"Laying out {self.horizon} steps"
        budget, scaled = Budget(task, _MAX_HISTORIES, "histories"), model.first[None, None]
        for step in range(self.horizon):
            chances = scaled @ model.normaliser(step)
            check_chances(step, chances[scaled.any(axis=(2, 3))])
            origin, action, observation = ways = self._ways(chances)
            if not len(origin):
                return
            budget.spend(len(origin))
            chance = np.where(chances[ways] > IMPOSSIBLE, chances[ways], 0)
            states = scaled[ways] / np.where(chance, chance, np.inf)[:, None]
            layer = Layer(observation, origin, action, np.arange(len(origin)))
            yield layer, chance, states @ model.rewards(step).T
            if step + 1 < self.horizon:
                size = len(states) * model.actions * model.observations * len(model.normaliser(step + 1))
                Budget(task, MAX_NUMBERS, "numbers at once").spend(size)
                scaled = model.successors(step, states)

    def total(self, step: int, by_way: np.ndarray) -> np.ndarray:
        """[situations, actions]: the sum of `by_way` over the ways from each into the next layer."""
        shape = self.rewards[step].shape
        return np.bincount(self._pairs[step + 1], by_way, shape[0] * shape[1]).reshape(shape)

    def backup(self, step: int, next_values: np.ndarray) -> np.ndarray:
        """[situations, actions]: `r + E[next value]`."""
        if step + 1 == self.horizon:
            return self.rewards[step]
        following = self.layers[step + 1].situation
        return self.rewards[step] + self.total(step, self.arrivals[step + 1] * next_values[following])

    def ending(self, step: int) -> np.ndarray:
        """[situations, actions]: the chance that the episode ends."""
        if step + 1 == self.horizon:
            return np.ones_like(self.rewards[step])
        return (1 - self.total(step, self.arrivals[step + 1])).clip(min=0)

    def predictions(self) -> list[Predictions]:
        """The model as a hypothesis, with its own Q*."""
        predictions, values = [], np.empty(0)
        for step in reversed(range(self.horizon)):
            q = self.backup(step, values)
            predictions.append(Predictions(q, self.rewards[step], self.arrivals[step], self.ending(step)))
            values = q.max(axis=1)
        return predictions[::-1]

    def start_value(self, q: np.ndarray) -> float:
        return float(self.arrivals[0] @ q.max(axis=1))

    def occupancy(self, policy: list[np.ndarray]) -> list[np.ndarray]:
        """For each step, [situations, actions]: the chance of taking that action there."""
        taken = [self.arrivals[0][:, None] * policy[0]]
        for step in range(1, self.horizon):
            flow = taken[-1].take(self._pairs[step]) * self.arrivals[step]
            reach = np.bincount(self.layers[step].situation, flow, len(policy[step]))
            taken.append(reach[:, None] * policy[step])
        return taken

    def value(self, occupancy: list[np.ndarray]) -> float:
        return float(sum(map(np.vdot, occupancy, self.rewards)))

    def return_range(self) -> float:
        """From the least sum of mean rewards along any path to the greatest."""
        return self._best_sum(1) + self._best_sum(-1)

    def _best_sum(self, sign: int) -> float:
        best = np.empty(0)
        for step in reversed(range(self.horizon)):
            after = np.where(self.ending(step) > 1e-9, 0, -np.inf)
            if step + 1 < self.horizon:
                np.maximum.at(after.reshape(-1), self._pairs[step + 1], best[self.layers[step + 1].situation])
            best = (sign * self.rewards[step] + after).max(axis=1)
        return float(best.max())

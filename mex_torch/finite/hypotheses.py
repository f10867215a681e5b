"""A list of hypotheses, each worked out in advance for every situation that its spaces allow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mex_torch.errors import MexError
from mex_torch.exact.limits import MAX_NUMBERS, Budget
from mex_torch.exact.mdp import shows_its_state
from mex_torch.exact.model import Model, finite_array
from mex_torch.exact.pomdp import POMDP
from mex_torch.exact.unrolled import Unrolled
from mex_torch.rules.predictions import Layer, Predictions

_DECIMALS = 12  # of the class's scale. Actions that are equal but for rounding are tied


class FiniteClass:
    """Each table is a list by step, and has the members on its first axis.

    A situation is the latest observation, or a history where a model hides its state.
    """

    q: list[np.ndarray]  # [members, situations, actions]
    reward: list[np.ndarray]  # the same shape, for models
    chance: list[np.ndarray]  # [members, situations before, actions, observations], for models

    def __init__(
        self,
        hypotheses: Sequence[Any],
        horizon: int,
        actions: int,
        observations: int,
        end: int | None,
        by_history: bool = False,
    ) -> None:
        """`observations` counts any null one too. `end` is the one that ends an episode early.

        With `by_history`, MDPs are laid out over histories too.
        """
        self.size, self.actions, self._observations, self._end = len(hypotheses), actions, observations, end
        kinds = {isinstance(each, Model) for each in hypotheses}
        if len(kinds) != 1:
            raise MexError("The hypotheses must be one or more Q-tables, or one or more models, not a mix.")
        self.has_models = kinds.pop()
        self.by_history = self.has_models and (by_history or not all(map(shows_its_state, hypotheses)))
        self._hypotheses = hypotheses
        if self.has_models:
            self._unroll(hypotheses, horizon)
        else:
            self._stack(hypotheses, horizon)
        # From the least value that any member gives to the greatest. It stands for the range of returns.
        self.scale = max(0, *(q.max() for q in self.q)) - min(0, *(q.min() for q in self.q)) or 1.0
        self.q = [(q / self.scale).round(_DECIMALS) * self.scale for q in self.q]

    def _stack(self, tables: Sequence[Any], horizon: int) -> None:
        shape, arrays = (horizon, self.actions, self._observations), []
        for index, table in enumerate(tables):
            arrays.append(finite_array(f"Hypothesis {index}", table, 3))
            if arrays[-1].shape != shape:
                raise MexError(
                    f"Hypothesis {index} has shape {arrays[-1].shape}, but a Q-table for this env is "
                    f"[steps, actions, observations], {shape}."
                )
        self.q = list(np.stack(arrays).transpose(1, 0, 3, 2))

    def _unroll(self, models: Sequence[Model], horizon: int) -> None:
        predictions = []
        for index, model in enumerate(models):
            sizes = model.actions, len(model.first), model.observations
            if sizes != (self.actions, self._observations, models[0].observations):
                raise MexError(
                    f"Hypothesis {index} has {model.actions} actions and {len(model.first)} observations, "
                    f"but the env has {self.actions} and {self._observations}. Any null observation counts."
                )
            task = Unrolled(model, model.check_horizon(horizon), self.by_history, whole=True)
            if not index:
                budget = Budget(f"A class of {self.size:,} such models", MAX_NUMBERS, "probabilities")
                budget.spend(self.size * sum(map(len, task.arrivals)))
            predictions.append(task.predictions())
        self.q, self.reward, arrival = (
            [np.stack([getattr(member[step], field) for member in predictions]) for step in range(horizon)]
            for field in ("q", "reward", "arrival")
        )
        later = (each.reshape(self.size, -1, self.actions, models[0].observations) for each in arrival[1:])
        self.chance = [arrival[0][:, None, None], *later]

    def reward_range(self) -> float:
        """Of the models' mean rewards, and of those that they pay where that is not just the mean."""
        paid = [reward for each in self._hypotheses if isinstance(each, POMDP) for reward in each.payoffs()]
        return float(np.ptp(np.concatenate([paid, *(each.ravel() for each in self.reward)])))

    def values(self, starts: np.ndarray) -> np.ndarray:
        """[members]: V_f. A Q-table has no start of its own, so it is given the counts of those seen."""
        if self.has_models:
            return (self.chance[0][:, 0, 0] * self.q[0].max(axis=2)).sum(axis=1)
        return np.average(self.q[0].max(axis=2), axis=1, weights=starts if starts.any() else None)

    def best_actions(self, member: int, step: int, situation: int) -> list[int]:
        q = self.q[step][member, situation].tolist()
        return [action for action, value in enumerate(q) if value == max(q)]

    def situation(self, step: int, before: Any, action: Any, observation: Any) -> Any:
        """Where `action` and then `observation` lead, from the situation `before`."""
        if not (self.by_history and step):
            return observation
        return (before * self.actions + action) * self.chance[step].shape[-1] + observation

    def situations(self, layers: list[Layer]) -> list[np.ndarray]:
        """For each step, this class's numbers for the layer's situations."""
        found = [np.zeros(1, np.int64)]
        for step, layer in enumerate(layers):
            before, seen = found[-1][layer.origin], layer.observation[layer.situation]
            found.append(np.zeros_like(layer.observation))
            found[-1][layer.situation] = self.situation(step, before, layer.action, seen)
        return found[1:]

    def predictions(self, member: int, layers: list[Layer]) -> list[Predictions]:
        """In the given layers' own numbering."""
        predictions, situations = [], self.situations(layers)
        for step, (layer, here) in enumerate(zip(layers, situations, strict=True)):
            before = situations[step - 1][layer.origin] if step else layer.origin
            seen = layer.observation[layer.situation]
            predictions.append(Predictions(self.q[step][member, here]))
            if self.has_models:
                predictions[-1] = Predictions(
                    predictions[-1].q,
                    self.reward[step][member, here],
                    self.chance[step][member, before, layer.action, seen],
                    self._ending(member, step, here),
                )
        return predictions

    def _ending(self, member: int, step: int, situations: np.ndarray) -> np.ndarray:
        if step + 1 == len(self.q):
            return np.ones((len(situations), self.actions))
        if self._end is None:
            return np.zeros((len(situations), self.actions))
        return self.chance[step + 1][member, situations, :, self._end]

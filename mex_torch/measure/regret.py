"""Exact regret, training error and GEC of a sequence of hypotheses. docs/regret.md defines them."""

import math
from typing import Any, NamedTuple

import numpy as np

from mex_torch.envs.known import KnownModel
from mex_torch.exact.unrolled import Unrolled
from mex_torch.rules.exploration import UNIFORM, CoreActions, Exploration, overrides
from mex_torch.rules.predictions import Predictions, greedy

EPSILON = 1e-4  # the ε of the burn-in term
RATIO_WARM_UP = 20  # episodes. The ratio starts infinite, since the first hypothesis has no training error


class Measurement(NamedTuple):
    """Of one episode. The first five are in the env's rewards; the rest have returns scaled to [0, 1]."""

    regret: float  # V* − V^π, for π_f
    total_regret: float  # of this episode and all before it
    prediction_error: float  # V_f − V^π
    bias: float  # V* − V_f
    played_regret: float  # V* less the value of what was played: π_exp, with any dithering
    training_error: float  # this hypothesis's, on the data of all earlier ones
    gec: float  # a lower bound, from the run so far
    gec_ratio: float  # the same with no burn-in term, and of this prefix alone


class Assessment(NamedTuple):
    """What can be said of a hypothesis by itself. The arrays run over all steps, situations and actions."""

    policy: list[np.ndarray]
    value: float  # V_f
    policy_value: float  # V^π
    discrepancy: np.ndarray  # ℓ
    data: np.ndarray  # how often its exploration policies meet each entry of ℓ


class Ledger:
    """`by_history` is needed unless the task is an MDP and the hypotheses see only its state."""

    def __init__(
        self, known: KnownModel, by_history: bool, exploration: Exploration, core: CoreActions | None = None
    ) -> None:
        self._core = core
        self.task = task = Unrolled(known.model, known.horizon, by_history, known.end)
        self._by_history, self._exploration = by_history, exploration
        self._endings = [task.ending(step) for step in range(task.horizon)]
        self.optimal_value = task.start_value(task.predictions()[0].q)
        self.return_range = known.return_range or task.return_range() or 1.0
        self._data = np.zeros(sum(rewards.size for rewards in task.rewards))
        self._episodes = 0
        self._regret = self._prediction_errors = self._training_errors = self._gec = 0.0

    def assess(self, predictions: list[Predictions], policy: list[np.ndarray] | None = None) -> Assessment:
        """`policy` is what is played, if that is not greedy."""
        task, policy = self.task, policy or [greedy(each.q) for each in predictions]
        occupancy = task.occupancy(policy)
        if predictions[0].arrival is None:
            discrepancy = [(each / self.return_range) ** 2 for each in self.bellman_residuals(predictions)]
        else:
            discrepancy = self._model_discrepancy(predictions)
        is_of_trajectories = self._by_history and predictions[0].arrival is not None
        data = self._trajectories(policy, occupancy) if is_of_trajectories else self._steps(occupancy)
        values = task.start_value(predictions[0].q), task.value(occupancy)
        return Assessment(policy, *values, _flat(discrepancy), data)

    def bellman_residuals(self, predictions: list[Predictions]) -> list[np.ndarray]:
        """`Q_h − T_h Q_{h+1}`."""
        next_values = [*(each.q.max(axis=1) for each in predictions[1:]), np.empty(0)]
        return [each.q - self.task.backup(step, next_values[step]) for step, each in enumerate(predictions)]

    def _model_discrepancy(self, predictions: list[Predictions]) -> list[np.ndarray]:
        """The squared Hellinger distance, `1 − Σ √(p·p*)`, plus the squared error of the mean reward.

        Over histories it is of whole trajectories. The chance of an ending is counted where it happens, and
        the rest at the last step. What follows the last action is no part of a trajectory.
        """
        task, discrepancy = self.task, []
        root_ratio = np.ones(len(task.rewards[0]))  # √(P_f / P*) of each history
        for step, (now, following) in enumerate(zip(predictions, [*predictions[1:], None], strict=True)):
            assert now.reward is not None and now.ending is not None
            true_end = self._endings[step]
            if following is None:
                distance = 1 - (root_ratio[:, None] if self._by_history else np.sqrt(now.ending))
            elif self._by_history:
                distance = true_end - root_ratio[:, None] * np.sqrt(now.ending * true_end)
                ratio = following.arrival / task.arrivals[step + 1]
                root_ratio = root_ratio[task.layers[step + 1].origin] * np.sqrt(ratio)
            else:
                overlap = task.total(step, np.sqrt(following.arrival * task.arrivals[step + 1]))
                distance = 1 - overlap - np.sqrt(now.ending * true_end)
            discrepancy.append(distance + ((now.reward - task.rewards[step]) / self.return_range) ** 2)
        return discrepancy

    def _steps(self, occupancy: list[np.ndarray]) -> np.ndarray:
        """π_exp(f, h) is judged at step h alone."""
        if self._exploration == "q-type":
            return _flat(occupancy)
        return _flat([each.mean(axis=1).repeat(self.task.actions) for each in occupancy])

    def _trajectories(self, policy: list[np.ndarray], occupancy: list[np.ndarray]) -> np.ndarray:
        """Each π_exp(f, h) is judged on all its steps."""
        if self._exploration == "q-type":
            return self.task.horizon * _flat(occupancy)
        return np.sum([_flat(self._explored(policy, h, 0.0)) for h in range(self.task.horizon)], axis=0)

    def _explored(self, policy: list[np.ndarray], h: int, dither: float) -> list[np.ndarray]:
        """The occupancy of π_exp(f, h)."""
        actions, occupancies = self.task.actions, []
        for replaced in overrides(self._exploration, h, len(policy), self._core):
            played = [(1 - dither) * each + dither / actions for each in policy]
            for step in replaced.keys() & range(len(policy)):
                played[step][:] = (
                    1 / actions if replaced[step] == UNIFORM else np.arange(actions) == replaced[step]
                )
            occupancies.append(self.task.occupancy(played))
        return [sum(by_step[1:], by_step[0]) / len(by_step) for by_step in zip(*occupancies, strict=True)]

    def record(self, f: Assessment, h: int, dither: float = 0.0) -> Measurement:
        """An episode in which π_exp(f, h) is played."""
        played = f.policy_value
        if dither or self._exploration != "q-type":
            played = self.task.value(self._explored(f.policy, h, dither))
        training_error = max(0.0, float(self._data @ f.discrepancy))
        self._data += f.data
        self._episodes += 1
        self._regret += self.optimal_value - f.policy_value
        self._prediction_errors += (f.value - f.policy_value) / self.return_range
        self._training_errors += training_error

        # The least d with Σ prediction ≤ √(d·Σ training) + 2√(d·H·T) + ε·H·T.
        steps, errors = self.task.horizon * self._episodes, self._prediction_errors
        root = (errors - EPSILON * steps) / (math.sqrt(self._training_errors) + 2 * math.sqrt(steps))
        self._gec = max(self._gec, max(0.0, root) ** 2)
        has_ratio = self._episodes > RATIO_WARM_UP and self._training_errors > 0
        return Measurement(
            regret=self.optimal_value - f.policy_value,
            total_regret=self._regret,
            prediction_error=f.value - f.policy_value,
            bias=self.optimal_value - f.value,
            played_regret=self.optimal_value - played,
            training_error=training_error,
            gec=self._gec,
            gec_ratio=max(0.0, errors) ** 2 / self._training_errors if has_ratio else math.nan,
        )

    def state_dict(self) -> dict[str, Any]:
        totals = [self._regret, self._prediction_errors, self._training_errors, self._gec]
        return {"data": self._data, "episodes": self._episodes, "totals": totals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._data[:], self._episodes = state["data"], state["episodes"]
        self._regret, self._prediction_errors, self._training_errors, self._gec = state["totals"]


def _flat(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays, axis=None)

"""The theory's losses on a finite class, summed exactly over all data, in nats. docs/rules.md states them."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch

from mex_torch.exact.limits import MAX_NUMBERS, Budget
from mex_torch.finite.hypotheses import FiniteClass

_DELTA = 0.05  # the chance that the confidence set ever excludes the truth


class Sample(NamedTuple):
    """One step of an episode."""

    step: int
    situation: int
    action: int
    reward: float
    observation: int  # the next one
    ended: bool


class Loss(ABC):
    """L of every hypothesis in a finite class, kept up as data arrive."""

    def __init__(self, members: FiniteClass) -> None:
        self._members = members

    @abstractmethod
    def add(self, episodes: list[list[Sample]]) -> None:
        """The episodes of one round."""

    @abstractmethod
    def totals(self, temperature: float) -> np.ndarray:
        """[members]: L. `temperature` softens any minimum over the class."""

    def radius(self) -> float:
        """β, the radius of the confidence set."""
        return math.log(self._members.size / _DELTA)


class Likelihood(Loss):
    """Of each observation given its situation: of transitions in an MDP, and otherwise of trajectories."""

    def __init__(self, members: FiniteClass) -> None:
        super().__init__(members)
        self._totals = np.zeros(members.size)
        # The largest deviation that a reward within that range can have.
        self.deviation = members.reward_range() / 2 or 1.0

    def add(self, episodes: list[list[Sample]]) -> None:
        members = self._members
        for episode in episodes:
            chances = [members.chance[0][:, 0, 0, episode[0].situation]]
            for step, situation, action, reward, observation, _ in episode:
                if step + 1 < len(members.chance):
                    chances.append(members.chance[step + 1][:, situation, action, observation])
                self._totals += (
                    (members.reward[step][:, situation, action] - reward) / self.deviation
                ) ** 2 / 2
            with np.errstate(divide="ignore"):
                self._totals -= np.log(chances).sum(axis=0)

    def totals(self, temperature: float) -> np.ndarray:
        return self._totals


class _Bellman(Loss):
    """Errors are in units of √2·σ. A return's deviation is taken to be half the class's scale, and σ² is one
    step's share of that variance."""

    def __init__(self, members: FiniteClass) -> None:
        super().__init__(members)
        self._unit = members.scale / math.sqrt(2 * len(members.q))
        self._values = [q.max(axis=2) for q in members.q]

    def _sides(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """Each member's `Q_h(x, a)`, and its `r + V_{h+1}(x′)`."""
        step, situation, action, reward, observation, ended = sample
        target = np.full(self._members.size, float(reward))
        if not ended:
            target += self._values[step + 1][:, observation]
        return self._members.q[step][:, situation, action] / self._unit, target / self._unit


class Minimax(_Bellman):
    """`Σ_h [E_h(f, f) − min_g E_h(g, f)]`, where `E_h(g, f) = Σ (Q_{g,h} − r − V_{f,h+1})²`."""

    def __init__(self, members: FiniteClass, prior: np.ndarray | None = None) -> None:
        super().__init__(members)
        self._prior = np.full(members.size, 1 / members.size) if prior is None else prior
        shape = len(members.q), members.size, members.size
        Budget("The minimax loss of so many Q-tables", MAX_NUMBERS, "numbers").spend(math.prod(shape))
        self.errors = np.zeros(shape)

    def add(self, episodes: list[list[Sample]]) -> None:
        for episode in episodes:
            for sample in episode:
                q, target = self._sides(sample)
                self.errors[sample.step] += (q[:, None] - target) ** 2

    def totals(self, temperature: float) -> np.ndarray:
        """With a temperature, the minimum is the log-partition function `−log E_g exp(−η·E_h(g, f)) / η`."""
        if temperature:
            log_prior = torch.from_numpy(self._prior).log()[:, None]
            best = (
                -temperature
                * (torch.from_numpy(self.errors / -temperature) + log_prior).logsumexp(dim=1).numpy()
            )
        else:
            best = self.errors.min(axis=1)
        return (self.errors.diagonal(axis1=1, axis2=2) - best).sum(axis=0)

    def radius(self) -> float:
        """Each step has a minimiser of its own, and any one may hold all the variance."""
        return len(self.errors) * math.log(self._members.size * len(self.errors) / _DELTA)


class TrajectoryAverage(_Bellman):
    """`N_batch · Σ_rounds Σ_h (mean of the round's errors at h)²`. An episode that is over adds no error."""

    def __init__(self, members: FiniteClass) -> None:
        super().__init__(members)
        self._totals = np.zeros(members.size)
        self._rounds = 0

    def add(self, episodes: list[list[Sample]]) -> None:
        sums = np.zeros((len(self._values), self._members.size))
        for episode in episodes:
            for sample in episode:
                sums[sample.step] += np.subtract(*self._sides(sample))
        self._totals += (sums**2).sum(axis=0) / len(episodes)
        self._rounds += 1

    def totals(self, temperature: float) -> np.ndarray:
        return self._totals

    def radius(self) -> float:
        """Nothing cancels the noise, so this bounds all of f*'s loss, a sum of squared sub-Gaussians."""
        steps = len(self._values)
        return steps * (self._rounds * math.log(2) + 2 * math.log(steps / _DELTA))

"""The game behind the DEC (Foster et al., arXiv 2112.13487), as a linear program.

The learner picks a distribution over policies, and then an adversary picks a model. The learner loses the
model's target, less the policy's value in it, less γ times their squared Hellinger distance from a reference.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from mex_torch.errors import MexError
from mex_torch.exact.limits import Budget
from mex_torch.finite.hypotheses import FiniteClass

MOST_VARIABLES = 2**14
_MOST_COEFFICIENTS = 2**21
_SAME_REWARD = 1e-12

Policy = list[np.ndarray]  # for each step, the action in each of the class's situations


class Solution(NamedTuple):
    """The game's value, and each side's best mixed strategy."""

    value: float
    weights: np.ndarray  # the learner's variables
    worst_case: np.ndarray  # a distribution over the adversary's models


class Policies(ABC):
    """A set of mixed policies, in whose variables both the value and the overlap of two models are linear.

    `reward_noise` is the deviation of Gaussian noise on rewards, as evidence. At infinity they are none.
    `last`, [members, situations, actions, observations], is the chance of what follows the last action.
    """

    values: np.ndarray  # [members, variables]
    _flow: sparse.csr_array  # times the variables, it is `_inflow`
    _inflow: np.ndarray

    def __init__(self, members: FiniteClass, reward_noise: float, last: np.ndarray | None) -> None:
        self._members, self._reward_noise, self._last = members, reward_noise, last

    @abstractmethod
    def overlaps(self, reference: int) -> np.ndarray:
        """[members, variables]: `Σ √(p·p′)` over trajectories, or 1 less the squared Hellinger distance."""

    @abstractmethod
    def draw(self, weights: np.ndarray, rng: np.random.Generator) -> Policy: ...

    def _agreement(self, step: int, reference: int, situations: np.ndarray) -> np.ndarray:
        """[members, situations, actions]: the overlap of the reward, and of any last observation."""
        rewards = self._members.reward[step][:, situations]
        gaps = abs(rewards - rewards[reference])
        overlap = (
            np.exp(-((gaps / self._reward_noise) ** 2) / 8)
            if self._reward_noise
            else 1.0 * (gaps < _SAME_REWARD)
        )
        if self._last is not None and step == len(self._members.q) - 1:
            chances = self._last[:, situations]
            overlap *= np.sqrt(chances * chances[reference]).sum(axis=-1)
        return overlap

    def solve(self, rivals: np.ndarray, targets: np.ndarray, overlaps: np.ndarray, gamma: float) -> Solution:
        """The adversary picks among `rivals`. The other arrays are of all members."""
        count, size = len(rivals), self.values.shape[1]
        result = linprog(
            np.append(np.zeros(size), 1),
            A_ub=np.column_stack([(gamma * overlaps - self.values)[rivals], -np.ones(count)]),
            b_ub=gamma - targets[rivals],
            A_eq=sparse.hstack([self._flow, sparse.csr_array((len(self._inflow), 1))]),
            b_eq=self._inflow,
            bounds=np.array([(0, math.inf)] * size + [(-math.inf, math.inf)]),
        )
        if not result.success:
            raise MexError(f"The DEC's linear program was not solved: {result.message}")
        return Solution(float(result.fun), result.x[:-1].clip(min=0), abs(result.ineqlin.marginals))


class AllPolicies(Policies):
    """Every policy, in the sequence form (von Stengel 1996). The class must be laid out by history.

    A variable is the chance that the policy takes a history's actions, and then one more.
    """

    def __init__(
        self,
        members: FiniteClass,
        reward_noise: float,
        last: np.ndarray | None = None,
        most: int = MOST_VARIABLES,
    ) -> None:
        super().__init__(members, reward_noise, last)
        budget = Budget(
            "A linear program over all policies", min(most, _MOST_COEFFICIENTS // members.size), "variables"
        )
        self.histories: list[np.ndarray] = []  # for each step, those that some member calls possible
        self._ways: list[tuple[np.ndarray, ...]] = []  # to each: its parent, an action, an observation
        reach, before, values, parents, first = np.ones((members.size, 1)), np.zeros(1, np.int64), [], [], 0
        for step, chance in enumerate(members.chance):
            joint = reach[:, :, None, None] * chance[:, before]
            parent, action, seen = ways = np.nonzero(joint.any(axis=0))
            budget.spend(len(parent) * members.actions)
            parents.append(first + parent * members.actions + action if step else np.full(len(parent), -1))
            first += len(before) * members.actions * bool(step)
            reach, before = joint[:, *ways], members.situation(step, before[parent], action, seen)
            self.histories.append(before)
            self._ways.append(ways)
            values.append((reach[:, :, None] * members.reward[step][:, before]).reshape(members.size, -1))
        self.values, origins = np.hstack(values), np.concatenate(parents)
        later = np.flatnonzero(origins >= 0)
        own = sparse.kron(sparse.eye_array(len(origins)), np.ones((1, members.actions)), format="csr")
        self._flow = own - sparse.csr_array((np.ones(len(later)), (later, origins[later])), shape=own.shape)
        self._inflow = 1.0 * (origins < 0)

    def overlaps(self, reference: int) -> np.ndarray:
        members, before = self._members, np.zeros(1, np.int64)
        overlap = np.ones((members.size, 1, 1))
        for step, (parent, action, seen) in enumerate(self._ways):
            chances, before = members.chance[step][:, before[parent], action, seen], self.histories[step]
            arrived = overlap[:, parent, action] * np.sqrt(chances * chances[reference])
            overlap = arrived[:, :, None] * self._agreement(step, reference, before)
        leaves = overlap.reshape(members.size, -1)
        return np.pad(leaves, ((0, 0), (self.values.shape[1] - leaves.shape[1], 0)))

    def chances(self, weights: np.ndarray) -> list[np.ndarray]:
        """For each step, [histories, actions]. It is uniform where the policy never comes."""
        by_history = weights.reshape(-1, self._members.actions)
        by_history = np.where(by_history.any(axis=1, keepdims=True), by_history, 1)
        ends = np.cumsum([len(each) for each in self.histories])
        return np.split(by_history / by_history.sum(axis=1, keepdims=True), ends[:-1])

    def draw(self, weights: np.ndarray, rng: np.random.Generator) -> Policy:
        policy = [np.zeros(q.shape[1], np.int64) for q in self._members.q]
        for actions, histories, chances in zip(policy, self.histories, self.chances(weights), strict=True):
            actions[histories] = (chances / rng.exponential(size=chances.shape)).argmax(axis=1)
        return policy


class GreedyPolicies(Policies):
    """Mixtures of each member's optimal policy, and of those that always take one action."""

    def __init__(self, members: FiniteClass, reward_noise: float, last: np.ndarray | None = None) -> None:
        super().__init__(members, reward_noise, last)
        greedy = np.hstack([q.argmax(axis=2) for q in members.q])
        constant = np.arange(members.actions)[:, None] + 0 * greedy[:1]
        ends = np.cumsum([q.shape[1] for q in members.q])[:-1]
        self.listed: list[Policy] = [
            np.split(each, ends) for each in np.unique(np.vstack([greedy, constant]), axis=0)
        ]
        self.values = np.column_stack([self._follow(policy, None) for policy in self.listed])
        self._flow, self._inflow = sparse.csr_array(np.ones((1, len(self.listed)))), np.ones(1)

    def _follow(self, policy: Policy, reference: int | None) -> np.ndarray:
        """[members]: its value, or with a `reference`, the overlap."""
        members, value = self._members, np.zeros(self._members.size)
        mass, here, action = np.ones((members.size, 1)), np.zeros(1, np.int64), np.zeros(1, np.int64)
        for step, actions in enumerate(policy):
            chances = members.chance[step][:, here, action]
            flow = mass[:, :, None] * (
                chances if reference is None else np.sqrt(chances * chances[reference])
            )
            seen = np.arange(chances.shape[2])
            here = np.ravel(members.situation(step, here[:, None], action[:, None], seen))
            mass, action = (
                flow.reshape(members.size, -1) if members.by_history else flow.sum(axis=1),
                actions[here],
            )
            value += (mass * members.reward[step][:, here, action]).sum(axis=1)
            if reference is not None:
                mass = mass * self._agreement(step, reference, here)[:, np.arange(len(here)), action]
        return value if reference is None else mass.sum(axis=1)

    def overlaps(self, reference: int) -> np.ndarray:
        return np.column_stack([self._follow(policy, reference) for policy in self.listed])

    def draw(self, weights: np.ndarray, rng: np.random.Generator) -> Policy:
        return self.listed[rng.choice(len(weights), p=weights / weights.sum())]

"""Predictive state representations, by their observable operators (Jaeger 2000; Littman et al. 2001)."""

from typing import Any, NamedTuple

import numpy as np

from mex_torch.errors import MexError
from mex_torch.exact.limits import MAX_NUMBERS, Budget
from mex_torch.exact.model import Model, check_chances, check_model, check_shape, finite_array

RANK_TOLERANCE = 1e-9
_MAX_WORK = 2**31


class CoreTest(NamedTuple):
    """Its prediction is the chance of the observations, given the actions. With `then`, that is multiplied
    by the expected reward of one more action (Baisero and Amato, arXiv 2106.03926)."""

    pairs: tuple[tuple[int, int], ...]  # of an action and an observation
    then: int | None = None


class PSR(Model):
    """After action `a` and observation `o`, the state `q` becomes `M(a,o)·q / P(o)`. Nothing is hidden.

    `operators` is [actions, observations, next size, size] and `rewards` is [actions, size], or each is a
    list with one such array for each step. `start` is q₀; or [observations, size] if a first observation is
    made, with each row scaled by its probability. `normaliser` is the vector that gives 1 with any state
    (with any last state, if there are steps). By default it is worked out, or all ones if there are steps.
    """

    core_tests: list[list[CoreTest]] | None = None  # of each step, or one list if stationary. See `to_psr`

    def __init__(self, start: Any, operators: Any, rewards: Any, normaliser: Any = None) -> None:
        per_step = (
            isinstance(operators, list | tuple | np.ndarray) and len(operators) and _axes(operators) > 4
        )
        self.steps = len(operators) if per_step else None
        self._operators = [
            finite_array("operators", step, 4) for step in (operators if per_step else [operators])
        ]
        if per_step and (given := len(rewards) if _axes(rewards) else 0) != self.steps:
            raise MexError(f"There are operators for {self.steps} steps, but rewards for {given}.")
        self._rewards = [finite_array("rewards", step, 2) for step in (rewards if per_step else [rewards])]
        self.actions, self.observations = self._operators[0].shape[:2]
        start = finite_array("start", start, 1, 2)
        size = start.shape[-1]
        check_shape("start", start, (self.observations, size))
        self.first = start if start.ndim == 2 else np.pad(start[None], ((self.observations, 0), (0, 0)))
        for operator, reward in zip(self._operators, self._rewards, strict=True):
            following = operator.shape[2] if per_step else size
            check_shape("operators", operator, (self.actions, self.observations, following, size))
            check_shape("rewards", reward, (self.actions, size))
            size = following

        if normaliser is None:
            normaliser = np.ones(size) if per_step else self._stationary_normaliser()
        self._normalisers = [finite_array("normaliser", normaliser, 1)]
        check_shape("normaliser", self._normalisers[0], (size,))
        for operator in reversed(self._operators if per_step else []):
            self._normalisers.insert(0, self._normalisers[0] @ operator[0].sum(axis=0))
        self.chances(0, self.first)

    def _stationary_normaliser(self) -> np.ndarray:
        """Solves `nᵀ·Σ_o M(a,o) = nᵀ` for every action, and `nᵀq₀ = 1`."""
        totals = self._operators[0].sum(axis=1)
        size = totals.shape[-1]
        equations = np.vstack([*(totals.swapaxes(1, 2) - np.eye(size)), self.first.sum(axis=0)])
        return np.linalg.lstsq(equations, np.eye(len(equations))[-1])[0]

    def operators(self, step: int) -> np.ndarray:
        return self._operators[step if self.steps else 0]

    def rewards(self, step: int) -> np.ndarray:
        return self._rewards[step if self.steps else 0]

    def normaliser(self, step: int) -> np.ndarray:
        return self._normalisers[step if self.steps else 0]

    def successors(self, step: int, states: np.ndarray, action: slice = slice(None)) -> np.ndarray:
        return np.tensordot(states, self.operators(step)[action], axes=(1, 3))

    def pull_back(self, step: int, predictions: np.ndarray) -> np.ndarray:
        return np.tensordot(predictions, self.operators(step), axes=(1, 2))

    def chances(self, step: int, outcomes: np.ndarray) -> np.ndarray:
        """The distribution over `outcomes`, [observations, size]."""
        chances = outcomes @ self.normaliser(step)
        check_chances(step, chances)
        return chances.clip(min=0) / chances.clip(min=0).sum()


def _axes(values: Any) -> int:
    """As `np.ndim`, but the steps may differ in shape."""
    is_list = isinstance(values, list | tuple) and len(values)
    return 1 + _axes(values[0]) if is_list else np.ndim(values)


def to_psr(model: Model, rewards: bool = True) -> PSR:
    """The same process, with the predictions of core tests as its state. They are in `core_tests`.

    Without `rewards` the tests are of observations alone. They may be fewer, and the PSR pays nothing.
    """
    check_model(model)
    return to_psr_over(model, model.steps, rewards)


def to_psr_over(model: Model, steps: int | None, rewards: bool) -> PSR:
    """Stationary if `steps` is None. Otherwise each step has tests of its own, which end by the last."""
    bases = _bases(model, steps, rewards)
    operators, payments = [], []
    for step in range(steps or 1):
        # A prediction in the span of the tests' is a linear function of those predictions.
        in_tests = bases[step].coordinates
        operators.append(in_tests(model.pull_back(step, bases[step + 1].vectors)).transpose(1, 2, 0, 3))
        payments.append(in_tests(model.rewards(step) * rewards))
    start = model.first @ bases[0].vectors.T
    psr = PSR(
        start if len(start) == model.observations else start[-1],
        operators if steps else operators[0],
        payments if steps else payments[0],
        bases[-1].coordinates(model.normaliser(steps or 0)),
    )
    psr.core_tests = [basis.tests for basis in bases[: (steps or 0) + 1]]
    return psr


def psr_rank(model: Model, rewards: bool) -> int:
    """The most core tests that `to_psr` has at any step."""
    return max(len(basis.tests) for basis in _bases(model, model.steps, rewards))


class _Basis(NamedTuple):
    """Tests whose vectors are linearly independent."""

    tests: list[CoreTest]
    vectors: np.ndarray  # [tests, size]: times a state, their predictions

    def coordinates(self, predictions: np.ndarray) -> np.ndarray:
        """[..., size] → [..., tests]."""
        # A long test is improbable, and unscaled would be taken for rounding error.
        lengths = np.linalg.norm(self.vectors, axis=1)
        flat = predictions.reshape(-1, predictions.shape[-1])
        solution = np.linalg.lstsq(self.vectors.T / lengths, flat.T, rcond=0)[0].T / lengths
        return solution.reshape(*predictions.shape[:-1], -1)


def _bases(model: Model, steps: int | None, rewards: bool) -> list[_Basis]:
    """For each step, and for after the last."""
    budget = Budget("Finding core tests", _MAX_WORK, "operations")
    if steps is None:
        return [_core_tests(model, 0, rewards, None, budget)] * 2
    bases = [_Basis([CoreTest(())], model.normaliser(steps)[None])]
    for step in reversed(range(steps)):
        bases.insert(0, _core_tests(model, step, rewards, bases[0], budget))
    return bases


def _core_tests(model: Model, step: int, rewards: bool, later: _Basis | None, budget: Budget) -> _Basis:
    """Extensions of the `later` tests, or if there are none, of the tests found so far.

    The most independent candidate is taken each time, which keeps the operators well conditioned.
    """
    branches = [(a, o) for a in range(model.actions) for o in range(model.observations)]
    tests = [CoreTest(()), *(CoreTest((), action) for action in range(model.actions * rewards))]
    vectors = np.vstack([model.normaliser(step), *model.rewards(step)[: model.actions * rewards]])
    size = vectors.shape[1]
    Budget("Finding core tests", MAX_NUMBERS // 4, "numbers").spend(len(branches) * size**2)
    budget.spend(2 * len(branches) * size**3 + 10**6)
    residuals, directions = _unit_rows(vectors), np.zeros((0, size))
    found = _Basis([], directions)
    to_extend = later
    while True:
        if to_extend:
            longer = model.pull_back(step, to_extend.vectors)
            # What rounding leaves of an impossible test is no direction.
            floor = 1e-13 * np.linalg.norm(to_extend.vectors, axis=1)[:, None, None, None]
            longer = (longer * (np.linalg.norm(longer, axis=-1, keepdims=True) > floor)).reshape(-1, size)
            tests += [CoreTest((pair, *pairs), then) for pairs, then in to_extend.tests for pair in branches]
            fresh = _unit_rows(longer)
            vectors = np.vstack([vectors, longer])
            residuals = np.vstack([residuals, fresh - fresh @ directions.T @ directions])
        independence = np.linalg.norm(residuals, axis=1)
        # Rounded, so that a tie goes to the shorter test.
        best = int(independence.round(12).argmax())
        if independence[best] < RANK_TOLERANCE or len(found.tests) == size:
            return found
        direction = _unit_rows(residuals[best : best + 1])
        direction = _unit_rows(direction - direction @ directions.T @ directions)
        residuals -= residuals @ direction.T @ direction
        directions = np.vstack([directions, direction])
        found = _Basis([*found.tests, tests[best]], np.vstack([found.vectors, vectors[best]]))
        to_extend = None if later else _Basis(found.tests[-1:], found.vectors[-1:])
        alive = np.flatnonzero(independence >= RANK_TOLERANCE)
        tests, vectors, residuals = [tests[index] for index in alive], vectors[alive], residuals[alive]


def _unit_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-300)

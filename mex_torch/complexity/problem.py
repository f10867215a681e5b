"""A finite class in a true model: where each member's policy goes, and where each member is wrong."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mex_torch.envs.known import KnownModel
from mex_torch.errors import unknown_name
from mex_torch.exact.limits import MAX_NUMBERS, Budget
from mex_torch.exact.mdp import shows_its_state
from mex_torch.exact.model import Model, check_model
from mex_torch.finite.hypotheses import FiniteClass
from mex_torch.measure.regret import Ledger
from mex_torch.rules.exploration import Exploration
from mex_torch.rules.predictions import greedy

TYPES = ("q-type", "v-type")


def one_of(name: str, value: str, options: Iterable[str]) -> None:
    if value not in options:
        raise unknown_name(name, str(value), options)


class Problem:
    """Each table is a list by step of [members, situations, actions], over those that the truth can reach."""

    def __init__(
        self,
        hypotheses: Iterable[Any],
        truth: Model,
        horizon: int | None,
        exploration: Exploration = "q-type",
    ) -> None:
        check_model(truth)
        self.hypotheses, self.observations = list(hypotheses), len(truth.first)
        if horizon is None and self.hypotheses and not isinstance(self.hypotheses[0], Model):
            horizon = len(np.atleast_1d(self.hypotheses[0]))
        self.horizon = truth.check_horizon(horizon)
        self.members = members = FiniteClass(
            self.hypotheses, self.horizon, truth.actions, len(truth.first), None
        )
        self.by_history = members.by_history or not shows_its_state(truth)
        known = KnownModel(truth, self.horizon, int, None, return_range=1.0)
        self.ledger = Ledger(known, self.by_history, exploration)
        self.task = task = self.ledger.task
        size = members.size * max(members.size * self.horizon, sum(each.size for each in task.rewards))
        Budget(f"Comparing {members.size:,} hypotheses", MAX_NUMBERS // 4, "numbers").spend(size)
        self.predictions = [members.predictions(member, task.layers) for member in range(members.size)]
        self.q = by_step([each.q for each in member] for member in self.predictions)
        self.policy = [greedy(q) for q in self.q]
        self.residual = by_step(map(self.ledger.bellman_residuals, self.predictions))
        self.occupancy = by_step(
            task.occupancy([each[f] for each in self.policy]) for f in range(members.size)
        )

    def expected(self, errors: list[np.ndarray], kind: str) -> list[np.ndarray]:
        """For each step, [g, f]: the mean of g's errors where π_f goes. With v-type, g chooses the action."""
        one_of("kind", kind, TYPES)
        tables = zip(errors, self.policy, self.occupancy, strict=True)
        if kind == "q-type":
            return [np.einsum("gsa,fsa->gf", error, taken) for error, _, taken in tables]
        return [(error * policy).sum(axis=2) @ taken.sum(axis=2).T for error, policy, taken in tables]


def by_step(by_member: Iterable[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.stack(tables) for tables in zip(*by_member, strict=True)]

"""Estimation to decisions (Foster et al., arXiv 2112.13487): play the DEC's solution at an estimate."""

import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
from scipy.special import softmax

from mex_torch.exact.limits import TooLarge
from mex_torch.finite.decisions import AllPolicies, GreedyPolicies, Policies, Policy
from mex_torch.finite.hypotheses import FiniteClass
from mex_torch.finite.losses import Likelihood

_MOST_VARIABLES = 2**11  # a program may be solved for each episode
_STEPS_A_DOUBLING = 4  # of γ, which moves in steps so that solutions can be used again


class E2D:
    """The rule. It chooses among all policies if their linear program is small, or else the greedy."""

    def __init__(
        self, lay_out: Callable[[bool], FiniteClass], gamma: float, rng: np.random.Generator
    ) -> None:
        self._gamma, self._rng = gamma, rng
        self._policies: Policies
        try:
            self.members = lay_out(True)
            self.loss = Likelihood(self.members)
            self._policies = AllPolicies(self.members, self.loss.deviation, most=_MOST_VARIABLES)
        except TooLarge:
            self.members = lay_out(False)
            self.loss = Likelihood(self.members)
            self._policies = GreedyPolicies(self.members, self.loss.deviation)
        self._best = self.members.values(np.empty(0))
        self._overlaps, self._weights = cache(self._policies.overlaps), lru_cache(1_024)(self._solve)

    def choose(self, losses: np.ndarray, penalties: np.ndarray, played: int) -> tuple[int, Policy]:
        """The estimate, and the policy to play. `penalties` are the prior's, in nats."""
        # With half of the loss, such draws add up to a squared Hellinger error of at most −log p⁰(f*).
        estimate = int(self._rng.choice(len(losses), p=softmax(-losses / 2 - penalties)))
        is_rival = (
            np.where(np.isfinite(penalties), losses, np.inf) - (losses + penalties).min()
            <= self.loss.radius()
        )
        is_rival[estimate] = True
        doublings = math.log2((played + 1) / math.log(1 + self.members.size)) / 2
        gamma = (
            self._gamma * self.members.scale * 2 ** (round(_STEPS_A_DOUBLING * doublings) / _STEPS_A_DOUBLING)
        )
        return estimate, self._policies.draw(self._weights(estimate, is_rival.tobytes(), gamma), self._rng)

    def _solve(self, estimate: int, is_rival: bytes, gamma: float) -> np.ndarray:
        rivals = np.flatnonzero(np.frombuffer(is_rival, np.bool_))
        return self._policies.solve(rivals, self._best, self._overlaps(estimate), gamma).weights

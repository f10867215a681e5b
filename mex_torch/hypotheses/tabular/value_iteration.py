"""Soft value iteration in a sparse finite MDP, and the exact gradient of its result.

The soft maximum is `τ·log mean exp(Q/τ)` over the allowed actions (Asadi and Littman, arXiv 1612.05628).
Unlike log-sum-exp it never exceeds the maximum, so it pays nothing for dragging an episode out.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Mdp(NamedTuple):
    """The last three fields list the outcomes. Probability that they leave out ends the episode."""

    reward: Tensor  # [states, actions]
    allowed: Tensor  # [states, actions], with at least one in each state
    pair: Tensor  # [outcomes]: state × actions + action
    next_state: Tensor  # [outcomes]
    discounted_probability: Tensor  # [outcomes]


class Planner(NamedTuple):
    """The settings of value iteration."""

    temperature: float  # τ; zero is the hard maximum
    bound: float  # no state is worth more
    sweeps: int  # at the most
    tolerance: float

    @torch.no_grad()
    def values(self, mdp: Mdp, guess: Tensor) -> Tensor:
        """[states]: V_f, the fixed point of `V ← min(soft max_a Q, bound)`, approached from `guess`."""
        barrier = torch.zeros_like(mdp.reward).masked_fill(~mdp.allowed, -math.inf)
        if self.temperature:
            barrier -= self.temperature * mdp.allowed.sum(dim=1, keepdim=True).double().log()
        barred = mdp._replace(reward=mdp.reward + barrier)

        def sweep(values: Tensor) -> Tensor:
            q = action_values(barred, values)
            best = self.temperature * (q / self.temperature).logsumexp(1) if self.temperature else q.amax(1)
            return best.clamp(max=self.bound)

        return self._settle(sweep, guess)

    @torch.no_grad()
    def occupancy(self, mdp: Mdp, values: Tensor, start: Tensor, guess: Tensor) -> Tensor:
        """[states, actions]: d, the discounted visits of the soft policy from the distribution `start`.

        A path stops at a state that is at the bound, since nothing beyond could raise its value.
        """
        q = action_values(mdp, values).masked_fill(~mdp.allowed, -math.inf)
        policy = (q / self.temperature).softmax(dim=1) * (values < self.bound)[:, None]

        def sweep(visits: Tensor) -> Tensor:
            flow = visits.take(mdp.pair) * mdp.discounted_probability
            return start.index_add(0, mdp.next_state, flow)[:, None] * policy

        return self._settle(sweep, guess)

    def _settle(self, sweep: Callable[[Tensor], Tensor], estimate: Tensor) -> Tensor:
        for _ in range(self.sweeps):
            estimate, previous = sweep(estimate), estimate
            if torch.dist(estimate, previous, math.inf) <= self.tolerance:
                break
        return estimate


def action_values(mdp: Mdp, values: Tensor) -> Tensor:
    """[states, actions]: `r + γ·Σ P·V`."""
    future = mdp.discounted_probability * values.take(mdp.next_state)
    return mdp.reward.flatten().index_add(0, mdp.pair, future).view_as(mdp.reward)


def start_value(q: Tensor, values: Tensor, occupancy: Tensor, start: Tensor) -> Tensor:
    """V_f(s₁), with its gradient `Σ d·∇Q`, where `q` is `action_values` of the settled `values`.

    That is the gradient through endless sweeps, by the implicit function theorem, at the cost of one.
    """
    return start @ values + (occupancy * (q - q.detach())).sum()

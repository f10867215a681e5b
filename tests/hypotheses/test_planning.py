"""Value iteration and its gradient, against brute force."""

import itertools
import math

import pytest
import torch

from mex_torch.hypotheses.tabular.value_iteration import Mdp, Planner, action_values, start_value

STATES, ACTIONS, DISCOUNT = 4, 3, 0.9
ZEROS = torch.zeros(STATES, dtype=torch.float64)
START = torch.tensor([0.7, 0.3, 0, 0], dtype=torch.float64)


def random_task(seed):
    """Rewards, logits over the next states and the end, and allowed actions."""
    generator = torch.Generator().manual_seed(seed)
    reward = torch.randn(STATES, ACTIONS, generator=generator, dtype=torch.float64)
    logits = 2 * torch.randn(STATES, ACTIONS, STATES + 1, generator=generator, dtype=torch.float64)
    return reward, logits, torch.rand(STATES, ACTIONS, generator=generator).argsort(dim=1) > 0


def sparse(reward, logits, allowed):
    pair, following = torch.cartesian_prod(torch.arange(STATES * ACTIONS), torch.arange(STATES)).T
    return Mdp(reward, allowed, pair, following, DISCOUNT * logits.softmax(dim=-1)[..., :-1].flatten())


def best_of_all_policies(reward, logits, allowed):
    kernel, states = logits.softmax(dim=-1)[..., :-1], range(STATES)
    values = [
        torch.linalg.solve(torch.eye(STATES) - DISCOUNT * kernel[states, policy], reward[states, policy])
        for policy in itertools.product(*(row.nonzero().flatten().tolist() for row in allowed))
    ]
    return torch.stack(values).amax(dim=0)


def planner(temperature, bound=math.inf):
    return Planner(temperature, bound, sweeps=1000, tolerance=1e-13)


@pytest.mark.parametrize("seed", range(5))
def test_planning_finds_the_best_of_all_policies(seed):
    task = random_task(seed)
    best = best_of_all_policies(*task)
    torch.testing.assert_close(planner(0).values(sparse(*task), ZEROS), best)

    # The soft maximum of two actions is at most τ·log 2 below the hard one, at each step.
    shortfall = best - planner(0.01).values(sparse(*task), ZEROS)
    assert 0 < shortfall.min() <= shortfall.max() <= 0.01 * math.log(2) / (1 - DISCOUNT)


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_the_gradient_of_the_value_matches_finite_differences(seed, bounded):
    reward, logits, allowed = random_task(seed)
    unbounded = planner(0.3).values(sparse(reward, logits, allowed), ZEROS)
    soft = planner(0.3, unbounded.max().item() - 0.05 if bounded else math.inf)

    def value(reward, logits):
        mdp = sparse(reward, logits, allowed)
        values = soft.values(mdp, ZEROS)
        assert (values == soft.bound).any() == bounded
        occupancy = soft.occupancy(mdp, values, START, torch.zeros_like(reward))
        return start_value(action_values(mdp, values), values, occupancy, START)

    inputs = reward.requires_grad_(), logits.requires_grad_()
    assert torch.autograd.grad(value(*inputs), logits)[0].abs().max() > 1e-3
    assert torch.autograd.gradcheck(value, inputs, fast_mode=True)

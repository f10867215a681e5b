"""Many features of which few matter, and many actions of which few are allowed."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from mex_torch import Agent
from mex_torch.data.tensors import to_tensors
from mex_torch.objective import objective


def offered(name, actions=203, steps=150, **settings):
    """An agent that has been offered from one to four of the actions at each step."""
    rng, line = np.random.default_rng(0), spaces.Box(0, 1, (2,))
    agent = Agent(
        name, line, spaces.Discrete(actions), warm_up_steps=50, hidden=[8], batch_size=16, **settings
    )
    masks = [
        np.isin(np.arange(actions), rng.integers(actions, size=1 + step % 4)) for step in range(steps + 1)
    ]
    observations = rng.random((steps + 1, 2))
    for step in range(steps):
        action = agent.act(observations[step], masks[step])
        assert masks[step][action]
        outcome = action / actions, observations[step + 1], step % 7 == 6, False
        agent.observe(observations[step], action, *outcome, next_action_mask=masks[step + 1])
    return agent


@pytest.mark.parametrize("name", ["mex-mf", "ps-mf", "mex-rnn"])
def test_listing_the_allowed_actions_changes_no_gradient(name):
    learner = offered(name, members=2).learner
    f, rng, gradients = learner.hypothesis, learner.experience.rng, []
    draws = rng.bit_generator.state
    for lists_actions in (True, False):
        rng.bit_generator.state = draws
        (batch,) = learner.experience.batches(1, 3, padded=True, lists_actions=lists_actions)
        assert batch.forbidden.shape[1] == (4 if lists_actions else 203)
        terms = f.terms(to_tensors(batch, torch.device("cpu")))
        gradients.append(torch.autograd.grad(objective(terms, 1.0).sum(), list(f.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_an_action_that_was_never_tried_follows_the_value_of_its_state():
    agent = Agent("mex-mf", spaces.Discrete(2), spaces.Discrete(50), eta=math.inf, warm_up_steps=20)
    for step in range(500):
        agent.observe(step % 2, step // 2 % 5, 10.0 * (step % 2), 0, True, False, np.arange(50) < 5)
    poor, rich = agent.values(np.arange(2)).value[:, -1]
    assert rich - poor > 5  # of the 10 between the actions that were tried


@pytest.mark.parametrize(("settings", "is_found"), [({}, True), ({"input_shrinkage": 0}, False)])
@pytest.mark.slow
def test_features_that_say_nothing_do_not_fit_the_noise(settings, is_found):
    """One feature in 30 sets the mean of a very noisy reward."""
    rng, space = np.random.default_rng(0), spaces.Box(-1, 1, (30,))
    agent = Agent("mex-mf", space, spaces.Discrete(2), eta=math.inf, **settings)
    for x, action in zip(rng.uniform(-1, 1, (3_000, 30)), rng.integers(2, size=3_000), strict=True):
        agent.observe(x, action, (2 * action - 1) * x[0] + 2 * rng.standard_normal(), x, True, False)
    trials = rng.uniform(-1, 1, (1_000, 30))
    assert (np.mean(agent.policy().predict(trials)[0] == (trials[:, 0] > 0)) > 0.8) == is_found

"""What every hypothesis class must pass. One that is added to the table is tested with no further change.

What does not depend on the class, such as files, signals and bad data, is tested once, outside this folder.
"""

from functools import cache

import pytest
from gymnasium import spaces

from mex_torch import Agent
from mex_torch.agents.table import CLASSES


@pytest.fixture(params=[f"mex-{name}" for name in CLASSES])
def agent(request):
    return request.param


@cache
def declares_finite_spaces(agent):
    return Agent(agent, *[spaces.Discrete(2)] * 2, replay_size=1).learner.hypothesis.needs_finite_spaces


@pytest.fixture
def needs_finite_spaces(agent):
    return declares_finite_spaces(agent)


@pytest.fixture
def train(train, agent, needs_finite_spaces):
    """Smaller than the defaults, for speed."""
    defaults = {"agent": agent, "planning_steps": 1, "sequence_length": 8, "latent_states": 8, "trust": True}
    if needs_finite_spaces:
        defaults["wrappers"] = ["tasks:discrete_walk"]
    return lambda env, **settings: train(env, **defaults | settings)

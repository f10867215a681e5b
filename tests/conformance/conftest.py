"""What every agent must pass. An agent that is added to the table is tested here with no further change."""

import functools

import pytest

from mex_torch.agents.table import agent_names


@pytest.fixture(params=agent_names())
def agent(request):
    return request.param


@pytest.fixture
def train(train, agent):
    # Less planning than the default, for speed.
    return functools.partial(train, agent=agent, planning_steps=1)

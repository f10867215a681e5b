"""What every agent must pass. An agent that is added to the table is tested here with no further change."""

import pytest

from mex_torch import MexError
from mex_torch.agents.table import agent_names


@pytest.fixture(params=agent_names())
def agent(request):
    return request.param


@pytest.fixture
def needs_discrete_spaces(agent):
    return agent.endswith(("-pomdp", "-psr"))


@pytest.fixture
def train(train, agent, needs_discrete_spaces):
    """Smaller than the defaults, for speed. A test is skipped if the agent refuses its spaces."""
    defaults = {"agent": agent, "planning_steps": 1, "sequence_length": 8}
    if needs_discrete_spaces:
        defaults |= {"wrappers": ["tasks:discrete_walk"], "latent_states": 8}

    def run(env, **settings):
        try:
            return train(env, **defaults | settings)
        except MexError as error:
            if needs_discrete_spaces and "Use --agent mex-rnn" in str(error):
                pytest.skip(str(error))
            raise

    return run

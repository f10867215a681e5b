"""What every hypothesis class must pass. One that is added to the table is tested with no further change.

A rule touches no space, file or error, so test_every_agent.py alone repeats itself for each.
"""

import pytest

from mex_torch import MexError
from mex_torch.agents.table import CLASSES


@pytest.fixture(params=[f"mex-{name}" for name in CLASSES])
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

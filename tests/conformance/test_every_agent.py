"""Each rule with each class trains, saves and resumes."""

import pytest
from helpers import assert_same_run, episodes, resume, weights

from mex_torch.agents.table import agent_names

SMALL = {"hidden": [16], "batch_size": 16, "members": 3}


@pytest.fixture(params=agent_names())
def agent(request):
    return request.param


def test_there_are_fifteen():
    assert len(set(agent_names())) == 15


@pytest.mark.parametrize("continuous", [False, True])
def test_it_resumes_exactly_with_images_and_masks(train, continuous):
    task = {
        "env": "tasks:Walk-v0",
        "env_kwargs": {"continuous": continuous},
        "exploration": "v-type",
        **SMALL,
    }
    pieces = train(**task, steps=233).run_dir
    before = weights(pieces)
    resume(pieces, steps=270)
    assert_same_run(pieces, train(**task, steps=270).run_dir)
    assert not weights(pieces).equal(before)


def test_a_measured_run_resumes_exactly(train):
    task = {"env": "mex/RiverSwim-v0", "horizon": 4, "measure": "regret", "wrappers": [], **SMALL}
    whole = train(**task, steps=250).run_dir
    stop_midway = {"callbacks": lambda event: event.step == 226 and event.stop(), "checkpoint_every": 225}
    pieces = train(**task, steps=250, **stop_midway).run_dir
    resume(pieces)
    assert_same_run(pieces, whole)
    assert (pieces / "regret.csv").read_bytes() == (whole / "regret.csv").read_bytes()
    assert len(episodes(whole, "regret.csv")) == len(episodes(whole)) == 62

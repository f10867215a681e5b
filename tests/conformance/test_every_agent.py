"""Each rule with each class trains, saves and resumes."""

import pytest
from helpers import assert_same_run, episodes, resume, slow, weights

from mex_torch.agents.table import agent_names

pytestmark = pytest.mark.usefixtures("short_warm_up")

SMALL = {"hidden": [16], "batch_size": 16, "members": 3}


# The quick tests have every class under one rule, and every rule on one class.
@pytest.fixture(
    params=[
        name if name.startswith("mex-") or name.endswith("-mf") else slow(name)[0] for name in agent_names()
    ]
)
def agent(request):
    return request.param


def test_there_are_fifteen():
    assert len(set(agent_names())) == 15


@pytest.mark.parametrize("continuous", [False, *slow(True)])
def test_it_resumes_exactly_with_images_and_masks(train, needs_finite_spaces, continuous):
    if continuous and needs_finite_spaces:
        pytest.skip("it declares that it needs finite spaces")
    task = {
        "env": "tasks:Walk-v0",
        "env_kwargs": {"continuous": continuous},
        "exploration": "v-type",
        **SMALL,
    }
    task |= {"replay_size": 45, "dither": 0.1}
    pieces = train(**task, steps=33).run_dir
    before = weights(pieces)
    for steps in (42, 50, 60):  # from between two episodes, and then with a replay that has wrapped
        resume(pieces, steps=steps, trust=True)
    assert_same_run(pieces, train(**task, steps=60).run_dir)
    assert not weights(pieces).equal(before)


@pytest.mark.slow
def test_a_measured_run_resumes_exactly(train):
    task = {"env": "mex/RiverSwim-v0", "horizon": 4, "measure": "regret", "wrappers": [], **SMALL}
    whole = train(**task, steps=50).run_dir
    pieces = train(**task, steps=50, callbacks=lambda event: event.step == 34 and event.stop()).run_dir
    resume(pieces, callbacks=lambda event: event.step == 40 and event.stop())
    resume(pieces)
    assert_same_run(pieces, whole)
    assert (pieces / "regret.csv").read_bytes() == (whole / "regret.csv").read_bytes()
    assert len(episodes(whole, "regret.csv")) == len(episodes(whole)) == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "env_kwargs"),
    [("Taxi-v4", {"max_episode_steps": 17}), ("tasks:Walk-v0", {"length": None})],
    ids=str,
)
def test_a_longer_run_resumes_exactly_in_a_large_or_endless_env(train, env, env_kwargs):
    settings = {
        "env_kwargs": env_kwargs,
        "replay_size": 90,
        "updates_per_step": 0.7,
        "eval_episodes": 0,
        **SMALL,
    }
    pieces = train(env, steps=5, **settings).run_dir
    for steps in (53, 100, 140):
        resume(pieces, steps=steps, trust=True)
    assert_same_run(pieces, train(env, steps=140, **settings).run_dir)

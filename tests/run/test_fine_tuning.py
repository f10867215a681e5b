"""A new run from another's weights."""

import json
import shutil
from contextlib import nullcontext
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, TESTS, assert_same_run, episodes, resume
from tasks import Cue, OneStep, Walk

import mex_torch
from mex_torch import MexError

pytestmark = pytest.mark.usefixtures("short_warm_up")


def files(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        ("mex-mf", "Pendulum-v1"),
        ("mex-mb", "Pendulum-v1"),
        ("mex-rnn", "Pendulum-v1"),
        ("ps-mf", "tasks:Walk-v0"),
    ],
)
def test_it_starts_with_the_policy_and_without_the_replay(train, agent, env):
    old = train(env, agent=agent, steps=40, horizon=7, planning_steps=1, sequence_length=4, **SMALL)
    before = files(old.run_dir)
    new = train(None, init=old.run_dir, steps=3, eval_episodes=1)
    assert new.summary["eval_returns"] == old.summary["eval_returns"]
    assert (new.summary["agent"], new.summary["best_step"]) == (agent, 3)
    assert len(mex_torch.load_agent(new.run_dir).learner.experience.replay) == 3
    assert files(old.run_dir) == before


@pytest.mark.slow
def test_it_plays_well_at_once_and_relearns_only_what_has_changed(train):
    old = train(Cue, steps=200, eta=np.inf, dither=0.3).run_dir
    new = train(Cue(answers=(0, 1, 0)), init=old, steps=1_000)
    assert [new.policy.predict(cue)[0] for cue in range(3)] == [0, 1, 0]
    same = train(Cue, init=old, steps=19, eta=np.inf).run_dir
    assert all(row["return"] == 1 for row in episodes(same))


def test_optimism_returns_until_the_new_task_has_been_tried(train):
    old = train(Cue, steps=200, **SMALL).run_dir
    new = train(Cue, init=old, steps=2, **SMALL).run_dir
    was, now = (mex_torch.load_agent(each).values(np.arange(3)).leverage for each in (old, new))
    assert now.min() > 5 * was.max()


def test_it_resumes_exactly_without_the_old_run(train):
    old = train(Walk, steps=40, **SMALL).run_dir
    pieces, unbroken = (train(Walk, init=old, steps=steps, eval_episodes=1).run_dir for steps in (10, 50))
    shutil.rmtree(old)
    for steps in (30, 50):
        resume(pieces, env=Walk, steps=steps)
    assert_same_run(pieces, unbroken)


def test_a_run_of_the_first_release_can_be_started_from_and_asked(train):
    stored = TESTS / "stored_runs/format1/continuous"
    summary = json.loads((stored / "summary.json").read_text())
    new = train(None, init=stored, steps=1, seed=summary["seed"], eval_episodes=len(summary["eval_returns"]))
    assert new.summary["eval_returns"] == pytest.approx(summary["eval_returns"], rel=1e-3)
    assert mex_torch.load_agent(stored).values(np.float32([1, 0, 0])).value.max() < 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({}, {"env": "Acrobot-v1"}, "other shapes"),
        ({}, {"hidden": [5]}, r"needs its hidden, \(64, 64\)"),
        ({}, {"agent": "mex-rnn"}, "cannot start from .* mex-mf"),
        ({"agent": "mex-mb"}, {}, "learned a table"),
        ({"agent": "mex-mb", "model_form": "networks"}, {"model_form": "auto"}, "needs its model_form"),
        ({}, {"init": "nowhere"}, "not a run folder"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(train, tmp_path, old, new, message):
    folder = train("FrozenLake-v1", steps=1, **old).run_dir
    with pytest.raises(MexError, match=message):
        train(**{"env": None, "init": folder, "run_dir": tmp_path / "new"} | new)
    assert not (tmp_path / "new").exists()


TORQUE = spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize(
    ("old", "new", "fits"),
    [
        (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2]), False),
        (spaces.MultiDiscrete([2, 3]), spaces.Discrete(6), False),
        (spaces.Box(-1, 1, (2, 3)), spaces.Box(-1, 1, (3, 2)), False),
        (spaces.Dict(a=TORQUE, b=TORQUE), spaces.Dict(a=TORQUE, c=TORQUE), False),
        (spaces.Tuple([TORQUE, spaces.Discrete(2)]), spaces.Tuple([spaces.Discrete(2), TORQUE]), False),
        (spaces.Dict(a=TORQUE), spaces.Dict(a=spaces.Box(0, 5, (1,), np.float64)), True),
    ],
    ids=str,
)
def test_actions_must_have_the_same_structure_but_not_the_same_bounds(train, old, new, fits):
    folder = train(OneStep(old), steps=1, eval_episodes=0).run_dir
    with nullcontext() if fits else pytest.raises(MexError, match="other shapes"):
        train(OneStep(new), init=folder, steps=1, eval_episodes=0)


def has_inherited(run):
    return mex_torch.load_agent(run.run_dir).learner.experience.scales.has_inherited


@pytest.mark.slow
def test_a_policy_that_no_longer_works_is_given_up_and_one_that_does_is_kept(train):
    task = {"eta": np.inf, "dither": 0.5, "batch_size": 32, "eval_episodes": 20}
    old = train(Cue, steps=200, **task).run_dir
    changed = train(Cue(answers=(1, 2, 0)), init=old, steps=150, **task | {"dither": 0.1})
    costlier = gymnasium.wrappers.TransformReward(Cue(), lambda reward: reward - 0.05)
    kept = train(costlier, init=old, steps=40, **task | {"dither": 0})
    assert (has_inherited(changed), changed.summary["eval_return"]) == (False, 1)
    assert has_inherited(train(Cue(answers=(1, 2, 0)), init=old, steps=40, discount=0.5, **task))
    assert (has_inherited(kept), kept.summary["eval_return"]) == (True, pytest.approx(0.95))


def test_a_run_that_starts_afresh_resumes_exactly_on_either_side_of_that(train):
    old, task = train(Cue, steps=150, dither=0.3, **SMALL).run_dir, {"batch_size": 16, "eval_episodes": 1}
    changed = partial(Cue, answers=(1, 2, 0))
    pieces, unbroken = (train(changed, init=old, steps=steps, **task) for steps in (10, 60))
    for steps in (25, 60):
        resume(pieces.run_dir, env=changed, steps=steps)
    assert not has_inherited(unbroken)
    assert_same_run(pieces.run_dir, unbroken.run_dir)


@pytest.mark.slow
@pytest.mark.parametrize(("anchor_weight", "is_kept"), [(2, True), (0, False)])
def test_narrow_noisy_data_do_not_undo_the_old_policy(train, anchor_weight, is_kept):
    """The new run's actions stay near the old policy's, and its rewards are mostly noise."""
    rng, space = np.random.default_rng(0), spaces.Box(-1, 1, (1,))
    task = {"eta": np.inf, "batch_size": 32}
    old = train(OneStep(space, lambda action: -abs(action[0] - 0.3)), steps=300, **task)
    noisy = OneStep(space, lambda action: rng.normal(0.2, 1) - abs(action[0] - 0.3))
    new = train(noisy, init=old.run_dir, steps=150, anchor_weight=anchor_weight, **task)
    assert has_inherited(new)
    assert (abs(new.policy.predict(0)[0] - old.policy.predict(0)[0]) < 0.05) == is_kept

"""A new run from another's weights."""

import json
import shutil
from contextlib import nullcontext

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
    new = train(Cue(answers=(0, 1, 0)), init=old, steps=600)
    assert [new.policy.predict(cue)[0] for cue in range(3)] == [0, 1, 0]
    same = train(Cue, init=old, steps=19, eta=np.inf).run_dir
    assert all(row["return"] == 1 for row in episodes(same))


def test_optimism_returns_until_the_new_task_has_been_tried(train):
    old = train(Cue, steps=200, noise_leverage=0, **SMALL).run_dir
    new = train(Cue, init=old, steps=2, noise_leverage=0, **SMALL).run_dir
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


@pytest.mark.parametrize(("anchor_weight", "is_kept"), [(10, True), (0, False)])
def test_narrow_data_do_not_undo_what_was_learned_of_other_actions(train, anchor_weight, is_kept):
    """The new run only ever takes the right action, and its values are a little noisy."""
    old = train(Cue, steps=150, eta=np.inf, dither=1, batch_size=32).run_dir
    rng = np.random.default_rng(0)
    noisy = gymnasium.wrappers.TransformReward(Cue(), lambda reward: reward + rng.normal(0, 0.15))
    new = train(noisy, init=old, steps=150, eta=np.inf, anchor_weight=anchor_weight).run_dir
    before, after = (mex_torch.load_agent(each).values(np.arange(3)).value for each in (old, new))
    gaps = [each.max(axis=1, keepdims=True) - each for each in (before, after)]
    assert (abs(gaps[0] - gaps[1]).max() < 0.1) == is_kept  # of gaps of 1

"""A run that cannot go on says why, and its last good checkpoint survives."""

import math
import resource
from contextlib import contextmanager

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same_run, assert_same_story, resume, weights
from tasks import Cue, Faulty, Walk

import mex_torch
from mex_torch import MexError

SETTINGS = {"steps": 260, "checkpoint_every": 220, "hidden": [16], "batch_size": 16}


def with_reward(value):
    return lambda observation, reward, *rest: (observation, value, *rest)


def with_x(value):
    return lambda observation, *rest: (observation | {"x": np.array(value)}, *rest)


def with_mask(mask):
    return lambda *result: (*result[:4], {"action_mask": mask})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_reward(math.nan), "At step 230, the env's reward is nan"),
        (with_reward(np.array([-math.inf])), r"At step 230, the env's reward is \[-inf\]"),
        (with_reward(None), "At step 230, the env's reward is None"),
        (with_reward(np.ones(2)), "At step 230, .* not one finite number"),
        (with_x([math.nan]), r"At step 230, the env's observation\['x'\] holds NaN or infinity"),
        (with_x([math.inf]), r"At step 230, the env's observation\['x'\] holds NaN or infinity"),
        (with_mask([0, 0, 0]), "At step 230, the env's action_mask allows no action"),
        (
            with_mask([1, 0]),
            "At step 230, the env's action_mask is not 3 zeros and ones.* --action-mask ignore",
        ),
        (lambda *result: result[:4], "old Gym API"),
    ],
)
def test_bad_data_are_named_and_the_run_can_go_on_once_the_env_is_fixed(train, tmp_path, spoil, message):
    with pytest.raises(MexError, match=message):
        train(Faulty(Walk(), 230, spoil), run_dir=tmp_path, **SETTINGS)
    resume(tmp_path, env=Walk())
    assert_same_run(tmp_path, train(Walk(), **SETTINGS).run_dir)


def test_bad_data_in_the_final_evaluation_cost_no_training(train, tmp_path):
    with pytest.raises(MexError, match="At step 2 of evaluation episode 2, the env's reward is nan"):
        train(Faulty(Walk(), 260 + 9, with_reward(math.nan)), run_dir=tmp_path, **SETTINGS)
    assert_same_run(tmp_path, train(Walk(), **SETTINGS).run_dir)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("learning_rate", [1e4, 1e30])
def test_divergence_is_reported_and_never_saved(
    train, needs_discrete_spaces, tmp_path, continuous, learning_rate
):
    if needs_discrete_spaces and learning_rate < 1e30:
        pytest.skip("its weights are normalised into chances, so only an overflow is a divergence")
    with pytest.raises(MexError, match=r"diverged by step \d+"):
        train(
            Walk(continuous), steps=10_000, learning_rate=learning_rate, checkpoint_every=70, run_dir=tmp_path
        )
    assert weights(tmp_path).abs().max() < 10


def test_a_replay_too_large_for_memory_is_refused_before_anything_is_written(train, tmp_path):
    def camera():
        return Cue(
            spaces.Box(0, 255, (2000, 2000, 3), np.uint8), lambda cue, rng: pytest.fail("it was reset")
        )

    with pytest.raises(
        MexError, match=r"1,000,000 transitions could take 11,1\d\d.\d GiB.* --replay-size \d"
    ):
        train(camera, steps=10**7, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@contextmanager
def files_limited_to(size):
    """Writes past the limit fail part of the way through, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("limit", "victim"), [(50_000, "checkpoint.pt"), (1_500, "events"), (10, "config")])
def test_a_full_disk_leaves_the_previous_checkpoint_whole(train, limit, victim):
    folder = train(Walk, **SETTINGS | {"steps": 110, "eval_every": 110}).run_dir
    before = {path: path.read_bytes() for path in folder.glob("*.pt")}
    with (
        pytest.raises(MexError, match=f"Could not write .*{victim}.*: File too large"),
        files_limited_to(limit),
    ):
        resume(folder, env=Walk, steps=220)
    assert {path: path.read_bytes() for path in folder.glob("*.pt*")} == before
    mex_torch.load(folder)

    resume(folder, env=Walk, steps=220)
    unbroken = train(Walk, **SETTINGS | {"steps": 110, "eval_every": 110}).run_dir
    resume(unbroken, env=Walk, steps=220)
    assert_same_story(folder, unbroken)

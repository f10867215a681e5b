"""A run that cannot go on says why, and its last good checkpoint survives."""

import itertools
import math
import resource
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import assert_same_run, assert_same_story, resume, saved_step
from tasks import Faulty, Walk

import mex_torch
from mex_torch import MexError

pytestmark = pytest.mark.usefixtures("short_warm_up")

SETTINGS = {"steps": 60, "hidden": [16], "batch_size": 16}


def with_reward(value):
    return lambda observation, reward, *rest: (observation, value, *rest)


def with_x(value):
    return lambda observation, *rest: (observation | {"x": np.array(value)}, *rest)


def with_mask(mask):
    return lambda *result: (*result[:4], {"action_mask": mask})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_reward(math.nan), "At step 30, the env's reward is nan"),
        (with_reward(np.array([-math.inf])), r"At step 30, the env's reward is \[-inf\]"),
        (with_reward(None), "At step 30, the env's reward is None"),
        (with_reward(np.ones(2)), "At step 30, .* not one finite number"),
        (with_x([math.nan]), r"At step 30, the env's observation\['x'\] holds NaN or infinity"),
        (with_x([math.inf]), r"At step 30, the env's observation\['x'\] holds NaN or infinity"),
        (
            with_mask([1, 0]),
            "At step 30, the env's action_mask is not 3 zeros and ones.* --action-mask ignore",
        ),
        (lambda *result: result[:4], "old Gym API"),
    ],
)
def test_bad_data_are_named_and_the_run_can_go_on_once_the_env_is_fixed(train, tmp_path, spoil, message):
    with pytest.raises(MexError, match=message):
        train(lambda: Faulty(Walk(), 30, spoil), run_dir=tmp_path, **SETTINGS)
    assert saved_step(tmp_path) == 29
    resume(tmp_path, env=Walk)
    assert_same_run(tmp_path, train(Walk, **SETTINGS).run_dir)


def test_bad_data_in_the_final_evaluation_cost_no_training(train, tmp_path):
    with pytest.raises(MexError, match="At step 2 of evaluation episode 2, the env's reward is nan"):
        train(Faulty(Walk(), 60 + 9, with_reward(math.nan)), run_dir=tmp_path, **SETTINGS)
    assert_same_run(tmp_path, train(Walk(), **SETTINGS).run_dir)


class Brittle(Walk):
    """It raises `error` at the `at`-th call of `method`, and then cannot even say what its state is."""

    def __init__(self, method=None, at=0, error=ConnectionError):
        super().__init__()
        calls, works, failures = itertools.count(1), getattr(self, method or "close"), []

        def call(*args, **kwargs):
            if next(calls) == at:
                failures.append(error("gone"))
                raise failures[0]
            return works(*args, **kwargs)

        setattr(self, method or "close", call)
        self.has_failed = lambda: bool(failures)

    def state_dict(self):
        if self.has_failed():
            raise ConnectionError
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("method", "at", "error", "steps"),
    [("step", 33, ConnectionError, 32), ("step", 36, SystemExit, 35), ("reset", 6, ConnectionError, 35)],
)
def test_an_error_in_the_env_is_passed_on_and_costs_no_step(train, tmp_path, method, at, error, steps):
    with pytest.raises(error, match=f"gone\nThe run is saved at step {steps}"):
        train(lambda: Brittle(method, at, error), run_dir=tmp_path, **SETTINGS)
    assert saved_step(tmp_path) == steps
    resume(tmp_path, env=Brittle)
    assert_same_story(tmp_path, train(Brittle, **SETTINGS).run_dir)


def test_an_error_in_a_callback_costs_no_step(train, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(Walk, run_dir=tmp_path, callbacks=lambda event: 1 / (event.step - 35), **SETTINGS)
    assert saved_step(tmp_path) == 35
    resume(tmp_path, env=Walk)
    assert_same_story(tmp_path, train(Walk, **SETTINGS).run_dir)


@contextmanager
def files_limited_to(size):
    """Writes past the limit fail part of the way through, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("limit", "victim"), [(50_000, "checkpoint.pt"), (10, "config")])
@pytest.mark.slow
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

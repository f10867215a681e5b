"""However a run is stopped, resuming it gives the run that would have been."""

import os
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward
from helpers import TESTS, assert_same_run, assert_same_story, resume, slow, weights
from tasks import Faulty, Walk, signal_at

WALKS = [{"continuous": False}, {"continuous": True}]
NOISES = ["own legacy", "own in a list", "numpy", "random", "torch"]
SMALL = {"hidden": [16], "batch_size": 16}


@pytest.mark.parametrize("walk", WALKS, ids=str)
def test_the_seed_alone_decides_the_run(train, short_warm_up, walk):
    task = {"env": "tasks:Walk-v0", "env_kwargs": walk, "steps": 60, **SMALL}
    run = train(**task, seed=3, eval_every=0)
    assert_same_run(run.run_dir, train(**task, seed=3, eval_every=25, checkpoint_every=17).run_dir)
    assert not weights(run.run_dir).equal(weights(train(**task, seed=4).run_dir))


@pytest.mark.parametrize(
    ("env", "env_kwargs"),
    [
        ("CartPole-v1", {}),
        ("Pendulum-v1", {}),
        ("tasks:Walk-v0", {"length": None}),
        *slow(
            ("Taxi-v4", {"max_episode_steps": 17}),
            ("tasks:Walk-v0", {"continuous": True}),
            *(("tasks:Walk-v0", {"noise": noise}) for noise in NOISES),
        ),
    ],
    ids=str,
)
def test_a_run_extended_in_mid_episode_equals_an_unbroken_one(train, short_warm_up, env, env_kwargs):
    settings = {"env_kwargs": env_kwargs, "replay_size": 50, "dither": 0.1, "updates_per_step": 0.7, **SMALL}
    settings |= {"eval_episodes": 1, "eval_max_steps": 5}
    pieces = train(env, steps=5, eval_every=20, **settings).run_dir
    for steps in (33, 60, 80):
        resume(pieces, steps=steps)
    assert_same_run(pieces, train(env, steps=80, eval_every=0, **settings).run_dir)


def test_an_env_that_cannot_be_restored_gets_a_warning_and_goes_on(train):
    def noisy():
        return TransformReward(Walk(length=20), lambda reward: reward + np.random.default_rng().random())

    run = train(noisy, steps=50)
    with pytest.warns(UserWarning, match="did not retrace"):
        assert resume(run.run_dir, env=noisy, steps=80).summary["steps"] == 80


@pytest.mark.parametrize(
    ("number", "training_step", "evaluation_step", "stopped_at"),
    [(signal.SIGHUP, 222, 0, 222), (signal.SIGINT, 0, 3, 245), (signal.SIGTERM, 0, 17, 300)],
)
@pytest.mark.slow
def test_a_signal_saves_at_once_even_in_an_evaluation(
    train, tmp_path, number, training_step, evaluation_step, stopped_at, default_sighup
):
    settings = {"steps": 300, "eval_every": 240, **SMALL}
    signal_steps = [evaluation_step or -1, training_step or -1]
    with pytest.raises(KeyboardInterrupt, match=f"Stopped at step {stopped_at}, and saved"):
        train(lambda: signal_at(Walk(), signal_steps.pop(), number), run_dir=tmp_path, **settings)
    resume(tmp_path, env=Walk)
    assert_same_story(tmp_path, train(Walk, **settings).run_dir)


def test_a_signal_that_also_kills_the_envs_simulator_still_saves(train, tmp_path):
    def broken_pipe(*result):
        raise BrokenPipeError

    settings = {"steps": 250, "dither": 0.5, **SMALL}
    with pytest.raises(KeyboardInterrupt, match="Stopped at step 221, and saved"):
        train(lambda: Faulty(signal_at(Walk(), 222), 222, broken_pipe), run_dir=tmp_path, **settings)
    resume(tmp_path, env=Walk)
    assert_same_story(tmp_path, train(Walk, **settings).run_dir)


@pytest.fixture
def default_sighup():
    """In case the tests run under nohup."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
def test_a_run_killed_at_each_write_in_turn_resumes_exactly(train, tmp_path):
    settings = {"steps": 40, "checkpoint_every": 25, "eval_every": 24, **SMALL}  # one waits at the checkpoint
    unbroken = train("tasks:Walk-v0", **settings).run_dir
    command = [sys.executable, TESTS / "kill_at_each_write.py", unbroken / "config.toml", tmp_path / "killed"]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})

    folders = sorted((tmp_path / "killed").iterdir())
    assert len(folders) > 20
    assert any(list(folder.glob("checkpoint.pt.partial")) for folder in folders)
    for folder in folders:
        if (folder / "config.toml").exists():
            resume(folder)
        else:
            train(None, config=unbroken / "config.toml", run_dir=folder)
        assert_same_story(folder, unbroken)


def test_mujoco_resumes_exactly(train):
    settings = {"env": lambda: gymnasium.make("Hopper-v5"), **SMALL}
    pieces = train(steps=230, **settings).run_dir
    resume(pieces, env=settings["env"], steps=300)
    assert_same_run(pieces, train(steps=300, **settings).run_dir)

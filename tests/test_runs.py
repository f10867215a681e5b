"""The run folder: what it holds, and that a run can be repeated and resumed."""

import itertools
import json
import math
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation, TransformReward
from helpers import OneStep, assert_same_run, board, episodes, weights

import mex_torch
from mex_torch import MexError
from mex_torch.run.folder import RunFolder

ENVS = ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"]


def resume(folder, **settings):
    return mex_torch.train(resume=folder, quiet=True, **settings)


def cartpole_whose_reward(at_step, becomes):
    steps = itertools.count(1)
    return TransformReward(
        gymnasium.make("CartPole-v1"), lambda r: becomes() if next(steps) == at_step else r
    )


@pytest.mark.parametrize("env_id", ENVS)
def test_the_seed_alone_decides_the_run(train, env_id):
    run = train(env_id, steps=400, seed=3, eval_every=0)
    assert_same_run(
        run.run_dir, train(env_id, steps=400, seed=3, eval_every=150, checkpoint_every=70).run_dir
    )
    assert not weights(run.run_dir).equal(weights(train(env_id, steps=400, seed=4).run_dir))


def test_the_saved_config_repeats_the_run(train):
    kwargs = {"desc": None, "map_name": "8x8"}  # TOML has no null
    run = train("FrozenLake-v1", env_kwargs=kwargs, steps=260, seed=5, hidden=[16], eta=math.inf, dither=0.3)
    assert_same_run(run.run_dir, train(None, config=run.run_dir / "config.toml").run_dir)


def test_the_folder_tells_the_story_of_the_run(train):
    run = train("CartPole-v1", steps=600, eval_every=200, discount=0.9)
    assert (run.run_dir / "episodes.csv").read_text().startswith("episode,step,return,length\n")
    rows = episodes(run.run_dir)
    assert [row["episode"] for row in rows] == list(range(1, len(rows) + 1))
    assert [row["step"] for row in rows] == np.cumsum([row["length"] for row in rows]).tolist()
    assert json.loads((run.run_dir / "summary.json").read_text()) == run.summary
    assert (run.summary["steps"], run.summary["episodes"]) == (600, len(rows))

    events = board(run.run_dir)
    points = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert points["train/return"] == [(row["step"], row["return"]) for row in rows]
    assert [step for step, _ in points["eval/return"]] == [200, 400, 600]
    assert points["eval/return"][-1][1] == run.summary["eval_return"]
    for tag in ("objective/value", "objective/loss", "speed/steps_per_second"):
        assert [step for step, _ in points[tag]] == [250, 500, 600]
    achieved = [(1 - 0.9 ** row["length"]) / (1 - 0.9) for row in rows]
    assert [value for _, value in points["value/achieved"]] == pytest.approx(achieved)
    assert len(points["value/predicted"]) == len(rows)
    assert b"discount = 0.9" in events.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]
    assert "_hparams_/session_start_info" in events.PluginTagToContent("hparams")


def test_the_logged_optimism_vanishes_at_eta_inf(train):
    def optimism(eta):
        events = board(train(OneStep(), steps=500, eta=eta).run_dir).Scalars("value/optimism")
        return np.mean([event.value for event in events[-50:]])

    assert optimism(0.001) > 0.3
    assert optimism(math.inf) == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize("env_id", ENVS)
def test_a_run_extended_in_mid_episode_equals_an_unbroken_one(train, env_id):
    settings = {"replay_size": 300, "dither": 0.1, "updates_per_step": 0.7}
    pieces = train(env_id, steps=7, **settings).run_dir
    for steps in (333, 400, 555):
        resume(pieces, steps=steps)
    assert_same_run(pieces, train(env_id, steps=555, **settings).run_dir)


def test_a_crashed_run_resumes_exactly_with_no_doubled_points(train, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(cartpole_whose_reward(480, lambda: 1 / 0), steps=600, checkpoint_every=300, run_dir=tmp_path)
    assert episodes(tmp_path)[-1]["step"] > 300
    resume(tmp_path, env=gymnasium.make("CartPole-v1"))
    assert_same_run(tmp_path, train("CartPole-v1", steps=600).run_dir)
    logged = [event.step for event in board(tmp_path).Scalars("train/return")]
    assert logged == [row["step"] for row in episodes(tmp_path)]


def test_resuming_an_env_with_hidden_randomness_warns_and_goes_on(train):
    rng = np.random.default_rng(0)

    def noisy():
        env = gymnasium.make("CartPole-v1")
        return TransformObservation(env, lambda x: x + np.float32(rng.normal()), env.observation_space)

    run = train(noisy, steps=50)
    with pytest.warns(UserWarning, match="did not retrace"):
        assert resume(run.run_dir, env=noisy, steps=80).summary["steps"] == 80


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eta": 5}, "cannot change eta from 1.0 to 5.0"),
        ({"steps": 10}, "already taken 20 steps"),
        ({"env": OneStep()}, "spaces differ"),
        ({"run_dir": "elsewhere"}, "stays in its own folder"),
    ],
)
def test_a_resume_that_would_be_another_run_is_refused(train, changes, message):
    run = train("CartPole-v1", steps=20)
    before = {path: path.read_bytes() for path in run.run_dir.iterdir()}
    with pytest.raises(MexError, match=message):
        resume(run.run_dir, **changes)
    assert {path: path.read_bytes() for path in run.run_dir.iterdir()} == before


def test_a_folder_with_a_run_or_in_use_is_left_alone(train):
    run = train("CartPole-v1", steps=20)
    with pytest.raises(MexError, match="already holds"):
        train("Pendulum-v1", steps=20, run_dir=run.run_dir)
    with RunFolder(run.run_dir).locked(), pytest.raises(MexError, match="in use"):
        resume(run.run_dir, steps=30)


def test_resuming_a_finished_run_adds_nothing(train):
    run = train("CartPole-v1", steps=20)
    assert resume(run.run_dir).summary == run.summary
    assert len(board(run.run_dir).Scalars("eval/return")) == 1


def test_an_observation_with_an_extra_axis_is_refused(train):
    env = gymnasium.make("CartPole-v1")
    with pytest.raises(MexError, match="axis of length 3 that its space lacks"):
        train(TransformObservation(env, lambda x: np.stack([x] * 3), env.observation_space))


def test_a_time_limit_at_discount_one_gets_a_warning(train):
    with pytest.warns(UserWarning, match="may never settle"):
        train(OneStep(terminated=False, truncated=True), steps=2, discount=1)


def test_ctrl_c_in_the_final_evaluation_is_not_swallowed(train, tmp_path):
    env = cartpole_whose_reward(21, lambda: signal.raise_signal(signal.SIGINT) or 1.0)
    with pytest.raises(KeyboardInterrupt, match="Stopped at step 20"):
        train(env, steps=20, run_dir=tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 20


def test_a_nan_reward_is_reported_with_its_step(train):
    with pytest.raises(MexError, match="At step 17, the env's reward is nan"):
        train(cartpole_whose_reward(17, lambda: math.nan), steps=50)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_divergence_leaves_the_last_good_policy(train, tmp_path, env_id):
    with pytest.raises(MexError, match="diverged"):
        train(env_id, steps=300, learning_rate=1e30, checkpoint_every=100, run_dir=tmp_path)
    assert weights(tmp_path).isfinite().all()


def test_evaluation_of_an_endless_env_is_cut(train):
    summary = train(OneStep(terminated=False), steps=220, eval_max_steps=30).summary
    assert (summary["eval_returns"], summary["eval_cut_short"]) == ([30, 30], 2)

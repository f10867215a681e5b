"""The run folder: what it holds, and what may not happen to it."""

import json
import math
import random
import sys
import time

import numpy as np
import pytest
from helpers import assert_same_run, board, episodes, resume, weights
from tasks import Faulty, OneStep, Walk, signal_at
from threadpoolctl import threadpool_info, threadpool_limits

from mex_torch import MexError
from mex_torch.run.folder import RunFolder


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
    for tag in ("objective/value", "objective/loss", "train/reward_per_step", "speed/steps_per_second"):
        assert [step for step, _ in points[tag]] == [250, 500, 600]
    achieved = [(1 - 0.9 ** row["length"]) / (1 - 0.9) for row in rows]
    assert [value for _, value in points["value/achieved"]] == pytest.approx(achieved)
    assert len(points["value/predicted"]) == len(rows)
    assert b"discount = 0.9" in events.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]
    # With an experiment declared, the tab would open on the first settings of the alphabet.
    assert set(events.PluginTagToContent("hparams")) == {
        "_hparams_/session_start_info",
        "_hparams_/session_end_info",
    }


@pytest.mark.slow
def test_the_logged_optimism_vanishes_at_eta_inf(train):
    def optimism(eta):
        events = board(train(OneStep(), steps=500, eta=eta).run_dir).Scalars("value/optimism")
        return np.mean([event.value for event in events[-50:]])

    assert optimism(0.001) > 0.3
    assert optimism(math.inf) == pytest.approx(0, abs=0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eta": 5}, "cannot change eta from 1.0 to 5.0"),
        ({"steps": 10}, "already taken 20 steps"),
        ({"replay_size": 10}, "Use --replay-size at least 20"),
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
    with RunFolder(run.run_dir).locked(), pytest.raises(MexError, match=r"in use.* delete .*\.lock"):
        resume(run.run_dir, steps=30)


def test_resuming_a_finished_run_adds_nothing(train):
    run = train("CartPole-v1", steps=20)
    assert resume(run.run_dir).summary == run.summary
    assert len(board(run.run_dir).Scalars("eval/return")) == 1


def test_a_time_limit_at_discount_one_gets_a_warning(train):
    with pytest.warns(UserWarning, match="may never settle"):
        train(OneStep(terminated=False, truncated=True), steps=2, discount=1)


def test_the_best_policy_is_that_of_the_best_evaluation(train):
    def envs():
        # Evaluations are two one-step episodes each, and the third is paid most.
        pay = iter(np.repeat([1.0, 2.0, 9.0, 3.0, 4.0], 2))
        return [lambda action: next(pay), float]

    made = envs()
    run = train(lambda: OneStep(reward=made.pop()), steps=300, eval_every=75)
    made = [lambda action: 4.0, float]
    resume(run.run_dir, env=lambda: OneStep(reward=made.pop()), steps=375)
    summary = json.loads((run.run_dir / "summary.json").read_text())
    assert (summary["best_step"], summary["best_return"], summary["eval_return"]) == (225, 9, 4)
    at_that_step = train(OneStep(reward=float), steps=225).run_dir
    assert weights(run.run_dir, "best_policy.pt").equal(weights(at_that_step))
    assert not weights(run.run_dir).equal(weights(at_that_step))


def test_callbacks_see_every_step_and_can_stop_the_run(train):
    events, snapshots = [], []

    def stop_after_an_evaluation(event):
        if event.eval_return is not None:
            snapshots.append(event.policy())
            event.stop()

    run = train(
        "CartPole-v1", steps=sys.maxsize, eval_every=260, callbacks=[stop_after_an_evaluation, events.append]
    )
    assert [event.step for event in events] == list(range(1, 261))
    ended = [(event.episodes, event.episode_return) for event in events if event.episode_return is not None]
    assert ended == [(row["episode"], row["return"]) for row in episodes(run.run_dir)]
    assert (run.summary["steps"], run.summary["eval_return"]) == (260, events[-1].eval_return)
    assert events[0].run_dir == run.run_dir
    observations = np.random.default_rng(0).normal(0, 0.1, (50, 4))
    assert np.array_equal(snapshots[0].predict(observations)[0], run.policy.predict(observations)[0])

    resume(run.run_dir, steps=400)
    assert_same_run(run.run_dir, train("CartPole-v1", steps=400).run_dir)
    assert [event.step for event in board(run.run_dir).Scalars("eval/return")] == [260, 400]


def test_a_callback_gets_the_info_of_an_episodes_last_step(train):
    infos = []
    train(
        "mex/DeepSea-v0", env_kwargs={"size": 1}, steps=20, callbacks=lambda event: infos.append(event.info)
    )
    assert {info["bad_episode"] for info in infos} == {False, True}


def test_a_second_signal_stops_a_hung_env_but_an_echo_does_not(train):
    with pytest.raises(KeyboardInterrupt, match="Stopped at step 9, and saved"):
        train(signal_at(signal_at(Walk(), 9), 9), steps=20)

    hung = Faulty(signal_at(Walk(), 9), 9, lambda *result: time.sleep(1.1) or result)
    with pytest.raises(KeyboardInterrupt, match="Stopped at step 8, with a checkpoint from step 5"):
        train(signal_at(hung, 9), steps=20, checkpoint_every=5)


def test_the_callers_global_generators_are_left_as_they_were(train):
    def draws(between):
        np.random.seed(5)
        random.seed(5)
        between()
        return np.random.random(), random.random()

    assert draws(lambda: train(Walk(noise="numpy"), steps=9)) == draws(lambda: None)


def test_a_generator_that_both_envs_share_is_not_moved_by_evaluation(train):
    def run(eval_every):
        rng = np.random.default_rng(0)

        def make():
            env = OneStep(reward=lambda action: rng.random())
            env.rng = rng
            return env

        return train(make, steps=30, eval_every=eval_every).run_dir

    assert_same_run(run(0), run(10))


def test_the_replay_can_be_resized_until_it_has_dropped_something(train):
    folder = train("CartPole-v1", steps=100).run_dir
    resume(folder, steps=260, replay_size=150)
    assert_same_run(folder, train("CartPole-v1", steps=260, replay_size=150).run_dir)
    with pytest.raises(MexError, match="Use --replay-size 150"):
        resume(folder, steps=300, replay_size=200)


@pytest.mark.parametrize(
    "kwargs", [{"goal": (3, 4)}, {"pay": {0: 1.0}}, {"a": None, "b": math.inf}, {"c": [{}]}]
)
def test_a_resumed_env_gets_exactly_the_kwargs_it_was_given(train, kwargs):
    received = []

    def factory(**given):
        received.append(given)
        return OneStep()

    resume(train(factory, env_kwargs=kwargs, steps=1).run_dir, env=factory, steps=2)
    assert received == [kwargs] * 2


def test_kwargs_that_cannot_be_saved_are_refused(train):
    with pytest.raises(MexError, match="Pass the env as a factory"):
        train("FrozenLake-v1", env_kwargs={"desc": np.array(["SF", "FG"])})


def test_an_edited_config_is_not_mistaken_for_the_run(train):
    config = train("CartPole-v1", steps=5).run_dir / "config.toml"
    config.write_text(config.read_text().replace("discount = 0.99", "discount = 0.5"))
    with pytest.raises(MexError, match=r"discount from 0.99 to 0.5. Undo that change in config.toml"):
        resume(config.parent, steps=9)


def test_numpy_keeps_to_the_runs_threads_and_gets_its_own_back(train):
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    seen = []
    with threadpool_limits(2, "blas"):
        before = threads()
        train("CartPole-v1", steps=1, callbacks=lambda event: seen.append(threads()))
        assert (seen, threads()) == ([{1}], before)

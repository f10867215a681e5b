"""A run's evaluations give the right figures, and leave its env and its training alone."""

import csv
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import ClipReward, NormalizeObservation, NormalizeReward
from helpers import assert_same_run, assert_same_story, episodes, raw_points, resume, weights
from tasks import OneStep

import mex_torch
from mex_torch import MexError
from mex_torch.cli import main
from mex_torch.measure.evaluation import Training, make_plan
from mex_torch.settings import Settings
from mex_torch.sweep.baselines import train_baseline


class Rig(gymnasium.Env):
    """A view of `simulator`, which ends an episode after `length` steps that pay `pay` each."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, length=None, pay=1.0, simulator=None):
        simulator = simulator or SimpleNamespace(t=0, actions=0)
        self.simulator, self.length, self.pay = lambda: simulator, length, pay

    def reset(self, *, seed=None, options=None):
        self.simulator().t = 0
        return 0, {}

    def step(self, action):
        simulator = self.simulator()
        simulator.t, simulator.actions = simulator.t + 1, simulator.actions + 1
        return 0, self.pay, simulator.t == self.length, False, {}


def evaluations(folder):
    return raw_points(folder)["eval/return"]


def printed_return(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments)]) == 0
    return float(capsys.readouterr().out.split()[1])


def test_a_long_episode_is_scored_whole(train):
    summary = train(lambda: Rig(3_000), steps=5, eval_episodes=1).summary
    assert (summary["eval_return"], summary["eval_cut_short"]) == (3_000, 0)


def test_the_cut_lies_well_beyond_any_episode_that_training_has_seen_end():
    assert make_plan(Settings(), Rig(), Training(10**6, longest_episode=27_000)).max_steps == 80_000


def test_a_cut_figure_is_marked_and_is_not_pooled_with_another_limit(train, tmp_path, capsys):
    for seed, limit in enumerate([3, 3, 9]):
        run = train(lambda: Rig(5), steps=2, seed=seed, eval_max_steps=limit)
        assert raw_points(run.run_dir)["eval/cut_short"] == ([(2, 2)] if limit == 3 else [])
    assert main(["report", str(tmp_path)]) == 0
    with (tmp_path / "report/returns.csv").open() as file:
        rows = [(row["task"].split()[-1], row["iqm"], row["cut_short"]) for row in csv.DictReader(file)]
    assert rows == [("eval_max_steps=3", "3.0", "4"), ("eval_max_steps=9", "5.0", "0")]
    for text in (capsys.readouterr().out, (tmp_path / "report/report.md").read_text()):
        assert "were cut short" in text


@pytest.mark.parametrize(
    ("length", "settings", "actions"),
    [
        (None, {"eval_episodes": 0}, 150),
        (None, {"eval_episodes": "auto"}, 300),
        (60, {"eval_episodes": "auto"}, 330),
    ],
)
def test_an_instance_is_sent_actions_in_proportion_to_the_run(train, length, settings, actions):
    rig = Rig(length)
    rig.close = lambda: pytest.fail("the caller's env was closed")
    train(rig, steps=150, **settings)
    assert rig.simulator().actions == actions


@pytest.mark.parametrize("hand_over", [lambda rig: rig, lambda rig: lambda: rig, lambda rig: [rig].pop])
def test_an_instance_is_never_sent_old_actions(train, hand_over):
    folder, rig = train(Rig(), steps=50, eval_episodes=0).run_dir, Rig()
    assert resume(folder, env=hand_over(rig), steps=60).summary["steps"] == 60
    assert rig.simulator().actions == 10


def test_a_run_without_evaluation_can_be_evaluated_later(tmp_path, capsys):
    folder = tmp_path / "run"
    assert main(["train", "--steps", "30", "--eval-episodes", "0", "--run-dir", str(folder)]) == 0
    assert "was not evaluated" in capsys.readouterr().out
    assert not (folder / "best_policy.pt").exists()
    assert main(["report", str(folder)]) == 1
    mean = printed_return(capsys, folder)
    summary = resume(folder, eval_episodes="auto").summary
    assert (summary["eval_return"], len(summary["eval_returns"])) == (pytest.approx(mean), 20)
    assert len(resume(folder, eval_episodes=3).summary["eval_returns"]) == 3
    assert len(evaluations(folder)) == 1


def test_a_goal_needs_evaluation(train):
    with pytest.raises(MexError, match="needs evaluation"):
        train(Rig, goal=5, eval_episodes=0)


@pytest.mark.parametrize(
    ("settings", "copies"),
    [({"eval_every": 0}, 1), ({"eval_every": 5, "eval_episodes": 0}, 1), ({"eval_every": 5}, 2)],
)
def test_a_copy_is_made_only_when_it_is_needed(train, settings, copies):
    made = []
    train(lambda: made.append(1) or gymnasium.make("CartPole-v1"), steps=10, **settings)
    assert len(made) == copies


def one_seat():
    seats = [7]
    return lambda: Rig(seats.pop() if seats else sys.exit("no licence"))


def one_port():
    """It is taken at the first reset."""
    owners = []

    class Listening(Rig):
        def reset(self, **arguments):
            owners.append(self)
            if owners[0] is not self:
                raise OSError("address in use")
            return super().reset(**arguments)

    return lambda: Listening(7)


def one_simulator():
    simulator = SimpleNamespace(t=0, actions=0)
    return lambda: Rig(7, simulator=simulator)


@pytest.mark.parametrize("source", [one_seat, one_port, one_simulator, lambda: Rig(7)])
def test_an_env_that_there_is_only_one_of_is_evaluated_between_episodes(train, source):
    folder = train(source(), steps=30, eval_every=5).run_dir
    assert [row["length"] for row in episodes(folder)] == [7] * 4
    assert evaluations(folder) == [(step, 7) for step in range(5, 31, 5)]


def test_a_baseline_on_one_simulator_is_evaluated_between_episodes_too(tmp_path, register):
    given = {"agent": "sb3-dqn", "env": register("Rig-v0", one_simulator()), "eval_episodes": 1}
    train_baseline(tmp_path, given | {"steps": 30, "eval_every": 5}, lambda step: None)
    assert [row["length"] for row in episodes(tmp_path)] == [7] * 4
    assert evaluations(tmp_path) == [(step, 7) for step in range(5, 31, 5)]


def test_an_evaluation_that_waits_scores_the_policy_of_its_own_step(train, short_warm_up):
    class MyPole(gymnasium.envs.classic_control.CartPoleEnv):
        pass

    sources = gymnasium.envs.classic_control.CartPoleEnv, MyPole, MyPole()
    at_once, *others = (train(source, steps=120, eval_every=15, horizon=50).run_dir for source in sources)
    assert len({mean for _, mean in evaluations(at_once)}) > 1
    for folder in others:
        assert_same_run(at_once, folder)
        assert evaluations(folder) == evaluations(at_once)
        assert weights(folder, "best_policy.pt").equal(weights(at_once, "best_policy.pt"))


def test_evaluations_that_are_waiting_survive_a_stop(train, tmp_path):
    settings = {"env": lambda: Rig(7), "steps": 30, "eval_every": 3}
    with pytest.raises(ZeroDivisionError):
        train(**settings, run_dir=tmp_path, callbacks=lambda event: 1 / (event.step - 13))
    resume(tmp_path, env=settings["env"])
    assert_same_story(tmp_path, train(**settings).run_dir)


def test_a_goal_that_a_waiting_policy_meets_stops_the_run_at_the_episodes_end(train):
    summary = train(lambda: Rig(7), steps=30, eval_every=5, goal=7).summary
    assert (summary["steps"], summary["solved"]) == (7, True)


@pytest.mark.parametrize("eval_every", [0, 4])
def test_every_evaluation_of_a_curriculum_starts_from_its_first_level(
    train, register, tmp_path, capsys, eval_every
):
    class Levels(OneStep):
        level = 0

        def step(self, action):
            self.level += 1
            return 0, self.level, True, False, {}

    run = train(register("Levels-v0", Levels), steps=10, eval_every=eval_every)
    assert run.summary["eval_return"] == printed_return(capsys, run.run_dir) == 1.5
    assert [row["return"] for row in episodes(run.run_dir)] == list(range(1, 11))
    given = {
        "agent": "sb3-dqn",
        "env": "Levels-v0",
        "steps": 10,
        "eval_every": eval_every,
        "eval_episodes": 2,
    }
    train_baseline(tmp_path / "sb3", given, lambda step: None)
    assert {mean for folder in (run.run_dir, tmp_path / "sb3") for _, mean in evaluations(folder)} == {1.5}


def test_an_instance_keeps_its_level_and_stays_in_step_with_its_device(train):
    class Arm(Rig):
        """It finds its way home by dead reckoning."""

        position = level = 0

        def reset(self, **arguments):
            device.append(device[-1] - self.position)
            self.position, self.level = 0, self.level + 1
            return super().reset(**arguments)

        def step(self, action):
            device.append(device[-1] + 1)
            self.position, self.pay = self.position + 1, self.level
            assert self.position == device[-1]
            return super().step(action)

    device = [0]
    folder = train(Arm(3), steps=12, eval_every=4, eval_max_steps=2).run_dir
    device = [0]
    resume(folder, env=Arm(3), steps=18)
    assert [row["return"] / 3 for row in episodes(folder)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("eval_every", [0, 30])
def test_normalisers_are_evaluated_frozen_and_in_raw_rewards(
    train, register, capsys, short_warm_up, eval_every
):
    made = []

    def make():
        made.append(NormalizeObservation(gymnasium.make("Pendulum-v1", max_episode_steps=20)))
        return ClipReward(NormalizeReward(made[-1]), -1, 1)

    run = train(register("Normalised-v0", make), steps=100, eval_every=eval_every, eval_episodes=1)
    (statistics,) = run.policy.normalisers
    assert statistics["count"] == pytest.approx(100 + 5, abs=1e-3)  # the steps and resets of training
    assert printed_return(capsys, run.run_dir) == pytest.approx(run.summary["eval_return"], rel=1e-4)

    env, policy = NormalizeObservation(gymnasium.make("Pendulum-v1")), mex_torch.load(run.run_dir)
    policy.freeze_normalisers(env)
    observation, total = env.reset(seed=mex_torch.settings.seeds.split_seed(0).evaluation)[0], 0
    for _ in range(20):
        observation, reward, *_ = env.step(policy.predict(observation)[0])
        total += reward
    assert total == pytest.approx(run.summary["eval_return"])
    assert np.array_equal(env.obs_rms.mean, statistics["mean"])


def test_the_best_policy_is_measured_again_when_the_evaluation_changes(train):
    costly = {"env": lambda: Rig(pay=-1.0), "eval_episodes": 1}
    folder = train(**costly, steps=5, eval_max_steps=2).run_dir
    summary = resume(folder, **costly, steps=9, eval_max_steps=20).summary
    assert (summary["best_step"], summary["best_return"], summary["best_cut_short"]) == (9, -20, 1)


@pytest.mark.slow
def test_a_better_policy_is_not_lost_when_the_evaluation_changes(train, capsys):
    runs = (train("CartPole-v1", steps=100, warm_up_steps=20, eval_every=10, seed=seed) for seed in range(20))
    run = next(each for each in runs if each.summary["best_return"] > 1.5 * each.summary["eval_return"])
    summary = resume(run.run_dir, eval_episodes=5).summary
    assert summary["best_step"] == run.summary["best_step"]
    assert summary["best_return"] == pytest.approx(printed_return(capsys, run.run_dir, "--best"))


@pytest.mark.parametrize(("source", "steps"), [(Rig, [10, 20, 30, 40]), (Rig(), [40])])
def test_an_endless_episode_is_waited_for_only_so_long(train, monkeypatch, source, steps):
    monkeypatch.setattr("mex_torch.measure.evaluation._ENDLESS_STEPS", 15)
    seen = []
    run = train(source, steps=40, eval_every=10, callbacks=lambda e: e.eval_return and seen.append(e.step))
    assert [step for step, _ in evaluations(run.run_dir)] == steps
    assert seen == ([15, 20, 30] if source is Rig else [])

"""Stopping a run once it is solved, and what sweeps and reports make of that."""

import csv
import json

import gymnasium
import numpy as np
import pytest
from helpers import assert_same_run, episodes, raw_points, resume
from sweeping import QUICK

from mex_torch import MexError
from mex_torch.cli import main

SEA = {"env": "mex/DeepSea-v0", "env_kwargs": {"size": 8}, "steps": 2_000}


class Scripted(gymnasium.Env):
    """Its episodes are one step long, and the first `bad` of them are bad."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, bad):
        self.bad = bad

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.bad -= 1
        return 1, 0.0, True, False, {"bad_episode": self.bad >= 0}


@pytest.mark.parametrize(
    ("goal", "bad", "stops_at", "solved"),
    [
        ("bsuite", 18, 21, True),  # 18 of 20 is not under 90%
        ("bsuite-noisy", 18, 100, True),
        ("bsuite-noisy", 88, 111, True),
        ("bsuite", 140, 150, False),
        ("none", 0, 150, False),
    ],
)
def test_bsuites_rules_stop_at_the_episode_worked_by_hand(train, goal, bad, stops_at, solved):
    summary = train(Scripted(bad), goal=goal, steps=150).summary
    assert (summary["episodes"], summary["solved"]) == (stops_at, solved)


@pytest.mark.slow
def test_a_return_stops_a_run_at_the_first_evaluation_that_reaches_it(train):
    whole = train("CartPole-v1", steps=1_500, eval_every=100)
    steps, returns = np.array(raw_points(whole.run_dir)["eval/return"]).T
    summary = train("CartPole-v1", steps=1_500, eval_every=100, goal=20).summary
    assert 200 < summary["steps"] == steps[returns >= 20][0] < 1_500
    assert summary["solved"]


@pytest.mark.slow
def test_a_broken_run_is_solved_at_the_same_episode_and_goes_on_only_without_its_goal(train):
    whole = train(**SEA, goal="bsuite")
    solved_at = whole.summary["steps"]
    broken = train(**SEA | {"steps": solved_at - 20})
    assert resume(broken.run_dir, steps=2_000, goal="bsuite").summary["solved"]
    assert_same_run(whole.run_dir, broken.run_dir)

    assert resume(whole.run_dir, steps=3_000).summary["steps"] == solved_at
    assert resume(whole.run_dir, steps=solved_at + 8, goal="none").summary["steps"] == solved_at + 8


def test_a_run_killed_just_as_it_was_solved_takes_no_further_step(train):
    run = train("CartPole-v1", steps=500, eval_every=50, goal=1)
    (run.run_dir / "summary.json").unlink()
    assert resume(run.run_dir).summary["steps"] == 50


def test_bsuites_rule_needs_an_env_that_says_which_episodes_are_bad(train):
    with pytest.raises(MexError, match="bad_episode"):
        train("CartPole-v1", goal="bsuite", steps=100)


# Every policy earns over 5 on CartPole, and under 0 on the other two.
LADDER = """
steps = 30
eval_every = 10
eval_max_steps = 5
task = [
    {name = "easy", env = "CartPole-v1", goal = 5},
    {name = "hard", after = "easy", env = "MountainCar-v0", goal = 0},
    {name = "harder", after = "hard", env = "Acrobot-v1", goal = 0},
    {after = "harder", env = "Pendulum-v1"},
]
method = [{}, {agent = "sb3-dqn", only = "easy"}]
"""


@pytest.mark.slow
def test_a_method_climbs_until_it_fails_and_the_report_counts_the_cost(tmp_path, capsys):
    (suite := tmp_path / "suite.toml").write_text(LADDER)
    out = tmp_path / "out"
    command = ["sweep", "--suite", str(suite), "--out", str(out), "--workers", "3", *QUICK]
    assert main(command) == 0
    assert "failed an easier task: 2." in capsys.readouterr().out
    assert sorted(path.name for path in out.iterdir()) == ["CartPole-v1", "MountainCar-v0"]

    assert main(command) == 0
    assert "Runs finished: 0, and 3 before. Failed: 0.\nMet their goal: 2 of 3." in capsys.readouterr().out

    assert main(["report", str(out)]) == 0
    with (out / "report/goals.csv").open() as file:
        rows = [(row["method"], row["solved"], row["steps"]) for row in csv.DictReader(file)]
    assert rows == [("mex-mf", "1", "10.0"), ("sb3-dqn", "1", "10.0"), ("mex-mf", "0", "")]
    (easy,) = out.glob("CartPole-v1/mex-mf*/seed0")
    assert json.loads((easy / "summary.json").read_text())["episodes"] == len(episodes(easy))

"""What a run says of its episodes, and of what looks wrong."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, board, raw_points, resume
from tasks import Bits, Cue, OneStep

from mex_torch.cli import main

pytestmark = pytest.mark.usefixtures("short_warm_up")

QUICK = {"steps": 200, "batch_size": 32, "eval_episodes": 20}
TORQUES = spaces.Box(-1, 1, (2,))


class Quit(gymnasium.Env):
    """Each step costs 1 or 2. One action ends the episode, for far less than going on would cost."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, -1.0 - (action > 0), bool(action == 0), False, {}


def seen_as_numbers(is_fixed):
    env = Cue(spaces.Box(0, 9, (1,)), lambda cue, rng: np.float32([2 + 3 * cue]))
    if is_fixed:
        env.reset = lambda seed=None, options=None: Cue.reset(env, seed=1)
    return env


def noise():
    rng = np.random.default_rng(0)
    return OneStep(reward=lambda _: rng.normal())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "symptoms"),
    [
        (Quit, {"quits"}),
        (lambda: OneStep(reward=lambda _: 0.0), {"constant_reward", "no_better"}),
        (noise, {"no_better"}),
        (lambda: OneStep(TORQUES, lambda action: action[0] - action[1]), {"stuck_at_bound"}),
        (lambda: seen_as_numbers(is_fixed=True), {"one_instance"}),
    ],
)
def test_a_run_names_what_looks_wrong(train, make, symptoms):
    assert train(make(), **QUICK | {"steps": 400}).summary["symptoms"].keys() == symptoms


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Cue, {}),
        (seen_as_numbers(is_fixed=False), {}),
        (OneStep(TORQUES, lambda action: action[0] - abs(action[1])), {}),
        ("mex/DeepSea-v0", {"env_kwargs": {"size": 6}, "steps": 500}),
        ("CartPole-v1", {"horizon": 60, "steps": 1_500, "warm_up_steps": 200}),
    ],
)
def test_a_healthy_run_is_silent(train, env, settings):
    assert train(env, **QUICK | settings).summary["symptoms"] == {}


def test_a_policy_that_has_fallen_far_below_its_best_is_named(train):
    env = Cue()

    def change_the_answers(event):
        env.answers = (1, 2, 0) if event.step >= 200 else env.answers

    run = train(env, eval_every=150, callbacks=change_the_answers, **QUICK)
    assert "of step 150" in run.summary["symptoms"]["below_best"]


def test_a_policy_that_is_worse_than_its_log_is_named(train, tmp_path):
    cues, ends = np.arange(60) % 3, {"terminations": np.ones(60), "truncations": np.zeros(60)}
    np.savez(
        tmp_path / "log.npz",
        observations=cues,
        next_observations=cues,
        actions=cues,
        rewards=cues + 1.0,
        **ends,
    )
    run = train(Cue(answers=(1, 2, 0)), data=tmp_path / "log.npz", steps=0, data_updates=2, eval_episodes=20)
    assert "below the 2 of the log" in run.summary["symptoms"]["no_better"]


def test_the_summary_and_the_board_say_how_episodes_ended(train):
    run = train(Bits(2), steps=30, **SMALL | {"eval_episodes": 30})
    summary, points = run.summary, raw_points(run.run_dir)
    # Each step but a successful one costs 1.
    assert summary["eval_length"] == pytest.approx(summary["eval_success"] - summary["eval_return"])
    assert 0 < summary["eval_terminated"] == summary["eval_success"]
    for name in ("length", "terminated", "success"):
        assert points[f"eval/{name}"] == [(30, pytest.approx(summary[f"eval_{name}"]))]
    assert resume(run.run_dir, env=Bits(2)).summary == summary


def test_the_board_shows_actions_in_the_envs_numbers_and_their_noise(train):
    run = train(OneStep(spaces.Box(np.float32([0, 50]), np.float32([1, 60]))), steps=10, dither=0.5, **SMALL)
    first, second = (board(run.run_dir).Histograms(f"actions/{index}")[0].histogram_value for index in (0, 1))
    assert (0 <= first.min < first.max <= 1, 50 <= second.min < second.max <= 60, second.num) == (
        True,
        True,
        10,
    )
    assert 0.5 < raw_points(run.run_dir)["actions/noise"][0][1] < 0.6


def test_the_console_shows_a_policy_that_quits(register, tmp_path, capsys):
    main(["train", "--env", register("Quit-v0", Quit), "--steps", "200", "--run-dir", str(tmp_path / "run")])
    out = capsys.readouterr().out
    assert "Its episodes: length 1, 100% terminated." in out
    assert "Check: The policy ends every episode on its first step." in out

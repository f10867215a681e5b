"""Self-play on two-player zero-sum games, through `train`, the command line and `Agent`."""

import copy
from functools import cache, partial

import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, assert_same_story, board, resume, slow
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from small_games import Nim, OneRound

import mex_torch
from mex_torch import Agent, MexError, SelfPlay
from mex_torch.cli import main
from mex_torch.run.export import export

pytestmark = pytest.mark.usefixtures("short_warm_up")

QUICK = {"hidden": [32], "batch_size": 32, "learning_rate": 3e-3, "target_rate": 0.1}
TIC_TAC_TOE = "pettingzoo.classic.tictactoe.tictactoe:env"


@pytest.mark.parametrize("twice", [False, *slow(True)])
def test_in_turns_it_finds_every_winning_move(train, twice):
    @cache
    def wins(sticks, move):
        left = sticks - move
        can_win = any(wins(left, each) for each in (1, 2) if each <= left)
        return not left or can_win == (twice and move == 2)

    policy = train(partial(Nim, twice=twice), steps=600, **QUICK).policy
    winnable = [sticks for sticks in range(2, 9) if wins(sticks, 1) != wins(sticks, 2)]
    assert len(winnable) > 3
    for player in "left", "right":
        assert all(wins(sticks, policy.predict(sticks, player=player)[0]) for sticks in winnable)
        assert policy.predict(1, player=player, action_masks=[1, 0])[0] == 1


@pytest.mark.slow
def test_with_simultaneous_moves_it_mixes_by_what_the_other_may_do(train):
    """The second player's last action beats all, but a coin takes it away. The first is never told so."""
    game = partial(OneRound, [[3, -1, -2], [-2, 1, -4]], masks=True)
    policy = mex_torch.load(train(game, steps=700, **QUICK).run_dir)
    assert policy.probabilities([0, 1], "p0") == pytest.approx(np.array([[1, 0], [3 / 7, 4 / 7]]), abs=0.03)
    assert policy.probabilities(1, "p1", [1, 1, 0]) == pytest.approx([2 / 7, 5 / 7, 0], abs=0.03)
    assert policy.probabilities(0, "p1") == pytest.approx([0, 0, 1], abs=0.03)
    assert policy.predict(np.ones(4_000, int), player="p0")[0].mean() == pytest.approx(4 / 7, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "is_solved"), [({}, True), ({"eta": "inf", "dither": 0.1}, False)])
def test_the_heist_is_solved_by_optimism_and_not_by_dithering(train, settings, is_solved):
    summary = train("mex/Heist-v0", steps=4_000, compile=True, **settings).summary
    assert (summary["eval_info"]["exploitability"] < 0.05) == is_solved


def test_turns_that_hide_the_first_move_are_simultaneous():
    assert SelfPlay(rps.env()).seats.is_simultaneous
    assert not SelfPlay(tictactoe.env()).seats.is_simultaneous


def test_results_are_counted_for_each_seat_against_random_and_earlier_play(train):
    """With one stick, whoever starts wins."""
    run = train(partial(Nim, most=1), steps=30, eval_every=10, eval_episodes=6, hidden=[8])
    assert run.summary["eval_returns"] == [1, -1] * 3
    assert {name for name, share in run.summary["eval_info"].items() if share} == {
        f"{player} against {opponent}/{result}"
        for player, result in (("left", "wins"), ("right", "losses"))
        for opponent in ("random", "earlier")
    }
    assert [each.step for each in board(run.run_dir).Scalars("eval_info/left against earlier/wins")] == [
        20,
        30,
    ]


def test_exploitability_is_that_of_the_saved_policy(train):
    payoffs = np.array([[3, -1, 0], [-2, 1, 2]])
    run = train("mex/MatrixGame-v0", env_kwargs={"payoffs": payoffs.tolist()}, steps=25, **SMALL)
    first, second = (run.policy.probabilities([0], each) for each in ("player_0", "player_1"))
    expected = ((payoffs @ second).max() - (first @ payoffs).min()) / 2
    assert run.summary["eval_info"]["exploitability"] == pytest.approx(expected)
    assert expected > 0.01


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (TIC_TAC_TOE, {}),
        ("mex/Heist-v0", {"agent": "ps-mf", "members": 2}),
        *slow(
            ("pettingzoo.classic.rps.rps:parallel_env", {"envs": 2}), ("mex/Soccer-v0", {"agent": "ucb-mf"})
        ),
    ],
)
def test_a_run_resumes_exactly(train, env, settings):
    settings = SMALL | {"steps": 70, "eval_every": 10, "eval_episodes": 4} | settings
    whole = train(env, **settings).run_dir

    def fail(event):
        if event.step == 43:
            raise RuntimeError("stop")

    with pytest.raises(RuntimeError, match="stop"):
        train(env, run_dir=(broken := whole.with_name("broken")), callbacks=fail, **settings)
    resume(broken)
    assert_same_story(whole, broken)


def test_a_run_is_not_resumed_on_a_game_with_other_arguments(train):
    folder = train(partial(Nim, most=8), steps=5, **SMALL).run_dir
    with pytest.raises(MexError, match=r"argument twice has changed \(False then, True now\)"):
        resume(folder, env=partial(Nim, most=8, twice=True), steps=6)
    assert resume(folder, env=Nim, steps=6).summary["steps"] == 6


def test_an_instance_is_used_as_it_is(train):
    game = Nim()
    assert train(game, steps=30, eval_every=10, **SMALL).summary["env_name"] == "nim"
    assert game.sticks == 0


def test_the_command_line_trains_evaluates_and_reports(tmp_path, capsys):
    folder, short = str(tmp_path / "run"), ["--steps", "30", "--eval-every", "15", "--eval-episodes", "4"]
    assert main(["train", "--env", TIC_TAC_TOE, "--run-dir", folder, *short]) == 0
    trained = capsys.readouterr().out
    assert main(["eval", folder]) == 0
    details = capsys.readouterr().out.splitlines()[1]
    assert details in trained
    assert "player_2 against earlier wins" in details
    assert main(["report", str(tmp_path)]) == 0
    assert "player_1 against random/draws" in (tmp_path / "report/report.md").read_text().replace("\\", "")


@pytest.mark.slow
def test_an_agent_learns_in_a_loop_of_your_own():
    env = SelfPlay(OneRound([[3, -1], [-2, 1]]))
    agent = Agent("mex-mf", env.observation_space, env.action_space, **QUICK)
    for step in range(600):
        observation, info = env.reset(seed=step)
        action = agent.act(observation, info["action_mask"])
        following, reward, *ends, next_info = env.step(action)
        agent.observe(observation, action, reward, following, *ends, None, next_info["action_mask"])
    assert copy.deepcopy(agent).policy().probabilities(0, "p0") == pytest.approx([3 / 7, 4 / 7], abs=0.03)
    with pytest.raises(MexError, match="action_mask"):
        agent.act(0)


@pytest.mark.slow
@pytest.mark.parametrize("env", [TIC_TAC_TOE, "mex/Heist-v0"])
def test_an_exported_policy_gives_the_same_probabilities(train, tmp_path, env):
    import onnxruntime

    policy = train(env, steps=80, **SMALL).policy
    export(policy, path := tmp_path / "policy.onnx")
    session, player = onnxruntime.InferenceSession(path), policy.seats.players[1]
    if env == TIC_TAC_TOE:
        (game := tictactoe.env()).reset()
        game.step(4)
        seen = game.observe(player)
        inputs = {"observation.observation": seen["observation"], "action_mask": seen["action_mask"] > 0}
    else:
        inputs = {"observation": (seen := np.array([24])), "action_mask": np.array([True, True, False])}
    found = session.run(None, {name: each[None] for name, each in inputs.items()} | {"seat": np.array([1])})[
        0
    ][0]
    expected = policy.probabilities(seen, player)
    assert found[: len(expected)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("game", "settings", "message"),
    [
        ({"players": 3}, {}, "are 3, and not 2.*two-player zero-sum"),
        ({"factor": 1}, {}, "do not sum to zero.*two-player zero-sum"),
        ({"actions": spaces.Box(0, 1)}, {}, "action space of p0 is Box.*discrete actions"),
        ({"actions": spaces.Discrete(33)}, {}, "at most 32"),
        ({"seen": (2, 3)}, {}, "observation spaces differ"),
        ({}, {"agent": "mex-mb"}, "Use --agent mex-mf"),
        ({}, {"action_mask": "ignore"}, "no --action-mask"),
        ({}, {"value_term": "literal"}, "Drop --value-term"),
    ],
)
def test_what_is_not_supported_is_named(train, game, settings, message):
    with pytest.raises(MexError, match=message):
        train(partial(OneRound, **game), steps=5, **settings)


def test_a_game_that_is_named_wrongly_is_told_how(train, register):
    for name in "tictactoe_v3", "pettingzoo.classic:tictactoe_v3", register("Nim-v0", Nim):
        with pytest.raises(MexError, match="as in --env pettingzoo"):
            train(name)


def test_a_runs_folder_may_not_call_a_function_unasked(train):
    folder = train("small_games:env", steps=2, **SMALL).run_dir
    with pytest.raises(MexError, match=r"would call small_games:env.*--trust"):
        resume(folder, steps=3)
    assert resume(folder, steps=3, trust=True).summary["steps"] == 3


@pytest.mark.slow
def test_an_inherited_policy_is_kept_though_the_first_player_now_loses(train):
    old = train(partial(OneRound, [[1, 2], [1, -5]]), steps=200, **QUICK)
    new = train(partial(OneRound, [[-9, -8], [-9, -15]]), init=old.run_dir, steps=25)
    assert mex_torch.load_agent(new.run_dir).learner.experience.scales.has_inherited


@pytest.mark.slow
def test_a_sweep_runs_a_game(tmp_path):
    flags = ["--env", "mex/MatrixGame-v0", "--steps", "5", "--eval-episodes", "2", "--workers", "1"]
    assert main(["sweep", "--out", str(tmp_path / "sweep"), *flags]) == 0
    assert "exploitability" in next(tmp_path.rglob("summary.json")).read_text()


def test_predict_needs_a_player(train):
    policy = train(Nim, steps=1, **SMALL).policy
    with pytest.raises(MexError, match="Give 'left' or 'right'"):
        policy.predict(3)

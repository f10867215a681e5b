import io
import itertools
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import tomllib
import warnings
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_run
from tasks import OneStep

from mex_torch.cli import main
from mex_torch.settings import Settings
from mex_torch.settings.constants import CONSTANTS

ENTRY_POINTS = [
    [sys.executable, str(ROOT / "train.py")],
    [sys.executable, "-m", "mex_torch", "train"],
    [str(Path(sysconfig.get_path("scripts"), "mex-torch")), "train"],
]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def printed_command(output, label):
    return shlex.split(re.search(rf"{label}: +(.*)", output)[1])


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_the_full_help_lists_every_setting_without_importing_torch(entry_point, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = subprocess.run([*entry_point, "--help-all"], capture_output=True, text=True, check=True)
    assert all(f"--{name.replace('_', '-')} " in result.stdout for name in Settings.model_fields)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "mex_torch.cli" in imported
    assert "torch" not in imported


def test_the_plain_help_leaves_out_only_the_constants(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    listed = re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert Settings.model_fields.keys() - {name.replace("-", "_") for name in listed} == CONSTANTS


def test_a_run_ends_with_commands_that_work(capsys):
    assert main(["train", "--steps", "250", "--eval-episodes", "3"]) == 0
    output = capsys.readouterr().out
    (run_dir,) = Path("runs").iterdir()
    assert re.search(r"step 250/250  return while exploring [\d.]+ .* 0:00:00 left\n", output)
    assert "\x1b" not in output
    watch = printed_command(output, "Watch")
    assert Path(watch[0]).name == "tensorboard"
    assert watch[1:] == ["--logdir", str(run_dir)]
    evaluated = subprocess.run(
        printed_command(output, "Evaluate"), capture_output=True, text=True, check=True
    )
    result, details = evaluated.stdout.removeprefix("return ").splitlines()
    assert f"return is {result}.\nIts episodes: {details}." in output


def test_a_run_is_named_by_its_settings_and_one_that_met_its_goal_says_how_to_go_on(capsys):
    task = ["--env", "mex/DeepSea-v0", "--env-kwargs", '{"size": 5}', "--eta", "inf"]
    assert main(["train", *task, "--steps", "100", "--goal", "-1", "--eval-every", "10"]) == 0
    output = capsys.readouterr().out
    (run_dir,) = Path("runs").glob("mex-DeepSea-v0_size=5_mex-mf_eta=inf_seed0_*")
    assert "Trained for 10 steps" in output
    assert "only at the end" not in output

    assert main(printed_command(output, "Extend")[1:]) == 0
    output = capsys.readouterr().out
    assert "Training mex-mf eta=inf on mex/DeepSea-v0 size=5, from step 10," in output
    assert "Trained for 20 steps" in output

    assert main(["eval", "runs"]) == 1
    assert f"such as {run_dir}" in capsys.readouterr().err


def train_on_drifting_pay(drift, register):
    """Its three evaluations score 7, 7 + drift and 7 + 2·drift."""

    def factory():
        pay = itertools.count(7.0, drift)
        return OneStep(reward=lambda action: next(pay))

    env = register("Drifting-v0", factory)
    assert main(["train", "--env", env, "--steps", "9", "--eval-every", "3", "--eval-episodes", "1"]) == 0


def test_a_run_that_ends_below_its_best_says_how_to_play_that(capsys, register):
    train_on_drifting_pay(-1, register)
    output = capsys.readouterr().out
    assert "The policy at step 3 scored more, 7," in output
    command = printed_command(output, "Best")[1:]
    assert command == [*printed_command(output, "Evaluate")[1:], "--best"]
    assert main(command) == 0


@pytest.mark.parametrize("drift", [0, 1])
def test_a_run_that_ends_at_its_best_names_no_other_policy(capsys, register, drift):
    train_on_drifting_pay(drift, register)
    assert "--best" not in capsys.readouterr().out


def test_a_goal_that_cannot_stop_the_run_early_is_pointed_out(capsys):
    main(["train", "--steps", "5", "--goal", "475"])
    assert "The goal is checked only at the end" in capsys.readouterr().out


def test_one_episode_is_singular(capsys):
    main(["train", "--steps", "3", "--horizon", "3", "--eval-episodes", "1"])
    assert "Trained for 3 steps and 1 episode in" in capsys.readouterr().out


def test_a_terminal_gets_a_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal)
    main(["train", "--steps", "50"])
    assert re.search(r"━.*step 50/50  return while exploring [\d.]+ .* left", terminal.getvalue())


def test_flags_win_over_a_config_saved_on_windows():
    Path("my.toml").write_bytes(b'\xef\xbb\xbfsteps = 5\r\nseed = 8\r\nbatch-size = 9\r\neta = "inf"\r\n')
    main(["train", "--config", "my.toml", "--seed", "0", "--hidden", "8", "4", "--run-dir", "run"])
    saved = tomllib.loads(Path("run/config.toml").read_text())
    others = ("ucb_", "table_", "model_", "latent_")  # the constants of other agents
    assert saved.keys() == {name for name in Settings.model_fields if not name.startswith(others)} | {
        "latent_states",
        "model_form",
    }
    chosen = {"steps": 5, "seed": 0, "batch_size": 9, "eta": float("inf"), "hidden": [8, 4]}
    assert {name: saved[name] for name in chosen} == chosen


def test_a_config_keeps_the_agents_own_constants_and_any_that_was_changed():
    saved = tomllib.loads(Settings(agent="ucb-pomdp", table_sweeps=3).to_toml())
    assert {"ucb_rate", "latent_penalty", "table_sweeps"} <= saved.keys() and "table_gain" not in saved


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --agent mex-fm", "Did you mean 'mex-mf'?"),
        ("train --env CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("train --env Taxi-v3", "Please use `Taxi-v4`"),
        ("train --env ALE/Unknown-v5", "pip install ale_py, and use --env ale_py:ALE/Unknown-v5"),
        ("train --env Mine/Maze-v0", "--env MODULE:Mine/Maze-v0"),
        (
            """train --env FrozenLake-v1 --env-kwargs '{"map_name": "9x9"}'""",
            "KeyError: '9x9'. Check --env-kwargs",
        ),
        ("train --env envs/tasks/maze.py:Maze-v0", "not a module's name"),
        ("train --env minigrid:MiniGrid-Empty-5x5-v0", "observation['mission'] is MissionSpace"),
        ("train --wrappers ClipAction", "expected MODULE:NAME"),
        ("train --wrappers gymnasium.wrappers:ClipActions", "Did you mean 'ClipAction'?"),
        ("train --wrappers gymnasium.wrappers:TimeLimit", "Write what follows the env in brackets"),
        ("train --hidden 1000000 1000000", "do not fit in memory"),
        ("train --stpes 3", "Did you mean '--steps'?"),
        ("train --gamma 0.9", "Did you mean '--discount'?"),
        ("train --env json:Maze-v0", "importing json did not register it"),
        ("train --env json.py:Maze-v0", "Drop the .py"),
        ("sweep --out out --eta 0.25,1", "separate values with spaces"),
        ("train --env nowhere:Env-v0", "No module named 'nowhere'"),
        ("train --env-kwargs size=3", "expected a JSON object"),
        ("""train --env-kwargs '{"size": 3}'""", "argument 'size'. It takes: sutton_barto_reward"),
        ("""train --env mex/DeepSea-v0 --env-kwargs '{"size": 0}'""", "size must be a whole number"),
        ("train --eta 0", "for eta: it should be greater than 0"),
        ("train --eta nan", "for eta"),
        ("train --steps many", "for steps: it should be a valid integer"),
        ("train --hidden 64 0", "for hidden"),
        ("train --value-term ucb", "'leverage', 'literal' or 'authors'"),
        ("train --device cuda:99", "Device 'cuda:99' is not available"),
        ("train --config absent.toml", "Cannot read absent.toml"),
        ("train --config typo.toml", "Unknown setting 'stpes'. Did you mean 'steps'?"),
        ("train --run-dir typo.toml", "Cannot create typo.toml"),
        ("train --resume absent", "not a run folder"),
        ("eval absent", "not a run folder"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(arguments, message, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ale_py", raising=False)  # another test may have imported it
    Path("typo.toml").write_text("stpes = 3")
    assert main(shlex.split(arguments)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert list(Path().iterdir()) == [Path("typo.toml")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_saves_the_run_and_prints_how_to_resume(number, train, tmp_path):
    command = [*ENTRY_POINTS[0], "--run-dir", "my run", "--steps", "1000000", "--eval-episodes", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("Training")
        process.send_signal(number)
        output = process.stdout.read()
    assert process.returncode == 128 + number

    steps = int(re.search(r"Stopped at step ([\d,]+)", output)[1].replace(",", "")) + 250
    assert main([*printed_command(output, "Resume")[1:], "--steps", str(steps)]) == 0
    assert_same_run(tmp_path / "my run", train("CartPole-v1", steps=steps).run_dir)


def test_a_closed_pipe_does_not_end_the_run(tmp_path):
    command = [*ENTRY_POINTS[0], "--run-dir", "run", "--steps", "100", "--eval-every", "50"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert (process.returncode, (tmp_path / "run/summary.json").exists()) == (0, True)


@pytest.mark.parametrize(("env", "is_masked"), [("Taxi-v4", True), ("CartPole-v1", False)])
def test_a_run_says_whether_it_found_a_mask(train, capsys, env, is_masked):
    train(env, steps=2, eval_episodes=0, quiet=False)
    assert ("gives an action mask" in capsys.readouterr().out) == is_masked


@pytest.mark.parametrize("ends", [False, True])
def test_an_env_that_never_ends_is_told_of_the_horizon(train, capsys, ends):
    train(lambda: OneStep(terminated=ends), steps=3, eval_max_steps=2, quiet=False)
    assert ("give it as --horizon" in capsys.readouterr().out) != ends


def test_gymnasiums_warnings_lose_their_colours():
    with pytest.raises(SystemExit):
        main(["--help"])
    assert warnings.formatwarning("\x1b[33mWARN: old\x1b[0m", UserWarning, "", 0) == "warning: WARN: old\n"

"""A stranger's run folder or config runs no code of its own choosing. The user's own runs need no flag."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from helpers import ROOT, resume

from mex_torch import MexError
from mex_torch.cli import main
from mex_torch.sweep.plan import plan

BRIEF = ["--steps", "5", "--eval-episodes", "1", "--quiet"]
MARKER = """
import pathlib
import gymnasium

pathlib.Path("IMPORTED").touch()

class Wrapper(gymnasium.Wrapper):
    pass

def function(env):
    pathlib.Path("CALLED").touch()
    return env
"""
COMMANDS = [
    "eval got/run",
    "train --resume got/run --steps 9",
    "train --config got/run/config.toml --run-dir new",
    "sweep --suite got/run/config.toml --out new",
]


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("got", "marker", "mine")]:
        del sys.modules[name]


def strangers_run(module_file, old, new):
    assert main(["train", "--run-dir", "got/run", *BRIEF]) == 0
    Path(module_file).parent.mkdir(exist_ok=True)
    Path(module_file).write_text(MARKER)
    config = Path("got/run/config.toml")
    config.write_text(config.read_text().replace(old, new))


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("module_file", "old", "new", "named"),
    [
        ("got/run/marker.py", "wrappers = []", 'wrappers = ["got.run.marker:Wrapper"]', "got.run.marker"),
        ("got/run/a/marker.py", '"CartPole', '"got.run.a.marker:CartPole', "got.run.a.marker"),
        ("got/marker.py", '"CartPole', '"got.marker:CartPole', "got.marker"),
        ("marker.py", '"CartPole', '"mex_torch.__main__:CartPole', "mex_torch.__main__"),
        ("marker.py", "wrappers = []", 'wrappers = ["builtins:print"]', "builtins:print"),
    ],
)
def test_a_module_that_came_with_the_run_is_named_and_not_imported(
    capsys, command, module_file, old, new, named
):
    strangers_run(module_file, old, new)
    assert main(command.split()) == 1
    assert re.search(f"{named}.*--trust", capsys.readouterr().err)
    assert not Path("IMPORTED").exists()


def test_standing_inside_the_run_folder_changes_nothing(monkeypatch, capsys):
    strangers_run("got/run/marker.py", '"CartPole', '"marker:CartPole')
    monkeypatch.chdir("got/run")
    for command in ("eval .", "train --resume .", "train --config config.toml"):
        assert main(command.split()) == 1
        assert "--trust" in capsys.readouterr().err
    assert not Path("IMPORTED").exists()


@pytest.mark.parametrize("command", [COMMANDS[0], COMMANDS[2]])
def test_a_function_is_called_only_with_trust(capsys, command):
    strangers_run("marker.py", "wrappers = []", 'wrappers = ["marker:function"]')
    assert main(command.split()) == 1
    assert "call marker:function" in capsys.readouterr().err
    assert not Path("CALLED").exists()
    assert main([*command.split(), "--trust"]) == 0
    assert Path("CALLED").exists()


def test_a_sweep_never_takes_its_wrappers_from_a_folder():
    ((given,),) = (each.runs.values() for each in plan(None, {"steps": [9]}))
    strangers_run("marker.py", "wrappers = []", 'wrappers = ["marker:function"]')
    with pytest.raises(MexError, match="cannot change wrappers"):
        resume("got/run", **given)
    assert not Path("IMPORTED").exists()


def test_the_users_own_env_and_wrapper_class_need_no_flag_even_beside_a_config():
    Path("mine").mkdir()
    Path("mine/marker.py").write_text(MARKER + (ROOT / "envs/corridor.py").read_text())
    Path("config.toml").write_text('env = "mine.marker:Corridor-v0"\nwrappers = ["mine.marker:Wrapper"]')
    assert main(["train", "--config", "config.toml", "--run-dir", "got/run", *BRIEF]) == 0
    assert [main(command.split()) for command in COMMANDS[:3]] == [0, 0, 0]


def test_the_commands_printed_for_the_users_own_function_work(capsys):
    Path("marker.py").write_text(MARKER)
    assert main(["train", "--wrappers", "marker:function", *BRIEF]) == 0
    commands = re.findall(r"(?:Evaluate|Extend): +(.*)", capsys.readouterr().out)
    assert [main(shlex.split(command)[1:]) for command in commands] == [0, 0]


def test_a_link_in_the_folder_is_never_written_through(train):
    folder, victim = train("CartPole-v1", steps=5).run_dir, Path("victim").absolute()
    victim.write_text("mine")
    (folder / "checkpoint.pt.partial").symlink_to(victim)
    resume(folder, steps=9)
    assert victim.read_text() == "mine"

"""Values as people type them give the meant result, or a message."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

from mex_torch import MexError
from mex_torch.cli import main
from mex_torch.settings import resolve
from mex_torch.settings.parsing import read_toml

BRIEF = ["--steps", "5", "--eval-episodes", "1"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_toml(text):
    Path("my.toml").write_text(text)
    return resolve(read_toml(Path("my.toml")))


@pytest.mark.parametrize("name", ["steps", "eval_every", "checkpoint_every", "replay_size", "horizon"])
@pytest.mark.parametrize(
    "typed", ["1e5", "1E+05", "100k", "100K", "0.1M", "100_000", " 100000", "100000.0", 1e5]
)
def test_a_count_may_be_abbreviated(name, typed):
    assert repr(getattr(resolve({name: typed}), name)) == "100000"


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("100.000", "ambiguous"),
        ("100,000", "ambiguous"),
        ("1.000.000", "ambiguous"),
        ("1.2345k", "valid integer"),
        ("1e999999999", "valid integer"),
        (True, "whole number"),
    ],
)
def test_a_count_that_could_mean_two_things_or_none_is_refused(typed, message):
    with pytest.raises(MexError, match=message):
        resolve({"steps": typed})


def test_a_point_before_three_digits_is_ambiguous_only_in_a_count():
    settings = from_toml("steps = 1e5\neta = 1.000\nenv_kwargs = {g = 9.810}")
    assert (settings.steps, settings.eta) == (100_000, 1)
    assert tomllib.loads(settings.to_toml())["env_kwargs"] == {"g": 9.81}
    with pytest.raises(MexError, match=r"100\.000 is ambiguous"):
        from_toml("steps = 100.000")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("# steps = 5\n", "is empty"),
        ("hidden = " + "[" * 5000 + "]" * 5000, "more than 32 deep"),
        ("env_kwargs" + ".a" * 500 + " = 1", "more than 32 deep"),
        ("steps = " + "9" * 5000, "not valid TOML"),
        ("batch-size = 8\nbatch_size = 9", "batch_size twice"),
        (f"env_kwargs = '{'[' * 50_000}'", "expected a JSON object"),
        (f"""env_kwargs = '{{"a": {"[" * 99}{"]" * 99}}}'""", "more than 32 deep"),
    ],
    ids=range(8),
)
def test_a_config_that_cannot_be_meant_gets_a_short_message(text, message):
    with pytest.raises(MexError, match=message) as raised:
        from_toml(text)
    assert len(str(raised.value)) < 400


def test_a_repeated_flag_adds_up_or_is_refused(capsys):
    wrappers = ["gymnasium.wrappers:FlattenObservation", "gymnasium.wrappers:RecordEpisodeStatistics"]
    assert main(["train", *BRIEF, "--run-dir", "run", *(f"--wrappers={each}" for each in wrappers)]) == 0
    assert tomllib.loads(Path("run/config.toml").read_text())["wrappers"] == wrappers
    assert main(["train", "--env-kwargs", '{"a": 1}', "--env-kwargs", '{"b": 2}']) == 1
    assert "--env-kwargs was given twice" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["-run", "~", "it's $HOME [1]", "海"])
def test_printed_commands_work_for_any_folder_name(name, capsys):
    assert main(["train", *BRIEF, f"--run-dir={name}"]) == 0
    watch, evaluate, extend = map(shlex.split, re.findall(r"^  \w+: +(.*)", capsys.readouterr().out, re.M))
    assert Path(watch[-1]).resolve() == Path(name).resolve()
    assert not watch[-1].startswith(("-", "~"))
    assert (main(evaluate[1:]), main(extend[1:])) == (0, 0)


@pytest.mark.parametrize(
    ("flags", "unused"),
    [
        ("--members 3 --planning-steps 2", ["planning-steps", "members"]),
        ("--agent ps-mb --members 3 --planning-steps 2", []),
        ("--batch-episodes 2 --eval-max-steps 9", ["batch-episodes", "eval-max-steps"]),
    ],
)
def test_a_flag_that_does_nothing_is_pointed_out(recwarn, flags, unused):
    assert main(["train", *BRIEF, *flags.split()]) == 0
    assert re.findall(r"--(\S+) does nothing", " ".join(str(each.message) for each in recwarn)) == unused

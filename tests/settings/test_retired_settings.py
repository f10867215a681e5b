"""Settings that an earlier release had: dropped from what it stored, and refused when asked for."""

import shutil

import pytest
from gymnasium import spaces
from helpers import ROOT, TESTS

import mex_torch
from mex_torch import MexError
from mex_torch.cli import main
from mex_torch.report.results import collect
from mex_torch.settings import Settings
from mex_torch.settings.retired import RETIRED

SWEEP = TESTS / "stored_runs/format2/sweep-constants"
RUN = next(SWEEP.rglob("config.toml")).parent


def test_the_changelog_has_a_step_for_each():
    steps = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").partition("### Retired settings")[2]
    assert [name for name in RETIRED if f"`{name}`" not in steps or name in Settings.model_fields] == []


def test_python_refuses_one(train):
    with pytest.raises(MexError, match=r"costly_noise has been retired.*CHANGELOG"):
        train("CartPole-v1", costly_noise=0.1)
    with pytest.raises(MexError, match=r"trace_gap has been retired.*CHANGELOG"):
        mex_torch.Agent("mex-mf", spaces.Discrete(2), spaces.Discrete(2), trace_gap=0)


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "--trace-gap", "0.1"],
        ["train", "--endless-noise-gain=2"],
        ["train", "--config", str(SWEEP / "suite.toml")],
        ["sweep", "--suite", str(SWEEP / "suite.toml"), "--out", "out"],
    ],
)
def test_the_command_line_refuses_one(arguments, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    assert "CHANGELOG.md" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_stored_runs_config_starts_a_new_run(tmp_path):
    run = mex_torch.train(config=RUN / "config.toml", steps=5, run_dir=tmp_path, quiet=True)
    assert run.summary["env"] == "Pendulum-v1"
    assert "costly_noise" not in (tmp_path / "config.toml").read_text()


def test_a_report_keeps_apart_runs_that_differ_only_in_one(tmp_path):
    for value in ("0.2", "0.5"):
        config = shutil.copytree(RUN, tmp_path / value) / "config.toml"
        config.write_text(config.read_text().replace("costly_noise = 0.2", f"costly_noise = {value}"))
    tasks, left_out = collect(tmp_path)
    assert not left_out
    assert [list(each) for each in tasks.values()] == [["mex-mf costly_noise=0.2", "mex-mf costly_noise=0.5"]]

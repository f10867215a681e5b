"""`mex-torch eval`."""

import numpy as np
import pytest
from PIL import Image, ImageSequence

from mex_torch.cli import main
from mex_torch.measure.evaluation import Evaluation


def test_the_interval_is_students():
    # t(0.975) is 2.776 with 4 degrees of freedom, and these have a standard error of √(2.5/5).
    assert str(Evaluation([1, 2, 3, 4, 5], 0)) == "3 (mean of 5 episodes, 95% interval 1.0368 to 4.9632)"
    assert str(Evaluation([7.5], 1)) == "7.5 in 1 episode; 1 cut short by --eval-max-steps"


def test_a_gif_shows_the_first_episode(train, tmp_path):
    folder = train("mex/DeepSea-v0", env_kwargs={"size": 4}, steps=600).run_dir
    assert main(["eval", str(folder), "--gif", str(tmp_path / "dive.gif")]) == 0
    with Image.open(tmp_path / "dive.gif") as gif:
        grids = [np.array(frame.convert("L").resize((4, 4), 0)) for frame in ImageSequence.Iterator(gif)]
    assert [np.argwhere(grid > 240).tolist() for grid in grids] == [
        [[0, 0]],
        [[1, 1]],
        [[2, 2]],
        [[3, 3]],
        [],
    ]


def test_filming_does_not_change_the_result(train, tmp_path, capsys):
    run = train("CartPole-v1", steps=1)
    main(["eval", str(run.run_dir), "--gif", str(tmp_path / "pole.gif")])
    assert capsys.readouterr().out.startswith(f"return {Evaluation(run.summary['eval_returns'], 0)}\n")
    with Image.open(tmp_path / "pole.gif") as gif:
        assert gif.size == (480, 320)
        assert gif.n_frames > 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gif", "walk.gif"], "cannot be drawn"),
        (["--gif", "policy.pt"], "ends in .gif"),
        (["--gif", "absent/walk.gif"], "a folder that exists"),
        (["--env-kwargs", '{"continuous": true}'], "spaces differ"),
    ],
)
def test_an_evaluation_that_cannot_be_made_says_why(train, flags, message, capsys, monkeypatch):
    monkeypatch.chdir(train("tasks:Walk-v0", steps=1).run_dir)
    assert main(["eval", ".", *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("name", ["policy.pt", "best_policy.pt"])
def test_a_policy_file_given_as_a_run_points_to_its_folder(train, name, capsys):
    folder = train("tasks:Walk-v0", steps=1).run_dir
    assert main(["eval", str(folder / name)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"Give its run's folder, {folder}." in line
    assert ("--best" in line) == (name == "best_policy.pt")

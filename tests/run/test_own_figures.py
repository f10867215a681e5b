"""The numbers in an env's `info`, and those that callbacks log."""

import csv

import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, raw_points, resume
from tasks import Cue, Faulty, OneStep, Walk

from mex_torch import MexError
from mex_torch.cli import main
from mex_torch.run.logs.figure_log import FigureLog


def judged(env=Cue):
    """Its figures follow from the reward, and one of them comes only with a success."""

    def add(observation, reward, *rest):
        info = {
            "is_success": np.bool_(reward == 1),
            "=cost, net": np.float32(2 * reward),
            "name": "x",
            "nan": np.nan,
        }
        return (
            observation,
            reward,
            *rest[:2],
            info | {"bonus": 7} if reward == 1 else info | {"image": np.zeros(3)},
        )

    return Faulty(env(), 0, add)


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def column(run_dir, name):
    return [(int(row["step"]), float(row[name])) for row in table(run_dir / "figures.csv") if row[name]]


def test_the_last_infos_numbers_reach_tensorboard_the_csv_the_summary_and_the_report(train, tmp_path):
    run = train(judged, steps=30, eval_every=20, eval_episodes=8)
    points = raw_points(run.run_dir)
    assert points["info/is_success"] == points["train/return"] == column(run.run_dir, "info/is_success")
    assert (
        points["eval_info/is_success"] == points["eval/return"] == column(run.run_dir, "eval_info/is_success")
    )
    assert column(run.run_dir, "info/bonus") == [(step, 7) for step, paid in points["train/return"] if paid]
    rate = run.summary["eval_return"]
    assert 0 < rate < 1 and run.summary["eval_info"] == {
        "is_success": rate,
        "=cost, net": 2 * rate,
        "bonus": 7,
    }
    assert main(["report", str(tmp_path)]) == 0
    figures = {row["figure"]: float(row["iqm"]) for row in table(tmp_path / "report/figures.csv")}
    assert figures == {"is_success": rate, "'=cost, net": 2 * rate, "bonus": 7}
    curve = [row for row in table(tmp_path / "report/curves.csv") if row["curve"] == "success_rate"]
    assert [(float(row["x"]), float(row["value"])) for row in curve] == points["eval/return"]


def test_the_report_has_a_curve_of_success_under_its_other_name(train, tmp_path):
    def succeeding():
        return Faulty(OneStep(), 0, lambda *step: (*step[:4], {"success": True}))

    train(succeeding, steps=3)
    assert main(["report", str(tmp_path)]) == 0
    rows = table(tmp_path / "report/curves.csv")
    assert [float(row["value"]) for row in rows if row["curve"] == "success_rate"] == [1]


def test_an_env_without_figures_has_no_file(train):
    assert not (train(Cue, steps=5).run_dir / "figures.csv").exists()


def test_resuming_cuts_figures_back_restores_lost_ones_and_keeps_notes(train, tmp_path):
    def crash(event):
        if event.step == 25:
            (tmp_path / "kept.pt").write_bytes((event.run_dir / "checkpoint.pt").read_bytes())
            event.stop()

    task = {"steps": 30, "checkpoint_every": 20}
    folder = train(judged, callbacks=crash, **task).run_dir
    (tmp_path / "kept.pt").replace(folder / "checkpoint.pt")
    (folder / "summary.json").unlink()
    header, *rows = (folder / "figures.csv").read_text().splitlines()
    width = header.count(",")
    edited = [f"{header},notes", *(row + "," * (width - row.count(",")) + ",seen" for row in rows[:2:-1])]
    (folder / "figures.csv").write_text("\r\n".join(edited) + "\r\n")
    resume(folder, env=judged)
    unbroken = train(judged, **task).run_dir
    for name in ("info/is_success", "info/bonus", "eval_info/is_success"):
        assert column(folder, name) == column(unbroken, name)
    assert [row["notes"] for row in table(folder / "figures.csv")][2:5] == ["", "seen", "seen"]


NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (2, 6, 5), np.uint8),
    pair=spaces.Tuple([spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]), spaces.Box(-9, 9, (2, 2), np.int16)]),
    place=spaces.Discrete(5, start=3),
)


@pytest.mark.parametrize("one_hot_limit", [0, 1_024])
def test_a_callback_sees_the_transition_as_the_env_gave_it(train, one_hot_limit):
    shown, events = [], []
    env = Cue(NESTED, lambda *_: shown.append(NESTED.sample()) or shown[-1], endless=True)
    train(env, steps=4, eval_episodes=0, one_hot_limit=one_hot_limit, callbacks=events.append)
    for step, event in enumerate(events):
        observation, _, _, following, terminated, truncated = event.transition
        np.testing.assert_equal([observation, following], shown[step : step + 2])
        assert NESTED.contains(observation) and not (terminated or truncated)


def test_a_callback_logs_a_scalar(train):
    run = train(Walk, steps=6, callbacks=lambda e: e.log("x", e.transition.next_observation["x"][0]), **SMALL)
    points = raw_points(run.run_dir)["custom/x"]
    assert points == column(run.run_dir, "custom/x") and [step for step, _ in points] == [1, 2, 3, 4, 5, 6]
    with pytest.raises(MexError, match="one finite number, not 'x' and 'far'"):
        train(Walk, callbacks=lambda event: event.log("x", "far"))


def test_a_column_is_found_under_a_capitalised_header(tmp_path):
    (path := tmp_path / "figures.csv").write_text("Row;Step;Eval_Info/Is_Success\n1;10;0,25\n2;20;\n")
    assert FigureLog(path).column("eval_info/is_success") == {10: 0.25}

"""The report's estimates against outside answers, and its files as a reader gets them."""

import csv
import json
import shutil

import gymnasium
import numpy as np
import pytest
from helpers import episodes, raw_points, resume
from markdown_it import MarkdownIt
from PIL import Image
from scipy import stats
from tasks import OneStep

from mex_torch.cli import main
from mex_torch.report import curves
from mex_torch.report.estimates import chance_of_beating, over_seeds
from mex_torch.report.results import collect
from mex_torch.settings import resolve


def write_run(folder, final, returns=(1, 2), **given):
    settings = resolve({"steps": 10 * len(returns)} | given)
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(settings.to_toml(), encoding="utf-8")
    rows = (f"{number},{10 * number},{each},10\n" for number, each in enumerate(returns, 1))
    (folder / "episodes.csv").write_text("episode,step,return,length\n" + "".join(rows))
    summary = {
        "steps": settings.steps,
        "eval_return": final,
        "eval_returns": [final],
        "eval_cut_short": 0,
    }  # format 1
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def table(root, name):
    with (root / "report" / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_interquartile_mean_ignores_outliers_and_intervals_cover_95_percent():
    assert over_seeds(np.array([-1e9, 0, 1, 2, 4, 9, 10, 1e9])).value == 4
    scores = np.random.default_rng(1).normal(size=30)
    normal_interval = scores.mean() + np.array([-1.96, 1.96]) * scores.std() / 30**0.5
    assert over_seeds(scores, np.mean)[1:] == pytest.approx(normal_interval, abs=0.03)
    assert np.isnan(over_seeds(scores[:1])[1:]).all()


def test_the_chance_of_beating_is_mann_whitneys_with_tasks_weighed_alike():
    first, second = np.random.default_rng(0).integers(5, size=(2, 20)) + np.array([[1], [0]])

    def share(x, y, axis=-1):
        return stats.mannwhitneyu(x, y, axis=axis).statistic / 400

    theirs = stats.bootstrap([first, second], share, method="percentile", rng=0).confidence_interval
    estimate = chance_of_beating([(first, second)])
    assert estimate.value == pytest.approx(share(first, second))
    assert estimate[1:] == pytest.approx(theirs, abs=0.015)
    both = chance_of_beating([(first, second), (np.zeros(2), np.ones(2))])
    assert both.value == pytest.approx(estimate.value / 2)


def test_runs_are_grouped_by_their_settings_and_the_rest_are_named(tmp_path, capsys):
    for env, hidden in (("B-v10", [8]), ("B-v9", [8])):
        for seed in range(4):
            write_run(tmp_path / env / f"a{seed}", -seed, env=env, seed=seed, hidden=hidden, eval_every=seed)
            write_run(tmp_path / env / f"b{seed}", 9, env=env, seed=seed, hidden=hidden, eta="inf")
    shutil.copytree(tmp_path / "B-v9/a0", tmp_path / "copy")
    (write_run(tmp_path / "unfinished", 99) / "summary.json").unlink()
    (write_run(tmp_path / "damaged", 99) / "episodes.csv").write_text("step,return\n1,x")
    (write_run(tmp_path / "extended", 99) / "episodes.csv").write_text("step,return\n21,1")
    assert main(["report", str(tmp_path)]) == 0

    rows = [list(row.values())[:5] for row in table(tmp_path, "returns.csv")]
    methods = [("mex-mf eta=1", "-1.5"), ("mex-mf eta=inf", "9.0")]
    assert rows == [[env, method, "4", "20", iqm] for env in ("B-v9", "B-v10") for method, iqm in methods]
    assert [(row["task"], row["probability"]) for row in table(tmp_path, "comparisons.csv")] == [
        (task, "0.0") for task in ("B-v9", "B-v10", "all tasks in common")
    ]
    for text in (capsys.readouterr().out, (tmp_path / "report/report.md").read_text()):
        assert all(f"{name}: " in text for name in ("copy", "unfinished", "damaged", "extended"))


def test_only_a_method_with_runs_of_two_lengths_has_them_in_its_name(tmp_path):
    for index, given in enumerate([{}, {"steps": 30}, {"agent": "ps-mf"}]):
        write_run(tmp_path / str(index), 0, **given)
    assert list(collect(tmp_path)[0]["CartPole-v1"]) == ["mex-mf steps=20", "mex-mf steps=30", "ps-mf"]


def test_envs_from_python_are_not_pooled_and_an_extension_that_was_cut_off_is_left_out(train, tmp_path):
    for name in ("CartPole-v1", "Pendulum-v1"):
        run = train(gymnasium.make(name), steps=5, eval_episodes=1)
    assert list(collect(tmp_path)[0]) == ["CartPole-v1 from Python", "Pendulum-v1 from Python"]
    with pytest.raises(ZeroDivisionError):
        resume(run.run_dir, env=gymnasium.make(name), steps=50, callbacks=lambda event: 1 / 0)
    assert "has not finished again" in collect(tmp_path)[1][run.run_dir]


def test_variants_of_an_env_class_are_separate_tasks_but_its_seeds_are_not(train, tmp_path):
    class Paid(OneStep):
        def __init__(self, pay, walls, seed, size=3):
            super().__init__(reward=lambda action: pay)
            self._pay, self.walls, self.seed, self.size = pay, np.array(walls), seed, size

    for seed, (pay, walls) in enumerate([(1, [0]), (1, [0]), (5, [0]), (5, [1])]):
        train(Paid(pay, walls, seed), steps=2, eval_episodes=1, seed=seed)
    tasks = collect(tmp_path)[0]
    found = [(task.split()[-2], [run.final_return for run in each["mex-mf"]]) for task, each in tasks.items()]
    assert found == [("pay=1", [1, 1]), ("pay=5", [5]), ("pay=5", [5])]


def test_a_training_curve_averages_each_stretch(tmp_path):
    write_run(tmp_path / "a", 0, returns=[0] * 5 + [10] * 5)
    write_run(tmp_path / "b", 0, returns=range(10), seed=1)
    steps, estimate = curves._training(collect(tmp_path)[0]["CartPole-v1"]["mex-mf"])
    assert steps.tolist() == [50, 100]
    assert np.array(estimate).tolist() == [[1, 8.5], [0, 7], [2, 10]]


def test_a_report_of_real_runs_has_their_evaluations_and_regret(train, tmp_path):
    run = train("mex/RiverSwim-v0", steps=100, eval_every=30, measure="regret")
    train("Pendulum-v1", steps=20, eval_episodes=1)  # in which no episode ends
    logged = {row["step"]: row["return"] for row in episodes(run.run_dir, "evaluations.csv")}
    assert logged == pytest.approx(dict(raw_points(run.run_dir)["eval/return"])) and len(logged) == 4
    assert main(["report", str(tmp_path)]) == 0
    widths = {path.name: Image.open(path).width for path in tmp_path.glob("report/*.png")}
    assert widths["mex-RiverSwim-v0_measure=regret.png"] == 1.5 * widths["Pendulum-v1.png"]
    (result,) = collect(tmp_path)[0]["mex/RiverSwim-v0 measure=regret"]["mex-mf"]
    assert curves._evaluations([result])[0].tolist() == [30, 60, 90, 100]
    assert curves._regret([result])[1].value[-1] == pytest.approx(
        raw_points(run.run_dir)["regret/total"][-1][1]
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name",
    [
        "=HYPERLINK(1);@SUM(1)",
        r"$\frac{$ $\nosuch$",
        "<img src=x> [a](http://b) | *c* _d_ `e` &lt; ~~f~~ \\",
        "../../outside",
        "_a\n# b\x1b[2J 海",
    ],
)
def test_a_name_stays_text(tmp_path, capsys, name):
    root = tmp_path / "a/b"
    write_run(root / "run", -1, env=name, agent=name)
    assert main(["report", str(root)]) == 0
    assert "\x1b" not in capsys.readouterr().out
    assert {path.parent for path in tmp_path.rglob("*.*")} == {root / "run", root / "report"}

    (row,) = table(root, "returns.csv")
    assert float(row["iqm"]) == -1
    assert not any(part.startswith(tuple("=+-@")) for part in [*row["task"].split(";"), row["method"]])

    markdown = MarkdownIt().enable(["table", "strikethrough"])
    blocks = markdown.parse((root / "report/report.md").read_text(encoding="utf-8"))
    spans = [span for block in blocks for span in block.children or []]
    (image,) = (span for span in spans if span.type not in ("text", "softbreak"))
    assert (root / "report" / image.attrs["src"]).is_file()
    shown = name.replace("\n", r"\n").replace("\x1b", r"\x1b")
    assert [span.content for span in spans].count(shown) == 3


@pytest.mark.parametrize(("folder", "message"), [("absent", "not a folder"), (".", "no finished run")])
def test_a_folder_with_no_runs_is_named(tmp_path, capsys, folder, message):
    assert main(["report", str(tmp_path / folder)]) == 1
    assert message in capsys.readouterr().err


def test_linked_runs_count_once_and_a_loop_of_links_ends(tmp_path):
    root = write_run(tmp_path / "gathered" / "own", 1).parent
    for name in ("link", "again"):
        (root / name).symlink_to(tmp_path / "elsewhere", target_is_directory=True)
    write_run(tmp_path / "elsewhere", 2, seed=1)
    write_run(tmp_path / "unrelated", 3, seed=2)
    (root / "up").symlink_to(tmp_path, target_is_directory=True)
    tasks, left_out = collect(root)
    assert ([run.final_return for run in tasks["CartPole-v1"]["mex-mf"]], left_out) == ([2, 1], {})


def write_goal_run(folder, stopped_at, solved, **given):
    """Its return is 5 if it was solved."""
    returns = [0] * (stopped_at // 10 - 1) + [5 * solved]
    path = write_run(folder, returns[-1], returns, **{"steps": 30, "goal": 5} | given) / "summary.json"
    ending = {"steps": stopped_at, "goal": 5, "solved": bool(solved)}
    path.write_text(json.dumps(json.loads(path.read_text()) | ending))


@pytest.mark.parametrize(("solved", "median"), [((1, 1, 1), "20.0"), ((1, 0, 1), "30.0"), ((1, 0, 0), "")])
def test_a_seed_that_fails_its_goal_counts_as_endless(tmp_path, solved, median):
    for seed, is_solved in enumerate(solved):
        write_goal_run(tmp_path / str(seed), 10 * (seed + 1), is_solved, seed=seed)
    assert main(["report", str(tmp_path)]) == 0
    (row,) = table(tmp_path, "goals.csv")
    assert (row["solved"], row["steps"]) == (str(sum(solved)), median)


def test_with_a_goal_the_sooner_wins_and_an_allowance_that_was_not_used_splits_no_method(tmp_path):
    write_goal_run(tmp_path / "a", 10, True, steps=99)
    write_goal_run(tmp_path / "b", 30, False, seed=1)
    write_goal_run(tmp_path / "c", 20, True, eta=2)
    write_goal_run(tmp_path / "d", 30, False, eta=2, seed=1)
    assert main(["report", str(tmp_path)]) == 0
    (row,) = table(tmp_path, "comparisons.csv")
    # Two wins, a loss and a tie. By their returns it would be a half.
    assert (row["method"], row["rival"], row["probability"]) == ("mex-mf eta=1", "mex-mf eta=2", "0.625")


def test_a_seed_that_stopped_keeps_its_last_value_in_the_curves(tmp_path):
    write_goal_run(tmp_path / "a", 10, True)
    write_goal_run(tmp_path / "b", 30, False, seed=1)
    soon, never = collect(tmp_path)[0]["CartPole-v1 goal=5"]["mex-mf"]
    runs = [soon, never._replace(evaluations={10: 0, 20: 1, 30: 0})]
    for curve, expected in [
        (curves._evaluations, {10: 2.5, 20: 3, 30: 2.5}),
        (curves._training, {30: 2.5}),
        (curves._solved, {0: 0, 9: 0, 10: 0.5, 30: 0.5}),
    ]:
        steps, estimate = curve(runs)
        assert dict(zip(steps, estimate.value, strict=True)) == expected


def test_a_report_has_vector_pictures_its_curves_as_csv_and_labels(train, tmp_path, capsys):
    runs = [train("CartPole-v1", steps=40, eval_every=20, eta=eta, eval_episodes=1) for eta in (1, 2)]
    labels = ["--label", "mex-mf eta=2", "=MEX $x$", "--label", "CartPole-v1", "Pole"]
    assert main(["report", str(tmp_path), *labels]) == 0
    folder = tmp_path / "report"
    assert (folder / "Pole.pdf").read_bytes().startswith(b"%PDF") and "=MEX $x$" in (
        folder / "Pole.svg"
    ).read_text()
    with (folder / "curves.csv").open() as file:
        points = [row for row in csv.DictReader(file) if row["curve"] == "evaluation_return"]
    assert [(row["task"], row["method"], float(row["x"])) for row in points] == [
        ("Pole", method, step) for method in ("mex-mf eta=1", "'=MEX $x$") for step in (20, 40)
    ]
    assert float(points[-1]["value"]) == runs[1].summary["eval_return"]
    for old, new, message in [
        ("mex-mf eta=3", "x", "Unknown method"),
        ("mex-mf eta=2", "mex-mf eta=1", "same label"),
    ]:
        assert main(["report", str(tmp_path), "--label", old, new]) == 1
        assert message in capsys.readouterr().err

"""The manual's samples run, and its links lead somewhere."""

import inspect
import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import ROOT, weights

import mex_torch
from mex_torch.agents.table import CLASSES
from mex_torch.agents.update import update
from mex_torch.cli import main
from mex_torch.cli.arguments import parser
from mex_torch.objective import objective
from mex_torch.sweep.plan import plan

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXTRAS = {
    "minatar_games": "minatar",
    "popgym:": "popgym",
    "Lunar": "Box2D",
    "shimmy:": "shimmy",
    "AtariPreprocessing": "cv2",
}  # that the tests do not install

CHECKS = {
    "usage.md": lambda names: (
        names["env"].action_space.contains(names["action"]) and names["agent"].learner.updates > 0
    ),
    "games.md": lambda names: (names["chances"].shape, names["exploitability"]) == ((3,), pytest.approx(0.5)),
    "envs.md": lambda names: names["run"].summary["eval_return"] == 1,
    "recipes.md": lambda names: len(names["study"].trials) == 3 and names["optimism"].shape == (2, 2),
    "complexity.md": lambda names: names["result"].value == pytest.approx(0.139, abs=5e-4),
    "pomdps.md": lambda names: names["value"] == pytest.approx(2.42125),
    "rules.md": lambda names: (names["result"].chosen[-1], names["greedy"].chosen[-1]) == (2, 0),
    "architecture.md": lambda names: (
        not weights(names["run"].run_dir).equal(
            weights(mex_torch.train("mex-mf", "mex/DeepSea-v0", steps=500).run_dir)
        )
    ),
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def commands(page):
    """Our own, as `main` takes them."""
    for line in "".join(blocks(page, "sh")).splitlines():
        match shlex.split(line, comments=True):
            case ["python", "train.py", *flags]:
                yield ["train", *flags]
            case ["mex-torch", *arguments]:
                yield arguments


def pages_with(find):
    marks = dict.fromkeys(("recipes.md", "usage.md"), pytest.mark.slow)
    pages = [
        pytest.param(page, marks=marks.get(page.name, ()), id=page.name) for page in PAGES if any(find(page))
    ]
    return pytest.mark.parametrize("page", pages)


@pytest.fixture(autouse=True)
def beside_the_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "envs", tmp_path / "envs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(CLASSES, "flat", None)  # so that the sample's row is taken out again


@pages_with(lambda page: blocks(page, "python"))
def test_the_python_samples_run(page):
    names = {}
    for sample in blocks(page, "python"):
        exec(sample, names)
    assert CHECKS[page.name](names)


@pages_with(commands)
def test_the_commands_work_when_cut_short(page, train):
    """A sweep is planned, and its first run stands in for it."""
    short = {"steps": 5, "eval_episodes": 1}
    train("CartPole-v1", run_dir="runs/my-run", **short)
    for arguments in commands(page):
        if any(mark in " ".join(arguments) and not find_spec(name) for mark, name in EXTRAS.items()):
            continue
        if arguments[0] == "sweep":
            flags = vars(parser(lists_constants=False).parse_args(arguments))
            grid = {name: each for name, each in flags.items() if isinstance(each, list) and name != "flags"}
            (folder, given), *_ = plan(flags.get("suite"), grid)[0].runs.items()
            train(**given | short, run_dir=flags["out"] / folder)
        elif arguments[0] == "train":
            assert main([*arguments, "--steps", "6", "--eval-episodes", "1"]) == 0, arguments
        else:
            assert main(arguments) == 0, arguments


@pages_with(lambda page: blocks(page, "toml"))
def test_the_suites_can_be_planned(page):
    for sample in blocks(page, "toml"):
        Path("suite.toml").write_text(sample, encoding="utf-8")
        assert len(plan(Path("suite.toml"), {})) > 1


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_update_in_the_manual_is_the_code():
    sources = [inspect.getsource(each) for each in (update, objective)]
    assert blocks(ROOT / "docs/objective.md", "py") == sources

"""Finding the finished runs under a folder, and sorting them by task and method."""

import hashlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mex_torch import migrate
from mex_torch.agents import naming
from mex_torch.envs.identity import ARGUMENT, CLASSES, TIME_LIMIT, Identity
from mex_torch.errors import MexError, unknown_name
from mex_torch.measure.evaluation import SUCCESS_KEYS
from mex_torch.run.folder import CONFIG_FILE, RunFolder
from mex_torch.run.logs.figure_log import EVALUATION
from mex_torch.settings import BASELINES, PYTHON_OBJECT, Settings
from mex_torch.settings.retired import RETIRED
from mex_torch.settings.text import as_text, printable, sort_key


class Cost(NamedTuple):
    """What a run took to reach its goal."""

    episodes: float
    steps: float
    seconds: float


class Result(NamedTuple):
    """What the report knows of one finished run."""

    folder: Path
    task: str
    settings: Settings
    retired: dict[str, Any]  # the settings of its release that are now retired
    steps: int  # fewer than its settings say, if its goal or a callback stopped it
    solved: bool
    seconds: float
    final_return: float
    evaluations: dict[int, float]  # by step
    episodes: np.ndarray  # [episodes, 2]: the step at which each ended, and its return
    total_regret: np.ndarray | None  # [episodes]
    identity: Identity
    cut_short: int  # episodes of the final evaluation
    cut_at: int
    has_cut_curve: bool  # whether any evaluation had episodes cut short
    info: dict[str, float]  # the final evaluation's
    success: dict[int, float]  # by step: the share of evaluation episodes that succeeded

    @property
    def cost_of_goal(self) -> Cost:
        """A seed that failed counts as endless, so a median stands only where most seeds were solved."""
        return Cost(len(self.episodes), self.steps, self.seconds) if self.solved else Cost(*[math.inf] * 3)


Tasks = dict[str, dict[str, list[Result]]]  # by task and method, a result for each seed


def collect(root: Path) -> tuple[Tasks, dict[Path, str]]:
    """Also the runs that were left out, and why."""
    if not root.is_dir():
        raise MexError(f"{root} is not a folder. Give the folder of a sweep, or one that holds runs.")
    left_out = {}
    by_task: dict[str, list[Result]] = defaultdict(list)
    for folder in _run_folders(root):
        try:
            result = _read(folder)
            by_task[result.task].append(result)
        except MexError as error:
            left_out[folder] = str(error)
    if not by_task:
        reason = next((f" {folder}: {why}" for folder, why in left_out.items()), "")
        raise MexError(f"There is no finished run under {root}.{reason}")

    by_task = _told_apart(by_task)
    name_of = _naming(by_task.values())
    tasks: Tasks = {}
    for task, results in sorted(by_task.items(), key=lambda item: sort_key(item[0])):
        methods: dict[str, dict[int, Result]] = defaultdict(dict)
        names, namesakes = [*map(name_of, results)], defaultdict(list)
        for name, result in zip(names, results, strict=True):
            namesakes[name].append(result)
        split = {name for name, runs in namesakes.items() if _lengths_differ(runs)}
        for name, result in zip(names, results, strict=True):
            method = f"{name} steps={result.settings.steps}" if name in split else name
            first = methods[method].setdefault(result.settings.seed, result)
            if first is not result:
                left_out[result.folder] = (
                    f"It has the task, method and seed of {first.folder.relative_to(root)}."
                )
        tasks[task] = {method: list(methods[method].values()) for method in sorted(methods, key=sort_key)}
    return tasks, left_out


def labelled(tasks: Tasks, labels: dict[str, str]) -> Tasks:
    """With `labels` in place of those names of tasks and methods."""
    methods = list(dict.fromkeys(method for each in tasks.values() for method in each))
    for name in labels.keys() - {*tasks, *methods}:
        raise unknown_name("method or task", name, [*tasks, *methods])
    shown = {name: printable(labels.get(name, name)) for name in (*tasks, *methods)}
    for names in (list(tasks), methods):
        if len({shown[name] for name in names}) < len(names):
            raise MexError("Two methods or tasks would have the same label. Give each its own.")
    return {shown[task]: {shown[name]: runs for name, runs in each.items()} for task, each in tasks.items()}


def _told_apart(by_name: dict[str, list[Result]]) -> dict[str, list[Result]]:
    """Runs with the same settings are of different tasks if their files, limits or envs' arguments differ."""
    tasks = defaultdict(list)
    for name, runs in by_name.items():
        is_cut, has_versions = any(run.cut_short for run in runs), len(set(map(_version, runs))) > 1
        varied = _varied_parts(runs)
        for run in runs:
            marks = [f"{_part_name(part)}={as_text(run.identity.get(part, 'unknown'))}" for part in varied]
            marks += [f"version={_version(run)}"] if has_versions else []
            marks += [f"eval_max_steps={run.cut_at}"] if is_cut else []  # it sets the scale of their returns
            tasks[printable(" ".join([name, *marks]))].append(run)
    return tasks


def _part_name(part: str) -> str:
    return part.removeprefix(ARGUMENT).replace(" ", "_")


def _varied_parts(runs: list[Result]) -> list[str]:
    """Among the arguments and the time limit."""
    pairs = {
        (part, as_text(each))
        for run in runs
        for part, each in run.identity.items()
        if part.startswith((ARGUMENT, TIME_LIMIT))
    }
    return sorted(name for name, values in Counter(name for name, _ in pairs).items() if values > 1)


def _version(run: Result) -> str:
    parts = sorted(
        repr(each) for each in run.identity.items() if not each[0].startswith((TIME_LIMIT, CLASSES, ARGUMENT))
    )
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8] if parts else "unknown"


def _run_folders(root: Path) -> list[Path]:
    """Links are followed, so that runs can be gathered without copying them. Each folder counts once."""
    found, seen = [], set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in seen or real in root.resolve().parents:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders.sort()
        if CONFIG_FILE in files:
            found.append(Path(folder))
    return sorted(found)


def _naming(by_task: Collection[list[Result]]) -> Callable[[Result], str]:
    """A setting is named if it tells methods apart on any task. So a method has one name on all of them."""
    ours = [[each.settings for each in runs if each.settings.agent not in BASELINES] for runs in by_task]
    shown = [name for name in naming.METHOD if any(_varies(each, name) for each in ours)]
    is_one_axis = len(shown) == len({settings.agent for each in ours for settings in each}) == 1

    retired = [
        name
        for name in sorted(RETIRED)
        if any(len({repr(run.retired[name]) for run in runs if name in run.retired}) > 1 for runs in by_task)
    ]

    def name_of(run: Result) -> str:
        settings, name = run.settings, naming.method_name(run.settings, shown)
        if is_one_axis and settings.agent not in BASELINES:  # then its default is one value among the rest
            name = f"{settings.agent} {shown[0]}={as_text(getattr(settings, shown[0]))}"
        marks = [f"{each}={as_text(run.retired[each])}" for each in retired if each in run.retired]
        return printable(" ".join([name, *marks]))

    return name_of


def _varies(runs: list[Settings], name: str) -> bool:
    return len({tuple(naming.changes(settings, [name])) for settings in runs}) > 1


def _lengths_differ(runs: list[Result]) -> bool:
    """Runs that all stopped within the shortest allowance would have been the same under it."""
    return max(run.steps for run in runs) > min(run.settings.steps for run in runs)


def _read(path: Path) -> Result:
    folder = RunFolder(path)
    settings, summary = folder.read_settings(), folder.read_summary()
    if summary is None:
        raise MexError("It has not finished.")
    if not summary["eval_returns"]:
        raise MexError("It has not been evaluated. Resume it with --eval-episodes auto.")
    steps, final, seconds = summary["steps"], summary["eval_return"], summary.get("seconds", 0)
    count, cut_short = summary.get("episodes", 0), summary["eval_cut_short"]
    info = summary["eval_info"]
    numbers = final, seconds, *(info.values() if isinstance(info, dict) else [None])
    are_numbers = all(isinstance(each, int | float) and math.isfinite(each) for each in numbers)
    are_counts = all(isinstance(each, int) for each in (steps, count, cut_short)) and steps >= 0
    if not (are_counts and are_numbers):
        raise MexError("Its summary.json is damaged. Delete that, and resume the run to write it again.")
    episodes = folder.episodes.read(("step", "return"), at_least=count)
    asked = summary["steps_asked"], summary["goal"]
    if asked != (settings.steps, settings.goal) or (episodes[:, 0] > steps).any():
        raise MexError("It has been extended, and has not finished again.")
    evaluations = migrate.evaluations(path, summary)
    if evaluations is None:
        evaluations = folder.evaluations.read(("step", "return", "cut_short"), at_least=1).tolist()
    is_measured = settings.measure == "regret"
    success = next((key for key in SUCCESS_KEYS if key in info), None)
    return Result(
        folder=path,
        task=_task(settings, summary),
        settings=settings,
        retired=folder.read_retired_settings(),
        steps=steps,
        solved=summary["solved"] is True,
        seconds=seconds,
        final_return=final,
        evaluations={int(step): mean for step, mean, _ in evaluations} | {steps: final},
        episodes=episodes,
        total_regret=folder.regret.read(("total_regret",), at_least=count)[:, 0] if is_measured else None,
        identity=summary["task"],
        cut_short=cut_short,
        cut_at=summary["eval_cut_at"],
        has_cut_curve=bool(cut_short) or any(cut for _, _, cut in evaluations),
        info=info,
        success=folder.figures.column(f"{EVALUATION}{success}") | {steps: info[success]} if success else {},
    )


def _task(settings: Settings, summary: dict[str, Any]) -> str:
    """A goal ends runs early, so it is part of the task."""
    if settings.env == PYTHON_OBJECT:
        settings = settings.model_copy(update={"env": f"{summary.get('env_name', 'An env')} from Python"})
    return " ".join([naming.task_name(settings), *naming.changes(settings, ["goal"])])

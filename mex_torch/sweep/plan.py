"""From flags and a suite file to a list of runs, each with its folder."""

from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from mex_torch.agents import naming
from mex_torch.agents.table import check_agent_name
from mex_torch.errors import MexError
from mex_torch.run.resume import trust as trusting
from mex_torch.settings import BASELINES, RUNNING, Settings, resolve
from mex_torch.settings.text import as_text, file_name
from mex_torch.sweep.suite import Cell, Grid, cells

Given = dict[str, Any]  # the settings of one run, less most defaults

_MOST_RUNS = 100_000
# A resumed run would keep its own values of these, so a sweep states them even where they are defaults.
_CHANGEABLE = ("steps", *RUNNING)
# And these, so that a config.toml that is already in its folder cannot choose what is imported.
_CODE = ("env", "wrappers", "encoder")


class Combination(NamedTuple):
    """The seeds of one task and method. Folders are relative."""

    runs: dict[Path, Given]
    after: list[Path]  # runs of an easier task. These start only if most of those were solved


class _Draft(NamedTuple):
    """A combination of settings, before it has a folder."""

    settings: Settings
    runs: dict[int, Given]  # by seed
    after: list[str]  # identities


def plan(suite: Path | None, flags: Grid, trust: bool = False) -> list[Combination]:
    drafts: dict[str, _Draft] = {}
    rungs = defaultdict[tuple[str | None, str], list[str]](list)  # by the task's name and the method
    for cell in cells(suite, flags):
        seeds = _seeds(cell.grid)
        for values in product(*cell.grid.values()):
            settings = _settings(chosen := dict(zip(cell.grid, values, strict=True)))
            if suite and not trust:
                trusting.check(settings, chosen.keys() - flags.keys(), suite)
            identity, method = _identity(settings), _method(cell, chosen)
            after = list(rungs[cell.after, method]) if cell.after else []
            if any(drafts[easier].settings.goal == "none" for easier in after):
                raise MexError(
                    f"A task comes after {cell.after!r}, so that one needs a goal to be solved by."
                )
            given = settings.model_dump(include={*settings.model_fields_set, *_CHANGEABLE, *_CODE})
            draft = drafts.setdefault(identity, _Draft(settings, {}, after))
            draft.runs.update({seed: given | {"seed": seed} for seed in seeds})
            rungs[cell.task, method].append(identity)
    folders = _folders([draft.settings for draft in drafts.values()])
    runs = {
        identity: {folder / f"seed{seed}": given for seed, given in draft.runs.items()}
        for folder, (identity, draft) in zip(folders, drafts.items(), strict=True)
    }
    return [
        Combination(runs[identity], [folder for easier in draft.after for folder in runs[easier]])
        for identity, draft in drafts.items()
    ]


def _settings(values: Given) -> Settings:
    """A baseline keeps its own learning settings, and so runs once however ours are swept."""
    settings = resolve(values)
    if settings.agent not in BASELINES:
        check_agent_name(settings.agent)
        return settings
    if settings.measure == "regret":
        raise MexError(f"The regret of {settings.agent} cannot be measured. Drop it, or --measure.")
    return resolve({name: value for name, value in values.items() if name not in naming.METHOD})


def _method(cell: Cell, values: Given) -> str:
    """What identifies the method, which is the same on every task."""
    return repr([cell.method, [each for each in values.items() if each[0] not in cell.set_by_tasks]])


def _identity(settings: Settings) -> str:
    settings.to_toml()  # fails now, and not in each run, if they cannot be saved
    has_widths = "hidden" in settings.model_fields_set  # their default depends on the env
    return repr(
        [_names(settings), has_widths, sorted(settings.env_kwargs), naming.changes(settings, _CHANGEABLE)]
    )


def _names(settings: Settings) -> tuple[str, str]:
    """Of the task and the method. The batch's default depends on the env, so one that is given is named."""
    method = naming.method_name(settings)
    if "batch_size" in settings.model_fields_set and naming.is_default(settings, "batch_size"):
        method += f" batch_size={settings.batch_size}"
    return naming.task_name(settings), method


def _seeds(grid: Grid) -> list[int]:
    """Takes `seed` and `seeds` out of `grid`."""
    firsts = [resolve({"seed": seed}).seed for seed in grid.pop("seed", [0])]
    count, *more = grid.pop("seeds", [1])
    if more or not str(count).isdecimal() or not 1 <= int(count) <= _MOST_RUNS:
        raise MexError(f"seeds is how many to run, from 1 to {_MOST_RUNS:,}. To list them, use --seed.")
    return [first + offset for first in firsts for offset in range(int(count))]


def _folders(combinations: list[Settings]) -> list[Path]:
    """TASK/METHOD, named without regard to the rest of the grid, so that it can be widened later.

    What a resumed run may change, such as `steps`, is named only where nothing else tells two apart.
    """
    namesakes = defaultdict(list)
    for settings in combinations:
        namesakes[_names(settings)].append(settings)
    folders: dict[Path, Settings] = {}
    for settings in combinations:
        task, method = names = _names(settings)
        for name in _CHANGEABLE:
            if len({getattr(other, name) for other in namesakes[names]}) > 1:
                method += f" {name}={as_text(getattr(settings, name))}"
        folder = Path(file_name(task), file_name(method))
        if folders.setdefault(folder, settings) is not settings:
            raise MexError(f"Two kinds of run would share {folder}. Sweep them into different folders.")
    return list(folders)

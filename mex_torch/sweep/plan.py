"""From flags and a suite file to a list of runs, each with its folder."""

from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any, get_origin

from mex_torch import naming
from mex_torch.agents.table import check_agent_name
from mex_torch.errors import MexError
from mex_torch.settings import RUNNING, Settings, read_toml, resolve

Grid = dict[str, list[Any]]  # the values of each setting
Given = dict[str, Any]  # the settings of one run, less most defaults

_TABLES = ("task", "method")
_MOST_RUNS = 100_000
# A resumed run would keep its own values of these, so a sweep states them even where they are defaults.
_CHANGEABLE = ("steps", *RUNNING)


def plan(suite: Path | None, flags: Grid) -> list[dict[Path, Given]]:
    """For each combination of settings, its seeds' runs by their folders, which are relative."""
    combinations: dict[str, tuple[Settings, dict[int, Given]]] = {}
    for grid in _grids(suite, flags):
        seeds = _seeds(grid)
        for values in product(*grid.values()):
            settings = resolve(dict(zip(grid, values, strict=True)))
            check_agent_name(settings.agent)
            given = settings.model_dump(include={*settings.model_fields_set, *_CHANGEABLE})
            runs = combinations.setdefault(_identity(settings), (settings, {}))[1]
            runs |= {seed: given | {"seed": seed} for seed in seeds}
    folders = _folders([settings for settings, _ in combinations.values()])
    return [
        {folder / f"seed{seed}": given for seed, given in runs.items()}
        for folder, (_, runs) in zip(folders, combinations.values(), strict=True)
    ]


def _identity(settings: Settings) -> str:
    settings.to_toml()  # fails now, and not in each run, if they cannot be saved
    return repr([_names(settings), sorted(settings.env_kwargs), naming.changes(settings, _CHANGEABLE)])


def _names(settings: Settings) -> tuple[str, str]:
    """Of the task and the method. The batch's default depends on the env, so one that is given is named."""
    method = naming.method_name(settings)
    if "batch_size" in settings.model_fields_set and naming.is_default(settings, "batch_size"):
        method += f" batch_size={settings.batch_size}"
    return naming.task_name(settings), method


def _grids(suite: Path | None, flags: Grid) -> list[Grid]:
    """One for each task and method of the suite. Flags win."""
    shared = read_toml(suite) if suite else {}
    tables = [shared.pop(kind, None) or [{}] for kind in _TABLES]
    for kind, entries in zip(_TABLES, tables, strict=True):
        if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
            raise MexError(f"In {suite}, write each {kind} as a table that begins with [[{kind}]].")
    grids = []
    for task, method in product(*tables):
        pairs = (shared | task | method).items()
        grids.append({name.replace("-", "_"): _values(name, value) for name, value in pairs} | flags)
    return grids


def _values(name: str, value: Any) -> list[Any]:
    """A list is swept over, unless it is one value of a setting such as `hidden`."""
    field = Settings.model_fields.get(name)
    takes_a_list = field is not None and get_origin(field.annotation) is tuple
    if not isinstance(value, list) or (takes_a_list and not (value and isinstance(value[0], list))):
        return [value]
    if not value:
        raise MexError(f"The suite gives no value for {name}.")
    return value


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
                method += f" {name}={naming.text(getattr(settings, name))}"
        folder = Path(naming.file_name(task), naming.file_name(method))
        if folders.setdefault(folder, settings) is not settings:
            raise MexError(f"Two kinds of run would share {folder}. Sweep them into different folders.")
    return list(folders)

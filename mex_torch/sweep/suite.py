"""Reading a suite file: its tasks, its methods, and which task waits for which."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from mex_torch.errors import MexError, unknown_name
from mex_torch.settings import Settings
from mex_torch.settings.parsing import read_toml, with_underscores

Grid = dict[str, list[Any]]  # the values of each setting
Table = dict[str, Any]


class Cell(NamedTuple):
    """One task, run by one method."""

    grid: Grid
    task: str | None  # its name, if it has one
    after: str | None  # the name of a task that the method must solve first
    method: int
    set_by_tasks: frozenset[str]  # settings that may differ between tasks, and so do not tell methods apart


def cells(suite: Path | None, flags: Grid) -> Iterator[Cell]:
    """Every pair of a task and a method. Flags win over the file."""
    shared = read_toml(suite) if suite else {}
    tasks, methods = (_tables(shared.pop(kind, None) or [{}], kind, suite) for kind in ("task", "method"))
    places: list[tuple[str | None, str | None]] = []
    for task in tasks:
        name, after = task.pop("name", None), task.pop("after", None)
        earlier = [each for each, _ in places if each is not None]
        if name is not None and (not isinstance(name, str) or name in earlier):
            raise MexError(f"In {suite}, give each task a name of its own, as text. {name!r} is not one.")
        if after is not None and after not in earlier:
            raise MexError(
                f"In {suite}, after = {after!r} must be the name of an earlier task. Those are {earlier}."
            )
        places.append((name, after))
    chosen = [_only(method, [name for name, _ in places if name is not None]) for method in methods]
    set_by_tasks = frozenset(name for task in tasks for name in task)
    for task, (name, after) in zip(tasks, places, strict=True):
        for index, (method, only) in enumerate(zip(methods, chosen, strict=True)):
            if only is None or name in only:
                grid = {key: _values(key, value) for key, value in (shared | task | method).items()}
                yield Cell(grid | flags, name, after, index, set_by_tasks - method.keys() - flags.keys())


def _tables(entries: Any, kind: str, suite: Path | None) -> list[Table]:
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise MexError(f"In {suite}, write each {kind} as a table that begins with [[{kind}]].")
    return [with_underscores(entry, suite) for entry in entries]


def _only(method: Table, task_names: list[str]) -> list[Any] | None:
    """Takes `only` out of `method`."""
    if "only" not in method:
        return None
    names = _values("only", method.pop("only"))
    for name in names:
        if name not in task_names:
            raise unknown_name("task", str(name), task_names)
    return names


def _values(name: str, value: Any) -> list[Any]:
    """A list is swept over, unless it is one value of a setting such as `hidden`."""
    field = Settings.model_fields.get(name)
    takes_a_list = field is not None and get_origin(field.annotation) is tuple
    if not isinstance(value, list) or (takes_a_list and not (value and isinstance(value[0], list))):
        return [value]
    if not value:
        raise MexError(f"The suite gives no value for {name}.")
    return value

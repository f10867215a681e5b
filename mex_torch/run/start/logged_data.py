"""`--data`: transitions from an .npz file or a Minari dataset. docs/recipes.md gives the format."""

import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mex_torch.agents.agent import Agent
from mex_torch.data.replay import Transition
from mex_torch.errors import BadData, MexError
from mex_torch.run.start.overwritten_data import OverwrittenCheck
from mex_torch.settings import machine
from mex_torch.spaces.outcomes import checked_flag, checked_reward

_FIELDS = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
_D4RL_NAMES = {"terminals": "terminations", "timeouts": "truncations"}
_MASKS = ("action_masks", "next_action_masks")

Columns = dict[str, Any]  # by field: an array, or a dict or tuple of columns


class LoggedData:
    """A source of transitions. They are counted when it is opened, and checked as they are read."""

    def __init__(self, name: str) -> None:
        self._name, path = name, Path(name)
        self._dataset = None if path.is_file() or path.suffix.lower() == ".npz" else _minari_dataset(name)
        self._columns = {} if self._dataset is not None else _npz_columns(path)
        self.size: int = self._length(self._columns) if self._dataset is None else self._dataset.total_steps
        if not self.size:
            raise MexError(f"{name} holds no transitions.")
        self.check = OverwrittenCheck(name)

    def _length(self, columns: Columns) -> int:
        lengths = {
            field: {len(each) if each.ndim else -1 for each in _arrays(column)}
            for field, column in columns.items()
        }
        (size, *_), first = sorted(lengths[_FIELDS[0]]), _FIELDS[0]
        for field, found in lengths.items():
            if found != {size} or size < 0:
                counts = (
                    "is one value"
                    if min(found) < 0
                    else f"has {max(found, key=lambda each: each != size):,} rows"
                )
                raise MexError(
                    f"In {self._name}, {field} {counts}. "
                    f"Each field needs a row for each of the {max(size, 0):,} {first}."
                )
        return size

    def transitions(self, agent: Agent) -> Iterator[Transition]:
        return self.check.watching(self._transitions(agent), agent.spaces.observations)

    def _transitions(self, agent: Agent) -> Iterator[Transition]:
        if self._dataset is None:
            yield from self._rows(agent, self._columns, "")
            return
        for episode in self._dataset.iterate_episodes():
            columns = {field: getattr(episode, field) for field in _FIELDS if field != "next_observations"}
            columns["next_observations"] = _index(episode.observations, slice(1, None))
            columns["observations"] = _index(episode.observations, slice(-1))
            yield from self._rows(agent, columns, f"episode {episode.id}, ")

    def _rows(self, agent: Agent, columns: Columns, where: str) -> Iterator[Transition]:
        for row in range(size := self._length(columns)):
            values = [
                _index(columns[field], row) if field in columns else None for field in (*_FIELDS, *_MASKS)
            ]
            try:
                if "next_observations" not in columns:
                    # The next row has it, unless the episode ends. After a termination it has no value.
                    terminated, truncated = map(checked_flag, ("terminated", "truncated"), values[4:6])
                    if not terminated and (truncated or row + 1 == size):
                        continue
                    values[3] = _index(columns["observations"], row + (not terminated))
                transition = agent.transition(*values)
            except BadData as error:
                field = _field_at_fault(agent, values)
                if field not in columns:
                    field, row = "observations", row + 1
                raise MexError(
                    f"In {self._name}, {where}row {row:,} of {field} is bad: {str(error).rstrip('.')}."
                ) from None
            yield transition


def _field_at_fault(agent: Agent, values: list[Any]) -> str:
    observations, actions = agent.spaces.observations, agent.spaces.actions
    flag = partial(checked_flag, "")
    checks: list[Any] = [
        observations.encode_one,
        actions.encode,
        checked_reward,
        observations.encode_one,
        flag,
        flag,
    ]
    checks += [actions.forbidden] * len(_MASKS)
    for field, check, value in zip((*_FIELDS, *_MASKS), checks, values, strict=True):
        try:
            if value is not None and (field in _FIELDS or actions.reads_masks):
                check(value)
        except BadData:
            return field
    return "actions"  # its mask forbids it


def _arrays(column: Any) -> list[np.ndarray]:
    if not isinstance(column, dict | tuple):
        return [np.asarray(column)]
    return [
        array for part in (column.values() if isinstance(column, dict) else column) for array in _arrays(part)
    ]


def _index(column: Any, rows: int | slice) -> Any:
    if isinstance(column, dict):
        return {key: _index(part, rows) for key, part in column.items()}
    return tuple(_index(part, rows) for part in column) if isinstance(column, tuple) else column[rows]


def _npz_columns(path: Path) -> Columns:
    if not path.is_file():
        raise MexError(f"There is no file {path}. Give --data an .npz file, or a local Minari dataset.")
    if not zipfile.is_zipfile(path):
        raise MexError(f"{path} is not an .npz file. Write it with numpy.savez.")
    columns: Columns = {}
    name = ""
    try:
        with np.load(path, allow_pickle=False) as file:
            if (size := sum(each.file_size for each in file.zip.infolist())) > machine.memory() / 2:
                raise MexError(f"{path} holds {size / 2**30:,.1f} GiB, over half of this machine's memory.")
            for name in file.files:
                field, *keys = name.split("/")
                if field in _D4RL_NAMES and _D4RL_NAMES[field] not in file.files:
                    field = _D4RL_NAMES[field]
                if field in (*_FIELDS, *_MASKS):
                    _insert(columns, [field, *keys], file[name])
            optional = ["next_observations"] if _D4RL_NAMES.keys() & file.files else []
            if lacking := [field for field in _FIELDS if field not in (*columns, *optional)]:
                found = ", ".join(file.files) or "nothing"
                raise MexError(
                    f"{path} has no {lacking[0]}. It needs {', '.join(_FIELDS)}; and it has {found}."
                )
    except MexError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the zip reader or in NumPy's
        if "allow_pickle" in str(error):
            raise MexError(
                f"In {path}, {name} holds Python objects, which are never unpickled. Save arrays of numbers, "
                f"and each part of a Dict or Tuple under a name such as {name}/KEY."
            ) from None
        raise MexError(f"Cannot read {name or 'the arrays'} in {path}: {error}.") from error
    return {field: _with_tuples(column) for field, column in columns.items()}


def _insert(tree: Columns, keys: list[str], array: np.ndarray) -> None:
    for key in keys[:-1]:
        tree = tree.setdefault(key, {})
    tree[keys[-1]] = array


def _with_tuples(column: Any) -> Any:
    """The parts of a Tuple are named 0, 1 and so on."""
    if not isinstance(column, dict):
        return column
    parts, places = {key: _with_tuples(part) for key, part in column.items()}, [*map(str, range(len(column)))]
    return tuple(parts[place] for place in places) if parts.keys() == set(places) else parts


def _minari_dataset(name: str) -> Any:
    try:
        import minari
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage import get_dataset_path
    except ImportError:
        raise MexError(
            f'{name} is no .npz file. If it is a Minari dataset, run: pip install "minari[hdf5]"'
        ) from None
    folder = Path(name) if Path(name).is_dir() else get_dataset_path(name)
    if not (found := [each for each in (folder / "data", folder) if (each / "metadata.json").is_file()]):
        raise MexError(
            f"There is no file or local Minari dataset {name}. To fetch one, run: minari download ID"
        )
    try:
        # Without them Minari would make the env that the dataset names, and so run its code.
        if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(found[0]).keys():
            raise ValueError("it does not state its spaces")
        return minari.MinariDataset(found[0])
    except Exception as error:
        raise MexError(f"Cannot read the Minari dataset {name}: {error}.") from error

"""figures.csv: the numbers that the env's `info` and the user's callbacks give, with a column for each."""

import re
import warnings
from collections.abc import Collection
from pathlib import Path

from mex_torch.run.logs.csv_file import plain
from mex_torch.run.logs.episode_log import EpisodeLog, Table
from mex_torch.settings.text import printable

# A name is the figure's tag in TensorBoard too. Its prefix keeps it from our own, and from being a formula.
TRAINING, EVALUATION, CUSTOM = "info/", "eval_info/", "custom/"
_PREFIXES = TRAINING, EVALUATION, CUSTOM

_MOST_COLUMNS = 200
_SEPARATORS = re.compile('[,;"]')


def tagged(prefix: str, figures: dict[str, float] | None) -> dict[str, float]:
    names = (prefix + _SEPARATORS.sub("_", printable(name)).strip() for name in figures or ())
    return dict(zip(names, map(float, (figures or {}).values()), strict=True))


class FigureLog(EpisodeLog):
    """The file is made at the first figure, and gains columns as new names come."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, ("row", "step"))

    def add(self, step: int, figures: dict[str, float]) -> None:
        new = [name for name in figures if name not in self._added_columns]
        if len(new) > (room := max(0, _MOST_COLUMNS - len(self._added_columns))):
            warnings.warn(
                f"{self.path.name} keeps only the first {_MOST_COLUMNS} kinds of figure.", stacklevel=1
            )
        if new := new[:room]:
            table = self._parse(self.text, self._columns)
            taken = [name for name in table.added_columns if name.startswith(_PREFIXES)]
            for name in new:
                _place(table, name, [*taken, *new])
            self._set_text(table)
        if figures:
            self.append(step, *(figures.get(name, "") for name in self._added_columns))

    def rewind(self, count: int, saved_copy: bytes, and_until_step: int = -1) -> None:
        if count or saved_copy or self.path.exists():
            super().rewind(count, saved_copy, and_until_step)

    def _holds_numbers(self, added_column: str) -> bool:
        return plain(added_column).startswith(_PREFIXES)

    def _restore(self, table: Table, saved: Table) -> None:
        super()._restore(table, saved)
        for source, name in enumerate(saved.added_columns):
            if self._holds_numbers(name):
                place = _place(table, name, saved.added_columns)
                for row, cells in saved.added_cells.items():
                    table.cells(row)[place] = cells[source]

    def column(self, name: str) -> dict[int, float]:
        """By step."""
        table = self._parse(self._bytes(), self._columns)
        places = [at for at, each in enumerate(table.added_columns) if plain(each) == name]
        return {
            int(numbers[1]): float(cell)
            for row, numbers in sorted(table.numbers.items())
            for place in places
            if (cell := table.cells(row)[place])
        }


def _place(table: Table, name: str, others: Collection[str]) -> int:
    """The figure's column, added if need be. One that an editor has retyped gets its name back."""
    columns = table.added_columns
    if name not in columns:
        alike = (at for at, each in enumerate(columns) if plain(each) == plain(name) and each not in others)
        at = next(alike, len(columns))
        columns[at : at + 1] = [name]
    return columns.index(name)

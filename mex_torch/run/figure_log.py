"""figures.csv: the numbers that the env's `info` and the user's callbacks give, with a column for each."""

import re
import warnings
from pathlib import Path

from mex_torch import storage
from mex_torch.errors import MexError
from mex_torch.run.episode_log import EpisodeLog, Table
from mex_torch.settings.text import printable

# A name is the figure's tag in TensorBoard too. Its prefix keeps it from our own, and from being a formula.
TRAINING, EVALUATION, CUSTOM = "info/", "eval_info/", "custom/"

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
            table = self._parse(self._bytes(), self._columns)
            table.added_columns.extend(new)
            with storage.replacing(self.path) as file:
                file.write(self._rebuilt(table, self.rows, b""))
        if figures:
            self.append(step, *(figures.get(name, "") for name in self._added_columns))

    def rewind(self, count: int, saved_copy: bytes, and_until_step: int = -1) -> None:
        if count or self.path.exists():
            super().rewind(count, saved_copy, and_until_step)

    def _restore(self, table: Table, saved: Table) -> None:
        super()._restore(table, saved)
        for source, name in enumerate(saved.added_columns):
            if name.startswith((TRAINING, EVALUATION, CUSTOM)):
                table.added_columns.extend({name} - set(table.added_columns))
                place = table.added_columns.index(name)
                for row, cells in saved.added_cells.items():
                    table.cells(row)[place] = cells[source]

    def column(self, name: str) -> dict[int, float]:
        """By step."""
        table = self._parse(self._bytes(), self._columns)
        names = [each.lower() for each in table.added_columns]  # an editor may have capitalised them
        if name not in names:
            return {}
        place = names.index(name)
        cells = (
            (numbers[1], table.cells(row)[place].strip()) for row, numbers in sorted(table.numbers.items())
        )
        try:
            return {int(step): float(cell.replace(",", ".")) for step, cell in cells if cell}
        except ValueError:
            raise MexError(f"The column {name} of {self.path} is not plain numbers. Correct it.") from None

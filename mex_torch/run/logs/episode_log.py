"""The CSV logs: a numbered row for each episode or evaluation, in a file that people open and save again."""

import csv
import io
import itertools
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mex_torch import storage
from mex_torch.errors import MexError
from mex_torch.run.logs import csv_file
from mex_torch.run.logs.log_writer import LogWriter

_COUNTS = ("episode", "evaluation", "row", "step", "length", "cut_short")
_NO_VALUE = ("", "na", "n/a", "nan")  # as R and pandas may write an empty cell
_PANDAS_INDEX = re.compile(r"(Unnamed: \d+)?")


class Table(NamedTuple):
    """Rows are by episode. The user may have added columns, such as one of notes."""

    numbers: dict[int, list[float]]
    added_columns: list[str]
    added_cells: dict[int, list[str]]

    def cells(self, episode: int) -> list[str]:
        """One for each added column."""
        cells = self.added_cells.setdefault(episode, [])
        cells += [""] * (len(self.added_columns) - len(cells))
        return cells


class EpisodeLog(LogWriter):
    """A CSV file that can be cut back to a checkpoint. The first of `columns` numbers the rows, from 1.

    The run has its own copy of the text, so it depends on neither writing nor reading the file.
    """

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        super().__init__(path)
        self._columns = list(columns)
        self.rows = 0
        self.text = bytearray()
        self._added_columns: list[str] = []  # such as the user's
        self._written = 0  # how much of the text the file held, when it had that stamp
        self._stamp: storage.Stamp | None = None

    def append(self, *cells: object) -> None:
        self.rows += 1
        padding = [""] * (len(self._columns) + len(self._added_columns) - 1 - len(cells))
        self.text += ",".join(map(str, [self.rows, *cells, *padding])).encode() + b"\n"
        self.catch_up()

    def _write(self, durably: bool) -> None:
        if not self.text:
            return
        if self._stamp is None or self._stamp != storage.stamp(self.path):
            self._take_in_file()
        if durably or self._written < len(self.text):
            with self.path.open("ab") as file:
                file.write(self.text[self._written :])
                if durably:
                    storage.sync(file)
        self._written, self._stamp = len(self.text), storage.stamp(self.path)

    def _take_in_file(self) -> None:
        """It is not as the run left it. Someone may have saved it in another form, and with notes."""
        data = self._bytes()
        if not self.text.startswith(data) or self.path.is_symlink():
            table = self._parse(data, self._columns)
            self._restore(table, self._parse(self.text, self._columns))
            self._set_text(table)
            with storage.replacing(self.path) as file:
                file.write(data := bytes(self.text))
        self._written = len(data)

    def last_step(self) -> int:
        numbers = self._parse(self.text, self._columns).numbers
        return int(numbers[self.rows][1]) if self.rows else -1

    def own_rows(self) -> np.ndarray:
        """[rows, columns], from the run's own copy."""
        columns = range(len(self._columns))
        if not self.rows:
            return np.zeros((0, len(columns)))
        text = io.StringIO(self.text.decode())
        return np.loadtxt(
            text, delimiter=",", quotechar='"', comments=None, skiprows=1, usecols=columns, ndmin=2
        )

    def read(self, columns: Sequence[str], at_least: int) -> np.ndarray:
        """[episodes, columns], in the order of play."""
        numbers = self._parse(self._bytes(), columns).numbers
        count = max(at_least, len(numbers))
        self._require(numbers, count, "Resume the run to restore them, or restore the file from a copy.")
        return np.array([numbers[episode] for episode in range(1, count + 1)]).reshape(-1, len(columns))

    def rewind(self, count: int, saved_copy: bytes, and_until_step: int = -1) -> None:
        """Leaves the first `count` rows, in order. The saved copy restores any lost or rounded ones.

        Rows that follow those stay too, as far as `and_until_step`. The file is changed by `catch_up`.
        """
        try:
            data = self._bytes()
        except MexError:
            if count and not saved_copy:
                raise
            data = saved_copy
        self.rows, self._stamp = count, None
        is_untouched = data == saved_copy and data.startswith((",".join(self._columns) + "\n").encode())
        if is_untouched and data.endswith(b"\n") and data.count(b"\n") == count + 1:
            self.text = bytearray(data)
            return
        table = self._parse(data, self._columns)
        with suppress(MexError):  # earlier releases saved the file as it was, perhaps edited
            self._restore(table, self._parse(saved_copy, self._columns))
        while (row := table.numbers.get(self.rows + 1)) and row[1] <= and_until_step:
            self.rows += 1
        self._require(table.numbers, self.rows, "Restore the file from a copy.")
        self._set_text(table)

    def _set_text(self, table: Table) -> None:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow([*self._columns, *table.added_columns])
        for episode in range(1, self.rows + 1):
            named = zip(self._columns, table.numbers[episode], strict=True)
            cells = [int(value) if name in _COUNTS else value for name, value in named]
            writer.writerow([*cells, *table.cells(episode)])
        self.text, self._added_columns = bytearray(text.getvalue().encode()), table.added_columns
        self._stamp = None

    def _holds_numbers(self, added_column: str) -> bool:
        return False

    def _restore(self, table: Table, saved: Table) -> None:
        table.numbers.update(saved.numbers)

    def _require(self, numbers: dict[int, list[float]], count: int, fix: str) -> None:
        if missing := next((each for each in range(1, count + 1) if each not in numbers), None):
            raise MexError(f"{self.path} is missing rows, from that of {self._columns[0]} {missing:,}. {fix}")

    def _bytes(self) -> bytes:
        try:
            return self.path.read_bytes()
        except FileNotFoundError:
            return b""
        except OSError as error:
            raise MexError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _parse(self, data: bytes | bytearray, columns: Sequence[str]) -> Table:
        sheet = csv_file.parse(bytes(data), self.path, self._columns)
        names, lines = sheet.names, sheet.lines
        if not names:
            return Table({}, [], {})
        if lacking := [name for name in (self._columns[0], *columns) if name not in names]:
            raise MexError(f"{self.path} has no column named {lacking[0]}. Put that back in its first line.")
        wanted = [(name, names.index(name)) for name in (self._columns[0], *columns)]
        index_columns = len([*itertools.takewhile(_PANDAS_INDEX.fullmatch, names)])
        names = names + [""] * (max((len(cells) for _, cells in lines), default=0) - len(names))
        added = [at for at in range(index_columns, len(names)) if at not in dict(wanted).values()]
        table = Table({}, [names[at] for at in added], {})
        numeric = [at for at in added if self._holds_numbers(names[at])]
        for line, cells in lines:
            try:
                episode, *numbers = (_number(name, cells[at], sheet) for name, at in wanted)
                cells += [""] * (len(names) - len(cells))
                for at in numeric:
                    cells[at] = (
                        "" if cells[at].strip().lower() in _NO_VALUE else repr(sheet.number(cells[at]))
                    )
            except (ValueError, IndexError):
                if line == lines[-1][0] and not sheet.is_whole:  # the run was killed while writing it
                    break
                raise MexError(
                    f"Line {line:,} of {self.path} is not a row of plain numbers. Correct or remove it."
                ) from None
            if repr(table.numbers.setdefault(int(episode), numbers)) != repr(numbers):
                raise MexError(
                    f"{self.path} has two different rows for {self._columns[0]} {int(episode):,}. Remove one."
                )
            table.added_cells[int(episode)] = [cells[at] for at in added]
        return table


def _number(column: str, cell: str, sheet: csv_file.Sheet) -> float:
    """pandas leaves a cell empty for NaN."""
    if column == "gec_ratio" and not cell.strip():
        return float("nan")
    value = sheet.number(cell)
    if (column in _COUNTS and not value.is_integer()) or (column != "gec_ratio" and math.isnan(value)):
        raise ValueError(cell)
    return value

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

_COUNTS = ("episode", "evaluation", "row", "step", "length", "cut_short")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")  # or three decimals: with tabs, nothing says which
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


class EpisodeLog:
    """A CSV file that can be cut back to a checkpoint. The first of `columns` numbers the rows, from 1."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self._columns = list(columns)
        self.rows = 0
        self._added_columns: list[str] = []  # such as the user's

    def append(self, *cells: object) -> None:
        self.rows += 1
        padding = [""] * (len(self._columns) + len(self._added_columns) - 1 - len(cells))
        with storage.writing(self.path), self.path.open("ab") as file:
            file.write(",".join(map(str, [self.rows, *cells, *padding])).encode() + b"\n")

    def saved_copy(self) -> bytes:
        """For a checkpoint. The file is made durable too."""
        if not self.path.exists():
            return b""
        with storage.writing(self.path), self.path.open("r+b") as file:
            storage.sync(file)
            return file.read()

    def read(self, columns: Sequence[str], at_least: int) -> np.ndarray:
        """[episodes, columns], in the order of play."""
        numbers = self._parse(self._bytes(), columns).numbers
        count = max(at_least, len(numbers))
        self._require(numbers, count, "Resume the run to restore them, or restore the file from a copy.")
        return np.array([numbers[episode] for episode in range(1, count + 1)]).reshape(-1, len(columns))

    def rewind(self, count: int, saved_copy: bytes, and_until_step: int = -1) -> None:
        """Leaves the first `count` rows, in order. The saved copy restores any lost or rounded ones.

        Rows that follow those stay too, as far as `and_until_step`.
        """
        self.rows = count
        header, data = (",".join(self._columns) + "\n").encode(), self._bytes()
        is_untouched = data == saved_copy and data.startswith(header)
        if is_untouched and data.endswith(b"\n") and data.count(b"\n") == count + 1:
            kept = data
        else:
            table = self._parse(data, self._columns)
            while (row := table.numbers.get(self.rows + 1)) and row[1] <= and_until_step:
                self.rows += 1
            kept = self._rebuilt(table, self.rows, saved_copy)
        if kept != data or self.path.is_symlink():
            with storage.replacing(self.path) as file:
                file.write(kept)

    def _rebuilt(self, table: Table, count: int, saved_copy: bytes) -> bytes:
        with suppress(MexError):  # the file may have been edited while the run went on
            self._restore(table, self._parse(saved_copy, self._columns))
        self._require(table.numbers, count, "Restore the file from a copy.")
        self._added_columns = table.added_columns
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow([*self._columns, *table.added_columns])
        for episode in range(1, count + 1):
            named = zip(self._columns, table.numbers[episode], strict=True)
            cells = [int(value) if name in _COUNTS else value for name, value in named]
            writer.writerow([*cells, *table.cells(episode)])
        return text.getvalue().encode()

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

    def _parse(self, data: bytes, columns: Sequence[str]) -> Table:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise MexError(f"{self.path} is not UTF-8 text. Save it as CSV UTF-8.") from None
        text = re.sub(r"\Asep=.\s*\n", "", text)  # Excel's hint
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        try:
            lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
        except csv.Error as error:
            raise MexError(f"{self.path} is not valid CSV: {error}.") from error
        if not lines:
            return Table({}, [], {})
        names = [name.strip() for name in lines[0][1]]
        names = [name.lower() if name.lower() in self._columns else name for name in names]
        if lacking := [name for name in (self._columns[0], *columns) if name not in names]:
            raise MexError(f"{self.path} has no column named {lacking[0]}. Put that back in its first line.")
        return self._table(names, lines[1:], columns, delimiter, is_whole=text.endswith(("\n", "\r")))

    def _table(
        self,
        names: list[str],
        lines: list[tuple[int, list[str]]],
        columns: Sequence[str],
        delimiter: str,
        is_whole: bool,
    ) -> Table:
        wanted = [(name, names.index(name)) for name in (self._columns[0], *columns)]
        index_columns = len([*itertools.takewhile(_PANDAS_INDEX.fullmatch, names)])
        names = names + [""] * (max((len(cells) for _, cells in lines), default=0) - len(names))
        added = [at for at in range(index_columns, len(names)) if at not in dict(wanted).values()]
        table = Table({}, [names[at] for at in added], {})
        for line, cells in lines:
            try:
                episode, *numbers = (_number(name, cells[at], delimiter) for name, at in wanted)
            except (ValueError, IndexError):
                if line == lines[-1][0] and not is_whole:  # the run was killed while writing it
                    break
                raise MexError(
                    f"Line {line:,} of {self.path} is not a row of plain numbers. Correct or remove it."
                ) from None
            if repr(table.numbers.setdefault(int(episode), numbers)) != repr(numbers):
                raise MexError(
                    f"{self.path} has two different rows for {self._columns[0]} {int(episode):,}. Remove one."
                )
            table.added_cells[int(episode)] = [cells[at] if at < len(cells) else "" for at in added]
        return table


def _number(column: str, cell: str, delimiter: str) -> float:
    """Where commas do not separate cells, they are decimal commas. pandas leaves a cell empty for NaN."""
    if column == "gec_ratio" and not cell.strip():
        return float("nan")
    if delimiter == "\t" and _THOUSANDS.fullmatch(cell.strip()):
        raise ValueError(cell)
    value = float(cell if delimiter == "," else cell.replace(",", "."))
    if (column in _COUNTS and not value.is_integer()) or (column != "gec_ratio" and math.isnan(value)):
        raise ValueError(cell)
    return value

"""Reading a CSV file as editors, spreadsheets and pandas save it. Every CSV of ours is read here."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from mex_torch.errors import MexError

_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")  # or three decimals: only semicolons say which


class Sheet(NamedTuple):
    """Its lines that are not blank."""

    names: list[str]
    lines: list[tuple[int, list[str]]]  # each with its number in the file
    delimiter: str
    is_whole: bool  # whether the last line is ended

    def number(self, cell: str) -> float:
        """A comma in a cell is a decimal comma."""
        if self.delimiter != ";" and _THOUSANDS.fullmatch(cell.strip()):
            raise ValueError(cell)
        return float(cell.replace(",", "."))


def plain(name: str) -> str:
    """A column's name, without the capitals and spaces that an editor may give it."""
    return name.lower().replace(" ", "_")


def parse(data: bytes, path: Path, columns: Collection[str]) -> Sheet:
    """The names in `columns` are recognised with capitals and spaces too."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise MexError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    text = re.sub(r"\Asep=.\s*\n", "", text)  # Excel's hint
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise MexError(f"{path} is not valid CSV: {error}.") from error
    names = [name.strip() for name in lines[0][1]] if lines else []
    names = [plain(name) if plain(name) in columns else name for name in names]
    return Sheet(names, lines[1:], delimiter, text.endswith(("\n", "\r")))

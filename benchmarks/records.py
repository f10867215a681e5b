"""docs/results.csv: a line for each run that is behind a figure."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from mex_torch.run.logs import csv_file
from mex_torch.storage import replacing


class Run(NamedTuple):
    """One seed of one cell of a table."""

    table: str
    row: str
    column: str
    seed: int

    def __str__(self) -> str:
        return f"{self.table}: {self.row}: {self.column}: seed {self.seed}"


class Record(NamedTuple):
    """What a run gave."""

    figure: float  # infinite if the run never reached its goal
    curve: list[float]  # that ends in it: regret at `regret.CURVE_POINTS`, or wins against each opponent
    cpu_seconds: int
    processor: str


Records = dict[Run, Record]


def read(path: Path) -> Records:
    if not path.exists():
        return {}
    sheet = csv_file.parse(path.read_bytes(), path, [*Run._fields, *Record._fields])
    lines = (dict(zip(sheet.names, cells, strict=False)) for _, cells in sheet.lines)
    return {
        Run(line["table"], line["row"], line["column"], int(line["seed"])): Record(
            sheet.number(line["figure"]),
            [*map(sheet.number, line["curve"].split())],
            int(line["cpu_seconds"]),
            line["processor"],
        )
        for line in lines
    }


def write(path: Path, records: Records) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*Run._fields, *Record._fields])
    for run, (figure, curve, *cost) in sorted(records.items()):
        writer.writerow([*run, f"{figure:.6g}", " ".join(f"{each:.4g}" for each in curve), *cost])
    with replacing(path) as file:
        file.write(text.getvalue().encode())

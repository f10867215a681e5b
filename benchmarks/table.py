"""What a table of docs/results.md is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

Measure = Callable[[int], float | list[float]]  # from a seed to a figure, or to a curve that ends in it
Methods = dict[str, dict[str, Any]]  # settings, by label


@dataclass(frozen=True)
class Table:
    """Each cell is measured once for each seed."""

    heading: str  # of the rows' labels. Commas divide it, and each label, into columns
    cells: dict[str, dict[str, Measure]]  # by row and column
    seeds: range = range(501, 504)  # never those that a default was chosen by
    own_seeds: dict[tuple[str, str], range] = field(default_factory=dict)  # for some cells
    beside: dict[str, dict[str, str]] = field(default_factory=dict)  # text that is not measured, likewise
    has_mean: bool = False  # a last row, over every task and seed
    is_timed: bool = False  # its runs need the machine to themselves, and get one core

    def seeds_of(self, row: str, column: str) -> range:
        return self.own_seeds.get((row, column), self.seeds)


def each(task: Measure, methods: Methods) -> dict[str, Measure]:
    return {label: partial(task, **settings) for label, settings in methods.items()}


def grid(rows: dict[str, Measure], methods: Methods) -> dict[str, dict[str, Measure]]:
    return {label: each(task, methods) for label, task in rows.items()}


def columns(names: Sequence[str], rows: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, str]]:
    """Other people's figures, for `Table.beside`."""
    return {
        row: {
            name: each if isinstance(each, str) else f"{each:,}"
            for name, each in zip(names, figures, strict=True)
        }
        for row, figures in rows.items()
    }

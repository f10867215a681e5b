"""What a table of docs/results.md is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field

FIRST_SEED = 501  # the defaults were tuned on seeds below it

Measure = Callable[[int], float | list[float]]  # from a seed to a figure, or to a curve that ends in it


@dataclass(frozen=True)
class Table:
    """Each cell is measured once for each seed."""

    heading: str  # of the rows' labels. Commas divide it, and each label, into columns
    cells: dict[str, dict[str, Measure]]  # by row and column
    seeds: int = 3
    more_seeds: dict[str, int] = field(default_factory=dict)  # for some rows, in place of `seeds`
    beside: dict[str, dict[str, str]] = field(default_factory=dict)  # text that is not measured, likewise
    is_timed: bool = False  # its runs need the machine to themselves
    on_one_core: bool = False

    def seeds_of(self, row: str) -> range:
        return range(FIRST_SEED, FIRST_SEED + self.more_seeds.get(row, self.seeds))

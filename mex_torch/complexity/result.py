"""What every measure gives."""

from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

_Witness = TypeVar("_Witness")


@dataclass(frozen=True)
class Result(Generic[_Witness]):
    """A measure's value, whether that is exact, and what shows it."""

    value: float
    kind: Literal["exact", "lower bound", "upper bound"]
    witness: _Witness = field(repr=False)

    @property
    def is_exact(self) -> bool:
        return self.kind == "exact"

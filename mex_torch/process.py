"""State that belongs to the whole process. It is borrowed for a while, by any thread, and given back."""

import gc
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

LOCK = threading.RLock()

Undo = Callable[[], object]


class Loans:
    """Changes to one piece of that state, which threads may end in any order."""

    def __init__(self) -> None:
        self._undoings: dict[object, Undo] = {}  # by loan, from the earliest

    @contextmanager
    def during(self, change: Callable[[], Undo]) -> Iterator[None]:
        """`change` returns the function that undoes it."""
        loan = object()
        with LOCK:
            self._undoings[loan] = change()
        try:
            yield
        finally:
            with LOCK:
                loans = list(self._undoings)
                undo, later = self._undoings.pop(loan), loans[loans.index(loan) + 1 :]
                if later:  # it found this change in place, and must not put that back
                    self._undoings[later[0]] = undo
                else:
                    undo()


@contextmanager
def ignoring_warnings(pattern: str) -> Iterator[None]:
    """`warnings.catch_warnings` would put back every filter, those of other threads too."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", re.compile(pattern), Warning, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For importing torch, which makes no garbage, and so many objects that collecting takes long."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # the new objects go straight to the oldest generation
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()

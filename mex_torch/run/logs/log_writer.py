"""Writing a log that may be locked, as by a spreadsheet on Windows, at no cost to the run."""

import time
from abc import ABC, abstractmethod
from pathlib import Path

from mex_torch import storage
from mex_torch.errors import MexError

_PAUSE_FACTOR = 20  # so that attempts which fail take at most a twentieth of the time


class LogWriter(ABC):
    """It keeps whatever it could not write, and tries again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failure: str | None = None  # why the disk is behind, if it is
        self._next_try = 0.0

    @abstractmethod
    def _write(self, durably: bool) -> None:
        """Brings the disk up to date. It can be repeated after failing at any point."""

    def catch_up(self, durably: bool = False) -> None:
        if (start := time.monotonic()) < self._next_try and not durably:
            return
        try:
            with storage.writing(self.path):
                self._write(durably)
            self.failure, self._next_try = None, 0.0
        except MexError as error:
            self.failure = error.reason if isinstance(error, storage.Unwritten) else str(error)
            self._next_try = start + _PAUSE_FACTOR * (time.monotonic() - start)

"""The actions that a resumed run plays again."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mex_torch import storage

# Beyond this they go to a temporary file, so that an endless episode keeps memory flat.
_BYTES_IN_MEMORY = 2**18
_TEMPORARY_FILE = Path("a temporary file")


class ActionLog:
    """Arrays of one dtype and shape."""

    def __init__(self, dtype: np.dtype) -> None:
        self._size = dtype.itemsize
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115

    def __len__(self) -> int:
        return self._file.tell() // self._size

    def append(self, action: Any) -> None:
        try:
            self._file.write(action.tobytes())
        except OSError:
            with storage.writing(_TEMPORARY_FILE):  # only now, since entering it takes as long as a step
                raise

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()

    def as_tensor(self) -> Tensor:
        with storage.writing(_TEMPORARY_FILE):
            self._file.seek(0)
        return storage.bytes_as_tensor(self._file.read())

    def close(self) -> None:
        with suppress(OSError):  # a write that failed has been reported, and would fail again here
            self._file.close()

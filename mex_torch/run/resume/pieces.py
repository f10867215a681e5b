"""A checkpoint's large arrays, in files that are named by their contents.

A piece that has not changed is not written again. New ones reach the disk before the checkpoint that names
them, and old ones go only after it, so a checkpoint on disk always has all of its pieces.
"""

import hashlib
import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mex_torch import storage
from mex_torch.errors import MexError

FOLDER = "replay"

_PIECE_BYTES = 2**20
_SPARE = re.compile(r"checkpoint-(\d+)")
_NAME = re.compile(rf"([0-9a-f]{{32}}|{_SPARE.pattern})(\.partial)?")


class Missing(MexError):
    """A piece is not there, or is not what its name says."""


def _name(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def is_piece(name: str) -> bool:
    """Or a spare checkpoint, which is kept among them."""
    return _NAME.fullmatch(name) is not None


def spare_name(steps: int) -> str:
    return f"checkpoint-{steps}"


def spares(folder: Path) -> list[Path]:
    """From the latest."""
    by_step = {int(found[1]): path for path in folder.glob("*") if (found := _SPARE.fullmatch(path.name))}
    return [by_step[step] for step in sorted(by_step, reverse=True)]


def write(folder: Path, state: Any, names: set[str]) -> Any:
    """`state`, with a reference in place of each large tensor. The pieces in use are added to `names`."""
    if isinstance(state, dict):
        return {key: write(folder, value, names) for key, value in state.items()}
    if isinstance(state, list) and state and isinstance(state[0], dict):
        return [write(folder, each, names) for each in state]
    if not isinstance(state, Tensor) or state.nbytes < _PIECE_BYTES:
        return state
    if folder.is_symlink():
        raise MexError(f"{folder} is a link, and a run stays inside its folder. Remove the link.")
    with storage.writing(folder):
        folder.mkdir(exist_ok=True)
    rows, pieces = math.ceil(_PIECE_BYTES * len(state) / state.nbytes), []
    for first in range(0, len(state) - rows + 1, rows):
        data = state[first : first + rows].contiguous().numpy().data
        pieces.append(_name(data))
        path = folder / pieces[-1]
        if path.is_symlink() or not path.is_file() or path.stat().st_size != data.nbytes:
            with storage.replacing(path) as file:
                file.write(data)
    names.update(pieces)
    return {"pieces": pieces, "rows": rows, "rest": state[rows * len(pieces) :].clone()}


def remove_unused(folder: Path, names: set[str]) -> None:
    if folder.is_dir() and not folder.is_symlink():
        for path in folder.glob("*"):
            if is_piece(path.name) and path.name not in names:
                with suppress(OSError):  # a reader has it open, and the next checkpoint removes it
                    path.unlink()


def attach(folder: Path, state: Any, names: set[str], held: dict[str, bytes] | None) -> Any:
    """Undoes `write`. A piece is read when it is used, or at once into `held` if there is one."""
    if isinstance(state, list) and state and isinstance(state[0], dict):
        return [attach(folder, each, names, held) for each in state]
    if not isinstance(state, dict):
        return state
    if "pieces" not in state:
        return {key: attach(folder, each, names, held) for key, each in state.items()}
    names.update(state["pieces"])
    for name in state["pieces"]:
        if held is not None and name in held:
            continue
        if not (is_piece(name) and (folder / name).is_file()):
            raise _missing(folder / name)
        if held is not None:
            held[name] = _read(folder, name)
    return _Stored(partial(_read, folder) if held is None else held.__getitem__, **state)


def _read(folder: Path, name: str) -> bytes:
    with suppress(FileNotFoundError):
        if _name(data := storage.patiently((folder / name).read_bytes)) == name:
            return data
    raise _missing(folder / name)


def _missing(path: Path) -> Missing:
    return Missing(
        f"{path}, which holds part of the checkpoint's replay, is missing or damaged. Restore it from a copy."
    )


class _Stored:
    """It has as much of a tensor as loading needs: a length, slices of rows, `numpy` and `tolist`."""

    def __init__(self, read: Callable[[str], bytes], pieces: list[str], rows: int, rest: Tensor) -> None:
        self._bytes_of, self._pieces, self._rows, self._rest = read, pieces, rows, rest.numpy()

    def __len__(self) -> int:
        return self._rows * len(self._pieces) + len(self._rest)

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        first, skipped = divmod(start, self._rows)
        parts = [self._read(index) for index in range(first, math.ceil(stop / self._rows))]
        return torch.from_numpy(np.concatenate(parts)[skipped : skipped + stop - start])

    def _read(self, index: int) -> np.ndarray:
        if index == len(self._pieces):
            return self._rest
        data = self._bytes_of(self._pieces[index])
        return np.frombuffer(data, self._rest.dtype).reshape(self._rows, *self._rest.shape[1:])

    def numpy(self) -> np.ndarray:
        return self[:].numpy()

    def tolist(self) -> Any:
        return self[:].tolist()

"""Files of tensors and plain data: written atomically, versioned, and read without running code."""

import os
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from mex_torch.errors import MexError

FORMAT_VERSION = 2

State = dict[str, Any]


def bytes_as_tensor(data: bytes) -> torch.Tensor:
    return torch.tensor(np.frombuffer(data, np.uint8))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file and the cause if a write fails, as on a full disk."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save hides the OSError behind a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise MexError(
            f"Could not write {path}: {cause.strerror or cause}. What was saved before is intact, "
            "so once that is fixed, a run can go on with --resume."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with writing(path):
            partial.unlink(missing_ok=True)  # in a stranger's folder it could be a link to any file
            with partial.open("xb") as file:
                yield file
                sync(file)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def write(path: Path, kind: str, state: State) -> None:
    with replacing(path) as file:
        torch.save({"format": FORMAT_VERSION, "kind": kind, "state": state}, file)


def read(path: Path, kind: str) -> tuple[int, State]:
    """Its format and state. The tensors map the file, to save memory, so copy what is to be kept."""
    if not path.is_file():
        raise MexError(f"There is no {kind} at {path}. Give the folder of a run that has saved one.")
    with blaming(path, kind):
        return _read(path, kind)


@contextmanager
def blaming(path: Path, kind: str) -> Iterator[None]:
    """If the block cannot use what was read from `path`, the file is reported as damaged."""
    try:
        yield
    except (MexError, MemoryError, torch.OutOfMemoryError):
        raise
    except PermissionError as error:
        raise MexError(f"Cannot read {path}: {error.strerror}.") from error
    # A damaged file can fail anywhere in the zip reader, the unpickler or the block.
    except Exception as error:
        raise MexError(f"{path} is damaged, or is not a mex-torch {kind}. Restore it from a copy.") from error


def _read(path: Path, kind: str) -> tuple[int, State]:
    # torch.load does not verify the checksums that torch.save writes.
    with zipfile.ZipFile(path) as archive:
        if entry := archive.testzip():
            raise zipfile.BadZipFile(f"bad checksum for {entry}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about foreign files, which are refused here anyway
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if stored["format"] > FORMAT_VERSION:
        raise MexError(
            f"{path} has format {stored['format']}, and this version reads up to {FORMAT_VERSION}. "
            "Upgrade mex-torch."
        )
    if stored["kind"] != kind:
        raise MexError(f"{path} is not a mex-torch {kind}.")
    return stored["format"], stored["state"]

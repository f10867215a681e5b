"""Files of tensors and plain data: written atomically, versioned, and read without running code."""

import os
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import torch

from mex_torch.errors import MexError

FORMAT_VERSION = 3

State = dict[str, Any]
Stamp = tuple[int, int, int]

_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.4)  # seconds, between attempts on a file that is in use
_LARGEST_READ_WHOLE = 2**26  # bytes. A larger file is mapped, to save memory
_PICKLE_START = b"\x80\x02"  # the protocol of torch.save

_Result = TypeVar("_Result")


class Unwritten(MexError):
    """A write has failed."""

    @property
    def reason(self) -> str:
        return str(self).partition(" What was saved")[0]


class InUse(Unwritten):
    """On Windows, a file cannot be written or replaced while another program has it open."""


def stamp(path: Path) -> Stamp | None:
    """It changes whenever the file does."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def patiently(action: Callable[[], _Result]) -> _Result:
    """A reader, an indexer or a virus scanner soon lets go of a file."""
    for pause in _PAUSES:
        with suppress(InUse, PermissionError):
            return action()
        time.sleep(pause)
    return action()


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
        raise (InUse if isinstance(cause, PermissionError) else Unwritten)(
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
    def attempt() -> None:
        with replacing(path) as file:
            torch.save({"format": FORMAT_VERSION, "kind": kind, "state": state}, file)

    patiently(attempt)


def read(path: Path, kind: str) -> tuple[int, State]:
    """Its format and state. The tensors may map the file, so copy what is to be kept."""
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


def _load(path: Path) -> Any:
    """All from one version of the file, though a run may replace it meanwhile."""
    while True:
        with path.open("rb") as file:
            _check_archive(file)
            if (opened := os.fstat(file.fileno())).st_size <= _LARGEST_READ_WHOLE:
                file.seek(0)
                return torch.load(file, map_location="cpu", weights_only=True)
            try:  # to map it, torch opens it again by name
                stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            except Exception:
                if os.path.samestat(opened, path.stat()):
                    raise
            if os.path.samestat(opened, path.stat()):
                return stored


def _check_archive(file: BinaryIO) -> None:
    """torch.load does not verify the checksums that torch.save writes, and warns of others' files."""
    with zipfile.ZipFile(file) as archive:
        if entry := archive.testzip():
            raise zipfile.BadZipFile(f"bad checksum for {entry}")
        (pickled,) = (name for name in archive.namelist() if name.endswith(("/data.pkl", "/constants.pkl")))
        with archive.open(pickled) as content:
            if content.read(len(_PICKLE_START)) != _PICKLE_START:
                raise zipfile.BadZipFile("another protocol")


def _read(path: Path, kind: str) -> tuple[int, State]:
    with torch.device("cpu"):  # whatever the caller's default device
        stored = patiently(lambda: _load(path))
    if stored["format"] > FORMAT_VERSION:
        raise MexError(
            f"{path} has format {stored['format']}, and this version reads up to {FORMAT_VERSION}. "
            "Upgrade mex-torch."
        )
    if stored["kind"] != kind:
        raise MexError(f"{path} is not a mex-torch {kind}.")
    return stored["format"], stored["state"]

"""Files of tensors and plain data: written atomically, versioned, and read without running code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

from mex_torch.errors import MexError

FORMAT_VERSION = 1

State = dict[str, Any]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    # torch.save reports a failed write as a RuntimeError.
    except (OSError, RuntimeError) as error:
        raise MexError(f"Could not write {path}: {error}. Any earlier copy is intact.") from error
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, kind: str, state: State) -> None:
    with replacing(path) as file:
        torch.save({"format": FORMAT_VERSION, "kind": kind, "state": state}, file)


def read(path: Path, kind: str) -> State:
    if not path.is_file():
        raise MexError(f"There is no {kind} at {path}. Give the folder of a run that has saved one.")
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    # A damaged file can fail anywhere in the zip reader or the unpickler.
    except Exception as error:
        raise MexError(f"{path} is damaged, or is not a mex-torch {kind}.") from error
    if not isinstance(stored, dict) or stored.get("kind") != kind:
        raise MexError(f"{path} is not a mex-torch {kind}.")
    if stored["format"] > FORMAT_VERSION:
        raise MexError(
            f"{path} has format {stored['format']}, and this version reads up to {FORMAT_VERSION}. "
            "Upgrade mex-torch."
        )
    return stored["state"]

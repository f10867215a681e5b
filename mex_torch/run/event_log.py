"""TensorBoard's event files, written so that a resumed run can cut them back to its checkpoint.

`SummaryWriter` cannot be cut back, and on a full disk it fails in a thread of its own.
"""

import os
import time
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from mex_torch import storage

# The suffix tells our files from any that the user writes beside them.
_NAME = "events.out.tfevents.{}.mex-torch"


def file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob(_NAME.format("*"))}


def is_ours(name: str) -> bool:
    return fnmatchcase(name, _NAME.format("*"))


def cut_back(folder: Path, sizes: dict[str, int]) -> None:
    """Drop what was logged after `sizes` were taken."""
    for name, size in file_sizes(folder).items():
        with storage.writing(folder / name):
            if name not in sizes:
                (folder / name).unlink()
            elif size > sizes[name] and not (folder / name).is_symlink():
                os.truncate(folder / name, sizes[name])


class EventLog:
    """Each start of a run gets a new file, since a TensorBoard that is open never rereads an old one."""

    def __init__(self, folder: Path, first_new_step: int) -> None:
        self._path = folder / _NAME.format(time.time_ns())
        with storage.writing(self._path):
            self._file = self._path.open("xb")
        self._records = RecordWriter(self._file)
        self._write(file_version="brain.Event:2")
        # Tells an open TensorBoard to forget what was cut. It ignores the first such mark that it meets.
        self._write(step=first_new_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, summary: Summary) -> None:
        self._write(step=step, summary=summary)

    def add_scalars(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self.add(step, Summary(value=values))

    def sync(self) -> None:
        with storage.writing(self._path):
            storage.sync(self._file)

    def close(self) -> None:
        with suppress(OSError):  # a write that failed has been reported, and would fail again here
            self._file.close()

    def _write(self, **fields: Any) -> None:
        with storage.writing(self._path):
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._file.flush()

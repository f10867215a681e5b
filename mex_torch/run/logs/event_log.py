"""TensorBoard's event files, written so that a resumed run can cut them back to its checkpoint.

`SummaryWriter` cannot be cut back, and on a full disk it fails in a thread of its own.
"""

import io
import os
import time
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from mex_torch import storage
from mex_torch.run.logs.log_writer import LogWriter
from mex_torch.storage import State

# The suffix tells our files from any that the user writes beside them.
_NAME = "events.out.tfevents.{}.mex-torch"


def file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob(_NAME.format("*"))}


def is_ours(name: str) -> bool:
    return fnmatchcase(name, _NAME.format("*")) and Path(name).name == name


class EventLog(LogWriter):
    """Each start of a run gets a new file, since a TensorBoard that is open never rereads an old one."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / _NAME.format(time.time_ns()))
        self.sizes: dict[str, int] = {}  # by name, with what is yet to be written
        self._unwritten: dict[str, bytearray] = {}  # the ends of those files
        self._is_cut_back = False

    def begin(self, first_new_step: int) -> None:
        self._add(file_version="brain.Event:2")
        # Tells an open TensorBoard to forget what was cut. It ignores the first such mark that it meets.
        self._add(step=first_new_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, summary: Summary) -> None:
        self._add(step=step, summary=summary)

    def add_scalars(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self.add(step, Summary(value=values))

    def _add(self, **fields: Any) -> None:
        RecordWriter(record := io.BytesIO()).write(Event(wall_time=time.time(), **fields).SerializeToString())
        name = self.path.name
        self._unwritten.setdefault(name, bytearray()).extend(record.getvalue())
        self.sizes[name] = self.sizes.get(name, 0) + record.tell()
        self.catch_up()

    def _write(self, durably: bool) -> None:
        if durably and self.path.name in self.sizes:
            self._unwritten.setdefault(self.path.name, bytearray())
        for name in sorted(self._unwritten, reverse=True):  # the new file first: an old one may stay locked
            path, start = self.path.with_name(name), self.sizes[name] - len(self._unwritten[name])
            if not path.is_symlink():
                with storage.writing(path), path.open("ab") as file:
                    if file.tell() > start:  # as after a write that failed part of the way through
                        file.truncate(start)
                    file.write(self._unwritten[name])
                    if durably:
                        storage.sync(file)
            del self._unwritten[name]
        if not self._is_cut_back:
            self._cut_back()

    def _cut_back(self) -> None:
        for name, size in file_sizes(self.path.parent).items():
            with storage.writing(path := self.path.with_name(name)):
                if name not in self.sizes:
                    path.unlink()
                elif size > self.sizes[name] and not path.is_symlink():
                    os.truncate(path, self.sizes[name])
        self._is_cut_back = True

    def unwritten(self) -> State:
        """For a checkpoint: by name, where it belongs in the file, and its bytes."""
        return {
            name: [self.sizes[name] - len(data), storage.bytes_as_tensor(bytes(data))]
            for name, data in self._unwritten.items()
            if data
        }

    def rewind(self, sizes: dict[str, int], unwritten: State, keeps_later: bool) -> None:
        """To when they had `sizes`, or with `keeps_later`, to those files. They are changed by `catch_up`."""
        self.sizes = {name: size for name, size in sizes.items() if is_ours(name)}
        if keeps_later:
            found = file_sizes(self.path.parent)
            self.sizes = {name: found.get(name, 0) for name in self.sizes}
        for name in self.sizes.keys() & unwritten.keys():
            start, data = unwritten[name][0], unwritten[name][1].numpy().tobytes()
            if keeps_later:
                self.sizes[name] = max(self.sizes[name], start + len(data))
            if start < self.sizes[name] <= start + len(data):
                self._unwritten[name] = bytearray(data[: self.sizes[name] - start])

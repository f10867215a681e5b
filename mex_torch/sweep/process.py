"""A worker process, as seen from the machine that it runs on."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from mex_torch import storage
from mex_torch.settings import machine, resolve
from mex_torch.sweep.plan import Given

LOG_FILE = "output.log"

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


@dataclass(frozen=True)
class News:
    """What a worker has said of one run."""

    step: int = 0
    finished: bool = False
    error: str | None = None
    warnings: Sequence[str] = ()  # the whole worker's, with its first run


@dataclass(frozen=True)
class Status:
    """Once the worker has ended, a run with neither `finished` nor `error` was cut off."""

    runs: dict[Path, News] = field(default_factory=dict)
    ending: str | None = None  # how the worker ended, if it has


class Worker(Protocol):
    """A process that trains some runs, here or on a cluster."""

    def status(self) -> Status: ...

    def stop(self) -> None:
        """Asks it to save and end."""

    def kill(self) -> None: ...


class LocalWorker:
    """Its log is in the first run's folder. `directory` is where it looks for the user's modules.

    `workers` is how many share the machine's memory, this one included.
    """

    def __init__(self, runs: dict[Path, Given], workers: int, directory: Path | None = None) -> None:
        first, given = next(iter(runs.items()))
        self._news = dict.fromkeys(runs, News())
        threads = dict.fromkeys(_THREAD_VARIABLES, str(resolve(given).threads))
        with storage.writing(first / LOG_FILE):
            first.mkdir(parents=True, exist_ok=True)
            descriptor, permit = tempfile.mkstemp(prefix="mex-torch-")
            os.close(descriptor)
            self._permit = Path(permit)  # the worker runs for as long as this file exists
            try:
                log = (first / LOG_FILE).open("ab")
            except OSError as error:  # its errors and warnings reach the sweep all the same
                warnings.warn(f"Could not write {first / LOG_FILE}: {error.strerror}.", stacklevel=1)
                log = Path(os.devnull).open("ab")  # noqa: SIM115
        with log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "mex_torch.sweep.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=directory,
                env=os.environ | threads | {machine.SHARING_VARIABLE: str(workers)},
                start_new_session=True,  # Ctrl-C is for the sweep, which then stops its workers
            )
        texts = {str(folder): resolve(given).to_toml(exclude_unset=True) for folder, given in runs.items()}
        request = {"runs": texts, "permit": permit, "parent": os.getpid()}
        self._reader = threading.Thread(target=self._converse, args=[json.dumps(request)], daemon=True)
        self._reader.start()

    def _converse(self, request: str) -> None:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError), self._process.stdin as requests:  # it may have died already
            requests.write(request.encode())
        with self._process.stdout as answers:
            for name, news in map(json.loads, answers):
                self._news[Path(name)] = replace(self._news[Path(name)], **news)

    def status(self) -> Status:
        code = self._process.poll()
        if code is None:
            return Status(dict(self._news))
        self.stop()
        self._reader.join(timeout=1)  # a process that the env forked may hold the pipe open
        return Status(
            dict(self._news), f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        )

    def stop(self) -> None:
        self._permit.unlink(missing_ok=True)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.stop()


class LocalPool:
    """Starts workers on this machine."""

    def slots(self, threads: int) -> int:
        return max(1, machine.cores() // threads)

    def start(self, runs: dict[Path, Given], workers: int) -> Worker:
        return LocalWorker(runs, workers)

    def close(self) -> None:
        pass

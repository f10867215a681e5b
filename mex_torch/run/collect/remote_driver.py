"""A driver in a subprocess of its own, so that one's death costs the others nothing.

Where Python does not fork, `multiprocessing` would run the user's script again in each subprocess. So this
starts a bare interpreter instead, and sends it what the env needs of that script.
"""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any

import cloudpickle
import gymnasium

from mex_torch import process
from mex_torch.errors import MexError
from mex_torch.run.collect.driver import Driver

_SECONDS_TO_FINISH = 10  # that a subprocess gets for a step, once the run is over
_OF_THE_SCRIPT = "__main__:"

# It moves its pipes aside before any import can print, or any env read its input.
_PROGRAM = f"""
import os, pickle, sys
requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:], sys.argv[:] = pickle.load(requests)
from {__name__} import serve_sent
serve_sent(requests, answers)
"""


class RemoteDriver:
    """Call `failure_to_start` first. It is apart so that several can start at once."""

    def __init__(self, make: Callable[[], Driver], index: int, wrappers: Sequence[str]) -> None:
        self._index, self._is_waiting = index, True
        self._payload: Callable[[], bytes] | None = None
        self._process: _Fork | subprocess.Popen[bytes]
        if _forks():
            self._process = _Fork(make)
        else:
            command = [sys.executable, "-P", "-u", "-c", _PROGRAM]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._payload = partial(_with_its_script, make, wrappers)
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        if self._payload:
            self._send((sys.path, sys.argv))

    def failure_to_start(self) -> str | None:
        try:
            if self._payload:
                self._send(self._payload())
            self.receive()
        except (Exception, SystemExit) as error:
            self.close()
            return f"making one in a subprocess failed with {type(error).__name__}: {error}"
        return None

    def send(self, method: str, *arguments: Any) -> None:
        if self._is_waiting:  # another copy failed first
            with suppress(Exception):
                self.receive()
        self._send((method, *arguments))
        self._is_waiting = True

    def _send(self, request: Any) -> None:
        with suppress(OSError):  # `receive` says that it has died
            _write(self._requests, pickle.dumps(request))

    def receive(self) -> Any:
        self._is_waiting = False
        try:
            answer = pickle.load(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise MexError(
                f"The process of the env's copy {self._index} has died, with exit code {self._wait()}. "
                "It may have crashed, or run out of memory. Go on with --resume."
            ) from None
        result, error = pickle.loads(answer)
        if error:
            raise error
        return result

    def _wait(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_SECONDS_TO_FINISH)
        return None

    def close(self) -> None:
        if self._answers.closed:
            return
        self._send(None)
        for pipe in (self._requests, self._answers):
            with suppress(OSError):
                pipe.close()
        if self._wait() is None:
            self._process.kill()
            self._wait()


def _forks() -> bool:
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon  # a daemon may not


class _Fork:
    """As much of `subprocess.Popen` as a driver needs. A fork starts at once, and pickles nothing."""

    def __init__(self, make: Callable[[], Driver]) -> None:
        (requests, self.stdin), (self.stdout, answers) = _pipe(), _pipe()

        def run() -> None:
            self.stdin.close()
            self.stdout.close()
            _serve(requests, answers, make)

        # Not a daemon, which could start no processes of its own.
        self._process = multiprocessing.get_context("fork").Process(target=run)
        with requests, answers, process.LOCK:  # if another thread held the lock, it would stay held there
            self._process.start()
        self.kill = self._process.kill

    def wait(self, seconds: float) -> int | None:
        self._process.join(seconds)
        return self._process.exitcode


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb")


def _write(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(data)
    pipe.flush()


def _with_its_script(make: Callable[[], Driver], wrappers: Sequence[str]) -> bytes:
    """Also the envs that this process has registered, and what is named as `__main__:NAME`."""
    specs, named = [], list(wrappers)
    for spec in gymnasium.registry.values():
        with suppress(Exception):  # most are of other envs
            specs.append(cloudpickle.dumps(spec))
        named += [spec.entry_point, *(each.entry_point for each in spec.additional_wrappers)]  # type: ignore[list-item]
    names = {
        each.removeprefix(_OF_THE_SCRIPT).partition("(")[0].partition(".")[0].strip()
        for each in named
        if isinstance(each, str) and each.startswith(_OF_THE_SCRIPT)
    }
    of_script = {name: each for name, each in vars(sys.modules["__main__"]).items() if name in names}
    return bytes(cloudpickle.dumps((make, specs, of_script)))


def serve_sent(requests: IO[bytes], answers: IO[bytes]) -> None:
    def make() -> Driver:
        make_driver, specs, of_script = pickle.loads(pickle.load(requests))
        vars(sys.modules["__main__"]).update(of_script)
        loaded = []
        for pickled in specs:
            with suppress(Exception):
                loaded.append(pickle.loads(pickled))
        gymnasium.registry.update({spec.id: spec for spec in loaded})  # last, since an import may register
        driver: Driver = make_driver()
        return driver

    _serve(requests, answers, make)


def _serve(requests: IO[bytes], answers: IO[bytes], make: Callable[[], Driver]) -> None:
    """It lives on after an error, and ends with the run's process."""
    # A signal to the whole process group is for the run, which saves and then closes this.
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], lambda *_: None)
    drivers: list[Driver] = []

    def answer(function: Callable[[], Any]) -> None:
        try:
            data = cloudpickle.dumps((function(), None))
        except (Exception, SystemExit) as error:
            data = cloudpickle.dumps((None, _portable(error)))
        _write(answers, pickle.dumps(data))  # wrapped, so that one which cannot be loaded is still read whole

    with suppress(EOFError, OSError), requests, answers:
        answer(lambda: drivers.append(make()))
        while drivers and (request := pickle.load(requests)):
            drivers[0].send(*request)
            answer(drivers[0].receive)
    for driver in drivers:
        driver.close()


def _portable(error: BaseException) -> BaseException:
    """A traceback cannot be pickled, and nor can every exception."""
    story = "".join(traceback.format_exception(error))
    try:
        sent: BaseException = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        sent = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, MexError):
        sent.add_note(f"In the env's subprocess:\n{story}")
    return sent

"""Where a driver runs: in this process, or in a subprocess of Gymnasium's."""

import pickle
import signal
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv

from mex_torch.envs.randomness import PrivateGlobals, seeded_globals
from mex_torch.errors import MexError
from mex_torch.run.driver import Driver

_SECONDS_TO_FINISH = 10  # that a subprocess gets for a step, once the run is over


class Host:
    """A call to the driver is sent and then received, so that several hosts can work at once."""

    def __init__(self, driver: Driver, generators: AbstractContextManager[None] | None = None) -> None:
        self._driver, self._generators = driver, generators or nullcontext()

    def send(self, method: str, *arguments: Any) -> None:
        self._request = method, arguments

    def receive(self) -> Any:
        method, arguments = self._request
        with self._generators:
            return getattr(self._driver, method)(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def close(self) -> None:
        self._driver.env.close()


def local_host(make: Callable[[], Driver], seed: int) -> Host:
    """The copy has global generators of its own, so it plays the same in any process."""
    return Host(make(), PrivateGlobals(seed))


class RemoteHost(Host):
    """Each has a vector env of one copy to itself, so that one's death costs the others nothing."""

    def __init__(self, make: Callable[[], Driver], seed: int, index: int) -> None:
        server = partial(_Server, partial(local_host, make, seed))
        with seeded_globals(seed):  # it seeds its spaces, which must not move the first copy's generators
            # Not a daemon, which could start no processes of its own.
            self._vector = AsyncVectorEnv([server], shared_memory=False, daemon=False)
        self._index, self._is_waiting = index, False

    def send(self, method: str, *arguments: Any) -> None:
        if self._is_waiting:  # another copy failed first
            with suppress(Exception):
                self.receive()
        if self._vector.processes[0].is_alive():  # otherwise `receive` says so
            with suppress(ConnectionError):
                self._vector.call_async("serve", method, *arguments)
                self._is_waiting = True

    def receive(self) -> Any:
        was_sent, self._is_waiting = self._is_waiting, False
        if not was_sent:
            raise self._death()
        try:
            ((result, error),) = self._vector.call_wait()
        except (EOFError, ConnectionError):
            raise self._death() from None
        if error:
            raise error
        return result

    def _death(self) -> MexError:
        (process,) = self._vector.processes
        process.join(_SECONDS_TO_FINISH)
        return MexError(
            f"The process of the env's copy {self._index} has died, with exit code {process.exitcode}. "
            "It may have crashed, or run out of memory. Go on with --resume."
        )

    def close(self) -> None:
        (process,) = self._vector.processes
        with suppress(Exception):
            if self._is_waiting:
                self._vector.call_wait(_SECONDS_TO_FINISH)
            if process.is_alive():
                self._vector.close()
        process.kill()
        process.join()
        self._vector.closed = True


class _Server(gymnasium.Env):
    """What the subprocess holds. It makes the real env at its first call, and lives on after an error."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, make: Callable[[], Host]) -> None:
        self._make = make
        self._host: Host | None = None

    def serve(self, method: str, *arguments: Any) -> tuple[Any, BaseException | None]:
        try:
            if self._host is None:
                # A signal to the whole process group is for the run, which saves and then closes this.
                for name in {"SIGINT", "SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
                    signal.signal(signal.Signals[name], lambda *_: None)
                self._host = self._make()
            return self._host.call(method, *arguments), None
        except (Exception, SystemExit) as error:
            return None, _portable(error)

    def close(self) -> None:
        if self._host:
            self._host.close()


def _portable(error: BaseException) -> BaseException:
    """A traceback cannot be pickled, and nor can every exception."""
    story = "".join(traceback.format_exception(error))
    try:
        sent: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        sent = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, MexError):
        sent.add_note(f"In the env's subprocess:\n{story}")
    return sent

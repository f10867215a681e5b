"""Where a driver runs. `remote_host.py` puts one in a subprocess."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mex_torch.envs.randomness import PrivateGlobals
from mex_torch.run.driver import Driver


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

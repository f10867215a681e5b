"""A function that is recorded the first time it takes each path, and replayed from then on."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from mex_torch.tape.kernels import Replay
from mex_torch.tape.recording import Tape, record

_R = TypeVar("_R")

Backend = Callable[[Tape[Any]], Replay]


class Replayer(Generic[_R]):
    def __init__(self, function: Callable[[], _R], backend: Backend) -> None:
        self._function, self._backend = function, backend
        self._tapes: dict[Hashable, Tape[_R]] = {}
        self._replays: dict[Tape[_R], Replay] = {}
        self._lent: Tape[_R] | None = None

    def __call__(self, path: Hashable) -> _R:
        """The result is good until the next call."""
        tape, self._lent = self._lent, None
        if tape is None:
            tape = self._load(path)
            if tape not in self._replays:
                self._replays[tape] = self._backend(tape)
            self._replays[tape]()
        return tape.result

    def lend(self, path: Hashable) -> Tape[_R]:
        """The next call's tape, for someone else to replay before that call."""
        self._lent = self._load(path)
        return self._lent

    def _load(self, path: Hashable) -> Tape[_R]:
        if path in self._tapes:
            self._tapes[path].refresh()
        else:
            self._tapes[path] = record(self._function)
        return self._tapes[path]

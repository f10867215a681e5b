"""A function that is recorded the first time it takes each path, and replayed from then on."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from mex_torch.tape.kernels import Replay, by_kernels
from mex_torch.tape.recording import Tape, record

_R = TypeVar("_R")

Backend = Callable[[Tape[Any]], Replay]


class Replayer(Generic[_R]):
    def __init__(self, function: Callable[[], _R], backend: Backend = by_kernels) -> None:
        self._function = function
        self.backend = backend
        self._tapes: dict[Hashable, Tape[_R]] = {}
        self._replays: dict[Tape[_R], Replay] = {}

    def __call__(self, path: Hashable) -> _R:
        """The result is good until the next call."""
        tape = self.load(path)
        if tape not in self._replays:
            self._replays[tape] = self.backend(tape)
        self._replays[tape]()
        return tape.result

    def load(self, path: Hashable) -> Tape[_R]:
        """The path's tape, with new inputs. Whoever asks must replay it."""
        if path in self._tapes:
            self._tapes[path].refresh()
        else:
            self._tapes[path] = record(self._function)
        return self._tapes[path]

    def forget(self) -> None:
        """For when a tensor that the function reads has been moved or replaced."""
        self._tapes.clear()
        self._replays.clear()

"""A function that is recorded the first time it takes each path, and replayed from then on."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from mex_torch.tape.compiling import compiled
from mex_torch.tape.kernels import Replay, by_kernels
from mex_torch.tape.recording import Tape, record

_R = TypeVar("_R")


class Loan(NamedTuple):
    """Agents that differ only in their seeds lend tapes that can be stacked, wherever `form` is the same."""

    form: Hashable
    tape: Tape[Any]


def prepare(tape: Tape[Any], compiles: bool) -> Replay:
    return compiled(tape) if compiles else by_kernels(tape)


class Replayer(Generic[_R]):
    def __init__(self, compiles: bool) -> None:
        self._compiles = compiles
        self._tapes: dict[Hashable, Tape[_R]] = {}
        self._replays: dict[Tape[_R], Replay] = {}
        self._lent: Tape[_R] | None = None

    def call(self, function: Callable[[], _R], path: Hashable | None) -> _R:
        """With no `path` it is a plain call. Otherwise the result is good until the next one."""
        if path is None:
            return function()
        tape, self._lent = self._lent, None
        if tape is None:
            tape = self._load(function, path)
            if tape not in self._replays:
                self._replays[tape] = prepare(tape, self._compiles)
            self._replays[tape]()
        return tape.result

    def lend(self, function: Callable[[], _R], path: Hashable) -> Tape[_R]:
        """The next call's tape, for someone else to replay before that call."""
        self._lent = self._load(function, path)
        return self._lent

    def _load(self, function: Callable[[], _R], path: Hashable) -> Tape[_R]:
        if path in self._tapes:
            self._tapes[path].refresh()
        else:
            self._tapes[path] = record(function)
        return self._tapes[path]

    def clear(self) -> None:
        self._tapes, self._replays = {}, {}

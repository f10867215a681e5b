"""A run's checkpoint, which others may read or copy while the run replaces it.

The pieces of the one before stay too. And `replay/` has a spare of both, so that a copy of the folder opens
whichever of `replay/` and checkpoint.pt was copied first.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TypeVar

from mex_torch import migrate, storage
from mex_torch.errors import MexError
from mex_torch.run.resume import pieces
from mex_torch.storage import State

FILE = "checkpoint.pt"
STAND_IN = "checkpoint.new.pt"  # while another program keeps `FILE` from being replaced

_KIND = "checkpoint"
_Result = TypeVar("_Result")


class Checkpoints:
    """Reads and writes those of the run in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.path, self._stand_in, self._pieces = folder / FILE, folder / STAND_IN, folder / pieces.FOLDER
        self._kept: dict[int, set[str]] = {}  # by step: the files in `replay/` of the last two

    def blaming(self) -> AbstractContextManager[None]:
        return storage.blaming(self.path, _KIND)

    def write(self, state: State) -> None:
        agent, steps, names = state["loop"]["agent"], _steps(state), set[str]()
        agent["experience"] = pieces.write(self._pieces, agent["experience"], names)
        if names:
            names.add(spare := pieces.spare_name(steps))
            with suppress(storage.InUse):  # so it is there already
                storage.write(self._pieces / spare, _KIND, state)
        self._replace(state)
        self._kept = dict(sorted((self._kept | {steps: names}).items())[-2:])
        pieces.remove_unused(self._pieces, set().union(*self._kept.values()))

    def amend(self, changes: State) -> None:
        self._replace(self._latest() | changes)

    def _replace(self, state: State) -> None:
        try:
            storage.write(self.path, _KIND, state)
        except storage.InUse:
            storage.write(self._stand_in, _KIND, state)
        else:
            with suppress(OSError):
                self._stand_in.unlink()

    def use(self, function: Callable[[State], _Result]) -> _Result:
        """`function` of the checkpoint, of a run that may be under way."""
        before = self._version()
        try:
            return function(self.read())
        except pieces.Missing:
            if self._version() == before:
                raise
        # The run has outpaced it. Holding the pieces takes more memory, but it cannot be outpaced again.
        return function(self.read(held={}))

    def read(self, held: dict[str, bytes] | None = None) -> State:
        """The pieces are read when they are used, or at once into `held`."""
        while True:
            before = self._version()
            try:
                latest = self._latest()
                try:
                    return self._with_pieces(latest, held)
                except pieces.Missing as error:
                    if self._version() == before and (spare := self._spare(_steps(latest), error, held)):
                        return spare
                    raise
            except MexError:
                if self._version() == before:
                    raise

    def _latest(self) -> State:
        paths = [self._stand_in, self.path] if self._stand_in.exists() else [self.path]
        with self.blaming():
            return max((migrate.read(path, _KIND) for path in paths), key=_steps)

    def _spare(self, wanted: int, error: MexError, held: dict[str, bytes] | None) -> State | None:
        spares, own = pieces.spares(self._pieces), self._pieces / pieces.spare_name(wanted)
        # With its own spare there, `replay/` is damaged and not just older, so no step is given up.
        for path in spares[: spares.index(own)] if own in spares else spares:
            with suppress(MexError):
                state = self._with_pieces(migrate.read(path, _KIND), held)
                if _steps(state) < wanted:
                    warnings.warn(
                        f"The checkpoint of step {_steps(state):,} is used, since that of step {wanted:,} "
                        f"is not whole: {error}",
                        stacklevel=1,
                    )
                return state
        return None

    def _with_pieces(self, state: State, held: dict[str, bytes] | None) -> State:
        with self.blaming():
            agent, names = state["loop"]["agent"], set[str]()
            agent["experience"] = pieces.attach(self._pieces, agent["experience"], names, held)
            self._kept = {_steps(state): names | {pieces.spare_name(_steps(state))}}
        return state

    def _version(self) -> list[storage.Stamp | None]:
        return [storage.stamp(self.path), storage.stamp(self._stand_in)]


def _steps(state: State) -> int:
    return int(state["loop"]["steps"])

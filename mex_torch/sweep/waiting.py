"""The runs of a sweep that have yet to start, and which of them may."""

from collections import deque
from collections.abc import Collection
from pathlib import Path

from mex_torch.run.folder import RunFolder
from mex_torch.sweep.plan import Given

Runs = dict[Path, Given]


class Queue:
    """Stacks of runs, in order, but for those whose easier task is not settled yet."""

    def __init__(self) -> None:
        self._stacks = deque[Runs]()
        self._after: dict[Path, list[Path]] = {}

    def __len__(self) -> int:
        return len(self._stacks)

    @property
    def runs(self) -> Runs:
        return {folder: given for stack in self._stacks for folder, given in stack.items()}

    def add(self, runs: Runs, stack: int, after: list[Path]) -> None:
        pairs = list(runs.items())
        self._stacks.extend(dict(pairs[first : first + stack]) for first in range(0, len(pairs), stack))
        self._after |= dict.fromkeys(runs, after)

    def put_first(self, runs: Runs) -> None:
        self._stacks.appendleft(runs)

    def take(self, running: Collection[Path]) -> Runs | None:
        """An easier task's runs always stand earlier in the queue than those that wait for them."""
        unsettled = set(running)
        for index, stack in enumerate(self._stacks):
            if unsettled.isdisjoint(self._easier(stack)):
                del self._stacks[index]
                return stack
            unsettled.update(stack)
        return None

    def is_earned(self, runs: Runs) -> bool:
        """Whether most seeds solved the easier task, if there is one."""
        summaries = [RunFolder(folder).read_summary() or {} for folder in self._easier(runs)]
        return not summaries or 2 * sum(bool(each.get("solved")) for each in summaries) > len(summaries)

    def _easier(self, runs: Runs) -> list[Path]:
        return self._after[next(iter(runs))]

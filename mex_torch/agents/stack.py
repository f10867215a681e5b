"""Agents that differ only in their seeds, with their networks' kernels run as one."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from mex_torch.agents.agent import Agent
from mex_torch.tape.kernels import Replay
from mex_torch.tape.recording import Tape
from mex_torch.tape.replayer import Loan, prepare
from mex_torch.tape.stacking import Stacker


class _Group:
    """Agents whose tensors are slices of the same stacks, until one of them joins another group."""

    def __init__(self, members: list[Agent]) -> None:
        self.members = members
        self._stacker = Stacker()
        self._replays: dict[Tape[Any], Replay] = {}  # by the first member's tape

    def replay(self, tapes: list[Tape[Any]]) -> None:
        if tapes[0] not in self._replays:
            self._replays[tapes[0]] = prepare(self._stacker.merge(tapes), self.members[0].settings.compile)
        self._replays[tapes[0]]()


class Stack:
    """An agent that lends no tape is left to do its own work."""

    def __init__(self) -> None:
        self._kinds: dict[Agent, str] = {}
        self._groups: dict[Agent, _Group] = {}

    def act(self, seen: Iterable[tuple[Agent, np.ndarray, np.ndarray | None]]) -> None:
        """Each agent's `act` must follow, with the same observation and mask."""
        self._serve([(agent, agent.lend_action(observation, mask)) for agent, observation, mask in seen])

    def learn(self, agents: list[Agent]) -> None:
        while agents := self._serve([(agent, agent.lend_update()) for agent in agents]):
            for agent in agents:
                agent.updater.update()

    def _kind(self, agent: Agent) -> str:
        """A merged tape has its first member's η, learning rate and so on."""
        if agent not in self._kinds:
            self._kinds[agent] = repr(agent.settings.model_dump(exclude={"seed", "steps"}))
        return self._kinds[agent]

    def _serve(self, loans: list[tuple[Agent, Loan | None]]) -> list[Agent]:
        """Returns those who lent."""
        alike: dict[Hashable, dict[Agent, Tape[Any]]] = defaultdict(dict)
        for agent, loan in loans:
            if loan:
                alike[loan.form, self._kind(agent)][agent] = loan.tape
        for tapes in alike.values():
            self._group(list(tapes)).replay(list(tapes.values()))
        return [agent for agent, loan in loans if loan]

    def _group(self, members: list[Agent]) -> _Group:
        group = self._groups.get(members[0])
        if (
            group is None
            or group.members != members
            or any(self._groups[each] is not group for each in members)
        ):
            group = _Group(members)
            self._groups |= dict.fromkeys(members, group)
        return group

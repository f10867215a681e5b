"""From a learned latent-state model to behaviour: planning in it, and playing the plan."""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mex_torch.controller import AT_START, MIDWAY, UNKNOWN, Controller, normalised
from mex_torch.data.alphabet import HOPED, Alphabet
from mex_torch.hypotheses import belief_planning
from mex_torch.hypotheses.belief_planning import Plan, Process
from mex_torch.hypotheses.operators import Kernel, operators_of
from mex_torch.storage import State

MAX_DEPTH = 32  # a longer task is planned this far ahead, afresh at each step
_BRANCHES_AT_FULL_POINTS = 128  # with more pairs of an action and a symbol, there are fewer points
_FEWEST_POINTS = 4


class Planner(NamedTuple):
    alphabet: Alphabet
    horizon: int
    discount: float

    @property
    def depth(self) -> int:
        return min(self.horizon, MAX_DEPTH)

    @property
    def _recedes(self) -> bool:
        return self.horizon > MAX_DEPTH

    def process(self, kernel: Kernel, hopes: bool) -> Process:
        """Without `hopes`, only rewards that have been seen can be paid."""
        # With no discount, a plan whose horizon recedes could put a reward off for ever.
        discount = min(self.discount, 1 - 2 / MAX_DEPTH if self._recedes else 1)
        chances, counts = kernel.reward, self.alphabet.starts[1 : len(self.alphabet)]
        if not hopes:
            chances = chances.index_fill(-1, torch.tensor(HOPED), 0)
            chances = chances / chances.sum(dim=-1, keepdim=True)
        return Process(
            starts=kernel.starts[:, AT_START, 1:],
            start_chances=counts / counts.sum(),
            operators=discount * operators_of(kernel)[:, :, 1:],
            rewards=chances @ self.alphabet.rewards(),
            allowed=self.alphabet.allowed()[1:],
        )

    def plan(self, process: Process, points: int, generator: torch.Generator) -> Plan:
        affordable = points * _BRANCHES_AT_FULL_POINTS // process.allowed.numel()
        points = max(_FEWEST_POINTS, min(points, affordable))
        layers = belief_planning.reachable_points(process, self.depth, points, generator)
        if self._recedes:
            layers = belief_planning.pooled(layers, generator)
        return belief_planning.plan(process, layers)

    @torch.no_grad()
    def controller(self, kernel: Kernel, graph: Plan, member: int) -> Controller:
        starts, operators = kernel.starts[member].clone(), operators_of(kernel.of(member))[0].clone()
        # No start has been learned for an observation that has only been met midway.
        never_first = self.alphabet.starts[: len(self.alphabet)] == 0
        starts[AT_START, never_first] = normalised(starts.mean(dim=(0, 1)) @ operators.sum(dim=0))[
            never_first
        ]
        # An observation that was never met says nothing. It takes the place of the end, which none follows.
        starts[:, UNKNOWN], operators[:, UNKNOWN] = starts[:, 1:].mean(dim=1), operators[:, 1:].sum(dim=1)
        alphas = graph.alphas[:1] if self._recedes else graph.alphas
        most = max(alpha.shape[1] for alpha in alphas)
        padded = [alpha[member, torch.arange(most) % alpha.shape[1]] for alpha in alphas]
        return Controller(dict(self.alphabet.symbol_of), starts, operators, torch.stack(padded))


class Episode:
    """The latest steps of the episode under way. Any controller can take over, by filtering them."""

    def __init__(self, length: int) -> None:
        self.step = 0
        self._history: deque[tuple[int, int]] = deque(maxlen=length)

    def restart(self) -> None:
        self.step = 0
        self._history.clear()

    def add(self, symbol: int, action: int) -> None:
        self.step += 1
        self._history.append((symbol, action))

    def action_values(self, controller: Controller, record: np.ndarray) -> Tensor:
        """[actions], once `record` is observed."""
        known = len(controller.symbol_of)
        symbols = [symbol if symbol <= known else UNKNOWN for symbol, _ in self._history]
        symbols.append(int(controller.symbols(record)))
        state = controller.starts[AT_START if self.step == len(self._history) else MIDWAY, symbols[:1]]
        for (_, action), symbol in zip(self._history, symbols[1:], strict=True):
            state = controller.filter(state, action, symbol)
        return controller.action_values(state, torch.tensor([self.step]))[0]

    def state_dict(self) -> State:
        return {"step": self.step, "history": list(self._history)}

    def load_state_dict(self, state: State) -> None:
        self.step = state["step"]
        self._history = deque(state["history"], self._history.maxlen)

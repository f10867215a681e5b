"""From a learned latent-state model to behaviour: planning in it, and playing the plan."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mex_torch.data.replay import Transition
from mex_torch.hypotheses.latent import belief_planning
from mex_torch.hypotheses.latent.alphabet import Alphabet
from mex_torch.hypotheses.latent.belief_planning import Plan, Process
from mex_torch.hypotheses.latent.controller import AT_START, MIDWAY, UNKNOWN, Controller, normalised
from mex_torch.hypotheses.latent.operators import Kernel, operators_of
from mex_torch.saving import Saved
from mex_torch.settings import Settings

_BRANCHES_AT_FULL_POINTS = 128  # with more pairs of an action and a symbol, there are fewer points
_FEWEST_POINTS = 4
_MOST_LAYERS = 32  # in a plan of more steps, all steps share one set of beliefs
_ENOUGH_STARTS = 4  # episodes that must begin with an observation before its start state is trusted


class Planner(NamedTuple):
    """Turns a model into a planning problem, a plan and a controller."""

    alphabet: Alphabet
    horizon: int
    config: Settings

    @property
    def depth(self) -> int:
        return min(self.horizon, self.config.latent_depth)

    @property
    def _recedes(self) -> bool:
        return self.horizon > self.config.latent_depth

    def process(self, kernel: Kernel, bonus: Tensor | float) -> Process:
        """`bonus`, [members, actions, size], is added to the rewards."""
        # With no discount, a plan whose horizon recedes could put a reward off for ever.
        discount = min(self.config.discount, 1 - 2 / self.config.latent_depth if self._recedes else 1)
        counts = self.alphabet.starts[1 : len(self.alphabet)]
        return Process(
            starts=kernel.starts[:, AT_START, 1:],
            start_chances=counts / counts.sum(),
            operators=discount * operators_of(kernel)[:, :, 1:],
            rewards=kernel.reward @ self.alphabet.rewards(self.horizon)[0] + bonus,
            allowed=self.alphabet.allowed()[1:],
        )

    def plan(self, process: Process, points: int, generator: torch.Generator) -> Plan:
        affordable = points * _BRANCHES_AT_FULL_POINTS // process.allowed.numel()
        points = max(_FEWEST_POINTS, min(points, affordable))
        layers = belief_planning.reachable_points(process, min(self.depth, _MOST_LAYERS), points, generator)
        if self.depth > _MOST_LAYERS:
            layers = [belief_planning.pooled(layers, generator)] * self.depth
        return belief_planning.plan(process, layers)

    @torch.no_grad()
    def controller(self, kernel: Kernel, graph: Plan, member: int) -> Controller:
        starts, operators = kernel.starts[member].clone(), operators_of(kernel.of(member))[0].clone()
        # Where an observation has seldom come first, its start is a guess. Take it as met midway.
        counts = self.alphabet.starts[: len(self.alphabet)]
        if counts[1:].min() < _ENOUGH_STARTS:
            state, by_symbol = counts @ starts[AT_START], operators.mean(dim=0)
            for _ in range(min(self.depth, _MOST_LAYERS) // 2):
                state = normalised(state + state @ by_symbol[1:].sum(dim=0))
            doubt = (1 - counts / _ENOUGH_STARTS).clamp(min=0)
            starts[AT_START].lerp_(normalised(state @ by_symbol), doubt[:, None])
        # An observation that was never met says nothing. It takes the place of the end, which none follows.
        starts[:, UNKNOWN], operators[:, UNKNOWN] = starts[:, 1:].mean(dim=1), operators[:, 1:].sum(dim=1)
        alphas = graph.alphas[:1] if self._recedes else graph.alphas
        most = max(alpha.shape[1] for alpha in alphas)
        padded = [alpha[member, torch.arange(most) % alpha.shape[1]] for alpha in alphas]
        return Controller(dict(self.alphabet.symbol_of), starts, operators, torch.stack(padded))


class EpisodeLengths(Saved):
    """How long episodes are, which sets the horizon of a plan."""

    saved = ("_longest", "_longest_cut", "_shortest")

    def __init__(self, time_limit: int | None) -> None:
        self._time_limit = time_limit
        self._longest = self._longest_cut = 0
        self._shortest = math.inf

    @property
    def horizon(self) -> int:
        """If the agent can end episodes itself, a plan for the longest so far would never find a longer."""
        is_limit = self._longest in (self._shortest, self._longest_cut)
        return self._time_limit or max(1, self._longest * (1 if is_limit else 2))

    def add(self, transition: Transition, steps: int) -> None:
        """`steps` is the length of its episode so far."""
        self._longest = max(self._longest, steps)
        if transition.is_last:
            self._shortest = min(self._shortest, steps)
        if transition.truncated:
            self._longest_cut = max(self._longest_cut, steps)


def action_values(controller: Controller, history: list[list[int]], record: np.ndarray, step: int) -> Tensor:
    """[actions]. From `history`, the latest symbols and actions, any controller can take over."""
    known = len(controller.symbol_of)
    symbols = [symbol if symbol <= known else UNKNOWN for symbol, _ in history]
    symbols.append(int(controller.symbols(record)))
    state = controller.starts[AT_START if step == len(history) else MIDWAY, symbols[:1]]
    for (_, action), symbol in zip(history, symbols[1:], strict=True):
        state = controller.filter(state, action, symbol)
    return controller.action_values(state, torch.tensor([step]))[0]

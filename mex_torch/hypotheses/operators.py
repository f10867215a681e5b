"""Learned models of a partially observable task, and the likelihood of trajectories under them.

States are row vectors. An action draws a reward, then moves the state and emits a symbol.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from mex_torch.controller import normalised
from mex_torch.data.alphabet import END, HOPED, MAX_REWARDS
from mex_torch.networks import Network

# Adam moves a weight by about the learning rate, which suits networks. Logits must move much further.
_GAIN, _SIGNED_GAIN = 50.0, 10.0
_MAX_LOGIT = 8.0  # so that nothing is ever ruled out for good
_HINT = 3.0
_UNSEEN = -3.0  # the first logit of the end, and of a reward that has never been seen
_FLOOR = 1e-5

# Likelihood has many local maxima, and few data support few states. So each restart has a share of the
# states, and starts from a guess at the structure: that states last, that they follow a clock, or that each
# shows an observation of its own.
_STICKY, _CLOCKED, _SHOWN = "sticky", "clocked", "shown"
_GUESSES = [
    (8, {_STICKY}),
    (6, {_STICKY, _SHOWN}),
    (4, {_STICKY}),
    (3, {_SHOWN}),
    (2, {_SHOWN}),
    (2, {_CLOCKED}),
    (1, {_SHOWN}),
    (1, {_CLOCKED}),
]
RESTARTS = len(_GUESSES)


class Trajectories(NamedTuple):
    place: Tensor  # [batch]: `AT_START` or `MIDWAY`
    symbol: Tensor  # [steps + 1, batch]
    action: Tensor  # [steps, batch]
    reward: Tensor  # [steps, batch]: its number


class Kernel(NamedTuple):
    """Each field has a leading axis of members."""

    starts: Tensor  # [2, symbols, size]
    reward: Tensor  # [actions, size, rewards]
    transition: Tensor  # [actions, size, next size]
    emission: Tensor  # [actions, next size, symbols]
    signed: Tensor | None  # [actions, symbols, size, next size]: a PSR's operators

    def of(self, member: int) -> "Kernel":
        return Kernel._make(part if part is None else part[member : member + 1] for part in self)


class LatentStates(Network):
    """Stacked POMDPs."""

    def __init__(self, members: int, size: int, actions: int, symbols: int) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.zeros(members, 2, symbols, size))
        self.reward = nn.Parameter(torch.zeros(members, actions, size, 1 + MAX_REWARDS))
        self.transition = nn.Parameter(torch.zeros(members, actions, size, size))
        # What a state shows is most often the same after any action, so that part learns from all of them.
        self.emission = nn.Parameter(torch.zeros(members, 1, size, symbols))
        self.action_emission = nn.Parameter(torch.zeros(members, actions, size, symbols))
        self.weights = list(self.parameters())
        sizes = torch.tensor([math.ceil(size / _GUESSES[member % RESTARTS][0]) for member in range(members)])
        self._unused = torch.where(torch.arange(size) < sizes[:, None], 0, -math.inf)

    @torch.no_grad()
    def initialise(self, horizon: int, symbols: int, generator: torch.Generator) -> None:
        for weights in (self.start, self.transition, self.emission):
            weights.normal_(0, 1, generator=generator)
        self.reward[..., HOPED] = self.emission[..., END] = _UNSEEN
        for member, unused in enumerate(self._unused):
            guess, state = _GUESSES[member % RESTARTS][1], torch.arange(len(unused))
            size = int((unused == 0).sum())
            stage = state * horizon // size
            if _CLOCKED in guess and 2 * horizon <= size:
                self.start[member, 0] += 2 * _HINT * (stage == 0)
                self.transition[member] += 2 * _HINT * ((stage[:, None] + 1) % horizon == stage)
            if _STICKY in guess:
                self.transition[member] += _HINT * torch.eye(len(state))
            if _SHOWN in guess:
                shown = 1 + state % (symbols - 1)
                self.emission[member, 0, state, shown] += _HINT
                self.start[member, :, shown, state] += _HINT
        for weights in self.weights:
            weights.div_(_GAIN)
        self.keep_in_bounds()

    @torch.no_grad()
    def keep_in_bounds(self) -> None:
        for weights in (self.start, self.reward, self.transition, self.emission, self.action_emission):
            weights.clamp_(-_MAX_LOGIT / _GAIN, _MAX_LOGIT / _GAIN)

    def forward(self, symbols: int, rewards: int, members: slice = slice(None)) -> Kernel:
        """Over the `symbols` and `rewards` that are in use so far."""
        emission = self.emission[members, ..., :symbols] + self.action_emission[members, ..., :symbols]
        unused = self._unused[members, None, None]
        return Kernel(
            starts=unused.add(self.start[members, :, :symbols], alpha=_GAIN).softmax(dim=-1),
            reward=(_GAIN * self.reward[members, ..., :rewards]).softmax(dim=-1),
            transition=unused.add(self.transition[members], alpha=_GAIN).softmax(dim=-1),
            emission=(_GAIN * emission).softmax(dim=-1),
            signed=None,
        )


class SignedOperators(LatentStates):
    """Stacked PSRs: `M(a,o) = P(a,o) ∘ (1 + S(a,o) − Σ P∘S)`, for a POMDP's operators P and any S.

    The sum runs over symbols and next states, so probabilities add up to 1 from any state. Since P is
    positive, every set of operators with that property has such a form, signed ones included.
    """

    def __init__(self, members: int, size: int, actions: int, symbols: int) -> None:
        super().__init__(members, size, actions, symbols)
        self.deviation = nn.Parameter(torch.zeros(members, actions, symbols, size, size))
        self.weights = list(self.parameters())

    def forward(self, symbols: int, rewards: int, members: slice = slice(None)) -> Kernel:
        kernel = super().forward(symbols, rewards, members)
        positive = operators_of(kernel)
        shifted = positive * self.deviation[members, :, :symbols]
        mean = shifted.sum(dim=(2, 4), keepdim=True)
        return kernel._replace(
            signed=torch.add(positive * (1 - _SIGNED_GAIN * mean), shifted, alpha=_SIGNED_GAIN)
        )


def operators_of(kernel: Kernel) -> Tensor:
    """[members, actions, symbols, size, next size]."""
    if kernel.signed is not None:
        return kernel.signed
    return kernel.transition[:, :, None] * kernel.emission.transpose(2, 3)[:, :, :, None]


def negative_log_likelihood(kernel: Kernel, data: Trajectories) -> Tensor:
    """[members, steps, batch]: of each reward and next symbol, given those before."""
    if kernel.signed is not None:
        return _signed_loss(kernel, kernel.signed, data)
    actions = kernel.transition.shape[1]
    paid = _pick(kernel.reward, data.action, data.reward)
    gates = paid[:, :, :, None] * one_hot(data.action, actions)[..., None]
    shown = _pick(kernel.emission, data.action, data.symbol[1:])
    transition = kernel.transition.flatten(1, 2)
    belief, chances = kernel.starts[:, data.place, data.symbol[0]], []
    for gate, emitted in zip(gates.unbind(dim=1), shown.unbind(dim=1), strict=True):
        belief = torch.bmm((belief[:, :, None] * gate).flatten(2), transition) * emitted
        chances.append(belief.sum(dim=2, keepdim=True))
        belief = belief / chances[-1]
    return -torch.stack(chances, dim=1)[..., 0].log()


def _signed_loss(kernel: Kernel, operators: Tensor, data: Trajectories) -> Tensor:
    """Signed operators can predict below zero. So chances are floored and renormalised, and what falls
    below zero, for any action, is added to the loss."""
    actions, symbols = operators.shape[1:3]
    paid = _pick(kernel.reward, data.action, data.reward)
    taken = operators.flatten(1, 2).index_select(1, (data.action * symbols + data.symbol[1:])[:-1].flatten())
    states = [kernel.starts[:, data.place, data.symbol[0]]]
    steps = taken.unflatten(1, data.action[:-1].shape).unbind(dim=1)
    for weight, operator in zip(paid.unbind(dim=1), steps, strict=False):
        states.append(normalised(((states[-1] * weight)[..., None] * operator).sum(dim=2)))

    joint = kernel.reward[..., None] * operators.sum(dim=4).transpose(2, 3)[:, :, :, None]
    predicted = torch.stack(states, dim=1).flatten(1, 2) @ joint.transpose(1, 2).flatten(2)
    negativity = predicted.clamp(max=0).sum(dim=2) / -actions
    rows = torch.arange(data.action.numel())
    chances = valid_chances(predicted.unflatten(2, (actions, -1))[:, rows, data.action.flatten()])
    outcome = (data.reward * symbols + data.symbol[1:]).flatten()
    return (negativity - chances[:, rows, outcome].log()).unflatten(1, data.action.shape)


def valid_chances(predicted: Tensor) -> Tensor:
    """A distribution over the last axis. The floor is smooth, so a negative chance still has a gradient."""
    root = (predicted.square() + _FLOOR**2).sqrt()
    floored = predicted.clamp(min=0) + _FLOOR**2 / (2 * (root + predicted.abs()))
    return floored / floored.sum(dim=-1, keepdim=True)


def _pick(table: Tensor, action: Tensor, outcome: Tensor) -> Tensor:
    """[members, actions, size, outcomes] → [members, steps, batch, size]."""
    rows = table.transpose(2, 3).flatten(1, 2)
    return rows.index_select(1, (action * table.shape[3] + outcome).flatten()).unflatten(1, action.shape)

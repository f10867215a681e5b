"""Learned models of a partially observable task, and the likelihood of trajectories under them.

States are row vectors. An action draws a reward, then moves the state and emits a symbol.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from mex_torch.hypotheses.latent.alphabet import END, MAX_REWARDS
from mex_torch.hypotheses.latent.controller import AT_START, normalised
from mex_torch.networks import Network

_LEAST_CHANCE = 1e-6  # so that nothing is ever ruled out for good
_FLOOR = 1e-5
_GAIN, _SIGNED_GAIN = 40.0, 10.0  # on the parameters, which must move further than a network's
_SIGNED_PRIOR = 5.0  # its weight
_HINT, _UNSEEN = 3.0, -3.0  # logits of a new model: for its guesses, and for ending or a reward not yet seen
_HINT_CHANCES = (0.75, 0.75, 0.25)


class Outline(NamedTuple):
    """What has been seen of a task so far."""

    horizon: int
    symbols: int
    rewards: int


class Trajectories(NamedTuple):
    """Stretches of episodes, as numbers from the alphabet."""

    place: Tensor  # [batch]: `AT_START` or `MIDWAY`
    symbol: Tensor  # [steps + 1, batch]
    action: Tensor  # [steps, batch]
    reward: Tensor  # [steps, batch]: its number


class Kernel(NamedTuple):
    """The probabilities of stacked models. Each field has a leading axis of members."""

    starts: Tensor  # [2, symbols, size]
    reward: Tensor  # [actions, size, rewards]
    transition: Tensor  # [actions, size, next size]
    emission: Tensor  # [actions, next size, symbols]
    signed: Tensor | None  # [actions, symbols, size, next size]: a PSR's operators

    @property
    def entries_per_step(self) -> int:
        """About how many numbers a member's likelihood holds for each step of data."""
        _, actions, size, symbols = self.emission.shape
        return actions * size if self.signed is None else size**2 + actions * symbols * self.reward.shape[-1]

    def of(self, member: int) -> "Kernel":
        return Kernel._make(part if part is None else part[member : member + 1] for part in self)


class LatentStates(Network):
    """Stacked POMDPs."""

    sizes: Tensor  # [members]: how many of its states each uses

    def __init__(self, members: int, size: int, actions: int, symbols: int) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.zeros(members, 2, symbols, size))
        self.reward = nn.Parameter(torch.zeros(members, actions, size, MAX_REWARDS))
        self.transition = nn.Parameter(torch.zeros(members, actions, size, size))
        # What a state shows is most often the same after any action, so that part learns from all of them.
        self.emission = nn.Parameter(torch.zeros(members, 1, size, symbols))
        self.action_emission = nn.Parameter(torch.zeros(members, actions, size, symbols))
        self.weights = list(self.parameters())
        self.size, self.actions = size, actions
        self.register_buffer("sizes", torch.full((members,), size))

    @torch.no_grad()
    def initialise(self, member: int, size: int, outline: Outline, generator: torch.Generator) -> None:
        """With `size` states, and random guesses at their structure: that each shows one observation, that
        some part of them lasts, and that they follow a clock."""
        horizon, symbols, rewards = outline
        self.sizes[member] = size
        for weights in self.weights:
            weights[member] = 0
        start, transition, emission = self.start[member], self.transition[member], self.emission[member, 0]
        for logits in (start, transition, emission):
            logits.normal_(0, 1, generator=generator)
        reward = self.reward[member]
        emission[:, END] = _UNSEEN
        is_shown, is_lasting, is_clocked = torch.rand(3, generator=generator) < torch.tensor(_HINT_CHANCES)
        state = torch.arange(self.size)
        if is_shown:
            emission[state, 1 + state % (symbols - 1)] += _HINT
            start[:, 1 + state % (symbols - 1), state] += _HINT
        if is_clocked and 2 * horizon <= size:
            stage = state * horizon // size
            start[AT_START] += 2 * _HINT * (stage == 0)
            transition += 2 * _HINT * ((stage[:, None] + 1) % horizon == stage)
        elif is_lasting:
            layer = state // (symbols - 1) if size >= 2 * (symbols - 1) else state
            transition += _HINT * (layer[:, None] == layer)
        for logits, columns in [(start, size), (transition, size), (emission, symbols), (reward, rewards)]:
            logits[..., columns:] = _UNSEEN
            logits.copy_(((logits - logits[..., :columns].logsumexp(dim=-1, keepdim=True)) / 2).exp() / _GAIN)

    def prior_loss(self) -> Tensor:
        """[members], in nats."""
        return torch.zeros(len(self.sizes))

    def forward(self, symbols: int, rewards: int, members: Tensor | slice = slice(None)) -> Kernel:
        """Over the `symbols` and `rewards` that are in use so far."""
        emission = self.emission[members, ..., :symbols] + self.action_emission[members, ..., :symbols]
        in_use = torch.arange(self.size) < self.sizes[members][:, None, None, None]
        return Kernel(
            starts=self._chances(self.start[members, :, :symbols], in_use),
            reward=self._chances(self.reward[members, ..., :rewards]),
            transition=self._chances(self.transition[members], in_use),
            emission=self._chances(emission),
            signed=None,
        )

    def _chances(self, roots: Tensor, in_use: Tensor | None = None) -> Tensor:
        """Weights are the square roots of chances, in which the Fisher metric is the same everywhere. A logit
        would take hundreds of updates to rule something out, and as many to take that back."""
        squares = roots.square() + _LEAST_CHANCE / _GAIN**2
        squares = squares if in_use is None else squares * in_use
        return squares / squares.sum(dim=-1, keepdim=True)


class SignedOperators(LatentStates):
    """Stacked PSRs: `M(a,o) = P(a,o) ∘ (1 + S(a,o) − Σ P∘S)`, for a POMDP's operators P and any S.

    The sum runs over symbols and next states, so probabilities add up to 1 from any state. Since P is
    positive, every set of operators with that property has such a form, signed ones included.
    """

    def __init__(self, members: int, size: int, actions: int, symbols: int) -> None:
        super().__init__(members, size, actions, symbols)
        self.deviation = nn.Parameter(torch.zeros(members, actions, symbols, size, size))
        self.weights = list(self.parameters())

    def prior_loss(self) -> Tensor:
        """Gaussian, so that S stays at zero unless the data ask for it. Free, it fits their noise."""
        return _SIGNED_PRIOR * _SIGNED_GAIN**2 * self.deviation.square().flatten(1).sum(dim=1)

    def forward(self, symbols: int, rewards: int, members: Tensor | slice = slice(None)) -> Kernel:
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


def visits(kernel: Kernel, data: Trajectories, scored: Tensor) -> Tensor:
    """[members, actions, size]: how often each action was taken in each state, by the posterior.

    That is the gradient of the log-likelihood in a factor on each pair (Eisner 2016, "Inside-outside and
    forward-backward algorithms are just backprop"). A PSR's states are taken to be its POMDP's.
    """
    factor = torch.ones_like(kernel.reward[..., :1], requires_grad=True)
    losses = negative_log_likelihood(kernel._replace(reward=factor * kernel.reward, signed=None), data)
    return torch.autograd.grad(-(losses * scored).sum(), factor)[0][..., 0].relu()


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

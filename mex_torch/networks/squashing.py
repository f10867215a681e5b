"""From an actor's outputs to the actions that a critic reads."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

_NEVER = -1e9  # a logit. It is finite, so that a softmax is never of nothing
_RIVALS, _FEWEST_STATES = 512, 8  # in one step of the actor

# Actions, [members, alternatives, the first states, size] → their values, without the last axis.
Value = Callable[[Tensor], Tensor]


class Squashing:
    """For continuous actions, which are in [−1, 1] and are never forbidden."""

    def __init__(self, size: int) -> None:
        self.components = size

    def __call__(self, outputs: Tensor, forbidden: Tensor | None) -> Tensor:
        return outputs.tanh()

    def uniform(self, draws: Tensor, forbidden: Tensor | None) -> Tensor:
        """A random action, from `draws` in [0, 1)."""
        return 2 * draws - 1

    def smoothed(self, action: Tensor, noise: Tensor) -> Tensor:
        return (action + noise).clamp(-1, 1)

    def explored(
        self, action: Tensor, amount: float, normal: Tensor, radius: Tensor, forbidden: Tensor | None
    ) -> Tensor:
        return self.smoothed(action, amount * radius * normal)

    def squared_distance(self, first: Tensor, second: Tensor) -> Tensor:
        return (first - second).square().mean(dim=-1)

    def ranking_loss(
        self, outputs: Tensor, forbidden: Tensor | None, draws: Tensor, value: Value
    ) -> Tensor | float:
        """What trains the choices, which have no gradient. `outputs` is [members, states, size]."""
        return 0.0

    def misfit(self, outputs: Tensor, action: Tensor, radius: Tensor) -> Tensor:
        """[batch]: to an earlier policy's action, in radii of the actions' range."""
        return self.squared_distance(outputs.tanh() / radius, action / radius)


class FactoredSquashing(Squashing):
    """For `continuous` components, followed by a one-hot vector for each of `counts`: its argmax."""

    def __init__(self, continuous: int, counts: Sequence[int], device: str) -> None:
        super().__init__(continuous + len(counts))
        self._continuous = continuous
        # Components are padded to one length, so that one argmax serves them all.
        sizes, self._values = torch.tensor(counts, device=device), torch.arange(max(counts), device=device)
        self._is_padding = self._values >= sizes[:, None]
        firsts = continuous + sizes.cumsum(0) - sizes
        self._padded = (firsts[:, None] + self._values).masked_fill(self._is_padding, 0).flatten()
        self._unpadded = (~self._is_padding).flatten().nonzero()[:, 0]
        self._of_component = pad(
            torch.eye(len(counts), device=device).repeat_interleave(sizes, dim=1), (continuous, 0)
        )
        self._is_continuous = pad(torch.ones(continuous, device=device), (0, sum(counts)))

    def _grouped(self, outputs: Tensor, forbidden: Tensor | None = None) -> Tensor:
        """[..., size] → [..., components, values]."""
        allowed = outputs if forbidden is None else outputs.masked_fill(forbidden, _NEVER)
        grouped = allowed.index_select(-1, self._padded).unflatten(-1, self._is_padding.shape)
        return grouped.masked_fill(self._is_padding, 2 * _NEVER)

    def _one_hot(self, grouped: Tensor) -> Tensor:
        return (grouped.argmax(dim=-1, keepdim=True) == self._values).float()

    def _joined(self, continuous: Tensor, grouped: Tensor) -> Tensor:
        choices = grouped.flatten(-2).index_select(-1, self._unpadded)
        return torch.cat([continuous[..., : self._continuous], choices], dim=-1)

    def __call__(self, outputs: Tensor, forbidden: Tensor | None) -> Tensor:
        return self._joined(outputs.tanh(), self._one_hot(self._grouped(outputs, forbidden)))

    def ranking_loss(self, outputs: Tensor, forbidden: Tensor | None, draws: Tensor, value: Value) -> Tensor:
        """For each component, whether another value would be better: a logistic loss, weighted by the gap.

        A critic's slope at a one-hot input says little about the other values, so it is asked for them.
        """
        rows = min(len(draws), max(_FEWEST_STATES, _RIVALS // len(self._is_padding)))
        outputs, draws, forbidden = (
            outputs[:, :rows],
            draws[:rows],
            None if forbidden is None else forbidden[:rows],
        )
        logits = self._grouped(outputs).masked_fill(self._is_padding, 0)
        with torch.no_grad():
            action, own = self(outputs, forbidden), self._one_hot(self._grouped(outputs, forbidden))
            rival = self._one_hot(self._grouped(draws, forbidden) - own)
            swaps = (
                self._joined(torch.zeros_like(outputs), rival - own)[:, None] * self._of_component[:, None]
            )
            values = value(action[:, None] + pad(swaps, (0, 0, 0, 0, 1, 0)))
            gaps = (values[:, 1:] - values[:, :1]).transpose(1, 2)
        leads = (logits * (rival - own)).sum(dim=-1)
        return (gaps.abs() * softplus(-gaps.sign() * leads)).sum(dim=-1).mean()

    def misfit(self, outputs: Tensor, action: Tensor, radius: Tensor) -> Tensor:
        squares = (((outputs.tanh() - action) / radius).square() * self._is_continuous).sum(dim=-1)
        surprises = -self._grouped(outputs).log_softmax(dim=-1) * self._grouped(action).clamp(min=0)
        return (squares + surprises.sum(dim=(-2, -1))) / self.components

    def uniform(self, draws: Tensor, forbidden: Tensor | None) -> Tensor:
        return self._joined(2 * draws - 1, self._one_hot(self._grouped(draws, forbidden)))

    def smoothed(self, action: Tensor, noise: Tensor) -> Tensor:
        return super().smoothed(action, self._is_continuous * noise)

    def explored(
        self, action: Tensor, amount: float, normal: Tensor, radius: Tensor, forbidden: Tensor | None
    ) -> Tensor:
        """A choice whose own draw is low goes to the highest draw. At most one does so, on average."""
        chance = min(amount, 0.5, 1 / len(self._is_padding))
        low = NormalDist().inv_cdf(chance) if chance else -math.inf
        draws = self._grouped(normal, None if forbidden is None else forbidden[0])
        chosen = self._grouped(action).clamp(min=0)
        changes = (chosen * draws).sum(dim=-1, keepdim=True) < low
        return self._joined(
            self.smoothed(action, amount * radius * normal),
            torch.where(changes, self._one_hot(draws), chosen),
        )

    def squared_distance(self, first: Tensor, second: Tensor) -> Tensor:
        """Another choice is far, however many components agree."""
        squares = (first - second).square()
        continuous = (squares * self._is_continuous).sum(dim=-1) / max(1, self._continuous)
        return continuous + (squares * (1 - self._is_continuous)).sum(dim=-1)

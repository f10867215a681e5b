"""The equilibria of a batch of zero-sum matrix games, in tensor operations that can be compiled."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mex_torch.networks.mlp import action_features

_PIVOTS_PER_MOVE = 2.5  # each move enters the basis about once. A game that needs more is solved roughly
_TOLERANCE = 1e-5  # of the payoffs' range


class Equilibrium(NamedTuple):
    """[batch, moves]: the chance of each."""

    rows: Tensor  # of the player who is paid
    columns: Tensor

    def value(self, payoffs: Tensor) -> Tensor:
        """[batch]: the mean of [batch, rows, columns] under this play."""
        return (self.rows[:, :, None] * payoffs * self.columns[:, None]).sum(dim=(1, 2))


def equilibrium(payoffs: Tensor, allowed: Tensor) -> Equilibrium:
    """Both are [batch, moves, moves]. By the simplex method, on `max Σw` such that `P·w ≤ 1`.

    `P` is the payoffs, moved into [1, 2]. Then `w` is the columns' strategy and the dual is the rows', each
    over the value. A forbidden move is a row or a column of zeros, which is never pivoted on.
    """
    size, counts = payoffs.shape[1], allowed.float()
    low = payoffs.masked_fill(~allowed, math.inf).amin(dim=(1, 2), keepdim=True)
    above = (payoffs - low) * counts
    scaled = counts + above / above.amax(dim=(1, 2), keepdim=True).clamp(min=_TOLERANCE**4)
    # Not `eye`, which IREE cannot build.
    slack = torch.zeros_like(scaled) + action_features(torch.arange(size, device=payoffs.device), size)
    table, limits = torch.cat([scaled, slack], dim=2), torch.ones_like(scaled[:, 0])
    costs = torch.cat([-counts.amax(dim=1), torch.zeros_like(limits)], dim=1)
    basis = torch.zeros_like(table)  # which variable each row gives, once it has been pivoted on
    for _ in range(math.ceil(_PIVOTS_PER_MOVE * size)):
        entering = action_features(costs.argmin(dim=1), 2 * size)
        cost, column = costs.amin(dim=1, keepdim=True), (table * entering[:, None]).sum(dim=2)
        can_leave = (column > _TOLERANCE) & (cost < -_TOLERANCE)
        ratios = (limits / column.clamp(min=_TOLERANCE)).masked_fill(~can_leave, math.inf)
        leaving = action_features(ratios.argmin(dim=1), size) * can_leave  # zeros, once it is solved
        weights, factors = leaving / column.clamp(min=_TOLERANCE), column - leaving
        row = (table * weights[:, :, None]).sum(dim=1)
        table, costs = table - factors[:, :, None] * row[:, None], costs - cost * row
        limits = (limits - factors * (limits * weights).sum(dim=1, keepdim=True)).relu()
        basis = basis + leaving[:, :, None] * (entering[:, None] - basis)
    rows, columns = costs[:, size:].relu(), (basis[:, :, :size] * limits[:, :, None]).sum(dim=1)
    return Equilibrium(_normalised(rows * counts.amax(dim=2)), _normalised(columns))


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(dim=1, keepdim=True).clamp(min=_TOLERANCE)

"""V and L for Q-functions, as plain functions of tensors. docs/objective.md derives them.

Every Q-network here has two heads on one trunk. The optimistic head is the hypothesis `f`: it is
trained on V and L, and it acts. The plain head is trained on L alone, and is the policy that is saved.
"""

import math

import torch
from torch import Tensor

from mex_torch.data.experience import Batch
from mex_torch.networks import MLP
from mex_torch.settings.constants import QConfig

OPTIMISTIC, PLAIN = 0, 1
HEADS = 2

_DEFAULTS = QConfig()


def by_head(network: MLP, inputs: Tensor, width: int) -> Tensor:
    """[members, batch, heads, width], from shared [batch, inputs] or separate [batch, heads, inputs]."""
    outputs = network(inputs.flatten(end_dim=-2))
    if inputs.ndim == 2:
        return outputs.view(network.members, -1, HEADS, width)
    return outputs.view(network.members, -1, HEADS, HEADS, width).diagonal(dim1=2, dim2=3).transpose(2, 3)


def among_allowed(q: Tensor, forbidden: Tensor | None) -> Tensor:
    """`q`, [..., batch, heads, actions], with −∞ for the `forbidden` actions, [batch, actions]."""
    return q if forbidden is None else q.masked_fill(forbidden[:, None], -math.inf)


def bellman_target(next_value: Tensor, batch: Batch) -> Tensor:
    """`r + γ·V(s′)`, from a frozen network. [..., batch, heads] → the same."""
    size = len(batch.reward)
    return batch.reward.view(size, -1) + batch.discount.view(size, -1) * next_value.clamp(max=batch.bound)


def squared_error(errors: Tensor, weights: Tensor | None = None) -> Tensor:
    """L / data_size, from `Q − target`, each head against its own. [members, batch, heads] → [members]."""
    squares = errors.square() if weights is None else weights * errors.square()
    return squares.sum(dim=(1, 2)) / errors.shape[1]


def squared_average_error(errors: Tensor, group: Tensor, weights: Tensor | None = None) -> Tensor:
    """The same, with each error replaced by the mean of its group's. That is N_batch times the theory's L."""
    weights = torch.ones_like(errors) if weights is None else weights
    sums, counts = (torch.zeros_like(each).index_add(1, group, each) for each in (weights * errors, weights))
    return (sums.square() / counts.clamp(min=1)).sum(dim=(1, 2)) / errors.shape[1]


def leverage_value(q: Tensor, leverage: Tensor, batch: Batch, config: QConfig = _DEFAULTS) -> Tensor:
    """`1/(4H) · Σ_data Σ_a u(s,a)·min(Q(s,a), bound)`. [members, batch, actions] → [members]."""
    weight = config.leverage_weight / batch.horizon * batch.data_size / len(leverage)
    return weight * (leverage * q.clamp(max=batch.bound)).sum(dim=(1, 2))


def literal_value(start_value: Tensor, batch: Batch) -> Tensor:
    """`V_f(s₁)`, averaged over recent first states. [members, starts] → [members]."""
    return start_value.clamp(max=batch.bound).mean(dim=1)


def authors_value(greedy_value: Tensor, q: Tensor, batch: Batch, config: QConfig = _DEFAULTS) -> Tensor:
    """`0.005 · Σ_data [Q(s,π(s)) − logsumexp Q(s,·)]`. [members, batch(, actions)] → [members].

    The authors work in the env's reward units, so this does too, and then rescales as L is rescaled.
    """
    gap = ((q - greedy_value[..., None]) * batch.unit).logsumexp(dim=-1)
    return -config.authors_weight * batch.data_size / batch.unit**2 * gap.mean(dim=1)

"""V and L for Q-functions, as plain functions of tensors. docs/objective.md derives them."""

import math
from typing import Any

import torch
from torch import Tensor

from mex_torch.data.batch import Batch
from mex_torch.settings.constants import QConfig

_DEFAULTS = QConfig()
_LARGEST_OUTPUT = 40.0  # its sinh, squared, still fits in float32


def among_allowed(q: Tensor, forbidden: Tensor | None) -> Tensor:
    """`q`, [..., batch, heads, actions], with −∞ for the `forbidden` actions, [batch, actions]."""
    return q if forbidden is None else q.masked_fill(forbidden[:, None], -math.inf)


def bellman_target(next_value: Tensor, batch: Batch) -> Tensor:
    """`r + γ·V(s′)`, from a frozen network. [..., batch, heads] → the same."""
    size = len(batch.reward)
    return batch.reward.view(size, -1) + batch.discount.view(size, -1) * next_value.clamp(
        max=batch.units.bound
    )


def as_value(output: Tensor, knee: Any) -> Tensor:
    """`Q = knee·sinh(output)`, so that one network can hold both small values and huge ones."""
    return output.clamp(-_LARGEST_OUTPUT, _LARGEST_OUTPUT).sinh() * knee


def relative_error(output: Tensor, target: Tensor, batch: Batch) -> Tensor:
    """`(Q − target) / √(knee² + Q²)`, whose gradient in `output` is 1.

    Its weight does not depend on the target, so Q settles at the target's mean. There no error is over the
    count of the data, so the limit only spares Adam while Q is far from an outlier.
    """
    q, limit = as_value(output.detach(), batch.units.knee), 4 * batch.data_size
    error = (q - target) * (q.square() + batch.units.knee.square()).rsqrt()
    return output - (output.detach() - error.clamp(min=-limit).clamp(max=limit))


def next_observations(batch: Batch) -> tuple[Tensor, Tensor | None]:
    """[batch, return steps, ·]: each transition's and its later ones', and what is forbidden in them."""
    observations, forbidden = batch.next_observation[:, None], batch.next_forbidden
    forbidden = None if forbidden is None else forbidden[:, None]
    if later := batch.later:
        observations = torch.cat([observations, later.next_observation], dim=1)
        if forbidden is not None and later.next_forbidden is not None:
            forbidden = torch.cat([forbidden, later.next_forbidden], dim=1)
    return observations, forbidden


def multi_step(batch: Batch, is_on_policy: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The discounted sum of rewards, up to the first later action that is off policy; the discount after it;
    and which of `next_observations` comes then. Each is [batch]."""
    reward, discount, last = batch.reward, batch.discount, torch.zeros_like(batch.reward, dtype=torch.long)
    if (later := batch.later) and is_on_policy is not None:
        counts = is_on_policy & later.is_real
        for step in range(counts.shape[1]):
            goes_on = counts[:, step] & (last == step)
            reward = torch.where(goes_on, reward + discount * later.reward[:, step], reward)
            discount, last = (
                torch.where(goes_on, discount * later.discount[:, step], discount),
                last + goes_on,
            )
    return reward, discount, last


def at_step(by_step: Tensor, step: Tensor) -> Tensor:
    """[batch, steps, size] and [batch] → [batch, size]."""
    return by_step.gather(1, step.view(-1, 1, 1).expand(-1, 1, by_step.shape[2]))[:, 0]


def squared_error(errors: Tensor) -> Tensor:
    """L / data_size, from `Q − target`, each head against its own. [members, batch, heads] → [members]."""
    return errors.square().sum(dim=(1, 2)) / errors.shape[1]


def squared_average_error(errors: Tensor, group: Tensor) -> Tensor:
    """The same, with each error replaced by the mean of its group's. That is N_batch times the theory's L."""
    ones = torch.ones_like(errors)
    sums, counts = (torch.zeros_like(each).index_add(1, group, each) for each in (errors, ones))
    return (sums.square() / counts.clamp(min=1)).sum(dim=(1, 2)) / errors.shape[1]


def leverage_weights(leverage: Tensor, batch: Batch, config: QConfig = _DEFAULTS) -> Tensor:
    """Each `u(s,a)`'s weight in V, such that a sum over these rows estimates one over the data."""
    return leverage * (config.leverage_weight / batch.units.horizon * batch.data_size / len(leverage))


def leverage_value(q: Tensor, leverage: Tensor, batch: Batch, config: QConfig = _DEFAULTS) -> Tensor:
    """`leverage_weight/H · Σ_data Σ_a u(s,a)·min(Q(s,a), bound)`. [members, batch, actions] → [members]."""
    return (leverage_weights(leverage, batch, config) * q.clamp(max=batch.units.bound)).sum(dim=(1, 2))


def literal_value(start_value: Tensor, batch: Batch) -> Tensor:
    """`V_f(s₁)`, averaged over recent first states. [members, starts] → [members]."""
    return start_value.clamp(max=batch.units.bound).mean(dim=1)


def authors_value(greedy_value: Tensor, q: Tensor, batch: Batch, config: QConfig = _DEFAULTS) -> Tensor:
    """`authors_weight · Σ_data [Q(s,π(s)) − logsumexp Q(s,·)]`. [members, batch(, actions)] → [members].

    The authors work in the env's reward units, so this does too, and then rescales as L is rescaled.
    """
    gap = ((q - greedy_value[..., None]) * batch.units.value).logsumexp(dim=-1)
    return -config.authors_weight * batch.data_size / batch.units.value**2 * gap.mean(dim=1)

"""Point-based value iteration (Pineau, Gordon and Thrun 2003) in stacked models.

While every state that can be reached fits among the points, it is exact.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_BARRED = -1e6
_RESOLUTION = 50  # states about this many times closer than the simplex is wide count as one
_BUCKETS = 4_099
_LEEWAY = 1.1


class Process(NamedTuple):
    """What is planned in. Probability that the operators leave out ends the episode, or is the discount."""

    starts: Tensor  # [members, symbols, size]: the state after each first observation
    start_chances: Tensor  # [symbols]
    operators: Tensor  # [members, actions, symbols, size, next size]
    rewards: Tensor  # [members, actions, size]
    allowed: Tensor  # [symbols, actions]


class Points(NamedTuple):
    """The beliefs that one step is planned at."""

    states: Tensor  # [members, points, size]
    symbols: Tensor  # [members, points]: the latest observation, which decides what is allowed


class Plan(NamedTuple):
    """α-vectors for each step and point."""

    value: Tensor  # [members]: V_f
    is_possible: Tensor  # [members]: false if negative chances have made some value larger than rewards allow
    alphas: list[Tensor]  # [members, points, actions, size]


@torch.no_grad()
def reachable_points(process: Process, depth: int, most: int, generator: torch.Generator) -> list[Points]:
    """For each step, all that can be reached, or `most` distinct states that random play would meet."""
    members, symbols, size = process.starts.shape
    states, seen = process.starts, torch.arange(symbols).expand(members, -1)
    weight = process.start_chances.expand(members, -1)
    layers: list[Points] = []
    for _ in range(depth):
        if layers:
            scaled = _successors(process, states)
            chance = scaled.sum(dim=-1).clamp(min=1e-12)
            weight = (weight[..., None, None] * process.allowed[seen][..., None] * chance).flatten(1)
            states = (scaled / scaled.abs().sum(dim=-1, keepdim=True).clamp(min=1e-30)).flatten(1, 3)
            seen = torch.arange(symbols).repeat(weight.shape[1] // symbols).expand(members, -1)
        if weight.shape[1] > most:
            kept, weight = _thin(states, seen, weight, most, generator)
            states, seen = states.gather(1, kept[..., None].expand(-1, -1, size)), seen.gather(1, kept)
        weight = weight / weight.sum(dim=1, keepdim=True).clamp(min=1e-30)
        layers.append(Points(states, seen))
    return layers


def _thin(
    states: Tensor, seen: Tensor, weight: Tensor, most: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Merges near neighbours into the likeliest, and draws `most` of those without replacement."""
    weight = weight * (1 + torch.rand(weight.shape[1], generator=generator) / 100)  # breaks ties
    cells = (_RESOLUTION * states @ torch.rand(states.shape[-1], 2, generator=generator)).long()
    bucket = (cells[..., 0] + 67 * cells[..., 1] + 1_009 * seen) % _BUCKETS
    empty = weight.new_zeros(len(weight), _BUCKETS)
    is_likeliest = weight == empty.scatter_reduce(1, bucket, weight, "amax").gather(1, bucket)
    merged = empty.scatter_add(1, bucket, weight).gather(1, bucket) * is_likeliest
    kept = (merged / torch.empty_like(merged).exponential_(generator=generator)).topk(most, dim=1).indices
    return kept, merged.gather(1, kept)


def pooled(layers: list[Points], generator: torch.Generator) -> Points:
    """A sample of all the layers' points, to serve at any step."""
    states, symbols = (torch.cat(parts, dim=1) for parts in zip(*layers, strict=True))
    kept = torch.randperm(symbols.shape[1], generator=generator)[: layers[-1].symbols.shape[1]]
    return Points(states[:, kept], symbols[:, kept])


def _with_each_mask(process: Process, layers: list[Points]) -> list[Points]:
    """Adds a point for each distinct mask, so that every symbol has a node whose action it allows."""
    if process.allowed.all():
        return layers
    symbols = torch.tensor(
        list({tuple(row): index for index, row in enumerate(process.allowed.tolist())}.values())
    )
    extra = process.starts[:, symbols], symbols.expand(len(process.starts), -1)
    return [
        Points(*(torch.cat(parts, dim=1) for parts in zip(layer, extra, strict=True))) for layer in layers
    ]


@torch.no_grad()
def plan(process: Process, layers: list[Points]) -> Plan:
    barrier = _BARRED * ~process.allowed
    alphas: list[Tensor] = []
    best = barred = torch.empty(0)  # of the next step's nodes
    largest = process.rewards.new_zeros(len(process.rewards))  # of the values, for each step to go
    for states, seen in reversed(_with_each_mask(process, layers)):
        alpha = process.rewards[:, None].expand(-1, states.shape[1], -1, -1)
        if alphas:
            scores = _successors(process, states).flatten(1, 3) @ best.mT
            scores = scores.view(*alpha.shape[:3], -1, best.shape[1]) + barred[:, None, None]
            alpha = _backup(process, best, scores.argmax(dim=-1).permute(0, 2, 3, 1))
        q = (alpha * states[:, :, None]).sum(dim=-1)
        largest = largest.maximum(q.abs().amax(dim=(1, 2)) / (len(alphas) + 1))
        q += barrier[seen]
        greedy = q.argmax(dim=-1)
        best = alpha.gather(2, greedy[..., None, None].expand(-1, -1, 1, alpha.shape[-1]))[:, :, 0]
        barred = barrier.T[greedy].mT  # [members, symbols, points]: whether the node may follow the symbol
        alphas.insert(0, alpha)
    scores = process.starts @ best.mT
    entry = (scores + barred).argmax(dim=-1)
    value = scores.gather(2, entry[..., None])[..., 0] @ process.start_chances
    is_possible = largest <= _LEEWAY * process.rewards.abs().amax(dim=(1, 2))
    return Plan(value, is_possible, alphas)


def _successors(process: Process, states: Tensor) -> Tensor:
    """[members, points, actions, symbols, next size]."""
    return torch.einsum("mnz,maozy->mnaoy", states, process.operators)


def _backup(process: Process, later: Tensor, successors: Tensor) -> Tensor:
    """[members, points, actions, size]: `r(a) + Σ_o M(a,o)·α(successor)`."""
    chosen = later.gather(1, successors.flatten(1)[..., None].expand(-1, -1, later.shape[-1]))
    future = torch.einsum("maozy,maony->mnaz", process.operators, chosen.unflatten(1, successors.shape[1:]))
    return process.rewards[:, None] + future

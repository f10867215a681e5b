"""What one update learns from."""

from typing import Any, NamedTuple

from torch import Tensor


class Windows(NamedTuple):
    """The stretches of episodes that a batch's transitions are from, padded by repeating their last step."""

    slot: Tensor  # [windows, steps]
    observation: Tensor  # [windows, steps + 1, features]
    action: Tensor  # [windows, steps + 1(, action size)]: the one before each observation
    is_first: Tensor  # [windows]: whether it counts as an episode's start, and so has no action before it
    scored: Tensor  # [windows, steps]: neither context nor padding
    places: Tensor  # [batch, return steps]: of the transitions and their later ones, as window × steps + step

    def pick(self, by_step: Tensor) -> Tensor:
        """[windows, steps, ·] → [batch, return steps, ·]."""
        return (
            by_step.flatten(end_dim=1).index_select(0, self.places.flatten()).unflatten(0, self.places.shape)
        )


class Later(NamedTuple):
    """The steps after each transition, for multi-step returns. Each field is [batch, steps, ...]."""

    action: Tensor
    reward: Tensor
    next_observation: Tensor
    discount: Tensor
    is_real: Tensor  # false past the end of the episode, or of the data
    next_forbidden: Tensor | None


class Outcome(NamedTuple):
    """What follows a batch's actions in an optimistic model."""

    reward: Tensor
    next_observation: Tensor
    discount: Tensor


class Batch(NamedTuple):
    """Observations are normalised, and rewards and `bound` are in value units.

    It is sampled as arrays, and an update gets it as tensors. In an imagined batch, `reward`,
    `next_observation` and `discount` have an axis for heads after the first.
    """

    observation: Tensor  # [batch, features]
    action: Tensor  # [batch] indices, or [batch, action size] in [−1, 1]
    reward: Tensor  # [batch]
    next_observation: Tensor  # [batch, features]
    discount: Tensor  # [batch]; zero where the episode terminated
    leverage: Tensor  # [batch, action bins]: u(s, ·), and zero for forbidden actions
    data_size: Tensor  # []: transitions in the replay
    horizon: Tensor  # []
    bound: Tensor  # []
    unit: Tensor  # []: one value unit, in the env's rewards
    knee: Tensor | None = None  # []: the value above which a Q-network's output is logarithmic
    ceiling: Tensor | None = None  # []: the data support no larger value
    worst: Tensor | None = None  # []: no reward so far is below it
    has_terminated: Tensor | None = None  # []: whether any episode has
    pairs: Tensor | None = None  # []: the states and actions that leverage tells apart
    annealing: Tensor | None = None  # []: the share of the learning rate to use
    optimism_discount: Tensor | None = None  # []: a further one for D, if `leverage` is episodic
    optimism_is_off: Tensor | None = None  # []: given only while `leverage` is too weak to be worth learning
    is_noiseless: Tensor | None = None  # []: given only while targets must not pay for noise on the actions
    trace_gap: Tensor | None = None  # []: given only while returns may run on past a nearly greedy action
    is_imitated: Tensor | None = None  # [batch]: whether it is a demonstration, while those are all there is
    slot: Tensor | None = None  # [batch]: a number that stays with each transition
    forbidden: Tensor | None = None  # [batch, actions], if the env masks actions
    next_forbidden: Tensor | None = None
    start_observation: Tensor | None = None  # [starts, features]: recent ones, for the literal value term
    start_forbidden: Tensor | None = None
    group: Tensor | None = None  # [batch], for the trajectory average: the same for a round's same step
    later: Later | None = None
    optimistic: Outcome | None = None  # for a model's planner
    windows: Windows | None = None  # for a hypothesis with memory
    unencoded: Tensor | None = None  # [batch, ·]: the indices and pixels behind `observation`, once encoded
    extras: Any = None  # tuples of tensors that the hypothesis drew for this update, such as noise


def within_windows(batch: Batch, features: Tensor) -> Batch:
    """With observations from `features`, [windows, steps + 1, ·]. Only the first of each has a gradient."""
    assert batch.windows is not None
    first = batch.windows._replace(places=batch.windows.places[:, :1])
    following = batch.windows.pick(features.detach()[:, 1:])
    later = batch.later and batch.later._replace(next_observation=following[:, 1:])
    return batch._replace(
        observation=first.pick(features[:, :-1])[:, 0], next_observation=following[:, 0], later=later
    )

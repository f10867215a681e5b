"""Three classic POMDPs, and a seeded generator for each family that the theory shows to be tractable.

`model_seed` draws the task. `reset`'s seed does not, so that training and evaluation share one.
"""

import math
from typing import Any

import numpy as np

from mex_torch.envs.sampled import POMDPEnv
from mex_torch.errors import MexError
from mex_torch.exact import POMDP
from mex_torch.exact.limits import MAX_NUMBERS, Budget
from mex_torch.exact.model import whole_number

_CONCENTRATION = 0.3  # of random rows: low enough that actions matter
_PAYING_SHARE = 0.3


class Tiger(POMDPEnv):
    """A tiger is behind the left or the right door (Kaelbling, Littman and Cassandra 1998).

    Action 0 listens, costs 1, and hears the tiger's side with probability `accuracy`. Actions 1 and 2 open
    the left and the right door, for −100 if the tiger is there and otherwise 10. It is then placed anew.
    """

    def __init__(self, horizon: int = 4, accuracy: float = 0.85) -> None:
        anew = np.full((2, 2), 0.5)
        emissions = [_confusion(2, _share("accuracy", accuracy)), anew, anew]
        rewards = [[-1, -1], [-100, 10], [10, -100]]
        super().__init__(POMDP([np.eye(2), anew, anew], emissions, rewards), horizon)


class Lock(POMDPEnv):
    """Only the one right sequence of `horizon` actions pays 1, at its end.

    Each observation says whether all is still well (0) or not (1), and is right with probability `accuracy`.
    """

    def __init__(
        self, horizon: int = 6, actions: int = 2, accuracy: float = 0.8, model_seed: int = 0
    ) -> None:
        check_size(2, 2, horizon=horizon, actions=actions)
        combination = generator(model_seed).integers(actions, size=horizon)
        transitions = np.tile([0.0, 1.0], (horizon, actions, 2, 1))
        transitions[np.arange(horizon), combination, 0] = 1, 0
        rewards = np.zeros((horizon, actions, 2))
        rewards[-1, combination[-1], 0] = 1
        super().__init__(POMDP(transitions, _confusion(2, _share("accuracy", accuracy)), rewards, [1, 0]))


class TMaze(POMDPEnv):
    """A sign at the start says which way to turn, `length` moves later (Bakker 2001).

    Actions are north, east, south and west. The right turn pays 4 and the wrong one −0.1, and either ends
    the episode. Walking into a wall costs 0.1. The horizon is 4·(length + 1) by default.
    """

    SIGN_NORTH, SIGN_SOUTH, CORRIDOR, JUNCTION, END = range(5)

    def __init__(self, length: int = 20, horizon: int | None = None) -> None:
        places = whole_number("length", length) + 1
        end = 2 * places
        check_size(end + 1, 5, actions=4)
        following, rewards = np.full((4, end + 1), end), np.zeros((4, end + 1))
        seen = np.full(end + 1, self.END)
        for state in range(end):
            sign, place = divmod(state, places)
            seen[state] = sign if place == 0 else self.JUNCTION if place == length else self.CORRIDOR
            following[:, state] = state, state + (place < length), state, state - (place > 0)
            rewards[:, state] = -0.1 * (following[:, state] == state)
            if place == length:
                following[[0, 2], state], rewards[2 * sign, state] = end, 4
        emissions = np.eye(5)[seen]
        model = POMDP(np.eye(end + 1)[following], emissions, rewards, emissions[:, :2].sum(1) / 2, emissions)
        super().__init__(model, 4 * places if horizon is None else horizon)


class Revealing(POMDPEnv):
    """`steps`-step α-revealing, with exactly `alpha`. Above one step, states outnumber observations.

    The state is a queue of `steps` symbols. Its front is seen through noise and leaves, and a new symbol
    joins, drawn according to the state and the action.
    """

    def __init__(
        self,
        symbols: int = 3,
        actions: int = 2,
        steps: int = 1,
        alpha: float = 0.5,
        horizon: int = 4,
        model_seed: int = 0,
    ) -> None:
        rng, states = generator(model_seed), _queue_states(symbols, steps, actions, symbols)
        # The matrix is a Kronecker power of the noise, stacked once for each sequence of actions.
        signal = (_share("alpha", alpha) / actions ** ((steps - 1) / 2)) ** (1 / steps)
        noise = signal * np.eye(symbols) + (1 - signal) / symbols
        emissions = noise[np.arange(states) // (states // symbols)]
        transitions = _queue_transitions(rng, symbols, states, actions)
        super().__init__(
            POMDP(transitions, emissions, _rewards(rng, actions, states), None, emissions), horizon
        )


class Decodable(POMDPEnv):
    """`steps`-step decodable. With one step it is a block MDP.

    The state is the latest `steps` symbols. The newest is seen, as one of `variants` observations of its own.
    """

    def __init__(
        self,
        symbols: int = 3,
        actions: int = 2,
        steps: int = 1,
        variants: int = 2,
        horizon: int = 4,
        model_seed: int = 0,
    ) -> None:
        rng = generator(model_seed)
        states = _queue_states(symbols, steps, actions, symbols * whole_number("variants", variants))
        blocks = np.eye(symbols)[:, :, None] * rng.dirichlet(np.ones(variants), symbols)[:, None]
        emissions = blocks.reshape(symbols, -1)[np.arange(states) % symbols]
        start = (np.arange(states) < symbols) / symbols
        transitions = _queue_transitions(rng, symbols, states, actions)
        super().__init__(
            POMDP(transitions, emissions, _rewards(rng, actions, states), start, emissions), horizon
        )


class LatentMDP(POMDPEnv):
    """Each episode is played in one of `contexts` MDPs. Its state is seen, but not which MDP it is."""

    def __init__(
        self, contexts: int = 2, states: int = 3, actions: int = 2, horizon: int = 4, model_seed: int = 0
    ) -> None:
        size = whole_number("contexts", contexts) * whole_number("states", states)
        check_size(size, states, actions=actions)
        rng = generator(model_seed)
        within = random_rows(rng, actions, contexts, states, states)
        transitions = np.einsum("acst,cd->acsdt", within, np.eye(contexts)).reshape(actions, size, size)
        emissions = np.tile(np.eye(states), (contexts, 1))
        super().__init__(
            POMDP(transitions, emissions, _rewards(rng, actions, size), None, emissions), horizon
        )


class LowRank(POMDPEnv):
    """`P(s′ | s, a) = φ(s, a)ᵀψ(s′)` in `rank` dimensions, with random emissions."""

    def __init__(
        self,
        states: int = 8,
        actions: int = 2,
        observations: int = 4,
        rank: int = 2,
        horizon: int = 4,
        model_seed: int = 0,
    ) -> None:
        size = max(whole_number("states", states), whole_number("rank", rank))
        check_size(size, whole_number("observations", observations), actions=actions)
        rng = generator(model_seed)
        transitions = random_rows(rng, actions, states, rank) @ random_rows(rng, rank, states)
        emissions = random_rows(rng, states, observations)
        super().__init__(
            POMDP(transitions, emissions, _rewards(rng, actions, states), None, emissions), horizon
        )


def generator(model_seed: int) -> np.random.Generator:
    return np.random.default_rng(whole_number("model_seed", model_seed, least=0))


def _share(name: str, value: Any) -> float:
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise MexError(f"{name} must be from 0 to 1, not {value!r}.")
    return value


def check_size(states: int, observations: int, **factors: int) -> None:
    copies = math.prod(whole_number(name, value) for name, value in factors.items())
    Budget("A model of this size", MAX_NUMBERS, "probabilities").spend(
        copies * states * (states + observations)
    )


def _confusion(size: int, accuracy: float) -> np.ndarray:
    return np.where(np.eye(size), accuracy, (1 - accuracy) / (size - 1))


def random_rows(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.dirichlet(np.full(shape[-1], _CONCENTRATION), shape[:-1])


def _rewards(rng: np.random.Generator, actions: int, states: int) -> np.ndarray:
    pairs = actions * states
    return (rng.permutation(pairs) < _PAYING_SHARE * pairs).reshape(actions, states)


def _queue_states(symbols: int, steps: int, actions: int, observations: int) -> int:
    states = whole_number("symbols", symbols, least=2) ** min(whole_number("steps", steps), 64)
    check_size(states, observations, actions=actions)
    return states


def _queue_transitions(rng: np.random.Generator, symbols: int, states: int, actions: int) -> np.ndarray:
    """A state is a number in base `symbols`. Its leading digit leaves, and a random one is appended."""
    transitions, state = np.zeros((actions, states, states)), np.arange(states)[:, None]
    transitions[:, state, state * symbols % states + np.arange(symbols)] = random_rows(
        rng, actions, states, symbols
    )
    return transitions

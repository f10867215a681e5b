"""Two-player zero-sum games whose models are known. docs/tasks.md lists them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import sparse

from mex_torch.envs.self_play import SelfPlay
from mex_torch.errors import MexError
from mex_torch.exact.game import MarkovGame
from mex_torch.exact.model import finite_array

State = tuple[int, ...]
Outcomes = Iterator[tuple[float, float, State | None]]  # chance, reward, and next state or None for the end

BIASED_RPS = ((0, -0.5, 1), (0.5, 0, -0.5), (-1, 0.5, 0))  # rock's win over scissors counts double

_ROWS, _COLUMNS, _GOAL_ROWS = 4, 5, (1, 2)
_STEPS = (0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)  # stand, up, down, back, forward
_CELLS = _ROWS * _COLUMNS
_KICK_OFF = 1 * _COLUMNS + 1  # for each player, as it sees the pitch
_DRAW_CHANCE = 0.1
_KEYS = 3
_LONGEST_HEIST = 200


class KnownGame:
    """It follows PettingZoo's Parallel API, but does not need PettingZoo. A state is some small integers."""

    def __init__(
        self,
        players: dict[str, int],
        sizes: Sequence[int],
        starts: Sequence[State],
        outcomes: Callable[[State, int, int], Outcomes],
        seen_by_second: Callable[[State], State] = tuple,
    ) -> None:
        """`players` gives each one's count of actions, and `sizes` that of each integer's values."""
        self.possible_agents, self.agents = [*players], list[str]()
        self._sizes, self._starts, self._outcomes, self._seen = sizes, starts, outcomes, seen_by_second
        self._observations = spaces.MultiDiscrete([*sizes])
        self._actions = {name: spaces.Discrete(count) for name, count in players.items()}
        self._rng = np.random.default_rng()

    @property
    def unwrapped(self) -> "KnownGame":
        return self

    def observation_space(self, agent: str) -> spaces.Space:
        return self._observations

    def action_space(self, agent: str) -> spaces.Space:
        return self._actions[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.agents = [*self.possible_agents]
        self._state = self._starts[int(self._rng.integers(len(self._starts)))]
        return self._by_player(*self._views(self._state)), self._by_player({}, {})

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        outcomes = [*self._outcomes(self._state, *(int(actions[each]) for each in self.possible_agents))]
        _, reward, following = outcomes[self._rng.multinomial(1, [each[0] for each in outcomes]).argmax()]
        self._state, is_over = following or self._state, following is None
        self.agents = [] if is_over else self.agents
        pairs: Any = self._views(self._state), (reward, -reward), (is_over, is_over), (False, False), ({}, {})
        return tuple(self._by_player(*each) for each in pairs)

    def render(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass

    def _by_player(self, *values: Any) -> dict[str, Any]:
        return dict(zip(self.possible_agents, values, strict=True))

    def _views(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        return np.array(state), np.array(self._seen(state))

    def observations(self, seat: int) -> np.ndarray:
        """What that player sees in each of the model's states."""
        return np.array([self._views(state)[seat] for state in np.ndindex(*self._sizes)])

    @property
    def model(self) -> MarkovGame:
        numbers = {state: number for number, state in enumerate(np.ndindex(*self._sizes))}
        rewards = np.zeros((len(numbers), *(int(each.n) for each in self._actions.values())))
        transitions = sparse.dok_array((rewards.size, len(numbers)))
        for row, (state, moves) in enumerate(product(numbers, np.ndindex(rewards.shape[1:]))):
            for chance, reward, following in self._outcomes(state, *moves):
                rewards.flat[row] += chance * reward
                if following is not None:
                    transitions[row, numbers[following]] += chance
        start = np.bincount([numbers[each] for each in self._starts], minlength=len(numbers))
        return MarkovGame(transitions, rewards, start / start.sum())


def matrix_game(payoffs: Any = BIASED_RPS) -> SelfPlay:
    """One round. `payoffs` are the first player's, by its action and then the second's."""
    table = finite_array("payoffs", payoffs, 2)

    def outcomes(state: State, row: int, column: int) -> Outcomes:
        yield 1, table[row, column], None

    return SelfPlay(
        KnownGame(dict(zip(("player_0", "player_1"), table.shape, strict=True)), [1], [(0,)], outcomes)
    )


def soccer() -> SelfPlay:
    """Littman's (1994). A state is the first player's cell, the second's, and who has the ball.

    The second player sees the pitch turned round, with itself first. So both attack to the right.
    """
    starts = [(_KICK_OFF, _turned(_KICK_OFF), owner) for owner in (0, 1)]
    players, sizes = {"player_0": len(_STEPS), "player_1": len(_STEPS)}, [_CELLS, _CELLS, 2]
    return SelfPlay(KnownGame(players, sizes, starts, _soccer_outcomes, _from_the_other_end))


def _turned(cell: int) -> int:
    return _CELLS - 1 - cell


def _from_the_other_end(state: State) -> State:
    return _turned(state[1]), _turned(state[0]), 1 - state[2]


def _soccer_outcomes(state: State, *moves: int) -> Outcomes:
    """The two moves are made in a random order."""
    for order in (0, 1), (1, 0):
        cells, owner, reward = [*state[:2]], state[2], 0
        for player in order:
            sign, (row, column) = 1 - 2 * player, divmod(cells[player], _COLUMNS)
            row, column = row + sign * _STEPS[moves[player]][0], column + sign * _STEPS[moves[player]][1]
            if not 0 <= column < _COLUMNS and owner == player and row in _GOAL_ROWS:
                reward = 1 if column > 0 else -1
                break
            if 0 <= row < _ROWS and 0 <= column < _COLUMNS:
                if (cell := row * _COLUMNS + column) == cells[1 - player]:
                    owner = 1 - player
                else:
                    cells[player] = cell
        yield (1 - _DRAW_CHANCE) / 2, reward, None if reward else (*cells, owner)
        yield _DRAW_CHANCE / 2, reward, None


def heist(size: int = 12, mapping_seed: int = 0) -> SelfPlay:
    """A thief must open `size` locks in a row, each chosen by a guard from two. A state is one lock.

    One of three keys fits it, and a wrong one is a draw.
    """
    if not (isinstance(size, int) and 1 <= size <= _LONGEST_HEIST):
        raise MexError(f"The heist's size must be a whole number from 1 to {_LONGEST_HEIST}, not {size!r}.")
    keys = np.random.default_rng(mapping_seed).integers(_KEYS, size=2 * size)
    game = KnownGame(
        {"thief": _KEYS, "guard": 2}, [2 * size + 1], [(0,), (1,)], partial(_heist_outcomes, keys)
    )
    return SelfPlay(game)


def _heist_outcomes(keys: np.ndarray, state: State, thief: int, guard: int) -> Outcomes:
    (lock,) = state
    if lock == len(keys):  # past them all are two vaults, of which the guard watches one
        yield 1, float(thief == 1 - guard), None
    elif thief == keys[lock]:
        yield 1, 0, (min(len(keys), lock - lock % 2 + 2 + guard),)
    else:
        yield 1, 0, None

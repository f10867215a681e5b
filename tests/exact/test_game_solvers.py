"""Equilibria and best responses: the learner's simplex method, and `exact`'s linear programs."""

import gymnasium
import numpy as np
import pytest
import torch
from pettingzoo.test import parallel_api_test

from mex_torch import MexError
from mex_torch.exact.game import MarkovGame
from mex_torch.networks.matrix_game import equilibrium


def rules(name, **arguments):
    return gymnasium.make(f"mex/{name}-v0", **arguments).unwrapped.game


@pytest.mark.parametrize("size", [1, 2, 3, 5, 9, 18])
@pytest.mark.parametrize("kind", ["normal", "ties", "tiny", "equal"])
def test_neither_player_gains_by_leaving_the_simplex_methods_strategies(size, kind):
    rng = np.random.default_rng(size)
    normal = rng.standard_normal((300, size, size), np.float32)
    payoffs = {"normal": normal, "ties": normal.round(), "tiny": 1e-9 * normal, "equal": 0 * normal + 7}[kind]
    rows, columns = (rng.random((2, 300, size)) < 0.8) | np.eye(size, dtype=bool)[
        rng.integers(size, size=(2, 300))
    ]
    play = equilibrium(torch.tensor(payoffs), torch.tensor(rows[:, :, None] & columns[:, None]))
    x, y = (each.numpy() for each in play)
    assert not (x[~rows].any() or y[~columns].any())
    assert np.allclose([x.sum(axis=1), y.sum(axis=1)], 1, atol=1e-5)
    best_row = np.einsum("gab,gb->ga", payoffs, y).max(axis=1, where=rows, initial=-np.inf)
    best_column = np.einsum("gab,ga->gb", payoffs, x).min(axis=1, where=columns, initial=np.inf)
    assert (best_row - best_column).max() <= 1e-3 * abs(payoffs).max()


def test_biased_rock_paper_scissors_has_its_closed_form():
    model = rules("MatrixGame").model
    value, strategies = model.equilibrium()
    assert value == pytest.approx(0, abs=1e-9)
    assert np.array(strategies)[:, 0] == pytest.approx(np.array([[0.25, 0.5, 0.25]] * 2))
    assert model.exploitability(np.full((2, 1, 3), 1 / 3)) == pytest.approx(1 / 6)  # rock wins (1 − ½)/3


def test_a_game_that_is_repeated_by_chance_is_worth_its_geometric_series():
    payoffs = np.array([[3.0, -1, 5], [-2, 1, 5]])  # its value is 1/7
    model = MarkovGame(np.full((6, 1), 0.75), payoffs[None])
    value, (first, second) = model.equilibrium()
    assert value == pytest.approx(4 / 7, abs=1e-5)
    assert (model.best_response(0, first), model.best_response(1, second)) == pytest.approx((-4 / 7, 4 / 7))
    assert model.best_response(0, [[1, 0]]) == pytest.approx(4)


def test_the_heist_is_worth_a_half_and_next_to_nothing_at_random():
    model = rules("Heist", size=5).model
    assert model.equilibrium().value == pytest.approx(0.5)
    assert model.best_response(0, np.full((model.states, 3), 1 / 3)) == pytest.approx(-(3.0**-6))


def test_soccer_is_played_as_its_model_says():
    """Both run forwards or down at random, which is far from symmetric once one has the ball."""
    game, rng = rules("Soccer"), np.random.default_rng(0)
    model, chances = game.model, np.array([[0, 0, 0.1, 0, 0.9], [0.5, 0.2, 0.2, 0.1, 0]])
    mixing = np.kron(np.eye(model.states), np.outer(*chances).ravel())
    values = np.linalg.solve(
        np.eye(model.states) - mixing @ model.transitions, mixing @ model.rewards.ravel()
    )
    returns = []
    for seed in range(1_500):
        game.reset(seed)
        while game.agents:
            rewards = game.step(
                {name: rng.choice(5, p=each) for name, each in zip(game.agents, chances, strict=True)}
            )[1]
        returns.append(rewards["player_0"])
    assert np.mean(returns) == pytest.approx(model.start @ values, abs=0.04)
    assert np.mean(returns) > 0.1


def test_in_soccer_both_players_see_the_same_game():
    game = rules("Soccer")
    model, strategy = game.model, np.random.default_rng(0).dirichlet(np.ones(5), (20, 20, 2))
    first, second = (model.best_response(seat, strategy[*game.observations(seat).T]) for seat in (0, 1))
    assert first == pytest.approx(second)
    assert first > 0.2


@pytest.mark.parametrize("name", ["Soccer", "Heist", "MatrixGame"])
def test_our_games_follow_pettingzoos_api(name):
    parallel_api_test(rules(name), num_cycles=50)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MarkovGame(np.ones((3, 1)), np.ones((1, 2, 2))), r"shape \(4, 1\)"),
        (lambda: MarkovGame([[1.5]], [[[1]]]), "at most 1"),
        (lambda: MarkovGame([[1]], [[[1]]]).best_response(0, [[1]]), "never end"),
        (lambda: MarkovGame([[0]], [[[1]]]).best_response(0, [[0.5]]), "sum to 1"),
        (lambda: rules("Heist", size=0), "size"),
        (lambda: rules("MatrixGame", payoffs=[1, 2]), "payoffs"),
    ],
)
def test_a_bad_game_is_named(call, message):
    with pytest.raises(MexError, match=message):
        call()

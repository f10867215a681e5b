"""The envs that sample a known model, and `mex-torch inspect`."""

import json
from collections import Counter

import gymnasium
import numpy as np
import pytest
from brute_force import histories, random_pomdp
from gymnasium.utils.env_checker import check_env
from helpers import ROOT, episodes

from mex_torch import MexError
from mex_torch.cli import main
from mex_torch.exact import PSR, policy_value, solve

TIGER_FILE = str(ROOT / "envs/tiger.POMDP")
FAMILIES = ["Revealing", "Decodable", "LatentMDP", "LowRank"]


def make(name, **kwargs):
    return gymnasium.make(f"mex/{name}-v0", **kwargs).unwrapped


def play(env, policy):
    history, total, ended = (env.reset()[0],), 0, False
    while not ended:
        action = policy(history)
        observation, reward, ended, _, _ = env.step(action)
        history, total = (*history, action, observation), total + reward
    return history, total


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        *((name, {}) for name in ["Tiger", "Lock", "TMaze", *FAMILIES]),
        *((name, {"steps": 2}) for name in ["Revealing", "Decodable"]),
        *((name, {"model": TIGER_FILE, "horizon": 3}) for name in ["POMDP", "PSR"]),
        *((name, {"model": random_pomdp(3)}) for name in ["POMDP", "PSR"]),
    ],
)
def test_gymnasiums_checker_accepts_it(name, kwargs):
    check_env(make(name, **kwargs))


@pytest.mark.parametrize("name", ["POMDP", "PSR"])
@pytest.mark.parametrize("seed", range(4))
def test_samples_follow_the_model(name, seed):
    def policy(history):
        return history[-1] % 2

    model = random_pomdp(seed)
    env = make(name, model=model, horizon=3)
    env.reset(seed=0)
    seen, returns = zip(*(play(env, policy) for _ in range(2000)), strict=True)
    counts = Counter(seen)
    for history in histories(model, 3):
        is_played = all(policy(history[:index]) == history[index] for index in (1, 3, 5))
        expected = 2000 * is_played * model.probability(history)
        assert abs(counts[history] - expected) <= 4.5 * expected**0.5
    assert np.mean(returns) == pytest.approx(
        policy_value(model, policy, 3), abs=4 * np.std(returns) / 2000**0.5
    )


def test_a_psr_with_signed_operators_is_sampled():
    """Jaeger's probability clock, which no finite POMDP can imitate."""
    cos, sin = np.cos(1), np.sin(1)
    turn = 0.5 * np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]])
    start, normaliser = np.array([0.75, 0, 0.25]), np.ones(3)
    clock = PSR(start, [[turn, np.outer(start, normaliser - normaliser @ turn)]], np.zeros((1, 3)))
    env = make("PSR", model=clock, horizon=3)
    env.reset(seed=0)
    share = np.mean([play(env, lambda history: 0)[0] == (2, 0, 0, 0, 0, 0, 0) for _ in range(4000)])
    assert share == pytest.approx(normaliser @ turn @ turn @ turn @ start, abs=0.015)


def test_one_sequence_opens_the_lock():
    env = make("Lock", horizon=4, actions=3, model_seed=5)
    values = [
        policy_value(env.model, lambda seen, code=code: code[len(seen) // 2])
        for code in np.ndindex(3, 3, 3, 3)
    ]
    assert sorted(values) == pytest.approx([0] * 80 + [1])


def test_the_t_maze_takes_a_memory_of_its_sign():
    env = make("TMaze", length=5)

    def walker(turn):
        return lambda history: turn(history) if history[-1] == env.JUNCTION else 1

    assert solve(env.model, env.horizon).value == 4
    assert policy_value(env.model, walker(lambda history: 0), env.horizon) == pytest.approx((4 - 0.1) / 2)
    history, total = play(env, walker(lambda history: 2 * history[0]))
    assert (len(history) // 2, total) == (6, 4)


@pytest.mark.parametrize("name", [*FAMILIES, "Lock"])
def test_the_model_seed_alone_draws_the_task(name):
    first, again, other = (make(name, model_seed=seed).model for seed in (1, 1, 2))
    assert np.array_equal(first.transitions(0), again.transitions(0))
    assert not all(np.array_equal(first.transitions(step), other.transitions(step)) for step in range(4))


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("Tiger", {"accuracy": 2}, "accuracy must be from 0 to 1"),
        ("Lock", {"actions": 0}, "actions must be a whole number"),
        ("TMaze", {"length": 10**6}, "which is the limit"),
        ("Revealing", {"steps": 10**9}, "which is the limit"),
        ("POMDP", {"model": TIGER_FILE}, "needs a horizon"),
        ("POMDP", {"model": "absent.POMDP"}, "Cannot read absent.POMDP"),
        ("PSR", {"model": 3}, "model must be a PSR"),
    ],
)
def test_a_bad_argument_is_named(name, kwargs, message):
    with pytest.raises(MexError, match=message):
        make(name, **kwargs)


@pytest.mark.parametrize("env", [TIGER_FILE, "mex/Lock-v0", "mex_torch:mex/Tiger", "Pendulum-v1"])
def test_the_horizon_sets_the_length_of_episodes(train, env):
    assert [row["length"] for row in episodes(train(env, horizon=9, steps=20).run_dir)] == [9, 9]


def inspect(capsys, *arguments):
    assert main(["inspect", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_inspect_prints_a_files_figures(capsys):
    figures = inspect(capsys, TIGER_FILE, "--horizon", "4")
    assert figures["optimal_value"] == pytest.approx(2.42125)
    expected = {"states": 2, "actions": 3, "observations": 2, "psr_rank": 2, "decodable": False}
    assert expected.items() <= figures.items()
    assert main(["inspect", TIGER_FILE, "--horizon", "4"]) == 0
    assert ["optimal_value", "2.42125"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_inspect_finds_the_family(capsys):
    figures = inspect(capsys, "mex/Revealing-v0", "--env-kwargs", '{"steps": 2, "alpha": 0.25}')
    assert (figures["revealing_steps"], figures["revealing_alpha_at_steps"]) == (2, pytest.approx(0.25))
    assert inspect(capsys, "mex/Decodable-v0", "--env-kwargs", '{"steps": 3}')["decodable_steps"] == 3


def test_a_figure_that_is_too_costly_is_null_and_the_rest_are_given(capsys):
    figures = inspect(capsys, TIGER_FILE, "--horizon", "30")
    assert figures["regular_alpha"] is None
    assert "limit" in figures["skipped"]["regular_alpha"]
    assert figures["optimal_value"] > 20


def test_inspect_refuses_an_env_with_no_model(capsys):
    assert main(["inspect", "CartPole-v1"]) != 0
    assert "has no known model" in capsys.readouterr().err

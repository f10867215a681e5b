"""The three rules and four losses, where they are exact."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from brute_force import env_of, q_table
from scipy.special import softmax
from scipy.stats import chisquare

from mex_torch import MexError, exact, finite
from mex_torch.finite.hypotheses import FiniteClass
from mex_torch.finite.losses import Minimax, Sample, TrajectoryAverage
from mex_torch.objective import Terms
from mex_torch.rules import RULES
from mex_torch.settings import Settings

RULE_NAMES = list(RULES)
VALUES, LOSSES = np.array([0.0, 1.0, 2.5, 4.0, 9.0]), np.array([1.0, 1.5, 3.5, 6.0, math.inf])


def chooser(rule, **settings):
    instance = RULES[rule](Settings(**settings), torch.Generator().manual_seed(0))
    return lambda: instance.choose(Terms(torch.tensor(VALUES), torch.tensor(LOSSES / 10), 10), 1.0)


def coin(heads, rewards=(0, 0, 1)):
    """From state 0, a toss leads to state 2 or state 1, where the second and last step is paid."""
    return exact.MDP([[[0, 1 - heads, heads], [0, 1, 0], [0, 0, 1]]], [rewards], [1, 0, 0])


@pytest.mark.parametrize(("eta", "expected"), [(0.1, 3), (0.7, 2), (1, 1), (3, 0), (math.inf, 0)])
def test_mex_takes_the_maximiser(eta, expected):
    assert chooser("mex", eta=eta)() == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 1), ({"radius": 3}, 2), ({"radius": 3, "eta": 0.5}, 3), ({"radius": 9, "eta": math.inf}, 0)],
)
def test_ucb_takes_the_best_value_within_the_radius(settings, expected):
    assert chooser("ucb", **settings)() == expected


@pytest.mark.parametrize(
    ("settings", "w", "eta"),
    [({}, 1, 1), ({"eta": 0.5, "value_weight": 0.2}, 0.2, 0.5), ({"eta": math.inf, "value_weight": 5}, 0, 1)],
)
def test_ps_draws_from_the_enumerated_posterior(settings, w, eta):
    choose = chooser("ps", **settings)
    counts = np.bincount([choose() for _ in range(4_000)], minlength=5)
    assert counts[4] == 0
    assert chisquare(counts[:4], 4_000 * softmax(w * VALUES - eta * LOSSES)[:4]).pvalue > 0.001
    assert chisquare(counts[:4], 4_000 * softmax((w + 0.2) * VALUES - eta * LOSSES)[:4]).pvalue < 0.001


def test_ps_draws_from_the_posterior_of_its_own_data():
    heads = np.array([0.2, 0.5, 0.8])
    models, env = [coin(chance) for chance in heads], env_of(coin(0.5), 2)
    scale = 2  # the value of starting in the state that pays
    counts, expected, with_no_optimism = np.zeros((3, 3))
    for seed in range(300):
        result = finite.learn(models, env, 4, "ps", seed=seed, value_weight=3)
        seen = result.returns[:3].sum()
        log_likelihood = seen * np.log(heads) + (3 - seen) * np.log(1 - heads)
        expected += softmax(3 * math.sqrt(4) * heads / scale + log_likelihood)
        with_no_optimism += softmax(log_likelihood)
        counts[result.chosen[3]] += 1
    assert chisquare(counts, expected).pvalue > 0.001
    assert chisquare(counts, with_no_optimism).pvalue < 0.001


def test_the_confidence_set_keeps_the_truth_at_its_stated_rate():
    """f* is the most optimistic, so it plays for exactly as long as it is in the set."""
    models, env = [coin(chance) for chance in (0.3, 0.5, 0.7)], env_of(coin(0.7), 2)

    def share_lost(**settings):
        runs = (finite.learn(models, env, 30, "ucb", seed=seed, **settings) for seed in range(100))
        return np.mean([(run.chosen != 2).any() for run in runs])

    assert share_lost() <= 0.05
    assert share_lost(radius=0.1) > 0.25


def test_squared_td_error_prefers_a_wrong_table_and_both_bellman_losses_prefer_the_truth():
    """The wrong table narrows the gap between the outcomes, and so the noise in its own targets."""
    truth = q_table(coin(0.5), 2)
    flattened = q_table(coin(0.5, (0, 0.4, 0.8)), 2)
    members = FiniteClass([truth, flattened], 2, 1, 3, None)
    minimax, average = Minimax(members), TrajectoryAverage(members)
    for tosses in np.random.default_rng(0).integers(2, size=(20, 50)):
        played = [[Sample(0, 0, 0, 0, 1 + x, False), Sample(1, 1 + x, 0, x, 1 + x, True)] for x in tosses]
        minimax.add(played)
        average.add(played)
    squared_td = minimax.errors.diagonal(axis1=1, axis2=2).sum(axis=0)
    nats = 1_000 * 4 / members.scale**2  # of a mean squared error of 1
    assert squared_td / nats == pytest.approx([0.25, 0.14], abs=0.01)
    assert minimax.totals(0.0) / nats == pytest.approx([0, 0.1], abs=0.01)
    assert minimax.totals(1.0).argmin() == 0
    assert average.totals(0.0).argmin() == 0


def test_the_log_partition_form_matches_its_formula():
    rng = np.random.default_rng(0)
    tables = rng.random((4, 2, 1, 3))
    result = finite.learn(tables, env_of(coin(0.5), 2), 5, "ps", eta=0.7)
    unit = tables.max() ** 2 / 4
    outcomes = [(int(1 + reward), reward) for reward in result.returns]
    for f, loss in zip(tables, result.losses, strict=True):
        first = [
            sum((g[0, 0, 0] - f[1, 0, state]) ** 2 for state, _ in outcomes) / unit for g in (f, *tables)
        ]
        last = [sum((g[1, 0, state] - r) ** 2 for state, r in outcomes) / unit for g in (f, *tables)]
        added = sum(
            -0.7 * own - math.log(np.exp(-0.7 * np.array(rest)).mean()) for own, *rest in (first, last)
        )
        assert -0.7 * loss == pytest.approx(added)


def tiger(accuracy):
    return gymnasium.make("mex/Tiger-v0", accuracy=accuracy).unwrapped.model


def test_a_psr_has_the_trajectory_likelihood_and_value_of_its_pomdp():
    models = [tiger(0.6), tiger(0.85), tiger(0.99)]
    by_pomdps = finite.learn(models, gymnasium.make("mex/Tiger-v0"), 300, exploration="psr")
    by_psrs = finite.learn(
        list(map(exact.to_psr, models)), gymnasium.make("mex/Tiger-v0"), 300, exploration="psr"
    )
    assert by_psrs.losses == pytest.approx(by_pomdps.losses)
    assert by_pomdps.losses.argmin() == 1
    assert by_psrs.measured["bias"][0] == pytest.approx(2.42125 - exact.solve(models[2], 4).value)


@pytest.mark.parametrize("rule", RULE_NAMES)
@pytest.mark.parametrize("loss", ["likelihood", "minimax", "average"])
def test_optimism_finds_what_a_greedy_choice_never_tries(rule, loss):
    following = np.eye(4)[[[1, 3, 3, 3], [2, 3, 3, 3]]]

    def chain(first, second):
        """Action 0 pays 0.1 at once. Action 1 leads on to two actions that may pay."""
        return exact.MDP(following, [[0.1, 0, first, 0], [0, 0, second, 0]], np.eye(4)[0])

    models, settings = [chain(0, 0), chain(1, 0), chain(0, 0.9)], {}
    if loss != "likelihood":
        settings = {"bellman_loss": loss, "batch_episodes": 20}
    hypotheses = models if loss == "likelihood" else [q_table(model, 2) for model in models]
    regret = finite.learn(hypotheses, env_of(models[2], 2), 300, rule, **settings).measured["regret"]
    assert regret[-100:].max() == 0
    if rule != "ps":  # which explores by its randomness too
        greedy = finite.learn(hypotheses, env_of(models[2], 2), 300, rule, eta=math.inf, **settings)
        assert greedy.measured["regret"] == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("hypotheses", "settings", "message"),
    [
        ([], {}, "one or more"),
        ([coin(0.5), np.zeros((2, 1, 3))], {}, "not a mix"),
        ([np.zeros((2, 3, 1))], {}, r"Hypothesis 0 has shape .*\(2, 1, 3\)"),
        ([np.full((2, 1, 3), np.nan)], {}, "Hypothesis 0 holds NaN"),
        ([coin(0.5), tiger(0.8)], {}, "Hypothesis 1 has 3 actions"),
        ([coin(0.0)], {}, "Every hypothesis calls episode 1 .*impossible"),
        ([coin(0.5)], {"bellman_loss": "average"}, "likelihood"),
        ([coin(0.5)], {"rule": "usb"}, "ucb"),
        ([coin(0.5)], {"hidden": [3]}, "hidden"),
        ([coin(0.5)], {"eta": -1}, "Bad value -1 for eta"),
    ],
)
def test_bad_input_is_named(hypotheses, settings, message):
    with pytest.raises(MexError, match=message):
        finite.learn(hypotheses, env_of(coin(1.0), 2), 3, **settings)

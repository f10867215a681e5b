"""E2D, a prior that is not uniform, and exploration by core action sequences."""

import math

import gymnasium
import numpy as np
import pytest
from brute_force import env_of, q_table
from scipy.special import softmax
from scipy.stats import chisquare
from test_finite import coin

from mex_torch import MexError, complexity, exact, finite
from mex_torch.envs import known
from mex_torch.finite import playing


def arms_with_a_clue(arms, has_clue=True):
    """One arm wins more often. The last action never wins, and leads to a state that names that arm."""
    models = []
    for best in range(arms):
        transitions = np.tile(np.eye(arms + 3), (arms + 1, 1, 1))
        wins = 0.4 + 0.2 * (np.arange(arms) == best)
        transitions[:, 0] = 0
        transitions[:arms, 0, 1:3] = np.column_stack([1 - wins, wins])
        transitions[arms, 0, 3 + best * has_clue] = 1
        models.append(exact.MDP(transitions, [np.eye(arms + 3)[2]] * (arms + 1), np.eye(arms + 3)[0]))
    return models


def test_e2d_alone_takes_an_action_that_informs_and_never_pays():
    def regret(rule, has_clue=True):
        models = arms_with_a_clue(8, has_clue)
        runs = [finite.learn(models, env_of(models[seed + 3], 2), 120, rule, seed=seed) for seed in range(3)]
        return np.mean([run.measured["total_regret"][-1] for run in runs])

    assert 2.5 * regret("e2d") < min(
        regret("mex"), regret("ps"), regret("ucb"), regret("e2d", has_clue=False)
    )


def test_e2d_learns_a_bandit_and_its_regret_is_that_of_what_it_plays():
    models = complexity.bernoulli_bandits(0.2 + 0.6 * np.eye(3))
    result = finite.learn(models, env_of(models[1], 1), 400, "e2d")
    regret = result.measured["regret"]
    assert set(regret.round(9)) == {0, 0.6} and not regret[100:].any() and result.chosen[-1] == 1
    assert result.returns.mean() == pytest.approx(0.8 - regret.mean(), abs=0.05)


@pytest.mark.parametrize("rule", ["e2d", "ps"])
def test_close_means_do_not_make_a_bernoulli_reward_look_precise(rule):
    models = complexity.bernoulli_bandits([[0.1, 0.15], [0.1, 0.05]])
    for seed in range(6):
        losses = finite.learn(models, env_of(models[0], 1), 60, rule, seed=seed).losses
        assert losses[0] - losses[1] < math.log(2 / 0.05), "the truth is within β"


def test_on_a_long_task_e2d_chooses_among_the_greedy_policies():
    env = gymnasium.make("mex/RiverSwim-v0")
    river = env.unwrapped.model
    models = [
        exact.MDP(river.transitions(0), river.rewards(0) * [[1], [each]], river.start) for each in (0, 1)
    ]
    result = finite.learn(models, env, 40, "e2d", prior=[0.999, 0.001])
    assert result.chosen[[0, -1]].tolist() == [0, 1] and result.measured["regret"][20:].max() < 1e-9


def test_ps_draws_from_the_prior_times_the_likelihood():
    heads, prior = np.array([0.2, 0.5, 0.8]), np.array([6, 3, 1])
    models, env, counts, expected, flat = (
        [coin(each) for each in heads],
        env_of(coin(0.5), 2),
        *np.zeros((3, 3)),
    )
    for seed in range(200):
        result = finite.learn(models, env, 2, "ps", seed=seed, prior=prior, value_weight=0, eta=2)
        log_likelihood = 2 * np.log(heads if result.returns[0] else 1 - heads)
        expected, flat = expected + softmax(log_likelihood + np.log(prior)), flat + softmax(log_likelihood)
        counts[result.chosen[1]] += 1
    assert chisquare(counts, expected).pvalue > 0.001 > chisquare(counts, flat).pvalue


@pytest.mark.parametrize("rule", ["mex", "ps", "ucb", "e2d"])
def test_a_hypothesis_with_no_prior_is_never_chosen_and_equal_weights_change_nothing(rule):
    models, env = [coin(each) for each in (0.3, 0.5, 0.7)], env_of(coin(0.7), 2)
    chosen = [finite.learn(models, env, 30, rule, prior=each).chosen for each in (None, [2, 2, 2], [1, 1, 0])]
    assert (chosen[0] == chosen[1]).all() and 2 in chosen[0] and 2 not in chosen[2]


def test_the_log_partition_function_is_under_the_prior():
    """With all of its weight on one table, that table's loss cancels itself."""
    tables = np.random.default_rng(0).random((3, 2, 1, 3))
    losses = [
        finite.learn(tables, env_of(coin(0.5), 2), 5, "ps", prior=each).losses[1]
        for each in ([0, 1, 0], None)
    ]
    assert losses[0] == pytest.approx(0) and abs(losses[1]) > 0.01


class Recorded(gymnasium.Wrapper):
    def reset(self, **options):
        self.__dict__.setdefault("episodes", []).append([])
        return super().reset(**options)

    def step(self, action):
        self.episodes[-1].append(action)
        return super().step(action)


def test_core_exploration_acts_uniformly_and_then_plays_a_core_sequence(monkeypatch):
    monkeypatch.setattr(known, "_HARMLESS", (Recorded, *known._HARMLESS))
    model = exact.MDP(np.ones((3, 1, 1)), [[1], [0], [0]])
    env = Recorded(env_of(model, 4))
    result = finite.learn([model], env, 400, exploration="core", core_actions=[(1, 2), (2, 2), (1,)])
    by_step = [{tuple(each) for each in env.episodes[1 + h :: 4]} for h in range(4)]
    assert by_step[0] == {(1, 2, 0, 0), (2, 2, 0, 0)}
    assert by_step[1] == {(first, second, 2, 0) for first in range(3) for second in (1, 2)}
    assert by_step[3] == {(0, 0, first, second) for first in range(3) for second in (1, 2)}
    assert result.measured["played_regret"][:4] == pytest.approx([2, 2 + 2 / 3, 2 + 2 / 3, 1 + 2 / 3])


def test_the_classs_core_tests_find_a_hidden_sequence_that_uniform_play_does_not():
    def lock(is_open):
        """Only action 1, five times over, shows whether the last state is a prize."""
        transitions = np.tile(np.eye(8)[7], (3, 8, 1))
        transitions[1, :5] = np.eye(8)[[1, 2, 3, 4, 5 + is_open]]
        emissions = np.eye(2)[[0, 0, 0, 0, 0, 0, 1, 0]]
        rewards = np.zeros((3, 8))
        rewards[0, 0], rewards[:, 6] = 0.1, 1
        return exact.POMDP(transitions, emissions, rewards, np.eye(8)[0])

    models = [lock(False), lock(True)]
    assert any(each[:5] == (1,) * 5 for each in playing.core_actions(None, models, 6)[0])

    def last_choice(exploration):
        return finite.learn(models, env_of(models[1], 6), 48, eta=math.inf, exploration=exploration).chosen[
            -1
        ]

    assert (last_choice("core"), last_choice("psr")) == (1, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rule": "e2d", "hypotheses": [q_table(coin(0.5), 2)]}, "E2D needs models"),
        ({"rule": "e2d", "eta": 2}, "takes no eta"),
        ({"rule": "e2d", "gamma": 0}, "gamma must be"),
        ({"gamma": 0.9}, "for the rule e2d"),
        ({"prior": [1, 1]}, "needs 1 weights"),
        ({"prior": [-1]}, "negative"),
        ({"core_actions": [(0,)]}, "are for exploration"),
        ({"exploration": "core", "core_actions": [(1,)]}, "each below 1"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(MexError, match=message):
        finite.learn(**{"hypotheses": [coin(0.5)], "env": env_of(coin(0.5), 2), "episodes": 3} | settings)

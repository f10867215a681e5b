"""Filtering, planning, PSRs and structure, against brute force and closed forms."""

import itertools

import brute_force
import numpy as np
import pytest
from brute_force import histories, joint, random_pomdp

from mex_torch import MexError
from mex_torch.envs.tasks.pomdps import Decodable, LatentMDP, Lock, LowRank, Revealing, Tiger
from mex_torch.exact import MDP, POMDP, PSR, TooLarge, policy_value, solve, structure, to_psr
from mex_torch.exact.psr import psr_rank, to_psr_over
from mex_torch.exact.regularity import decoding_operators, regular_alpha, revealing_operators

SEEDS = range(8)
TIGER = Tiger().model
STAY, SHOW, UNPAID = np.eye(2)[None], np.eye(2), np.zeros((1, 2))


@pytest.mark.parametrize("seed", SEEDS)
def test_filtering_is_bayes_rule(seed):
    model = random_pomdp(seed)
    for history in histories(model, 2):
        chances = joint(model, history)
        assert model.probability(history) == pytest.approx(chances.sum(), abs=1e-14)
        if chances.any():
            assert model.filter(history) == pytest.approx(chances / chances.sum())
        else:
            with pytest.raises(MexError, match="has probability 0"):
                model.filter(history)


@pytest.mark.parametrize("horizon", [1, 2, 3])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_optimal_policy_earns_the_best_value_of_all(seed, horizon):
    best = brute_force.optimum(random_pomdp(seed), horizon)
    for model in (random_pomdp(seed), to_psr(random_pomdp(seed))):
        value, policy = solve(model, horizon)
        assert value == pytest.approx(best, abs=1e-9)
        assert policy_value(model, policy, horizon) == pytest.approx(best, abs=1e-9)


def test_tiger_has_its_known_values():
    assert [solve(TIGER, horizon).value for horizon in (1, 2, 3, 4)] == pytest.approx([-1, -2, 2.72, 2.42125])


@pytest.mark.parametrize("seed", SEEDS)
def test_the_value_of_a_random_policy_that_reads_its_whole_history(seed):
    def policy(history):
        return np.random.default_rng(history).dirichlet([1, 1])

    model = random_pomdp(seed)
    expected = brute_force.value(model, 3, lambda history, values: policy(history) @ values)
    assert policy_value(model, policy, 3) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_psr_gives_every_trajectory_its_pomdps_probability(seed):
    model = random_pomdp(seed, states=5)
    psr = to_psr(model, rewards=False)
    assert max(abs(psr.probability(each) - model.probability(each)) for each in histories(model, 4)) < 1e-9


@pytest.mark.parametrize("seed", [0, 2])
def test_a_predictive_state_holds_the_predictions_of_the_core_tests(seed):
    model = random_pomdp(seed, states=4)
    psr = to_psr(model)
    for history in filter(model.probability, histories(model, 1)):
        for (pairs, then), prediction in zip(psr.core_tests[0], psr.filter(history), strict=True):
            outcome = np.ones(model.states) if then is None else model.rewards(0)[then]
            expected = joint(model, (*history, *itertools.chain(*pairs))) @ outcome
            assert prediction == pytest.approx(expected / model.probability(history))


def test_rewards_can_need_tests_that_observations_do_not():
    drifting_unseen = POMDP([[[0.5, 0.5], [0, 1]]], np.ones((2, 1)), [[0, 1]], start=[1, 0])
    assert [psr_rank(drifting_unseen, rewards) for rewards in (False, True)] == [1, 2]
    assert solve(to_psr(drifting_unseen), 3).value == pytest.approx(0 + 0.5 + 0.75)


@pytest.mark.parametrize("horizon", [1, 2, 3])
@pytest.mark.parametrize("seed", range(4))
def test_the_rank_at_a_horizon_is_that_of_the_system_dynamics_matrices(seed, horizon):
    model, ranks = random_pomdp(seed, states=5), [1]
    for step in range(horizon):
        cut = 2 * step + 1 + (model.first_emission is not None)
        pasts = sorted({history[:cut] for history in histories(model, horizon)})
        tests = sorted({history[cut:] for history in histories(model, horizon)})
        matrix = [[model.probability(past + test) for test in tests] for past in pasts]
        ranks.append(np.linalg.matrix_rank(matrix, 1e-11))
    assert structure.rank_at_horizon(model, horizon + 1) == max(ranks)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_revealing_pomdp_has_the_alpha_that_was_asked_for_and_no_sooner(steps):
    model = Revealing(steps=steps, alpha=0.3).model
    alphas = [structure.revealing_alpha(model, 4, length) for length in range(1, steps + 1)]
    assert alphas == pytest.approx([0] * (steps - 1) + [0.3])


def test_the_revealing_alpha_is_that_of_the_worst_action():
    assert structure.revealing_alpha(Lock(accuracy=0.8).model, 6) == pytest.approx(0.8 - 0.2)
    assert structure.revealing_alpha(TIGER, 4) == 0


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_decodable_pomdp_needs_the_steps_that_were_asked_for(steps):
    assert structure.decoding_length(Decodable(steps=steps).model, 5) == steps


def test_noise_or_a_hidden_context_cannot_be_decoded():
    assert structure.decoding_length(Revealing().model, 4) is None
    assert structure.decoding_length(LatentMDP().model, 4) is None
    assert structure.decoding_length(LatentMDP(contexts=1).model, 4) == 1


def test_a_low_rank_pomdp_has_a_small_psr():
    assert structure.rank_at_horizon(LowRank(states=12, rank=3).model, 4) == 3


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("steps", [1, 2])
def test_the_tractable_families_are_as_regular_as_the_theory_says(seed, steps):
    assert regular_alpha(Decodable(steps=steps, model_seed=seed).model, 4) == pytest.approx(1)
    for symbols in (2, 3):
        model = Revealing(symbols, steps=steps, alpha=0.5, model_seed=seed).model
        assert 0.5 / model.states**0.5 <= regular_alpha(model, 4) <= (1 if steps > 1 else 0.99)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_operators_of_longer_tests_give_each_trajectory_its_probability(steps):
    decodable, revealing = Decodable(2, steps=steps, variants=1).model, Revealing(2, steps=steps).model
    cases = [(decodable, decoding_operators(decodable, 4, steps))]
    cases += [(revealing, revealing_operators(revealing, 4, steps, weighted)) for weighted in (False, True)]
    for model, operators in cases:
        start = np.array([model.probability(test) for test in histories(model, steps - 1)])
        for history in histories(model, 3):
            vector = start
            for operator, seen, action in zip(operators, history[::2], (*history[1::2], 0), strict=True):
                vector = operator[seen, action] @ vector
            assert vector.item() == pytest.approx(model.probability(history), abs=1e-12)


def test_what_follows_the_last_action_does_not_count():
    shuffle, blank = np.full((1, 2, 2), 0.5), np.full((1, 2, 2), 0.5)
    model = POMDP([shuffle, shuffle], [SHOW[None], blank], UNPAID, first_emission=SHOW)
    assert (structure.decoding_length(model, 2), structure.revealing_alpha(model, 2)) == (1, 1)
    assert regular_alpha(model, 2) == pytest.approx(1)
    assert [structure.rank_at_horizon(MDP(STAY, UNPAID), horizon) for horizon in (1, 2)] == [1, 2]


@pytest.mark.parametrize("seed", [1, 3])
def test_the_regular_alpha_is_the_largest_that_meets_both_conditions(seed):
    model = random_pomdp(seed)
    psr, bounds = to_psr_over(model, 3, rewards=False), [1]

    def mass(step, vector):
        if step == 3:
            return abs(vector @ psr.normaliser(3))
        return max(sum(mass(step + 1, each @ vector) for each in by_seen) for by_seen in psr.operators(step))

    for step in range(3):
        size = len(psr.core_tests[step])
        sequences = {tuple(action for action, _ in test.pairs) for test in psr.core_tests[step + 1]}
        for vector in [*np.eye(size), *np.random.default_rng(0).normal(size=(3, size))]:
            bounds.append(abs(vector).sum() / mass(step, vector))
            if step < 2:
                spread = abs(psr.operators(step) @ vector).sum(axis=(1, 2)).max()
                bounds.append(len(sequences) * abs(vector).sum() / spread)
    assert regular_alpha(model, 4) == pytest.approx(min(bounds))


@pytest.mark.parametrize(
    "compute",
    [
        lambda model: solve(model, 10**9),
        lambda model: solve(model, 8),
        lambda model: policy_value(model, lambda history: 0, 30),
        lambda model: regular_alpha(model, 10**9),
        lambda model: structure.rank_at_horizon(model, 10**9),
        lambda model: structure.revealing_alpha(model, 30, 20),
    ],
)
def test_what_is_exponential_refuses_and_states_its_limit(compute):
    with pytest.raises(TooLarge, match=r"needs over [\d,]+ \w+.*, which is the limit"):
        compute(random_pomdp(0, states=6, actions=3, observations=100))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: POMDP([[[0.5, 0.6], [0, 1]]], SHOW, UNPAID), r"transitions\[0, 0\] sums to 1.1"),
        (lambda: POMDP(STAY, [[2, -1], [0, 1]], UNPAID), r"emissions\[0\] holds -1"),
        (lambda: POMDP(STAY, np.eye(3), UNPAID), r"emissions has shape \(3, 3\)"),
        (lambda: POMDP(STAY, SHOW, [[0, np.nan]]), "rewards holds NaN"),
        (lambda: POMDP(STAY, SHOW, [[0], [1, 2]]), "rewards is not an array"),
        (lambda: POMDP(STAY, SHOW, UNPAID, start=[1]), "start has shape"),
        (lambda: POMDP([STAY] * 2, SHOW, [UNPAID] * 3), r"disagree on the number of steps: \[2, 3\]"),
        (lambda: PSR([1], [[[[0.5]], [[0.5]]]], [[0]], normaliser=[2]), "no distribution"),
        (lambda: solve(PSR([1], [[[[2]], [[-1]]]], [[0]], normaliser=[1]), 2), "no distribution"),
        (lambda: policy_value(PSR([1], [[[[2]], [[2]]]], [[0]], [1]), lambda _: 0, 2), "no distribution"),
        (lambda: PSR([1], [[[[[1]]]]], 0), "rewards for"),
        (lambda: solve(Tiger(), 2), "env.unwrapped.model"),
        (lambda: TIGER.filter((2, 0.0, 1)), "is no history"),
        (lambda: solve(TIGER), "needs a horizon"),
        (lambda: solve(TIGER, 2.5), "horizon must be a whole number"),
        (lambda: solve(Lock().model, 7), "defines only 6 steps"),
        (lambda: solve(TIGER, 1).policy((2, 0, 0)), "horizon of 1 is over"),
        (lambda: TIGER.filter((2, 0)), "is no history"),
        (lambda: policy_value(TIGER, lambda history: 3, 2), "gave 3"),
        (lambda: policy_value(TIGER, lambda history: [0.5, 0.6, 0], 2), "nor their probabilities"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(MexError, match=message):
        mistake()

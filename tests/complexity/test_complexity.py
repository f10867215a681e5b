"""Each measure against closed forms, brute force, and the theory's inequalities."""

import itertools
import math
import zlib

import numpy as np
import pytest
from brute_force import env_of, histories, q_table, random_pomdp
from scipy.optimize import linprog

from mex_torch import MexError, complexity, exact, finite
from mex_torch.envs.tasks.mdps import LinearMDP
from mex_torch.envs.tasks.pomdps import Decodable, LatentMDP, Revealing
from mex_torch.exact import TooLarge

SEEDS = range(4)


def needles(arms, base=0.0, gap=1.0):
    """Each of the class has its own best arm. In the truth, none is better."""
    *models, truth = complexity.bernoulli_bandits(base + gap * np.eye(arms + 1, arms))
    return models, truth


def random_mdps(seed, count, states=2, horizon=2, same_rewards=False):
    """Returns are within [0, 1]."""
    rng = np.random.default_rng(seed)
    rewards = rng.random((count, 2, states)) / horizon
    rows = rng.dirichlet(np.full(states, 0.5), (count, 2, states))
    return [exact.MDP(rows[at], rewards[0 if same_rewards else at], np.eye(states)[0]) for at in range(count)]


def longest_by_definition(values, epsilon):
    """The conditions change only where ε′ passes the norm of some function on some set."""
    sizes, places = abs(values), range(values.shape[1])
    orders = [each for length in range(1, len(places) + 1) for each in itertools.permutations(places, length)]
    norms = {each: np.linalg.norm(sizes[:, each], axis=1) for each in [(), *orders]}
    bars = np.unique(np.append(np.concatenate([*norms.values()]), epsilon))
    bars = bars[bars >= epsilon][:, None]

    def is_valid(order):
        steps = (
            ((norms[order[:at]] <= bars) & (sizes[:, each] > bars)).any(axis=1)
            for at, each in enumerate(order)
        )
        return np.all([*steps], axis=0).any()

    return max((len(order) for order in orders if is_valid(order)), default=0)


@pytest.mark.parametrize("seed", range(30))
def test_the_eluder_dimension_is_that_of_its_definition_and_its_witness_shows_it(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(6, 5)) ** 3 if seed % 2 else rng.integers(-2, 3, (6, 5)) / 2
    result = complexity.eluder_dimension(values, epsilon := 0.5 * (seed % 3))
    assert (result.value, result.kind) == (longest_by_definition(values, epsilon), "exact")
    order, functions, bar, _ = result.witness
    assert len(order) == result.value and bar >= epsilon
    for at, function in enumerate(functions):
        assert np.linalg.norm(values[function, order[:at]]) <= bar < abs(values[function, order[at]])


def test_the_eluder_dimension_has_its_closed_forms():
    assert [complexity.eluder_dimension(np.eye(60), each).value for each in (0.5, 1)] == [60, 0]
    assert complexity.eluder_dimension(np.tri(40), 0.5).value == 40  # thresholds
    corners = np.array([*itertools.product([0, 1], repeat=4)])
    assert complexity.eluder_dimension(corners @ corners.T % 2, 0.5).value == 4  # linear, over two elements
    # At ε itself only one surprise is possible. A larger ε′ allows both.
    assert complexity.eluder_dimension([[1, 0.6], [0.6, 1]], 0.1).value == 2


@pytest.mark.parametrize("kind", ["q-type", "v-type"])
def test_a_needle_among_arms_costs_the_q_type_each_arm_and_the_v_type_one_state(kind):
    models, truth = needles(5)
    expected = 5 if kind == "q-type" else 1
    for distributions in ("policies", "points"):
        assert (
            complexity.bellman_eluder_dimension(models, truth, 0.5, None, kind, distributions).value
            == expected
        )
    assert complexity.bilinear_rank(models, truth, kind=kind).value == expected


@pytest.mark.parametrize("seed", range(4))
def test_rounding_is_no_surprise_even_at_an_epsilon_of_zero(seed):
    (truth,) = random_mdps(seed, 1, states=8, horizon=3)
    assert complexity.bellman_eluder_dimension([truth], truth, 0, 3, distributions="points").value == 0


def mean_residuals(tables, truth, kind):
    """[steps, g, f], by sums over states."""
    found, reach = [], np.tile(truth.start, (len(tables), 1))
    for step in range(tables.shape[1]):
        following = tables[:, step + 1].max(axis=1) if step + 1 < tables.shape[1] else 0 * reach
        residual = (
            tables[:, step] - truth.rewards(0) - np.einsum("ast,gt->gas", truth.transitions(0), following)
        )
        policy = np.eye(truth.actions)[tables[:, step].argmax(axis=1)].swapaxes(1, 2)
        found.append(np.einsum(f"gas,{'f' if kind == 'q-type' else 'g'}as,fs->gf", residual, policy, reach))
        reach = np.einsum("fs,fas,ast->ft", reach, policy, truth.transitions(0))
    return found


@pytest.mark.parametrize("kind", ["q-type", "v-type"])
def test_the_factors_give_the_mean_residuals_and_a_linear_mdp_has_the_rank_of_its_features(kind):
    env, rng = LinearMDP(states=12, dimension=3, horizon=3), np.random.default_rng(0)
    tables = np.einsum("asd,ghd->ghas", env.features, rng.random((10, 3, 3)))
    result = complexity.bilinear_rank(tables, env.model, kind=kind)
    for w, x, expected in zip(*result.witness, mean_residuals(tables, env.model, kind), strict=True):
        np.testing.assert_allclose(w @ x.T, expected, atol=1e-9)
        assert np.linalg.norm(w, axis=1).max() == pytest.approx(1)
    assert result.value == 3
    assert complexity.bilinear_rank(rng.random(tables.shape), env.model).value > 3
    dimension = complexity.bellman_eluder_dimension(tables, env.model, 0.05, kind=kind).value
    assert dimension == max(
        complexity.eluder_dimension(each, 0.05).value for each in mean_residuals(tables, env.model, kind)
    )


def test_the_information_gain_has_its_closed_form_and_its_bound_is_close(monkeypatch):
    gain = complexity.information_gain([np.eye(3), 2 * np.eye(2)], episodes=6, epsilon=0.5)
    assert gain.is_exact and gain.value == pytest.approx(3 * math.log(1 + 4) + 2 * math.log(1 + 24))
    assert gain.witness[0].tolist() == [2, 2, 2]
    features = np.random.default_rng(0).normal(size=(1, 5, 3))
    best = complexity.information_gain(features, 12).value
    monkeypatch.setattr("mex_torch.complexity.bilinear._MOST_ENUMERATED", 0)
    bound = complexity.information_gain(features, 12)
    assert bound.kind == "upper bound" and best <= bound.value < best + 0.03


def random_policy(number, actions=2):
    return lambda step, window: zlib.crc32(repr((number**3, step, window)).encode()) // 7 % actions


@pytest.mark.parametrize("memory", [0, 1])
def test_a_revealing_pomdp_is_po_bilinear_and_its_link_functions_have_no_error(memory):
    truth, other = (Revealing(symbols=2, model_seed=seed).model for seed in (0, 1))
    policies = [random_policy(number) for number in range(30)]
    right = [(each, complexity.link_function(truth, each, 4, memory)) for each in policies]
    assert complexity.po_bilinear_rank(right, truth, 4, memory).value == 0
    policy, link = right[0]
    value = exact.policy_value(
        truth, lambda history: policy(len(history) // 2, history[-2 * memory - 1 :]), 4
    )
    assert sum(truth.probability((seen,)) * link(0, (seen,)) for seen in range(2)) == pytest.approx(value)
    wrong = [(each, complexity.link_function(other, each, 4, memory)) for each in policies]
    # At most the states, times the pasts that a window can hold.
    assert memory * 2 < complexity.po_bilinear_rank(wrong, truth, 4, memory).value <= 2 * 4**memory


@pytest.mark.parametrize("kind", ["q-type", "v-type"])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_witness_lies_between_its_bounds_and_a_smaller_kappa_allows_a_lower_rank(seed, kind):
    truth, *models = random_mdps(seed, 7, states=3, horizon=3)
    results = [complexity.witness_rank(models, truth, 3, kind, kappa) for kappa in (None, 0.01)]
    tables = np.array([q_table(model, 3) for model in models])
    for result in results:
        w, x, kappa, errors, misfits = result.witness
        np.testing.assert_allclose(errors, mean_residuals(tables, truth, kind), atol=1e-9)
        for left, right, error, misfit in zip(w, x, errors, misfits, strict=True):
            assert (kappa * error - 1e-7 <= left @ right.T).all() and (left @ right.T <= misfit + 1e-7).all()
    assert results[0].witness.kappa == 1
    assert results[1].value == 1 <= results[0].value <= complexity.bilinear_rank(models, truth, 3, kind).value


def two_step_needles(arms):
    def model(means):
        transitions = np.tile(np.eye(3), (arms, 1, 1))
        transitions[:, 0] = np.column_stack([0 * means, 1 - means, means])
        return exact.MDP(transitions, [[0, 0, 1]] * arms, [1, 0, 0])

    return [model(each) for each in np.eye(arms)], model(np.zeros(arms))


def test_weaker_discriminators_lower_kappa():
    models, truth = two_step_needles(3)
    result = complexity.witness_rank(models, truth, 2, discriminators=np.tile([0, 0, 0.25], (1, 3, 3, 1)))
    assert (result.value, result.witness.kappa) == (3, pytest.approx(0.25))
    with pytest.raises(MexError, match=r"at most 0\.25"):
        complexity.witness_rank(
            models, truth, 2, kappa=0.5, discriminators=np.tile([0, 0, 0.25], (1, 3, 3, 1))
        )


def hellinger(first, second):
    return 1 - np.sqrt(first * second) - np.sqrt((1 - first) * (1 - second))


@pytest.mark.parametrize("gamma", [0, 0.5, 2, 40])
def test_the_dec_of_a_needle_has_its_closed_form(gamma):
    models, truth = needles(4, base=0.5, gap=0.2)
    gain = 0.2 + gamma * hellinger(0.7, 0.5)  # from pulling the needle, which has the chance 1/4
    result = complexity.dec(models, truth, gamma)
    assert result.is_exact and result.value == pytest.approx(0.2 - gain / 4)
    np.testing.assert_allclose([result.witness.first_action, result.witness.worst_case], 0.25)
    assert complexity.optimistic_dec(models, truth, gamma).value == pytest.approx(-gain / 4)


def game_by_enumeration(models, reference, gamma, horizon):
    """[models, deterministic policies]: the regret, less γ times the distance."""
    nodes = [each for steps in range(horizon) for each in histories(reference, steps)]
    nodes = [each for each in nodes if any(model.probability(each) for model in (*models, reference))]
    ends = [*histories(reference, horizon)]
    chances = np.array([[model.probability(each) for each in ends] for model in (*models, reference)])
    columns = []
    for choices in itertools.product(range(2), repeat=len(nodes)):
        policy = dict(zip(nodes, choices, strict=True))
        follows = [all(policy.get(each[:at]) == each[at] for at in range(1, 2 * horizon, 2)) for each in ends]
        distances = 1 - np.sqrt(chances[:-1] * chances[-1]) @ follows
        values = [
            exact.solve(each, horizon).value - exact.policy_value(each, policy.get, horizon)
            for each in models
        ]
        columns.append(values - gamma * distances)
    return np.array(columns).T


def value_of_game(losses):
    rows, columns = losses.shape
    constraints = np.column_stack([losses, -np.ones(rows)]), np.zeros(rows), [[1] * columns + [0]], [1]
    return linprog([0] * columns + [1], *constraints, [(0, 1)] * columns + [(None, None)]).fun


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_hidden", [False, True])
def test_the_dec_is_the_value_of_the_game_over_all_deterministic_policies(seed, is_hidden):
    pomdps = [random_pomdp(4 * (4 * seed + each)) for each in range(4)]
    reference, *models = pomdps if is_hidden else random_mdps(seed, 4, same_rewards=True)
    losses = game_by_enumeration(models, reference, 1.5, horizon=2)
    result = complexity.dec(models, reference, 1.5, horizon=2)
    assert result.value == pytest.approx(value_of_game(losses), abs=1e-7)
    assert (result.witness.worst_case @ losses).min() == pytest.approx(result.value, abs=1e-7)
    assert complexity.dec(list(map(exact.to_psr, models)), reference, 1.5, 2).value == pytest.approx(
        result.value, abs=1e-7
    )
    bound = complexity.dec(models, reference, 1.5, 2, policies="greedy")
    assert bound.kind == "upper bound" and bound.value >= result.value - 1e-7
    for policies in ("all", "greedy"):  # with γ = 0, the witness's worst regret is the value
        result = complexity.dec(models, reference, 0, 2, policies)
        mixture = [*zip(result.witness.weights, result.witness.policies, strict=True)]
        regrets = [
            exact.solve(each, 2).value - sum(w * exact.policy_value(each, p, 2) for w, p in mixture)
            for each in models
        ]
        assert max(regrets) == pytest.approx(result.value, abs=1e-7)


def test_in_a_bandit_the_greedy_policies_are_all_and_weights_average_the_distance():
    means, weights = np.random.default_rng(0).random((5, 3)), np.array([0.5, 0, 0.2, 0.3, 0])
    distances = np.einsum("mra,r->ma", hellinger(means[:, None], means), weights)
    for policies in ("all", "greedy"):
        arguments = complexity.bernoulli_bandits(means), weights, 3.0, None, policies
        regrets, surprises = means.max(axis=1, keepdims=True) - means, weights @ means.max(axis=1) - means
        assert complexity.dec(*arguments).value == pytest.approx(value_of_game(regrets - 3 * distances))
        assert complexity.optimistic_dec(*arguments).value == pytest.approx(
            value_of_game(surprises - 3 * distances)
        )


@pytest.mark.parametrize("policies", ["all", "greedy"])
def test_in_an_mdp_another_reward_gives_the_model_away(policies):
    first, second = (exact.MDP(np.ones((2, 1, 1)), each) for each in ([[1], [0]], [[0], [1]]))
    # Playing the reference's arm loses 1 in the other model, and tells them apart for certain.
    assert complexity.dec([first, second], first, 0.5, 1, policies).value == pytest.approx(0.25)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_decoupling_coefficient_is_the_largest_ratio_and_at_most_the_arms(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    means, true = rng.random((5, 3)), 0.3 * rng.random(3)
    *models, truth = complexity.bernoulli_bandits([*means, true])
    errors = (means - true)[:, means.argmax(axis=1)]  # [f, the f′ whose arm is pulled]

    def ratios(q):
        return (q @ errors.diagonal()).clip(min=0) ** 2 / np.einsum("nf,fg,ng->n", q, errors**2, q)

    result = complexity.decoupling_coefficient(models, truth)
    assert result.is_exact and ratios(result.witness.distribution[None])[0] == pytest.approx(result.value)
    assert (
        0.99 * result.value < ratios(rng.dirichlet(np.full(5, 0.2), 20_000)).max() <= result.value + 1e-9 <= 3
    )
    monkeypatch.setattr("mex_torch.complexity.decoupling._MOST_ENUMERATED", 0)
    bound = complexity.decoupling_coefficient(models, truth)
    assert bound.kind == "lower bound" and bound.value == pytest.approx(result.value, rel=1e-4)


def test_a_needle_makes_the_decoupling_coefficient_the_arms_in_its_own_context():
    assert complexity.decoupling_coefficient(*needles(6, 0.2, 0.3)).value == pytest.approx(6)
    tables = np.zeros((3, 1, 3, 2))
    tables[:, 0, :, 1] = np.eye(3)
    result = complexity.decoupling_coefficient(
        tables, exact.MDP([np.eye(2)] * 3, np.zeros((3, 2)), [0.9, 0.1])
    )
    assert (result.value, result.witness.first_observation) == (pytest.approx(3), 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_gec_is_that_of_the_worst_of_all_sequences(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    means, true = rng.random((3, 3)) ** 2, 0.2 * rng.random(3)
    *models, truth = complexity.bernoulli_bandits([*means, true])
    errors = (means - true)[:, means.argmax(axis=1)]

    def needed(sequence, power):
        training = sum(
            abs(errors[later, earlier]) ** power for earlier, later in itertools.combinations(sequence, 2)
        )
        total = errors.diagonal()[list(sequence)].sum() - 0.01 * len(sequence)
        return (max(0, total) / (training**0.5 + 2 * len(sequence) ** 0.5)) ** 2

    def own(model, step):
        return np.tile(abs(model.rewards(0) - truth.rewards(0)), 3)

    sequences = [each for length in range(1, 7) for each in itertools.product(range(3), repeat=length)]
    for discrepancy, power in (("bellman", 2), (own, 1)):
        result = complexity.gec(models, truth, 6, discrepancy=discrepancy, epsilon=0.01)
        assert result.is_exact and result.value == pytest.approx(
            max(needed(each, power) for each in sequences)
        )
        assert needed(result.witness.hypotheses, power) == pytest.approx(result.value)


def test_a_narrow_search_says_that_it_is_a_lower_bound_and_a_needle_has_its_closed_form():
    result = complexity.gec(*needles(40), episodes=40, discrepancy="bellman", epsilon=0)
    assert (result.kind, result.value) == ("lower bound", pytest.approx(40 / 4))


@pytest.mark.parametrize("exploration", ["q-type", "v-type"])
def test_no_run_shows_a_larger_gec_than_its_class_has(exploration):
    models, truth = two_step_needles(3)
    truth = models.pop()
    run = finite.learn([*models, truth], env_of(truth, 2), 5, exploration=exploration).measured["gec"][-1]
    assert 0 < run <= complexity.gec([*models, truth], truth, 5, 2, exploration).value + 1e-12


def slack_of_gec_bounds(models, truth, horizon, kind, episodes=8):
    """Each of the theory's bounds, over the GEC that it bounds."""
    factor = truth.actions if kind == "v-type" else 1
    gain = complexity.information_gain(
        complexity.bilinear_rank(models, truth, horizon, kind).witness.x, episodes
    )
    witness = complexity.witness_rank(models, truth, horizon, kind)
    bounds = {
        "bellman": 2 * factor * gain.value,
        "hellinger": 4 * witness.value * factor * horizon * math.log(1 + episodes) / witness.witness.kappa**2,
    }
    return [
        bound / (complexity.gec(models, truth, episodes, horizon, kind, name, 0).value or 1e-99)
        for name, bound in bounds.items()
    ]


@pytest.mark.parametrize("kind", ["q-type", "v-type"])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_gec_is_within_the_bilinear_and_witness_bounds(seed, kind):
    truth, *models = random_mdps(seed, 5, states=3, same_rewards=True)
    assert min(slack_of_gec_bounds([*models, truth], truth, 2, kind)) >= 1


def test_on_a_needle_those_bounds_are_loose_only_by_their_constants():
    """Each arm is tried once, for an error of 1 and no training error. So the GEC is A/4H."""
    models, truth = two_step_needles(8)
    bilinear, witness = slack_of_gec_bounds(models, truth, 2, "q-type")
    assert bilinear == pytest.approx(2 * 8 * math.log(2) / (8 / 8))
    assert witness == pytest.approx(4 * 8 * 2 * math.log(9) / (8 / 8))


def test_realizability_and_completeness_measure_their_gaps():
    truth, wrong = random_mdps(0, 2)
    best, table = q_table(truth, 2), q_table(wrong, 2)
    assert complexity.realizability([wrong, truth], truth, 2).witness.hypothesis == 1
    assert [complexity.realizability(each, truth, 2).value > 0 for each in ([wrong, truth], [wrong])] == [
        False,
        True,
    ]
    assert complexity.realizability([best + 0.3, best - 0.1], truth).value == pytest.approx(0.1)
    backup = np.array([truth.rewards(0) + truth.transitions(0) @ table[1].max(axis=0), truth.rewards(0)])
    assert complexity.bellman_completeness([best, table, backup], truth).value == 0
    gap = min(abs(each[0] - backup[0])[:, 0].max() for each in (best, table))
    result = complexity.bellman_completeness([best, table], truth)
    assert (result.value, result.witness) == (pytest.approx(gap), (1, 0))


def test_a_latent_mdps_tests_are_sufficient_if_they_tell_its_contexts_apart():
    def coins(*heads):
        transitions = np.kron(np.diag(1 - np.array(heads)), [[1, 0]] * 2) + np.kron(
            np.diag(heads), [[0, 1]] * 2
        )
        shown = np.tile(np.eye(2), (len(heads), 1))
        return exact.POMDP([transitions], shown, np.zeros((1, len(shown))), None, shown)

    assert complexity.sufficient_tests(coins(0.2, 0.8), 1, 3).value == pytest.approx(0.6)
    assert complexity.sufficient_tests(coins(0.4, 0.4), 2, 3).value == 0
    assert [complexity.sufficient_tests(coins(0.1, 0.5, 0.9), length, 3).value > 0 for length in (1, 2)] == [
        False,
        True,
    ]
    assert complexity.sufficient_tests(LatentMDP().model, 1, 4).value > 0


def test_a_regular_psrs_alpha_is_that_of_its_best_core_histories():
    rows = np.array([[0.8, 0.2], [0.2, 0.8]])
    # The third action's predictions lie between the others', and would make a worse core history.
    model = exact.MDP([rows, rows[::-1], 0.5 * rows + 0.25], np.zeros((3, 2)))
    result = complexity.regular_psr(model, horizon=3)
    assert result.is_exact and result.value == pytest.approx(1 / abs(np.linalg.inv(rows)).sum(axis=0).max())
    hidden = Revealing(symbols=2, steps=2).model
    assert [complexity.regular_psr(hidden, length, 4).value > 0 for length in (1, 2)] == [False, True]


@pytest.mark.parametrize(
    "compute",
    [
        lambda: complexity.eluder_dimension(np.random.default_rng(0).normal(size=(300, 300)) ** 3, 0.1),
        lambda: complexity.dec(
            *(lambda models: (models, models[0], 1))(random_mdps(0, 3, states=6)), horizon=30
        ),
        lambda: complexity.gec(*needles(3), episodes=10**9),
        lambda: complexity.regular_psr(Decodable().model, 40, 50),
        lambda: complexity.bilinear_rank([Revealing().model], Revealing().model, 50),
    ],
)
def test_what_is_exponential_refuses_and_states_its_limit(compute):
    with pytest.raises(TooLarge, match=r"needs over [\d,]+ .*which is the limit"):
        compute()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: complexity.eluder_dimension([1, 2], 0.5), "needs 2 axes"),
        (lambda: complexity.eluder_dimension([[np.nan]], 0.5), "NaN"),
        (lambda: complexity.eluder_dimension([[1]], -1), "epsilon must be"),
        (lambda: complexity.bernoulli_bandits([[0.5, 1.5]]), "from 0 to 1"),
        (lambda: complexity.dec([], needles(2)[1], 1), "one or more"),
        (lambda: complexity.dec(needles(2)[0], needles(3)[1], 1), "has 3 actions"),
        (lambda: complexity.dec(*needles(2), math.nan), "gamma must be"),
        (lambda: complexity.dec(needles(2)[0], [1], 1), "needs 2 weights"),
        (lambda: complexity.dec(random_mdps(0, 2), [1, 1], 1), "needs a horizon"),
        (lambda: complexity.bilinear_rank(*needles(2), kind="v"), "Unknown kind"),
        (lambda: complexity.witness_rank([Revealing().model], Revealing().model, 2), "all MDPs"),
        (
            lambda: complexity.gec(*needles(2), 3, discrepancy=lambda *_: [[1]]),
            r"must be \[actions, observations\]",
        ),
        (lambda: complexity.sufficient_tests(Revealing().model, 1, 4), "always shows the same"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(MexError, match=message):
        mistake()

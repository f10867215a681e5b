"""Exact regret, training error and GEC, against brute force and Monte Carlo."""

import itertools
import math

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import board, episodes, resume, slow

from mex_torch import MexError, exact, finite
from mex_torch.cli import main
from mex_torch.envs.known import FiniteHorizon, known_model
from mex_torch.envs.masks import MaskReader
from mex_torch.measure.regret import EPSILON, RATIO_WARM_UP, Ledger
from mex_torch.rules.predictions import Predictions, greedy
from mex_torch.settings import Settings

TASKS = {
    "RiverSwim": ("mex/RiverSwim-v0", {"states": 3, "horizon": 6}),
    "LinearMDP": ("mex/LinearMDP-v0", {"states": 5, "horizon": 3}),
    "DeepSea": ("mex/DeepSea-v0", {"size": 3, "noisy": True}),
    "FrozenLake": ("FrozenLake-v1", {"desc": ["SF", "HG"], "max_episode_steps": 5}),
    "CliffWalking": ("CliffWalking-v1", {"is_slippery": True, "max_episode_steps": 5}),
    "Taxi": ("Taxi-v4", {"max_episode_steps": 4}),
    "Tiger": ("mex/Tiger-v0", {}),
    "TMaze": ("mex/TMaze-v0", {"length": 1, "horizon": 4}),
}
SMALL = {"measure": "regret", "hidden": [16], "batch_size": 16, "latent_states": 4}


def make(task):
    return gymnasium.make(TASKS[task][0], **TASKS[task][1])


def ledger_of(env, by_history=False, exploration="q-type"):
    known = known_model(env)
    return Ledger(known, by_history or not isinstance(known.model, exact.MDP), exploration)


def random_q(ledger, rng):
    return [Predictions(rng.normal(size=rewards.shape)) for rewards in ledger.task.rewards]


def assert_agree(samples, expected):
    errors = np.array(samples) - expected
    assert abs(errors.mean()) <= 4 * errors.std() / math.sqrt(len(errors)) + 1e-9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", ["RiverSwim", "LinearMDP"])
def test_the_mdps_pass_gymnasiums_checks(task):
    check_env(make(task).unwrapped, skip_render_check=True)


def test_a_linear_mdp_has_the_rank_of_its_features():
    env = gymnasium.make("mex/LinearMDP-v0", states=30, dimension=3).unwrapped
    columns = np.dstack([env.features, env.model.transitions(0), env.model.rewards(0)]).reshape(90, -1)
    assert np.linalg.matrix_rank(columns) == 3


@pytest.mark.parametrize("task", TASKS)
def test_the_value_difference_is_the_sum_of_bellman_residuals(task):
    ledger = ledger_of(make(task))
    predictions = random_q(ledger, np.random.default_rng(0))
    f = ledger.assess(predictions)
    residuals = sum(map(np.vdot, ledger.task.occupancy(f.policy), ledger.bellman_residuals(predictions)))
    assert f.value - f.policy_value == pytest.approx(residuals, abs=1e-9)
    assert abs(residuals) > 0.01


@pytest.mark.parametrize("task", ["RiverSwim", "LinearMDP", "DeepSea", "FrozenLake", "Tiger", "TMaze"])
def test_the_optimal_value_is_the_planners_by_states_or_by_histories(task):
    known = known_model(make(task))
    for by_history in (False, True):
        ledger = ledger_of(make(task), by_history)
        assert ledger.optimal_value == pytest.approx(exact.solve(known.model, known.horizon).value, abs=1e-9)


@pytest.mark.parametrize("exploration", ["q-type", *slow("v-type", "psr")])
@pytest.mark.parametrize("task", TASKS)
def test_exact_regret_agrees_with_monte_carlo(task, exploration):
    known = known_model(make(task))
    table = np.random.default_rng(1).integers(
        3, size=(known.horizon, known.model.actions, len(known.model.first))
    )
    result = finite.learn([table], make(task), 1_000, exploration=exploration)
    assert_agree(result.returns, ledger_of(make(task)).optimal_value - result.measured["played_regret"])


@pytest.mark.parametrize(
    ("task", "expected"), [("FrozenLake", 1), ("RiverSwim", 4), ("DeepSea", 0.99), ("CliffWalking", 495)]
)
def test_returns_are_scaled_by_their_range(task, expected):
    assert ledger_of(make(task)).return_range == pytest.approx(expected, abs=0.011)


@pytest.mark.parametrize("exploration", ["q-type", "v-type"])
def test_training_error_and_gec_match_their_definitions(exploration):
    rng, ledger = np.random.default_rng(2), ledger_of(make("RiverSwim"), exploration=exploration)
    scale, horizon, past, rows = ledger.return_range, 6, [], []
    for _ in range(30):
        predictions = [Predictions(each.q + 6 - step) for step, each in enumerate(random_q(ledger, rng))]
        rows.append(ledger.record(ledger.assess(predictions), h=0))
        squares = [(each / scale) ** 2 for each in ledger.bellman_residuals(predictions)]
        by_hand = sum(np.vdot(visits[h], squares[h]) for visits in past for h in range(horizon))
        assert rows[-1].training_error == pytest.approx(by_hand, abs=1e-12)
        visits = ledger.task.occupancy([greedy(each.q) for each in predictions])
        past.append(visits if exploration == "q-type" else [each @ np.full((2, 2), 0.5) for each in visits])

    predicted = np.cumsum([row.prediction_error / scale for row in rows])
    trained, steps = np.cumsum([row.training_error for row in rows]), horizon * np.arange(1, 31)

    def holds(d):
        return (predicted <= np.sqrt(d * trained) + 2 * np.sqrt(d * steps) + EPSILON * steps).all()

    assert holds(rows[-1].gec * 1.000001)
    assert not holds(rows[-1].gec * 0.999999)
    assert math.isnan(rows[RATIO_WARM_UP - 1].gec_ratio)
    assert rows[-1].gec_ratio == pytest.approx(predicted[-1] ** 2 / trained[-1])


def test_a_models_training_error_is_the_hellinger_distance_of_transitions():
    truth = exact.MDP([[[0.5, 0.5], [0.5, 0.5]]], [[0, 1]], [1, 0])
    wrong = exact.MDP([[[0.1, 0.9], [0.5, 0.5]]], [[0, 0.8]], [1, 0])
    errors = finite.learn([wrong], gymnasium.make("mex/POMDP-v0", model=truth, horizon=2), 3).measured
    by_hand = 1 - math.sqrt(0.05) - math.sqrt(0.45) + 0.5 * 0.2**2
    assert errors["training_error"] == pytest.approx([0, by_hand, 2 * by_hand])


@pytest.mark.parametrize("exploration", ["q-type", "v-type", "psr"])
def test_a_hidden_models_training_error_is_the_hellinger_distance_of_trajectories(exploration):
    rng = np.random.default_rng(3)
    truth, wrong = (
        exact.POMDP(rng.dirichlet([1, 1], (2, 2)), rng.dirichlet([1, 1], 2), [[1, 1], [0, 0]])
        for _ in range(2)
    )
    env = gymnasium.make("mex/POMDP-v0", model=truth, horizon=3)
    by_hand = 0
    for h in range(3):
        by_hand += 1
        for a1, o1, a2, o2 in itertools.product(range(2), repeat=4):
            uniform = {"q-type": [], "v-type": [h], "psr": range(h, 3)}[exploration]
            chosen = math.prod(
                0.5 if step in uniform else action == 0 for step, action in enumerate([a1, a2])
            )
            history = (2, a1, o1, a2, o2)
            by_hand -= chosen * math.sqrt(truth.probability(history) * wrong.probability(history))
    measured = finite.learn([wrong], env, 2, exploration=exploration).measured
    assert measured["training_error"][1] == pytest.approx(by_hand, abs=1e-12)
    assert by_hand > 0.001


@pytest.mark.parametrize(
    ("agent", "task", "settings"),
    [
        ("mex-mf", "RiverSwim", {"dither": 0.3}),
        ("ps-mf", "LinearMDP", {"exploration": "psr"}),
        ("ucb-mf", "Tiger", {"bellman_loss": "average"}),
        ("ps-mb", "RiverSwim", {"exploration": "v-type"}),
        ("mex-mb", "FrozenLake", {}),
        ("ps-rnn", "TMaze", {}),
        ("mex-pomdp", "Tiger", {}),
        ("ps-psr", "TMaze", {}),
    ],
)
@pytest.mark.slow
def test_an_agents_measured_regret_is_that_of_the_episodes_it_played(train, agent, task, settings):
    run = train(make(task), agent=agent, steps=1_400, updates_per_step=0.05, **SMALL, **settings)
    rows, returns = episodes(run.run_dir, "regret.csv"), [row["return"] for row in episodes(run.run_dir)]
    optimum = ledger_of(make(task)).optimal_value
    assert_agree(returns, [optimum - row["played_regret"] for row in rows])
    assert len({row["bias"] for row in rows}) > 2  # the warm-up's hypothesis, and more than one other
    curves = board(run.run_dir)
    assert curves.Scalars("regret/total")[-1].value == pytest.approx(sum(row["regret"] for row in rows))
    assert curves.Scalars("gec/lower_bound")[-1].value == pytest.approx(rows[-1]["gec"])


@pytest.mark.parametrize("agent", ["mex-mf", *slow("ps-mf", "mex-rnn")])
def test_with_no_noise_each_episodes_return_is_its_measured_value(train, agent):
    """So the policy cannot have moved within an episode."""
    run = train("mex/DeepSea-v0", env_kwargs={"size": 4}, agent=agent, steps=500, **SMALL)
    returns = [row["return"] for row in episodes(run.run_dir)[51:]]
    assert [0.99 - row["regret"] for row in episodes(run.run_dir, "regret.csv")[51:]] == pytest.approx(
        returns
    )
    assert len(set(returns)) > 1


@pytest.mark.parametrize(("agent", "task"), [("mex-mb", "RiverSwim"), ("mex-pomdp", "Tiger")])
@pytest.mark.slow
def test_a_learned_model_comes_close_to_the_truth(train, agent, task):
    run = train(make(task), agent=agent, steps=1_600, eta=math.inf, dither=0.5, **SMALL)
    rows = episodes(run.run_dir, "regret.csv")
    blank, learned = rows[1]["training_error"], rows[-1]["training_error"] / (len(rows) - 1)
    assert 0 < learned < blank / 20


def test_rows_after_the_checkpoint_are_dropped_on_resuming(train, tmp_path):
    def crash(event):
        assert event.step < 260

    settings = {"env": "mex/RiverSwim-v0", "horizon": 5, "steps": 300, "checkpoint_every": 222, **SMALL}
    with pytest.raises(AssertionError):
        train(**settings, run_dir=tmp_path, callbacks=crash)
    resume(tmp_path)
    assert (tmp_path / "regret.csv").read_bytes() == (train(**settings).run_dir / "regret.csv").read_bytes()
    assert main(["eval", str(tmp_path)]) == 0


def test_the_measured_task_shows_the_step_and_terminates():
    env = FiniteHorizon(make("Taxi"), shows_step=True)
    assert MaskReader(env, Settings()).read(*env.reset(seed=0)) is None
    steps = [env.step(0) for _ in range(4)]
    assert [(seen[1], *ends) for seen, _, *ends, _ in steps[2:]] == [(3, False, False), (4, True, False)]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "CartPoleEnv has no known model"),
        ("CliffWalking-v1", {}, "no time limit.*--horizon"),
        ("Taxi-v4", {"env_kwargs": {"fickle_passenger": True}}, "fickle"),
        ("mex/Tiger-v0", {"wrappers": ["mex_torch.envs.wrappers:Flicker"]}, "once Flicker wraps it"),
        ("mex/Tiger-v0", {"horizon": 30}, "262,144 histories.*shorter --horizon"),
        ("mex/Tiger-v0", {"agent": "mex-rnn", "sequence_length": 2}, "at least 4"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_anything_is_written(
    train, tmp_path, env, settings, message
):
    with pytest.raises(MexError, match=message):
        train(env, measure="regret", run_dir=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()

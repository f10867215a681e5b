"""Whole runs on tasks small enough to know the answer."""

import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from helpers import board, episodes, weights
from tasks import ONE_TORQUE, TWO_ACTIONS, OneStep


def treasures(run):
    return sum(episode["return"] > 0.5 for episode in episodes(run.run_dir))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_deep_sea_is_solved_by_optimism_and_not_without(train, seed):
    task = {"env_kwargs": {"size": 14, "mapping_seed": seed}, "steps": 14 * 150, "seed": seed}
    run = train("mex/DeepSea-v0", **task)
    assert treasures(run) > 15
    assert run.summary["eval_return"] == pytest.approx(0.99)

    assert treasures(train("mex/DeepSea-v0", eta=math.inf, **task)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("action_space", [TWO_ACTIONS, ONE_TORQUE])
@pytest.mark.parametrize(
    ("terminated", "truncated", "value"), [(True, False, 5.0), (False, True, 25.0), (True, True, 5.0)]
)
def test_only_a_truncated_episode_bootstraps(train, action_space, terminated, truncated, value):
    env = OneStep(action_space, lambda action: 5.0, terminated, truncated)
    run = train(env, steps=800, discount=0.8, eta=math.inf, dither=0.5)
    predictions = [event.value for event in board(run.run_dir).Scalars("value/predicted")]
    assert np.mean(predictions[-50:]) == pytest.approx(value, rel=0.05)


@pytest.mark.slow
def test_the_saved_policy_has_shed_its_optimism(train):
    env = OneStep(spaces.Discrete(3, start=-1), lambda action: {-1: 0.0, 0: 0.98, 1: 1.0}[action])
    run = train(env, steps=800, eta=0.01, plain_every=0)
    assert np.mean([episode["return"] < 1 for episode in episodes(run.run_dir)[-300:]]) > 0.3
    assert run.policy.predict(0)[0] == 1


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_play_reaches_a_peak_that_the_actor_cannot_climb_to(train, seed):
    def share_on_the_peak(**settings):
        env = OneStep(ONE_TORQUE, lambda action: 1.0 if action[0] < -0.7 else 0.7 * float(action[0]))
        run = train(env, steps=700, seed=seed, action_noise=0, plain_every=0, **settings)
        return np.mean([episode["return"] == 1 for episode in episodes(run.run_dir)[-200:]])

    assert share_on_the_peak() > 0.15
    assert share_on_the_peak(candidate_actions=0) < 0.05


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.slow
def test_the_scale_of_rewards_changes_nothing(train, env_id):
    def trained(scale):
        return train(
            lambda: TransformReward(gymnasium.make(env_id), lambda reward: scale * reward), steps=300
        )

    # Powers of two, so that even the rounding is the same.
    assert weights(trained(2.0**10).run_dir).equal(weights(trained(2.0**-10).run_dir))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.slow
def test_value_terms_differ_and_eta_inf_turns_each_off(train, env_id):
    def distinct_results(eta):
        terms = ("leverage", "literal", "authors")
        runs = [train(env_id, steps=300, horizon=20, eta=eta, value_term=term) for term in terms]
        return len({board(run.run_dir).Scalars("value/predicted")[-1].value for run in runs})

    assert distinct_results(1.0) == 3
    assert distinct_results(math.inf) == 1


@pytest.mark.parametrize(("dither", "share_of_worse"), [(0.0, 0.0), (0.4, 0.2)])
@pytest.mark.slow
def test_actions_are_dithered_only_on_request(train, dither, share_of_worse):
    run = train(OneStep(reward=float), steps=700, eta=math.inf, dither=dither)
    worse = [episode["return"] == 0 for episode in episodes(run.run_dir)[300:]]
    assert np.mean(worse) == pytest.approx(share_of_worse, rel=0.3)


@pytest.mark.slow
def test_irrelevant_features_do_not_stop_the_search(train):
    task = {"wrappers": ["mex_torch.envs.wrappers:AddIrrelevantFeatures"], "steps": 10_000, "eval_every": 0}

    def arrivals(**settings):
        run = train("MountainCarContinuous-v0", **task, **settings)
        return sum(episode["return"] > 0 for episode in episodes(run.run_dir))

    assert arrivals() > 3
    assert arrivals(eta=math.inf, dither=0.1) == 0

"""The replay, leverage and scales, against brute force."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tasks import TWO_ACTIONS

from mex_torch.data.experience import Experience
from mex_torch.data.leverage import action_bins
from mex_torch.data.observation_scale import ObservationScale
from mex_torch.data.replay import Replay, Transition
from mex_torch.data.value_scale import ValueScale
from mex_torch.envs.actions import actions_of
from mex_torch.envs.observations import Observations
from mex_torch.settings import Settings


def vectors(size):
    return Observations.of(spaces.Box(-np.inf, np.inf, (size,)))


def transition(observation, action=0, reward=0.0, next_observation=None):
    adapter = vectors(len(observation))
    following = observation if next_observation is None else next_observation
    return Transition(
        adapter.encode(observation), np.asarray(action), reward, adapter.encode(following), False, False
    )


def experience_of(observations, actions, **settings):
    experience = Experience(
        vectors(observations.shape[1]),
        actions_of(TWO_ACTIONS),
        Settings(**settings),
        np.random.default_rng(0),
    )
    for observation, action in zip(observations, actions, strict=True):
        experience.add(transition(observation, action))
    return experience


def test_a_full_replay_keeps_the_latest_transitions_and_stops_growing():
    rng = np.random.default_rng(0)
    replay, added = Replay(50, vectors(2), actions_of(TWO_ACTIONS)), []
    for step in range(1000):
        added.append(transition(rng.integers(20, size=2), step % 2, float(step), rng.integers(20, size=2)))
        replay.add(added[-1])
    assert len(replay.observations) <= 100
    for slot, expected in zip(replay.slots(np.arange(50)), reversed(added), strict=False):
        assert replay.observations.take(replay.state[[slot]]) == expected.observation
        assert replay.observations.take(replay.next_state[[slot]]) == expected.next_observation
        assert (replay.action[slot], replay.reward[slot]) == (expected.action, expected.reward)


@pytest.mark.parametrize("dense", [False, True])
def test_leverage_of_recurring_states_is_the_matrix_formula(dense):
    rng = np.random.default_rng(0)
    states, actions = rng.geometric(0.1, 700).clip(max=40) - 1, rng.integers(2, size=700)
    codes = rng.standard_normal((40, 5)) if dense else np.eye(40)
    leverage = experience_of(codes[states], actions).leverage

    features = np.eye(80)[2 * states + actions]
    expected = np.linalg.inv(0.008 * np.eye(80) + features.T @ features).diagonal().reshape(40, 2)
    np.testing.assert_allclose(leverage.of_all_actions(np.arange(700)), expected[states], rtol=1e-5)


def test_evicted_transitions_are_no_longer_counted():
    states = np.array([0] * 110 + [1] * 15)
    leverage = experience_of(np.eye(2)[states], np.zeros(125, int), replay_size=40).leverage
    assert sorted(leverage.visits(np.arange(40))) == [15] * 15 + [25] * 25


@pytest.mark.parametrize("dimensions", [2, 30])
def test_leverage_of_continuous_states_fades_with_data(dimensions):
    def mean_leverage(size):
        rng = np.random.default_rng(0)
        experience = experience_of(rng.standard_normal((size, dimensions)), rng.integers(2, size=size))
        return experience.leverage.of_all_actions(np.arange(size)).mean()

    assert mean_leverage(25_000) < 0.3 * mean_leverage(2_500)


def test_leverage_is_highest_far_from_the_data():
    rng = np.random.default_rng(0)
    observations = rng.standard_normal((3000, 2))
    leverage = experience_of(observations, rng.integers(2, size=3000)).leverage.of_all_actions(
        np.arange(3000)
    )
    distance = np.linalg.norm(observations, axis=1)
    assert leverage[distance > 2.5].mean() > 5 * leverage[distance < 1].mean()


def test_continuous_actions_are_binned_by_their_largest_component():
    actions = torch.tensor([[0.2, -0.3], [0.9, -0.5], [0.1, 0.4], [-0.6, 0.5], [0.0, -1.0]])
    assert action_bins(actions).tolist() == [0, 1, 2, 3, 4]


def test_features_in_wild_units_are_scaled_and_binary_ones_left_alone():
    observations = vectors(4).encode([[5e5, 1e-3, 1, 7], [7e5, 3e-3, 0, 7], [6e5, 2e-3, 0, 7]])
    scale = ObservationScale(vectors(4))
    for observation in observations:
        scale.update(observation[None])
    expected = [[-2, -2, 1, 0], [2, 2, 0, 0], [0, 0, 0, 0]]
    np.testing.assert_allclose(scale.normalise(observations), expected, atol=1e-5)
    assert scale.normalise(vectors(4).encode([6e5, 3e38, 0, 7])).tolist() == [[0, 1e4, 0, 0]]


def test_value_scale_follows_the_discounted_sum_of_rewards():
    scale = ValueScale(discount=0.75)
    for rewards in [(-4, -5), (2,)]:
        for reward in rewards:
            scale.update(reward)
        scale.end_episode(bootstrapped=False)
    assert (scale.unit, scale.bound, scale.horizon) == (8, 2 / 8 + 2, 2)
    for _ in range(10):
        scale.update(0)
    assert scale.horizon == 4


def test_images_lose_their_background_and_are_scaled_by_channel():
    adapter = Observations.of(spaces.Box(0, 255, (2, 5, 5), np.uint8))
    images = np.full((2, 2, 5, 5), 3, np.uint8)
    images[0, 0, 1, 2], images[1, 1, 4, 0] = 4, 200
    scale = ObservationScale(adapter)
    for image in images:
        scale.update(adapter.encode(image))
    expected = np.zeros((5, 5, 2))
    expected[1, 2, 0], expected[4, 0, 1] = (4 - 3.5) / 4, (3 - 101.5) / 200
    np.testing.assert_allclose(scale.normalise(adapter.encode(images[0])).reshape(5, 5, 2), expected)


def test_cells_too_wide_to_be_neighbourhoods_count_for_little():
    def resolution(dimensions):
        rng = np.random.default_rng(0)
        # The same number of features either way: what matters is how many directions the data fill.
        observations = rng.random((3000, dimensions)) @ rng.standard_normal((dimensions, 30))
        return experience_of(observations, rng.integers(2, size=3000)).leverage.resolution

    assert resolution(1) == 1
    assert resolution(30) < 0.1

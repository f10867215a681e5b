"""Leverage and its cells, against closed forms and on tasks whose noise is known."""

import gymnasium
import numpy as np
import pytest
import torch
from helpers import experience_of, slow
from scipy.spatial.distance import cdist

from mex_torch import Agent
from mex_torch.envs.wrappers import AddIrrelevantFeatures
from mex_torch.explore import action_bins
from mex_torch.explore.balls import Balls, gap_radius
from mex_torch.explore.controllable import uncontrollable


@pytest.mark.parametrize(("dense", "noise"), [(False, 0), (True, 0), (True, 1e-3)])
def test_leverage_of_recurring_states_is_the_matrix_formula(dense, noise):
    rng = np.random.default_rng(0)
    states, actions = rng.geometric(0.1, 700).clip(max=40) - 1, rng.integers(2, size=700)
    codes = rng.standard_normal((40, 5)) if dense else np.eye(40)
    leverage = experience_of(codes[states] + rng.normal(0, noise, codes[states].shape), actions).leverage

    features = np.eye(80)[2 * states + actions]
    expected = np.linalg.inv(0.008 * np.eye(80) + features.T @ features).diagonal().reshape(40, 2)
    np.testing.assert_allclose(leverage.at(np.arange(700)), expected[states], rtol=1e-5)


def test_evicted_transitions_are_no_longer_counted():
    states = np.array([0] * 110 + [1] * 15)
    leverage = experience_of(np.eye(2)[states], np.zeros(125, int), replay_size=40).leverage
    assert sorted(leverage.visits(np.arange(40))) == [15] * 15 + [25] * 25


@pytest.mark.parametrize("dimensions", [2, 30])
@pytest.mark.slow
def test_leverage_of_continuous_states_fades_with_data(dimensions):
    def mean_leverage(size):
        rng = np.random.default_rng(0)
        experience = experience_of(rng.standard_normal((size, dimensions)), rng.integers(2, size=size))
        return experience.leverage.at(np.arange(size)).mean()

    assert mean_leverage(15_000) < 0.5 * mean_leverage(2_500)


def test_leverage_is_highest_far_from_the_data():
    rng = np.random.default_rng(0)
    observations = rng.standard_normal((3000, 2))
    leverage = experience_of(observations, rng.integers(2, size=3000)).leverage.at(np.arange(3000))
    distance = np.linalg.norm(observations, axis=1)
    assert leverage[distance > 2.5].mean() > 5 * leverage[distance < 1].mean()


def test_continuous_actions_are_binned_by_their_largest_component():
    actions = torch.tensor([[0.2, -0.3], [0.9, -0.5], [0.1, 0.4], [-0.6, 0.5], [0.0, -1.0]])
    assert action_bins(actions).tolist() == [0, 1, 2, 3, 4]


def test_cells_too_wide_to_be_neighbourhoods_count_for_little():
    def resolution(dimensions):
        rng = np.random.default_rng(0)
        # The same number of features either way: what matters is how many directions the data fill.
        observations = rng.random((3000, dimensions)) @ rng.standard_normal((dimensions, 30))
        return experience_of(observations, rng.integers(2, size=3000)).leverage.resolution

    assert resolution(1) == 1
    assert resolution(30) < 0.1


@pytest.mark.parametrize("noise", [0, 1e-5, 0.1])
def test_the_gap_lies_between_the_noise_and_the_nearest_other_state(noise):
    rng = np.random.default_rng(0)
    states = rng.integers(20, size=1_000)
    points = np.eye(20)[states] + rng.normal(0, noise, (1_000, 20))
    is_within = cdist(points, points) < gap_radius(points, np.arange(1_000))
    assert (is_within == (states[:, None] == states)).mean() > 0.999


@pytest.mark.parametrize("dimensions", [1, 2, 20])
@pytest.mark.parametrize("stays", [1, 10])
def test_a_continuum_has_no_gap_though_each_visit_stays_where_it_is(dimensions, stays):
    rng = np.random.default_rng(0)
    visits = rng.permutation(np.arange(1_000) // stays)
    assert gap_radius(rng.random((1_000, dimensions))[visits], visits) is None


def test_balls_cover_every_point_and_keep_apart():
    points = np.random.default_rng(0).standard_normal((600, 3))
    balls = Balls.covering(points[:300], 40, 0.0, 160)
    cells, centres = balls.assign(points), balls.state_dict()["centres"].numpy()
    distances = cdist(points, centres)
    assert len(centres) > 40 and distances.min(axis=1).max() <= balls.radius + 1e-9
    assert distances[np.arange(600), cells].max() <= balls.radius + 1e-9
    assert np.sort(cdist(centres, centres))[:, 1].min() >= balls.radius - 1e-9


def after_random_play(env, steps, name="mex-mf"):
    return learner_after_random_play(env, steps, name).experience.leverage


def learner_after_random_play(env, steps, name="mex-mf"):
    agent = Agent(name, env.observation_space, env.action_space, warm_up_steps=steps + 1, replay_size=steps)
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        action = agent.act(observation)
        following, reward, terminated, truncated, _ = env.step(action)
        agent.observe(observation, action, reward, following, terminated, truncated)
        observation = env.reset()[0] if terminated or truncated else following
    return agent.learner


@pytest.mark.parametrize(
    "env_id",
    ["MountainCar-v0", "Pendulum-v1", *slow("Acrobot-v1"), "mex/SwingUp-v0"],
)
def test_it_ignores_just_the_features_that_no_action_affects(env_id):
    env = gymnasium.make(env_id)
    ignored = after_random_play(AddIrrelevantFeatures(env), 2_000).embedding.ignored
    assert ignored.tolist() == [False] * env.observation_space.shape[0] + [True] * 16


def test_states_recur_once_their_noise_is_ignored():
    leverage = after_random_play(AddIrrelevantFeatures(gymnasium.make("FrozenLake-v1")), 1_500)
    assert leverage.states_recur and leverage.cells <= 11  # the squares that are neither holes nor the goal


def test_optimism_is_blind_to_ignored_features_and_to_no_others():
    f = learner_after_random_play(AddIrrelevantFeatures(gymnasium.make("MountainCar-v0")), 1_500).hypothesis
    inputs = torch.rand(5, 18, generator=torch.Generator().manual_seed(0), requires_grad=True)
    (slopes,) = torch.autograd.grad(f.optimism(inputs).sum(), inputs)
    assert slopes.any(dim=0).tolist() == [True] * 2 + [False] * 16


def test_q_sees_the_features_that_no_action_affects():
    env = AddIrrelevantFeatures(gymnasium.make("MountainCar-v0"), white=1, drifting=1)
    agent = Agent(
        "mex-mf", env.observation_space, env.action_space, hidden=[8], updates_per_step=0.1, dither=1
    )
    observation, _ = env.reset(seed=0)
    for step in range(700):
        following, *_ = env.step(action := agent.act(observation))
        agent.observe(observation, action, -(step % 300 == 0), following, False, False)
        observation = following
    assert agent.learner.experience.leverage.embedding.ignored.tolist() == [False, False, True, True]
    here, there = agent.values(np.float32([observation, observation + np.array([0, 0, 1, 1])])).value
    assert (here != there).all()


def test_balls_are_no_finer_than_a_neighbourhood():
    states, rng = gymnasium.spaces.Box(0, 1, (1,)), np.random.default_rng(0)
    agent = Agent("mex-mf", states, gymnasium.spaces.Discrete(2), warm_up_steps=2_000, replay_size=2_000)
    for state in rng.random((1_500, 1), np.float32):
        agent.observe(state, 0, 0, state, True, False)
    # A radius of 0.14 deviations takes from 13 to 25 balls to cover a uniform line.
    assert 12 < agent.learner.experience.leverage.cells <= 25


def test_among_hundreds_of_features_it_follows_a_chain_from_the_action():
    rng = np.random.default_rng(0)
    action, before = rng.standard_normal((2_000, 1)), rng.standard_normal((2_000, 300))
    after, chain = rng.standard_normal((2_000, 300)), [250, 3, 120]
    after[:, chain] = np.column_stack([action, before[:, chain[:-1]]])
    assert np.flatnonzero(~uncontrollable(before, action, after, np.ones(300, bool), rng)).tolist() == sorted(
        chain
    )


def test_faint_noise_on_one_hot_features_leaves_each_state_a_ball():
    def cells(noise):
        rng, sea = np.random.default_rng(0), gymnasium.make("mex/DeepSea-v0", size=6)
        sea, space = gymnasium.wrappers.FlattenObservation(sea), gymnasium.spaces.Box(-2, 2, (36,))
        noisy = gymnasium.wrappers.TransformObservation(
            sea, lambda seen: np.float32(seen + rng.normal(0, noise, 36)), space
        )
        return after_random_play(noisy, 1_500).cells

    assert cells(1e-5) == cells(0) == 6 * 7 // 2


class Clock(gymnasium.Env):
    """It shows the step modulo 3, so only the history tells its 9 steps apart."""

    observation_space, action_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return self.steps % 3, 0.0, self.steps == 9, False, {}


def test_with_memory_a_cell_is_of_the_history():
    summaries = {tuple(max(0, step - lag) % 3 for lag in (0, 1, 2, 4, 8, 16)) for step in range(9)}
    assert after_random_play(Clock(), 500, "mex-rnn").cells == len(summaries) > 3
    assert after_random_play(Clock(), 500).cells == 3


class WalkWithTV(gymnasium.Env):
    """Two actions move along a line, and the third changes the picture on a TV."""

    observation_space, action_space = (
        gymnasium.spaces.Box(-np.inf, np.inf, (5,)),
        gymnasium.spaces.Discrete(3),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(5, np.float32)
        return self.state.copy(), {}

    def step(self, action):
        if action == 2:
            self.state[1:] = self.np_random.standard_normal(4)
        else:
            self.state[0] += action - 0.5 + self.np_random.normal(0, 0.1)
        return self.state.copy(), 0.0, False, False, {}


def test_a_noisy_tv_is_ignored_though_an_action_switches_it():
    assert after_random_play(WalkWithTV(), 1_500).embedding.ignored.tolist() == [False] + [True] * 4


@pytest.mark.parametrize("deviation", [0.0, 0.2])
def test_the_bonus_grows_with_neglect_whatever_the_noise(deviation):
    rng, one_state = np.random.default_rng(0), gymnasium.spaces.Discrete(1)
    agent = Agent("mex-mf", one_state, gymnasium.spaces.Discrete(2), warm_up_steps=5_000, replay_size=5_000)
    for step in range(1_700):
        agent.observe(0, step % 5 // 4, rng.normal(0, deviation), 0, True, False)
    agent.learner.catch_up()
    counts = np.array([1_360, 340])
    bonus = agent.learner.experience.leverage.at(np.array([0]))[0] * counts.sum() / counts
    np.testing.assert_allclose(bonus, counts.sum() / counts**2, rtol=1e-3)

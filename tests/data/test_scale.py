"""Outliers, penalties and constants, on tasks whose best return is known."""

import itertools
import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from helpers import board, slow
from tasks import ONE_TORQUE, OneStep


class Sign(gymnasium.Env):
    """Say whether a number is positive, ten times. A third action costs `penalty`."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(3)

    def __init__(self, penalty=1.0, constant=0.0, faulty_readings=0.0, terminates=False):
        self.penalty, self.constant, self.faulty_readings = penalty, constant, faulty_readings
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def show(self):
        self.x = self.np_random.uniform(-1, 1)
        return np.float32([9999 if self.np_random.random() < self.faulty_readings else self.x])

    def step(self, action):
        reward = self.constant + (-self.penalty if action == 2 else action == (self.x > 0))
        self.steps += 1
        is_last = self.steps == 10
        return self.show(), reward, is_last and self.terminates, is_last and not self.terminates, {}


TROUBLES = [
    {"penalty": 1e4},
    {"faulty_readings": 0.01},
    {"constant": 1000},
    {"constant": 1000, "penalty": 1e4},
    {"constant": -1000, "terminates": True},
]


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["mex-mf", "ps-mf", "ucb-mf", "mex-rnn", "mex-mb"])
@pytest.mark.parametrize("trouble", TROUBLES, ids=str)
def test_it_learns_whatever_the_scale(train, agent, trouble):
    steps = {"mex-rnn": 10_000, "mex-mb": 2_000}.get(agent, 3_000)
    run = train(lambda: Sign(**trouble), agent=agent, steps=steps, eval_episodes=30, planning_steps=1)
    assert run.summary["eval_return"] - 10 * trouble.get("constant", 0) > 9.3


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(("loss", "gambles"), [(1000, False), (10, True)])
@pytest.mark.slow
def test_a_rare_catastrophe_counts_in_full(train, continuous, loss, gambles):
    """The gamble's median is 2 and the sure reward 1. One gamble in fifty loses."""
    rng = np.random.default_rng(0)

    def reward(action):
        return 1.0 if np.ravel(action)[0] <= 0 else -loss if rng.random() < 0.02 else 2.0

    def action(seed):
        env = OneStep(ONE_TORQUE if continuous else spaces.Discrete(2), reward)
        return np.ravel(train(env, steps=2_000, seed=seed, eval_episodes=0).policy.predict(0)[0])[0]

    # With continuous actions, about one seed in eight takes the bad gamble.
    seeds = range(3 if continuous and not gambles else 1)
    assert (np.median([*map(action, seeds)]) > 0) == gambles


class Ledge(gymnasium.Env):
    """Three steps forward pay 1. Stopping pays 0.1, except on the second step, where it costs `fall`."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def __init__(self, fall):
        self.fall = fall

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return self.place, {}

    def step(self, action):
        if action == 0:
            return self.place, -self.fall if self.place == 1 else 0.1, True, False, {}
        self.place += 1
        return self.place, float(self.place == 3), self.place == 3, False, {}


@pytest.mark.parametrize("agent", ["mex-mb", "mex-pomdp", *slow("mex-psr")])
def test_a_huge_penalty_does_not_hide_the_other_rewards_from_a_model(train, agent):
    assert train(lambda: Ledge(1e9), agent=agent, steps=500).summary["eval_return"] == 1


@pytest.mark.parametrize("agent", ["mex-mb", "mex-pomdp"])
@pytest.mark.slow
def test_a_model_still_avoids_a_huge_penalty_that_came_only_once(train, agent):
    tries = itertools.count()

    def reward(action):
        return 1.0 if not action else -1e9 if next(tries) == 50 else 2.0

    assert train(OneStep(reward=reward), agent=agent, steps=600, eval_episodes=0).policy.predict(0)[0] == 0


@pytest.mark.slow
def test_predicted_values_include_the_constant(train):
    run = train(lambda: Sign(constant=1000), steps=1_000, discount=0.5, eta=math.inf, dither=0.2)
    assert board(run.run_dir).Scalars("value/predicted")[-1].value == pytest.approx(2002, abs=0.3)


@pytest.mark.parametrize(("losses", "action"), [({50}, 1), ({50, 400}, 0)])
@pytest.mark.slow
def test_a_huge_loss_counts_once_it_has_recurred(train, losses, action):
    tries = itertools.count()

    def reward(action):
        return 1.0 if not action else -1e4 if next(tries) in losses else 2.0

    assert train(OneStep(reward=reward), steps=1_200, eval_episodes=0).policy.predict(0)[0] == action


class Brink(gymnasium.Env):
    """Pushing is costly, and so is going over the edge, which ends the episode. Keeping still earns 0."""

    observation_space, action_space = spaces.Box(-2, 2, (1,)), ONE_TORQUE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-0.1, 0.1)
        return np.float32([self.place]), {}

    def step(self, action):
        self.place = max(-1.0, self.place + 0.2 * float(action[0]))
        falls = self.place > 0.5
        return np.float32([self.place]), -float(falls) - float(action[0]) ** 2, falls, False, {}


@pytest.mark.slow
def test_the_cost_of_action_noise_does_not_make_it_end_its_episodes(train):
    assert train(Brink, horizon=50, steps=3_000).summary["eval_return"] > -0.3


@pytest.mark.slow
@pytest.mark.parametrize("fault", [3e5, -3e5])
def test_one_faulty_reward_changes_nothing(train, fault):
    def faulty():
        steps = itertools.count()
        return TransformReward(Sign(), lambda reward: fault if next(steps) == 700 else reward)

    assert train(faulty, steps=2_500, eval_episodes=30).summary["eval_return"] > 9.3


class Dose(gymnasium.Env):
    """The right dose is 7,000 + 30x. The cost is the squared error."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-20_000, 20_000, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        return self.x, -float(np.square(action[0] - 7_000 - 30 * self.x[0])), True, False, {}


@pytest.mark.parametrize(("settings", "is_precise"), [({}, True), ({"action_radius": 1e9}, False)])
@pytest.mark.slow
def test_control_is_precise_however_wide_the_bounds_are(train, settings, is_precise):
    """The best constant dose costs 300."""
    run = train(Dose, steps=12_000, eval_episodes=100, **settings)
    assert (run.summary["eval_return"] > -30) == is_precise

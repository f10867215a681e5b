"""Outliers, penalties and constants, on tasks whose best return is known."""

import itertools
import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import board
from tasks import ONE_TORQUE, OneStep

from mex_torch import Agent
from mex_torch.agents.values import start_values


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
    pytest.param({"penalty": 1e4}, marks=pytest.mark.slow),
    {"faulty_readings": 0.01},
    pytest.param({"constant": 1000}, marks=pytest.mark.slow),
    {"constant": 1000, "penalty": 1e4},
    {"constant": -1000, "terminates": True},
]


@pytest.mark.parametrize(
    "agent",
    [
        "mex-mf",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("ps-mf", "ucb-mf", "mex-rnn", "mex-mb")),
    ],
)
@pytest.mark.parametrize("trouble", TROUBLES, ids=str)
def test_it_learns_whatever_the_scale(train, agent, trouble):
    steps = {"mex-rnn": 10_000, "mex-mb": 2_000}.get(agent, 3_000)
    run = train(lambda: Sign(**trouble), agent=agent, steps=steps, eval_episodes=30, planning_steps=1)
    assert run.summary["eval_return"] - 10 * trouble.get("constant", 0) > 9.3


@pytest.mark.parametrize("continuous", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("loss", "gambles"), [(1000, False), (10, True)])
@pytest.mark.slow
def test_a_rare_catastrophe_counts_in_full(train, continuous, loss, gambles):
    """The gamble's median is 2 and the sure reward 1. One gamble in fifty loses."""
    rng = np.random.default_rng(0)

    def reward(action):
        return 1.0 if np.ravel(action)[0] <= 0 else -loss if rng.random() < 0.02 else 2.0

    run = train(
        OneStep(ONE_TORQUE if continuous else spaces.Discrete(2), reward), steps=2_000, eval_episodes=0
    )
    assert (np.ravel(run.policy.predict(0)[0])[0] > 0) == gambles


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


@pytest.mark.parametrize("agent", ["mex-mb", "mex-pomdp", pytest.param("mex-psr", marks=pytest.mark.slow)])
def test_a_huge_penalty_does_not_hide_the_other_rewards_from_a_model(train, agent):
    assert train(lambda: Ledge(1e9), agent=agent, steps=500).summary["eval_return"] == 1


@pytest.mark.parametrize("agent", ["mex-mb", "mex-pomdp"])
@pytest.mark.slow
def test_a_model_still_avoids_a_huge_penalty_that_came_only_once(train, agent):
    tries = itertools.count()

    def reward(action):
        return 1.0 if not action else -1e9 if next(tries) == 50 else 2.0

    assert train(OneStep(reward=reward), agent=agent, steps=600, eval_episodes=0).policy.predict(0)[0] == 0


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


@pytest.mark.parametrize(("leap", "is_kept"), [(3, True), (1e9, False)])
def test_values_keep_their_meaning_when_a_far_larger_reward_is_found(leap, is_kept):
    agent = Agent("mex-mf", *[spaces.Discrete(2)] * 2, eta=math.inf, knee_leap=leap, replay_size=1_000)
    for step in range(450):
        agent.observe(0, step % 2, -0.001, 0, True, False) if step % 3 else agent.observe(
            0, 0, 0, 0, True, False
        )
    for _ in range(4):
        agent.observe(1, 0, 1.0, 0, True, False)
    value = start_values(agent.learner, agent.spaces.observations.encode_one(0), None).plain
    assert (abs(value) < 0.1) == is_kept


@pytest.mark.parametrize("agent_name", ["mex-mf", "mex-rnn", "mex-mb"])
@pytest.mark.parametrize("follows", [True, False])
def test_a_change_of_the_features_scale_does_not_change_the_policy(monkeypatch, agent_name, follows):
    rng, line = np.random.default_rng(0), spaces.Box(-np.inf, np.inf, (2,))
    agent = Agent(
        agent_name,
        line,
        ONE_TORQUE,
        warm_up_steps=50,
        learning_rate=1e-9,
        updates_per_step=0.02,
        output_init=1,
    )
    if not follows:
        monkeypatch.setattr(agent.learner.hypothesis, "rescale_inputs", lambda *_: None)

    def actions_after(observations):
        for observation in observations.astype(np.float32):
            agent.observe(observation, np.float32([0]), 1.0, observation, False, True)
        return agent.policy().predict(np.float32([[-0.5, 0.5], [0, 0], [1, -1]]))[0]

    before = actions_after(rng.standard_normal((150, 2)))
    after = actions_after(rng.normal([2, 0], [2, 1], (300, 2)))
    assert (abs(after - before).max() < 0.02) == follows


@pytest.mark.parametrize(("large_gains", "sets_the_unit"), [(3, False), (30, True)])
def test_a_small_easy_gain_does_not_hide_a_large_one_that_recurs(large_gains, sets_the_unit):
    agent = Agent("mex-mf", spaces.Discrete(2), spaces.Discrete(2), warm_up_steps=10_000)
    for step in range(1_000):
        reward = 1.0 if step % 20 == 5 and step < 20 * large_gains else 0.005 * (step % 2)
        agent.observe(0, 0, reward, 0, step % 20 == 19, False)
    scale = agent.learner.experience.robust_scale
    assert (scale.knee_in_rewards >= 1) == (scale.unit >= 1) == sets_the_unit
